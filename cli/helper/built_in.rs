//! This program's own copy of the plugin, for where no library was installed with it.
#![allow(unsafe_code)]

use multirail_nccl_abi::client::{Plugin, Table};
use multirail_nccl_abi::{NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, Version};
use nccl_net_multirail as _;

unsafe extern "C" {
    static mut ncclNetPlugin_v6: NetV6;
    static mut ncclNetPlugin_v7: NetV7;
    static mut ncclNetPlugin_v8: NetV8;
    static mut ncclNetPlugin_v9: NetV9;
    static mut ncclNetPlugin_v10: NetV10;
    static mut ncclNetPlugin_v11: NetV11;
    static mut ncclNetPlugin_v12: NetV12;
}

pub(crate) fn plugin(version: Version) -> Plugin {
    // SAFETY: these are the tables that `multirail-ffi` exports, with the same types. They are part
    // of this program, and nothing writes them once `main` has begun.
    unsafe {
        Plugin::linked(match version {
            Version::V6 => Table::V6(ncclNetPlugin_v6),
            Version::V7 => Table::V7(ncclNetPlugin_v7),
            Version::V8 => Table::V8(ncclNetPlugin_v8),
            Version::V9 => Table::V9(ncclNetPlugin_v9),
            Version::V10 => Table::V10(ncclNetPlugin_v10),
            Version::V11 => Table::V11(ncclNetPlugin_v11),
            Version::V12 => Table::V12(ncclNetPlugin_v12),
        })
    }
}
