//! `fi_getinfo`: what is on offer, and whether it meets a client's hints (point 1).

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use libfabric_sys::bindgen as sys;

use super::{nic, settings, status};
use crate::cards;
use crate::device::{Sizes, ensure, limits};
use crate::settings::{Fabric, GpuAccess, Release, Settings};

const TRANSMIT_CAPS: u64 = (sys::FI_SEND | sys::FI_READ | sys::FI_WRITE) as u64;
const RECEIVE_CAPS: u64 = (sys::FI_RECV | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE) as u64;
const DOMAIN_CAPS: u64 = sys::FI_LOCAL_COMM | sys::FI_REMOTE_COMM;
const CAPS: u64 = (sys::FI_MSG | sys::FI_RMA) as u64 | TRANSMIT_CAPS | RECEIVE_CAPS | DOMAIN_CAPS;
const MATCHING_CAPS: u64 = sys::FI_TAGGED as u64 | sys::FI_DIRECTED_RECV;
const MR_MODE: u32 = sys::FI_MR_VIRT_ADDR | sys::FI_MR_ALLOCATED | sys::FI_MR_PROV_KEY;
/// Every bit of a tag is the client's.
const TAG_FORMAT: u64 = 0xaaaa_aaaa_aaaa_aaaa;
/// From this API on, `efa` may copy GPU memory with CUDA calls.
const CUDA_COPIES_API: u32 = 1 << 16 | 18;

/// The parts of an offer that depend on its fabric and on the hints.
#[derive(Clone, Copy)]
struct OfferAttributes {
    fabric: Fabric,
    caps: u64,
    mode: u64,
    mr_mode: u32,
    /// `msg_order` for transmits, and for receives.
    orders: [u64; 2],
    resource_management: sys::fi_resource_mgmt,
    threading: sys::fi_threading,
}

pub(super) unsafe extern "C" fn get(
    version: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const sys::fi_info,
    list: *mut *mut sys::fi_info,
) -> c_int {
    // SAFETY: invariant 1. Each new entry is ours until it is in the list.
    status(|| unsafe {
        ensure(node.is_null() && service.is_null(), sys::FI_ENODATA)?;
        let (settings, hints) = (settings()?, hints.as_ref());
        let mut head = ptr::null_mut();
        for fabric in settings.fabrics().rev() {
            let attributes = attributes(settings, fabric, version, hints);
            for index in cards::listing(settings).into_iter().rev() {
                let Some(entry) = sys::fi_allocinfo().as_mut() else {
                    sys::fi_freeinfo(head);
                    return Err(sys::FI_ENOMEM);
                };
                fill(entry, settings, index, attributes);
                if hints.is_none_or(|hints| meets(entry, hints)) {
                    entry.next = std::mem::replace(&mut head, entry);
                } else {
                    sys::fi_freeinfo(entry);
                }
            }
        }
        list.write(head);
        ensure(!head.is_null(), sys::FI_ENODATA)
    })
}

/// # Safety
///
/// Each pointer in `hints` is null or valid.
unsafe fn attributes(
    settings: &Settings,
    fabric: Fabric,
    api: u32,
    hints: Option<&sys::fi_info>,
) -> OfferAttributes {
    // SAFETY: the caller's promise.
    let (transmit, receive, domain) = hints.map_or((None, None, None), |hints| unsafe {
        (
            hints.tx_attr.as_ref(),
            hints.rx_attr.as_ref(),
            hints.domain_attr.as_ref(),
        )
    });
    let asked = hints.map(|hints| hints.caps).filter(|&caps| caps != 0);
    let gpu = settings.gpu.access;
    let copies = fabric == Fabric::Efa && gpu == GpuAccess::Copies && api >= CUDA_COPIES_API;
    let has_gpus = asked.unwrap_or(0) & sys::FI_HMEM != 0 && (gpu.is_direct() || copies);
    let sources = sys::FI_SOURCE & asked.unwrap_or(u64::MAX);
    let caps = CAPS | sources | (u64::from(has_gpus) * sys::FI_HMEM);
    let mr_mode = MR_MODE | (u32::from(has_gpus) * sys::FI_MR_HMEM);
    let threading = (domain.map(|it| it.threading))
        .filter(|&asked| asked != sys::fi_threading_FI_THREAD_UNSPEC)
        .unwrap_or(sys::fi_threading_FI_THREAD_SAFE);
    match fabric {
        Fabric::Direct => {
            // As on EFA, offering `FI_RX_CQ_DATA` turns unsolicited write receives off.
            let offered = hints.map_or(0, |hints| hints.mode & sys::FI_RX_CQ_DATA);
            let needed = u64::from(!settings.unsolicited_writes) * sys::FI_RX_CQ_DATA;
            OfferAttributes {
                fabric,
                caps,
                mode: sys::FI_CONTEXT2 | offered | needed,
                mr_mode: mr_mode | sys::FI_MR_LOCAL,
                orders: [0; 2],
                resource_management: sys::fi_resource_mgmt_FI_RM_DISABLED,
                threading,
            }
        }
        Fabric::Efa => OfferAttributes {
            fabric,
            caps: caps | (MATCHING_CAPS & asked.unwrap_or(u64::MAX)),
            mode: 0,
            mr_mode: mr_mode | domain.map_or(0, |it| it.mr_mode as u32 & sys::FI_MR_LOCAL),
            orders: [
                transmit.map(|it| it.msg_order),
                receive.map(|it| it.msg_order),
            ]
            .map(|asked| asked.unwrap_or(u64::MAX) & u64::from(sys::FI_ORDER_SAS)),
            resource_management: (domain.map(|it| it.resource_mgmt))
                .filter(|&asked| asked != sys::fi_resource_mgmt_FI_RM_UNSPEC)
                .unwrap_or(sys::fi_resource_mgmt_FI_RM_ENABLED),
            threading,
        },
    }
}

/// # Safety
///
/// `info` is fresh from `fi_allocinfo`.
unsafe fn fill(
    info: &mut sys::fi_info,
    settings: &Settings,
    index: usize,
    attributes: OfferAttributes,
) {
    let (sizes, caps) = (Sizes::of(attributes.fabric), attributes.caps & !DOMAIN_CAPS);
    (info.caps, info.mode, info.addr_format) = (attributes.caps, attributes.mode, sys::FI_ADDR_EFA);
    info.nic = nic::describe(settings.profile, index);
    let progress = match (attributes.fabric, settings.release) {
        // Old `efa` needs polling too, whatever it claims.
        (Fabric::Direct, _) | (_, Release::V1_22) => sys::fi_progress_FI_PROGRESS_AUTO,
        _ => sys::fi_progress_FI_PROGRESS_MANUAL,
    };
    // SAFETY: such an entry has all five attribute structures. `fi_freeinfo` frees its names.
    unsafe {
        let transmit = &mut *info.tx_attr;
        transmit.caps = caps & !(RECEIVE_CAPS | sys::FI_DIRECTED_RECV | sys::FI_SOURCE);
        (transmit.mode, transmit.msg_order) =
            (attributes.mode & sys::FI_CONTEXT2, attributes.orders[0]);
        (transmit.size, transmit.inject_size) = (limits::TRANSMITS, sizes.inject_message_bytes);
        (transmit.iov_limit, transmit.rma_iov_limit) = (sizes.send_buffers, 1);

        let receive = &mut *info.rx_attr;
        receive.caps = caps & !TRANSMIT_CAPS;
        (receive.mode, receive.msg_order) = (attributes.mode, attributes.orders[1]);
        (receive.size, receive.iov_limit) = (limits::RECEIVES, sizes.other_buffers);

        let endpoint = &mut *info.ep_attr;
        (endpoint.type_, endpoint.protocol) = (sys::fi_ep_type_FI_EP_RDM, sys::FI_PROTO_EFA);
        // The larger of the two limits, as on EFA.
        endpoint.max_msg_size = sizes.rma_bytes;
        endpoint.mem_tag_format = u64::from(attributes.fabric == Fabric::Efa) * TAG_FORMAT;
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);

        let domain = &mut *info.domain_attr;
        domain.name = libc::strdup(nic::domain_name(&settings.profile, index).as_ptr());
        (domain.caps, domain.threading) = (DOMAIN_CAPS, attributes.threading);
        // This also sets the next field, `data_progress`, which libfabric 2's headers wrap in a
        // nameless union.
        let both = ptr::from_mut(domain)
            .byte_add(std::mem::offset_of!(sys::fi_domain_attr, control_progress));
        *both.cast() = [progress; 2];
        domain.resource_mgmt = attributes.resource_management;
        domain.av_type = sys::fi_av_type_FI_AV_TABLE;
        (domain.mr_mode, domain.mr_iov_limit) = (attributes.mr_mode as c_int, 1);
        (domain.mr_key_size, domain.cq_data_size) = (size_of::<u32>(), size_of::<u32>());
        (domain.ep_cnt, domain.cq_cnt) = (limits::ENDPOINTS, limits::COMPLETION_QUEUES);
        domain.mr_cnt = limits::REGIONS;

        (*info.fabric_attr).name = libc::strdup(attributes.fabric.name().as_ptr());
    }
}

/// # Safety
///
/// `offer` is filled, and each pointer in `hints` is null or valid.
unsafe fn meets(offer: &sys::fi_info, hints: &sys::fi_info) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let allows =
            |wanted: *mut c_char, name| wanted.is_null() || libc::strcmp(wanted, name) == 0;
        let transmit = hints.tx_attr.as_ref().is_none_or(|it| {
            let ours = &*offer.tx_attr;
            (it.caps & !offer.caps | it.msg_order & !ours.msg_order) == 0
                && it.size <= ours.size
                && it.inject_size <= ours.inject_size
                && it.iov_limit <= ours.iov_limit
                && it.rma_iov_limit <= ours.rma_iov_limit
        });
        let receive = hints.rx_attr.as_ref().is_none_or(|it| {
            let ours = &*offer.rx_attr;
            (it.caps & !offer.caps | it.msg_order & !ours.msg_order) == 0
                && it.size <= ours.size
                && it.iov_limit <= ours.iov_limit
        });
        let endpoint = hints.ep_attr.as_ref().is_none_or(|it| {
            [sys::fi_ep_type_FI_EP_UNSPEC, sys::fi_ep_type_FI_EP_RDM].contains(&it.type_)
                && it.max_msg_size <= (*offer.ep_attr).max_msg_size
        });
        let domain = hints.domain_attr.as_ref().is_none_or(|it| {
            let ours = &*offer.domain_attr;
            allows(it.name, ours.name)
                && ours.mr_mode & !it.mr_mode == 0
                && it.cq_data_size <= ours.cq_data_size
        });
        let fabric = (hints.fabric_attr.as_ref())
            .is_none_or(|it| allows(it.name, (*offer.fabric_attr).name));
        (hints.caps & !offer.caps | offer.mode & !hints.mode) == 0
            && [sys::FI_FORMAT_UNSPEC, sys::FI_ADDR_EFA].contains(&hints.addr_format)
            && transmit
            && receive
            && endpoint
            && domain
            && fabric
    }
}

/// # Safety
///
/// `attributes` came from `fi_getinfo`, so it names its fabric.
pub(super) unsafe fn fabric_of(attributes: *const sys::fi_fabric_attr) -> Fabric {
    // SAFETY: the caller's promise.
    match unsafe { CStr::from_ptr((*attributes).name) } {
        name if name == Fabric::Direct.name() => Fabric::Direct,
        _ => Fabric::Efa,
    }
}
