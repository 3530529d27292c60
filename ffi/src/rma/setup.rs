//! The entry points that make and end instances, listeners, collComms and contexts.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;

use multirail::nccl::Result;
use multirail::nccl::rma::{self, ContextSet};
use multirail_nccl_abi::rma::{ConfigV13, ConfigV14, DEVICE_TYPE_PROXY, RmaPropertiesV16};
use multirail_nccl_abi::{DeviceHandle, Logger, PropertiesV12, ResultCode};

use super::objects::{self, CollComm};
use crate::guard::guard;
use crate::logger;
use crate::objects::get;
use crate::pointers::{self, Out};
use crate::setup::{self, HandleBytes};

type Ptr = *mut c_void;

pub(crate) unsafe extern "C" fn init(context: *mut Ptr, _: u64, log: Option<Logger>) -> ResultCode {
    guard("init of one-sided operations", || {
        logger::install(log);
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(context, "the place for the context") }?;
        out.set(without_provenance_mut(rma::init()?));
        Ok(())
    })
}

pub(crate) extern "C" fn finalize(context: Ptr) -> ResultCode {
    guard("finalize", || rma::finalize(context.addr()))
}

/// The net device's properties, by whose name NCCL finds it in its topology.
pub(crate) unsafe extern "C" fn get_properties(
    device: c_int,
    out: *mut PropertiesV12,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        setup::describe(device, out, |properties| {
            // Here `max_recvs` only multiplies the size of NCCL's queues.
            (properties.device_type, properties.max_recvs) = (DEVICE_TYPE_PROXY, 1);
        })
    }
}

pub(crate) unsafe extern "C" fn get_rma_properties(
    _: Ptr,
    out: *mut RmaPropertiesV16,
) -> ResultCode {
    guard("getRmaProperties", || {
        // SAFETY: NCCL's promise.
        unsafe { Out::new(out, "the place for the properties") }?.set(RmaPropertiesV16 {
            flushes_all_puts_on_any_signal: 0,
        });
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn listen(
    context: Ptr,
    device: c_int,
    handle: Ptr,
    listener: *mut Ptr,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        setup::listen_by(device, handle, listener, |it| {
            rma::listen(context.addr(), it)
        })
    }
}

pub(crate) unsafe extern "C" fn connect(
    _context: Ptr,
    handles: *mut Ptr,
    ranks: c_int,
    rank: c_int,
    listener: Ptr,
    comm: *mut Ptr,
) -> ResultCode {
    guard("connect", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(comm, "the place for the collComm") }?;
        let ranks = pointers::unsigned(ranks, "the number of ranks")?;
        let rank = pointers::unsigned(rank, "the rank")? as u32;
        // SAFETY: NCCL's promise.
        let handles = unsafe { pointers::array(handles, ranks, "the array of handles") }?;
        // SAFETY: NCCL's promise.
        let read =
            |it: &Ptr| unsafe { pointers::read(it.cast::<HandleBytes>(), "a rank's handle") };
        let handles = handles.iter().map(read).collect::<Result<Vec<_>>>()?;
        let (group, instance) = rma::connect(listener.addr(), &handles, rank)?;
        out.set(objects::give_comm(&instance, group)?);
        Ok(())
    })
}

/// In proxy mode kernels need nothing of ours, and NCCL 2.30.3 gives no place for it.
pub(crate) unsafe extern "C" fn create_context_v13(
    comm: Ptr,
    config: *mut ConfigV13,
    set: *mut Ptr,
    device_handle: *mut *mut DeviceHandle,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        _ = Out::cleared(device_handle, "");
        create_context(comm, config, |it| it.contexts, set)
    }
}

pub(crate) unsafe extern "C" fn create_context_v14(
    comm: Ptr,
    config: *mut ConfigV14,
    set: *mut Ptr,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe { create_context(comm, config, |it| it.contexts, set) }
}

unsafe fn create_context<Config: Copy>(
    comm: Ptr,
    config: *mut Config,
    count: fn(Config) -> c_int,
    set: *mut Ptr,
) -> ResultCode {
    guard("createContext", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(set, "the place for the RMA context") }?;
        // SAFETY: NCCL's promise.
        let comm = &unsafe { get::<CollComm>(comm) }?.value;
        // SAFETY: NCCL's promise.
        let config = unsafe { pointers::read(config, "the configuration") }?;
        let count = pointers::unsigned(count(config), "the number of contexts")?;
        out.set(objects::give_to(comm, comm.group.create_contexts(count)?));
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn query_last_error(set: Ptr, has_error: *mut bool) -> ResultCode {
    guard("queryLastError", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(has_error, "the place for the answer") }?;
        // SAFETY: NCCL's promise.
        let set = unsafe { get::<ContextSet>(set) }?;
        out.set(set.parent.comm().group.has_failed());
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn destroy_context(set: Ptr) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("destroyContext", || unsafe {
        objects::close::<ContextSet>(set, |_, it| Some(it.key))
    })
}

pub(crate) unsafe extern "C" fn close_coll(comm: Ptr) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeColl", || unsafe { objects::close_comm(comm) })
}

/// Null is no error: NCCL cleans up even what it failed to make.
pub(crate) extern "C" fn close_listen(listener: Ptr) -> ResultCode {
    guard("closeListen", || match listener.is_null() {
        true => Ok(()),
        false => rma::close_listener(listener.addr()),
    })
}
