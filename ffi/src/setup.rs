//! The entry points that start the plugin, describe its devices, and open and close connections.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each `unsafe`
//! block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use multirail::nccl::{self, Caller, Direction, Plugin, Result, Session};
use multirail_nccl_abi::{HANDLE_BYTES, Logger, ResultCode, VersionedProperties};

use crate::guard::guard;
use crate::pointers::{self, IdKind, Out};
use crate::{logger, nccl_version, objects, properties};

type HandleBytes = [u8; HANDLE_BYTES];

fn device_number(device: c_int) -> Result<usize> {
    pointers::unsigned(device, "the device number")
}

/// Before ABI v11, a call has no context.
fn session(context: Option<*mut c_void>) -> Result<Arc<Session>> {
    match context {
        Some(context) => Caller::Context(IdKind::Context.decode(context)?).session(),
        None => Caller::Thread.session(),
    }
}

pub(crate) fn init_without_context(abi: u32, logger: Option<Logger>) -> ResultCode {
    guard("init", || {
        logger::install(logger);
        Plugin::start(nccl_version::of_caller(abi)).map(drop)
    })
}

pub(crate) unsafe fn init(
    abi: u32,
    context: *mut *mut c_void,
    logger: Option<Logger>,
) -> ResultCode {
    guard("init", || {
        logger::install(logger);
        // SAFETY: NCCL's promise.
        let context = unsafe { Out::cleared(context, "the place for the context") }?;
        context.set(IdKind::Context.encode(nccl::init(nccl_version::of_caller(abi))?));
        Ok(())
    })
}

pub(crate) extern "C" fn finalize(context: *mut c_void) -> ResultCode {
    guard("finalize", || {
        nccl::finalize(IdKind::Context.decode(context)?)
    })
}

pub(crate) unsafe extern "C" fn devices(count: *mut c_int) -> ResultCode {
    guard("devices", || {
        // SAFETY: NCCL's promise.
        let count = unsafe { Out::cleared(count, "the place for the count") }?;
        count.set(Plugin::current()?.device_count() as c_int);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn get_properties<P: VersionedProperties>(
    device: c_int,
    properties: *mut P,
) -> ResultCode {
    guard("getProperties", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::new(properties, "the place for the properties") }?;
        let properties = Plugin::current()?.properties(device_number(device)?)?;
        out.set(P::from(&properties::translate(device, properties)));
        Ok(())
    })
}

pub(crate) unsafe fn listen(
    context: Option<*mut c_void>,
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> ResultCode {
    guard("listen", || {
        // SAFETY: NCCL's promise.
        let listener = unsafe { Out::cleared(listener, "the place for the listener") }?;
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::<HandleBytes>::new(handle.cast(), "the connection handle") }?;
        let (id, handle) = nccl::listen(session(context)?, device_number(device)?)?;
        out.set(handle.to_bytes());
        listener.set(IdKind::Listener.encode(id));
        Ok(())
    })
}

pub(crate) unsafe fn connect(
    context: Option<*mut c_void>,
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
) -> ResultCode {
    guard("connect", || {
        // SAFETY: NCCL's promise.
        let (out, handle) = unsafe {
            (
                Out::cleared(comm, "the place for the communicator")?,
                pointers::array::<HandleBytes>(handle.cast(), 1, "the connection handle")?[0],
            )
        };
        let session = session(context)?;
        if let Some(comm) = session.connect(device_number(device)?, handle)? {
            out.set(objects::give_comm(&session, comm));
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn accept(
    listener: *mut c_void,
    comm: *mut *mut c_void,
) -> ResultCode {
    guard("accept", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(comm, "the place for the communicator") }?;
        if let Some((comm, session)) = nccl::accept(IdKind::Listener.decode(listener)?)? {
            out.set(objects::give_comm(&session, comm));
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn close_send(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeSend", || unsafe {
        objects::close_comm(comm, Direction::Send)
    })
}

pub(crate) unsafe extern "C" fn close_recv(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeRecv", || unsafe {
        objects::close_comm(comm, Direction::Receive)
    })
}

/// Null is no error: NCCL cleans up even what it failed to make.
pub(crate) extern "C" fn close_listen(listener: *mut c_void) -> ResultCode {
    guard("closeListen", || match listener.is_null() {
        true => Ok(()),
        false => nccl::close_listener(IdKind::Listener.decode(listener)?),
    })
}
