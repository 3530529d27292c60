//! Sizes and offsets as a C compiler gives them for NCCL 2.30's headers on 64-bit Linux. Those of
//! RMA v15 and v16 are from the debug types of NCCL 2.32.3.
//!
//! The leading fields that one macro declares for all versions are spelt out for the oldest only.

use std::mem::offset_of;

use static_assertions::{assert_impl_all, const_assert_eq};

use crate::rma::*;
use crate::tuner::*;
use crate::*;

macro_rules! layouts {
    ($($type:ident: $bytes:literal { $($field:ident: $offset:literal),* $(,)? })*) => {$(
        const_assert_eq!(size_of::<$type>(), $bytes);
        $(const_assert_eq!(offset_of!($type, $field), $offset);)*
    )*};
}

layouts! {
    NetV6: 136 {
        name: 0, init: 8, devices: 16, get_properties: 24, listen: 32, connect: 40, accept: 48,
        reg_mr: 56, reg_mr_dma_buf: 64, dereg_mr: 72, isend: 80, irecv: 88, iflush: 96, test: 104,
        close_send: 112, close_recv: 120, close_listen: 128,
    }
    NetV7: 152 { close_listen: 128, get_device_mr: 136, irecv_consumed: 144 }
    NetV8: 152 { close_listen: 128, get_device_mr: 136, irecv_consumed: 144 }
    NetV9: 160 { close_listen: 128, get_device_mr: 136, irecv_consumed: 144, make_v_device: 152 }
    NetV10: 160 { close_listen: 128, get_device_mr: 136, irecv_consumed: 144, make_v_device: 152 }
    NetV11: 176 {
        close_listen: 128, get_device_mr: 136, irecv_consumed: 144, make_v_device: 152,
        finalize: 160, set_net_attr: 168,
    }
    NetV12: 176 {
        close_listen: 128, get_device_mr: 136, irecv_consumed: 144, make_v_device: 152,
        finalize: 160, set_net_attr: 168,
    }
    PropertiesV6: 48 {
        name: 0, pci_path: 8, guid: 16, ptr_support: 24, speed_mbps: 28, port: 32, latency_us: 36,
        max_comms: 40, max_recvs: 44,
    }
    PropertiesV7: 56 {
        ptr_support: 24, speed_mbps: 28, port: 32, latency_us: 36, max_comms: 40, max_recvs: 44,
        device_type: 48, device_version: 52,
    }
    PropertiesV8: 64 {
        ptr_support: 24, reg_is_global: 28, speed_mbps: 32, port: 36, latency_us: 40, max_comms: 44,
        max_recvs: 48, device_type: 52, device_version: 56,
    }
    PropertiesV9: 104 {
        ptr_support: 24, reg_is_global: 28, force_flush: 32, speed_mbps: 36, port: 40,
        latency_us: 44, max_comms: 48, max_recvs: 52, device_type: 56, device_version: 60,
        members: 64, max_p2p_bytes: 88, max_coll_bytes: 96,
    }
    PropertiesV10: 104 {}
    PropertiesV11: 112 {
        ptr_support: 24, reg_is_global: 28, force_flush: 32, speed_mbps: 36, port: 40,
        latency_us: 44, max_comms: 48, max_recvs: 52, device_type: 56, device_version: 60,
        members: 64, max_p2p_bytes: 88, max_coll_bytes: 96, max_multi_request_size: 104,
    }
    PropertiesV12: 128 {
        ptr_support: 24, reg_is_global: 28, force_flush: 32, speed_mbps: 36, port: 40,
        latency_us: 44, max_comms: 48, max_recvs: 52, device_type: 56, device_version: 60,
        members: 64, max_p2p_bytes: 104, max_coll_bytes: 112, max_multi_request_size: 120,
        rail_id: 124, plane_id: 126,
    }
    MemberDevicesV9: 20 {}
    MemberDevicesV12: 36 {}
    CommConfig: 4 { traffic_class: 0 }
    CommAttr: 16 {
        max_concurrent_peers: 0, min_concurrent_peers: 4, max_flows_per_peer: 8,
        min_flows_per_peer: 12,
    }
    NetAttr: 44 { send: 0, recv: 16, op: 32, algo: 36, proto: 40 }
    DeviceHandle: 32 {
        device_type: 0, device_version: 4, handle: 8, size: 16, needs_proxy_progress: 24,
    }
    GinV13: 168 {
        name: 0, init: 8, devices: 16, get_properties: 24, listen: 32, connect: 40,
        create_context: 48, reg_mr_sym: 56, reg_mr_sym_dma_buf: 64, dereg_mr_sym: 72,
        destroy_context: 80, close_coll: 88, close_listen: 96, iput: 104, iput_signal: 112,
        iget: 120, iflush: 128, test: 136, progress: 144, query_last_error: 152, finalize: 160,
    }
    RmaV14: 168 { get_properties: 24, iput: 104, finalize: 160 }
    RmaV15: 168 { get_properties: 24, iput: 104, finalize: 160 }
    RmaV16: 176 { devices: 16, get_rma_properties: 24, get_properties: 32, iput: 112, finalize: 168 }
    ConfigV13: 20 { signals: 0, counters: 4, contexts: 8, queue_depth: 12, traffic_class: 16 }
    ConfigV14: 12 { contexts: 0, traffic_class: 4, rank_stride: 8 }
    RmaPropertiesV16: 1 { flushes_all_puts_on_any_signal: 0 }
    TunerV2: 32 { name: 0, init: 8, get_coll_info: 16, finalize: 24 }
    TunerV3: 32 {}
    TunerV4: 32 {}
    TunerV5: 32 {}
    TunerV6: 40 { finalize: 24, get_chunk_size: 32 }
    NvlDomains: 12 { count: 0, min_ranks: 4, max_ranks: 8 }
    Constants: 1152 { base_latencies: 0, link_latencies: 168, max_bandwidths: 672 }
}

// A plugin exports its tables as statics.
assert_impl_all!(NetV6: Sync);
assert_impl_all!(NetV7: Sync);
assert_impl_all!(NetV8: Sync);
assert_impl_all!(NetV9: Sync);
assert_impl_all!(NetV10: Sync);
assert_impl_all!(NetV11: Sync);
assert_impl_all!(NetV12: Sync);
