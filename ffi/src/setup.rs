//! The entry points that start the plugin, describe its devices, and open and close connections.
//!
//! A context or a listener is an id, which NCCL holds as a pointer that nobody follows.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each `unsafe`
//! block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::without_provenance_mut;

use multirail::Handle;
use multirail::nccl::{self, Comm, Plugin, Result, Version};
use multirail_nccl_abi::{HANDLE_BYTES, Logger, Properties, ResultCode, VersionedProperties};

use crate::guard::guard;
use crate::pointers::{self, Out};
use crate::{logger, nccl_version, objects, properties};

pub(crate) type HandleBytes = [u8; HANDLE_BYTES];

fn device_number(device: c_int) -> Result<usize> {
    pointers::unsigned(device, "the device number")
}

/// Before v11, NCCL has no place for a `context`.
pub(crate) unsafe fn init(
    abi: u32,
    context: Option<*mut *mut c_void>,
    logger: Option<Logger>,
) -> ResultCode {
    guard("init", || {
        logger::install(logger);
        let release = nccl_version::release();
        let Some(context) = context else {
            return Plugin::start(Version { release, abi }).map(drop);
        };
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(context, "the place for the context") }?;
        let id = nccl::init(Version { release, abi })?;
        out.set(without_provenance_mut(id));
        Ok(())
    })
}

pub(crate) extern "C" fn finalize(context: *mut c_void) -> ResultCode {
    guard("finalize", || nccl::finalize(context.addr()))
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
    // SAFETY: NCCL's promise.
    unsafe { describe(device, properties, |_| {}) }
}

/// `getProperties`, for a table that may `adjust` them.
pub(crate) unsafe fn describe<P: VersionedProperties>(
    device: c_int,
    properties: *mut P,
    adjust: impl FnOnce(&mut Properties<'_>),
) -> ResultCode {
    guard("getProperties", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::new(properties, "the place for the properties") }?;
        let plugin = Plugin::current()?;
        let properties = plugin.properties(device_number(device)?)?;
        let mut properties = properties::translate(device, properties);
        adjust(&mut properties);
        out.set(P::from(&properties));
        Ok(())
    })
}

pub(crate) unsafe fn listen(
    context: Option<usize>,
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> ResultCode {
    let open = |device| nccl::listen(nccl::session(context)?, device);
    // SAFETY: NCCL's promise.
    unsafe { listen_by(device, handle, listener, open) }
}

/// `listen`, for a table whose listeners `open` makes.
pub(crate) unsafe fn listen_by(
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
    open: impl FnOnce(usize) -> Result<(usize, Handle)>,
) -> ResultCode {
    guard("listen", || {
        // SAFETY: NCCL's promise.
        let listener = unsafe { Out::cleared(listener, "the place for the listener") }?;
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::<HandleBytes>::new(handle.cast(), "the connection handle") }?;
        let (id, handle) = open(device_number(device)?)?;
        out.set(handle.to_bytes());
        listener.set(without_provenance_mut(id));
        Ok(())
    })
}

pub(crate) unsafe fn connect(
    context: Option<usize>,
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
) -> ResultCode {
    guard("connect", || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(comm, "the place for the communicator") }?;
        let handle = handle.cast::<HandleBytes>();
        // SAFETY: NCCL's promise.
        let handle = unsafe { pointers::read(handle, "the connection handle") }?;
        let session = nccl::session(context)?;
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
        if let Some((comm, session)) = nccl::accept(listener.addr())? {
            out.set(objects::give_comm(&session, comm));
        }
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn close_send(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeSend", || unsafe {
        objects::close_comm(comm, Comm::sender)
    })
}

pub(crate) unsafe extern "C" fn close_recv(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeRecv", || unsafe {
        objects::close_comm(comm, Comm::receiver)
    })
}

/// Null is no error: NCCL cleans up even what it failed to make.
pub(crate) extern "C" fn close_listen(listener: *mut c_void) -> ResultCode {
    guard("closeListen", || match listener.is_null() {
        true => Ok(()),
        false => nccl::close_listener(listener.addr()),
    })
}
