//! The exported tables, and the adapters from each version's signatures.
//!
//! Profiler handles, traffic classes, device offload, hints and weak signals are accepted and not used. Every function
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
use std::ptr::null_mut;

use multirail::raw::DmaBuf;
use multirail::{nccl, tuning};
use multirail_nccl_abi::rma::{GinV13, MrFlags, OptFlags, RmaV14, RmaV15, RmaV16, SignalOp};
use multirail_nccl_abi::tuner::{TunerV2, TunerV3, TunerV4, TunerV5, TunerV6};
use multirail_nccl_abi::{
    CommConfig, DeviceHandle, Logger, NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12,
    PluginName, Profiler, PtrKind, ResultCode,
};

use crate::pointers::Size;
use crate::{memory, rma, setup, transfer, tuner};

type Ptr = *mut c_void;
type Offload = *mut *mut DeviceHandle;

/// NCCL compares the tables' name with `NCCL_NET` before it calls any function, so the dynamic
/// loader runs this to set the name.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = set_name;

extern "C" fn set_name() {
    if let Some(name) = nccl::requested_name().and_then(|it| CString::new(it).ok()) {
        let name = PluginName::new(Box::leak(name.into_boxed_c_str()));
        // SAFETY: the library is still being loaded, so nobody has a table yet.
        unsafe {
            name_net_tables(name);
            name_rma_tables(name);
        }
    }
}

/// Defines a function that names some tables, which nobody may have yet.
macro_rules! name_tables {
    ($function:ident: $($symbol:ident)*) => {
        unsafe fn $function(name: PluginName) {
            // SAFETY: the caller's promise. `build.rs` binds these symbols to our own.
            unsafe { $($symbol.name = name;)* }
        }
    };
}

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
    fn init_v9(logger: Option<Logger>)
        = setup::init(9, None, logger);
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
        name_tables!(name_net_tables: $($symbol)*);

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
        init_v9, listen_v6, connect_v7, accept_v7, transfer::isend, transfer::irecv;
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

adapters! {
    fn reg_mr_sym_v13(
        comm: Ptr, data: Ptr, size: usize, kind: PtrKind, flags: MrFlags, mhandle: *mut Ptr, gin: *mut Ptr,
    ) = rma::memory::register(comm, (data, size), (kind, flags), None, mhandle, Some(gin));
    fn reg_mr_sym_v14(comm: Ptr, data: Ptr, size: usize, kind: PtrKind, flags: MrFlags, mhandle: *mut Ptr)
        = rma::memory::register(comm, (data, size), (kind, flags), None, mhandle, None);

    fn reg_mr_sym_dma_buf_v13(
        comm: Ptr, data: Ptr, size: usize, kind: PtrKind, offset: u64, fd: c_int, flags: MrFlags,
        mhandle: *mut Ptr, gin: *mut Ptr,
    ) = rma::memory::register(comm, (data, size), (kind, flags), Some(DmaBuf { fd, offset }), mhandle, Some(gin));
    fn reg_mr_sym_dma_buf_v14(
        comm: Ptr, data: Ptr, size: usize, kind: PtrKind, offset: u64, fd: c_int, flags: MrFlags,
        mhandle: *mut Ptr,
    ) = rma::memory::register(comm, (data, size), (kind, flags), Some(DmaBuf { fd, offset }), mhandle, None);
}

/// Adapts a put, a signalled put and a get. Each has the arguments given for it, which are not used.
macro_rules! transfers {
    ($(
        $iput:ident($($put:ty),*), $iput_signal:ident($($signal:ty),*), $iget:ident($($get:ty),*);
    )*) => {adapters! {$(
        fn $iput(
            set: Ptr, context: c_int, from: u64, local: Ptr, size: usize, to: u64, remote: Ptr, rank: u32,
            $(_: $put,)* request: *mut Ptr,
        ) = rma::transfer::iput((set, context, rank), ((from, local), (to, remote), size), request);
        fn $iput_signal(
            set: Ptr, context: c_int, from: u64, local: Ptr, size: usize, to: u64, remote: Ptr, rank: u32,
            at: u64, counters: Ptr, value: u64, op: SignalOp, $(_: $signal,)* request: *mut Ptr,
        ) = rma::transfer::iput_signal(
            (set, context, rank), ((from, local), (to, remote), size), ((at, counters), value, op), request,
        );
        fn $iget(
            set: Ptr, context: c_int, from: u64, remote: Ptr, size: usize, to: u64, local: Ptr, rank: u32,
            $(_: $get,)* request: *mut Ptr,
        ) = rma::transfer::iget((set, context, rank), ((to, local), (from, remote), size), request);
    )*}};
}

transfers! {
    iput_v13(), iput_signal_v13(), iget_v13();
    iput_v14(), iput_signal_v14(bool), iget_v14();
    iput_v15(OptFlags), iput_signal_v15(bool, OptFlags), iget_v15(OptFlags);
}

/// Exports a table of one-sided operations, as `export` does.
macro_rules! export_rma {
    ($($symbol:ident: $table:ident {
        $create_context:ident, $reg_mr_sym:path, $reg_mr_sym_dma_buf:path,
        $iput:path, $iput_signal:path, $iget:path;
        $($field:ident: $value:expr),* $(,)?
    })*) => {
        name_tables!(name_rma_tables: $($symbol)*);

        $(#[unsafe(no_mangle)]
        static mut $symbol: $table = $table {
            name: PluginName::new(nccl::DEFAULT_NAME),
            init: Some(rma::setup::init),
            devices: Some(setup::devices),
            get_properties: Some(rma::setup::get_properties),
            listen: Some(rma::setup::listen),
            connect: Some(rma::setup::connect),
            create_context: Some(rma::setup::$create_context),
            reg_mr_sym: Some($reg_mr_sym),
            reg_mr_sym_dma_buf: Some($reg_mr_sym_dma_buf),
            dereg_mr_sym: Some(rma::memory::deregister),
            destroy_context: Some(rma::setup::destroy_context),
            close_coll: Some(rma::setup::close_coll),
            close_listen: Some(rma::setup::close_listen),
            iput: Some($iput),
            iput_signal: Some($iput_signal),
            iget: Some($iget),
            iflush: Some(rma::transfer::iflush),
            test: Some(rma::transfer::test),
            progress: Some(rma::transfer::progress),
            query_last_error: Some(rma::setup::query_last_error),
            finalize: Some(rma::setup::finalize),
            $($field: $value,)*
        };)*
    };
}

export_rma! {
    ncclGinPlugin_v13: GinV13 {
        create_context_v13, reg_mr_sym_v13, reg_mr_sym_dma_buf_v13, iput_v13, iput_signal_v13, iget_v13;
    }
    ncclRmaPlugin_v14: RmaV14 {
        create_context_v14, reg_mr_sym_v14, reg_mr_sym_dma_buf_v14, iput_v14, iput_signal_v14, iget_v14;
    }
    ncclRmaPlugin_v15: RmaV15 {
        create_context_v14, reg_mr_sym_v14, reg_mr_sym_dma_buf_v14, iput_v15, iput_signal_v15, iget_v15;
    }
    ncclRmaPlugin_v16: RmaV16 {
        create_context_v14, reg_mr_sym_v14, reg_mr_sym_dma_buf_v14, iput_v15, iput_signal_v15, iget_v15;
        get_rma_properties: Some(rma::setup::get_rma_properties),
    }
}

adapters! {
    fn tuner_init_v2(ranks: usize, nodes: usize, logger: Option<Logger>, context: *mut Ptr)
        = tuner::init(context, 0, ranks, nodes, logger, null_mut(), null_mut());
    fn get_coll_info_v3(
        context: Ptr, collective: c_int, bytes: usize, pipe_ops: c_int, costs: *mut f32, rows: c_int,
        columns: c_int, channels: *mut c_int,
    ) = tuner::get_coll_info(context, collective, bytes, pipe_ops, costs, rows, columns, 0, channels);
}

/// Exports a tuner's table, as `export` does.
macro_rules! export_tuner {
    ($($symbol:ident: $table:ident { $init:path, $get_coll_info:path; $($field:ident: $value:expr),* })*) => {$(
        #[unsafe(no_mangle)]
        static $symbol: $table = $table {
            name: PluginName::new(tuning::NAME),
            init: Some($init),
            get_coll_info: Some($get_coll_info),
            finalize: Some(tuner::finalize),
            $($field: $value,)*
        };
    )*};
}

export_tuner! {
    ncclTunerPlugin_v2: TunerV2 { tuner_init_v2, tuner::get_coll_info_v2; }
    ncclTunerPlugin_v3: TunerV3 { tuner_init_v2, get_coll_info_v3; }
    ncclTunerPlugin_v4: TunerV4 { tuner_init_v2, tuner::get_coll_info; }
    ncclTunerPlugin_v5: TunerV5 { tuner::init, tuner::get_coll_info; }
    ncclTunerPlugin_v6: TunerV6 { tuner::init, tuner::get_coll_info; get_chunk_size: Some(tuner::get_chunk_size) }
}
