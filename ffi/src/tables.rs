//! The exported tables, and the adapters from each version's signatures.
//!
//! Profiler handles, traffic classes and device offload are accepted and not used. Every function
//! here is `unsafe` for the reasons in [`pointers`](crate::pointers).
//!
//! # Evidence
//!
//! | Invariant | Test |
//! | --- | --- |
//! | The tables' names are written once, as the library loads, before anyone has a table. | `the_plugin_has_the_name_that_nccl_net_asks_for_before_any_call` |
//! | That writes to no other plugin's tables, as the library is linked with `-Bsymbolic`. | `it_names_its_own_tables_though_another_plugins_are_global` |
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{CString, c_int, c_void};

use multirail::nccl;
use multirail::raw::DmaBuf;
use multirail_nccl_abi::{
    CommConfig, DeviceHandle, Logger, NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12,
    PluginName, Profiler, PtrKind, ResultCode,
};

use crate::pointers::Size;
use crate::{memory, setup, transfer};

type Ptr = *mut c_void;
type Offload = *mut *mut DeviceHandle;

/// NCCL compares the tables' name with `NCCL_NET` before it calls any function, so the dynamic
/// loader runs this to set the name.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = set_name;

macro_rules! adapters {
    ($(fn $name:ident$(<$size:ident>)?($($argument:tt: $type:ty),* $(,)?) = $call:expr;)*) => {$(
        unsafe extern "C" fn $name$(<$size: Size>)?($($argument: $type),*) -> ResultCode {
            // SAFETY: NCCL's promise, passed on with its arguments.
            unsafe { $call }
        }
    )*};
}

adapters! {
    fn init_v6(logger: Option<Logger>)
        = setup::init(6, None, logger);
    fn init_v10(logger: Option<Logger>, _: Option<Profiler>)
        = setup::init(10, None, logger);
    fn init_v11(context: *mut Ptr, _: u64, _: *mut CommConfig, logger: Option<Logger>, _: Option<Profiler>)
        = setup::init(11, Some(context), logger);

    fn listen_v6(device: c_int, handle: Ptr, listener: *mut Ptr)
        = setup::listen(None, device, handle, listener);
    fn listen_v11(context: Ptr, device: c_int, handle: Ptr, listener: *mut Ptr)
        = setup::listen(Some(context.addr()), device, handle, listener);

    fn connect_v6(device: c_int, handle: Ptr, comm: *mut Ptr)
        = setup::connect(None, device, handle, comm);
    fn connect_v7(device: c_int, handle: Ptr, comm: *mut Ptr, _: Offload)
        = setup::connect(None, device, handle, comm);
    fn connect_v10(device: c_int, _: *mut CommConfig, handle: Ptr, comm: *mut Ptr, _: Offload)
        = setup::connect(None, device, handle, comm);
    fn connect_v11(context: Ptr, device: c_int, handle: Ptr, comm: *mut Ptr, _: Offload)
        = setup::connect(Some(context.addr()), device, handle, comm);

    fn accept_v7(listener: Ptr, comm: *mut Ptr, _: Offload)
        = setup::accept(listener, comm);

    fn reg_mr<S>(comm: Ptr, data: Ptr, size: S, kind: PtrKind, mhandle: *mut Ptr)
        = memory::register(comm, data, size, kind, None, mhandle);
    fn reg_mr_dma_buf(comm: Ptr, data: Ptr, size: usize, kind: PtrKind, offset: u64, fd: c_int, mhandle: *mut Ptr)
        = memory::register(comm, data, size, kind, Some(DmaBuf { fd, offset }), mhandle);

    fn isend_v10(comm: Ptr, data: Ptr, size: usize, tag: c_int, mhandle: Ptr, _: Ptr, request: *mut Ptr)
        = transfer::isend(comm, data, size, tag, mhandle, request);
    fn irecv_v10(
        comm: Ptr, count: c_int, data: *mut Ptr, sizes: *mut usize, tags: *mut c_int, mhandles: *mut Ptr,
        _: *mut Ptr, request: *mut Ptr,
    ) = transfer::irecv(comm, count, data, sizes, tags, mhandles, request);
}

/// Exports a table from the functions that differ by version, and the fields that v6 lacks.
macro_rules! export {
    ($($symbol:ident: $table:ident {
        $init:path, $listen:path, $connect:path, $accept:path, $isend:path, $irecv:path;
        $($field:ident: $value:expr),* $(,)?
    })*) => {
        extern "C" fn set_name() {
            if let Some(name) = nccl::requested_name().and_then(|it| CString::new(it).ok()) {
                let name = PluginName::new(Box::leak(name.into_boxed_c_str()));
                // SAFETY: the library is still being loaded, so nobody has a table yet. `build.rs`
                // binds these symbols to our own.
                unsafe { $($symbol.name = name;)* }
            }
        }

        $(#[unsafe(no_mangle)]
        static mut $symbol: $table = $table {
            name: PluginName::new(nccl::DEFAULT_NAME),
            init: Some($init),
            devices: Some(setup::devices),
            get_properties: Some(setup::get_properties),
            listen: Some($listen),
            connect: Some($connect),
            accept: Some($accept),
            reg_mr: Some(reg_mr),
            reg_mr_dma_buf: Some(reg_mr_dma_buf),
            dereg_mr: Some(memory::deregister),
            isend: Some($isend),
            irecv: Some($irecv),
            iflush: Some(transfer::iflush),
            test: Some(transfer::test),
            close_send: Some(setup::close_send),
            close_recv: Some(setup::close_recv),
            close_listen: Some(setup::close_listen),
            $($field: $value,)*
        };)*
    };
}

export! {
    ncclNetPlugin_v6: NetV6 {
        init_v6, listen_v6, connect_v6, setup::accept, transfer::isend, transfer::irecv;
    }
    ncclNetPlugin_v7: NetV7 {
        init_v6, listen_v6, connect_v7, accept_v7, transfer::isend, transfer::irecv;
        get_device_mr: None, irecv_consumed: None,
    }
    ncclNetPlugin_v8: NetV8 {
        init_v6, listen_v6, connect_v7, accept_v7, transfer::isend, transfer::irecv;
        get_device_mr: None, irecv_consumed: None,
    }
    ncclNetPlugin_v9: NetV9 {
        init_v6, listen_v6, connect_v7, accept_v7, transfer::isend, transfer::irecv;
        get_device_mr: None, irecv_consumed: None, make_v_device: None,
    }
    ncclNetPlugin_v10: NetV10 {
        init_v10, listen_v6, connect_v10, accept_v7, isend_v10, irecv_v10;
        get_device_mr: None, irecv_consumed: None, make_v_device: None,
    }
    ncclNetPlugin_v11: NetV11 {
        init_v11, listen_v11, connect_v11, accept_v7, isend_v10, irecv_v10;
        get_device_mr: None, irecv_consumed: None, make_v_device: None,
        finalize: Some(setup::finalize), set_net_attr: None,
    }
    ncclNetPlugin_v12: NetV12 {
        init_v11, listen_v11, connect_v11, accept_v7, isend_v10, irecv_v10;
        get_device_mr: None, irecv_consumed: None, make_v_device: None,
        finalize: Some(setup::finalize), set_net_attr: None,
    }
}
