//! The calls of NCCL's service thread: devices, connections and registrations.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each `unsafe`
//! block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use multirail::Error;
use multirail::gpu::GpuDirect;
use multirail::raw::{DmaBuf, Engine, Memory, MemoryKind};
use multirail::topology::HostHash;
use multirail_nccl_abi::{HANDLE_BYTES, Logger, PtrKind, ResultCode, VersionedProperties};

use crate::comm::{Comm, Direction, End, MemoryHandle};
use crate::contexts::{self, Caller};
use crate::fault::{Cause, Result, guard};
use crate::plugin::{Plugin, device_number};
use crate::pointers::{self, Out};
use crate::session::Session;
use crate::{listeners, logger};

pub(crate) fn init_for_good(logger: Option<Logger>, hash: HostHash) -> ResultCode {
    guard("init", || {
        logger::install(logger);
        Plugin::start(true, hash).map(drop)
    })
}

pub(crate) unsafe fn init(context: *mut *mut c_void, logger: Option<Logger>) -> ResultCode {
    guard("init", || {
        logger::install(logger);
        // SAFETY: NCCL's promise.
        let context =
            unsafe { Out::starting_at(null_mut(), context, "the place for the context") }?;
        context.set(contexts::insert(Plugin::start(false, HostHash::From2_26)?));
        Ok(())
    })
}

pub(crate) extern "C" fn finalize(context: *mut c_void) -> ResultCode {
    guard("finalize", || contexts::finalize(context))
}

pub(crate) unsafe extern "C" fn devices(count: *mut c_int) -> ResultCode {
    guard("devices", || {
        // SAFETY: NCCL's promise.
        let count = unsafe { Out::starting_at(0, count, "the place for the count") }?;
        count.set(Plugin::current()?.runtime.devices().len() as c_int);
        Ok(())
    })
}

pub(crate) unsafe extern "C" fn get_properties<P: VersionedProperties>(
    device: c_int,
    properties: *mut P,
) -> ResultCode {
    guard("getProperties", || {
        // SAFETY: NCCL's promise.
        let properties = unsafe { Out::new(properties, "the place for the properties") }?;
        properties.set(P::from(&Plugin::current()?.properties(device)?));
        Ok(())
    })
}

pub(crate) unsafe fn listen(
    caller: Caller,
    device: c_int,
    handle: *mut c_void,
    listener: *mut *mut c_void,
) -> ResultCode {
    guard("listen", || {
        // SAFETY: NCCL's promise.
        let (place, handle) = unsafe {
            (
                Out::starting_at(null_mut(), listener, "the place for the listener")?,
                Out::new(handle.cast::<[u8; HANDLE_BYTES]>(), "the connection handle")?,
            )
        };
        let session = caller.session()?;
        let listener = session.listen(device_number(device)?)?;
        handle.set(listener.handle().to_bytes());
        place.set(listeners::insert(session, listener));
        Ok(())
    })
}

pub(crate) unsafe fn connect(
    caller: Caller,
    device: c_int,
    handle: *mut c_void,
    comm: *mut *mut c_void,
) -> ResultCode {
    guard("connect", || {
        // SAFETY: NCCL's promise.
        let (comm, handle) = unsafe {
            (
                Out::starting_at(null_mut(), comm, "the place for the communicator")?,
                &pointers::array(
                    handle.cast::<[u8; HANDLE_BYTES]>(),
                    1,
                    "the connection handle",
                )?[0],
            )
        };
        let session = caller.session()?;
        if let Some(sender) = session.connect(device_number(device)?, *handle)? {
            comm.set(give_comm(&session, End::Send(sender))?);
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
        let comm = unsafe { Out::starting_at(null_mut(), comm, "the place for the communicator") }?;
        if let Some((receiver, session)) = listeners::accept(listener)? {
            comm.set(give_comm(&session, End::Receive(receiver))?);
        }
        Ok(())
    })
}

fn give_comm(session: &Arc<Session>, end: End) -> Result<*mut c_void> {
    session.check_agreement(&end)?;
    Ok(pointers::give(
        session,
        Comm::new(end, session.plugin().gpu()),
    ))
}

pub(crate) unsafe fn register(
    comm: *mut c_void,
    data: *mut c_void,
    len: Result<usize>,
    kind: PtrKind,
    dmabuf: Option<DmaBuf>,
    mhandle: *mut *mut c_void,
) -> ResultCode {
    guard(
        if dmabuf.is_some() {
            "regMrDmaBuf"
        } else {
            "regMr"
        },
        || {
            // SAFETY: NCCL's promise.
            let (mhandle, comm) = unsafe {
                (
                    Out::starting_at(null_mut(), mhandle, "the place for the memory handle")?,
                    pointers::object::<Comm>(comm)?,
                )
            };
            let range = (data.expose_provenance(), len?);
            let memory = describe(range, kind, dmabuf, comm.value.gpu)?;
            let fill = |handle: &mut _| match memory {
                // SAFETY: NCCL keeps the memory while it has requests on it, and leaves alone what is in
                // flight. It may free GPU memory before `deregMr`, so that names its allocation.
                Some(memory) => unsafe { cover(handle, &comm.value.engine, memory) },
                None => Ok(()),
            };
            mhandle.set(pointers::give_memory(&comm.session, fill)?);
            Ok(())
        },
    )
}

/// Has `handle` cover `memory`. As for [`Engine::register`].
#[inline(always)]
unsafe fn cover(handle: &mut MemoryHandle, engine: &Engine, memory: Memory) -> Result {
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        match handle {
            Some(old) if old.is_for(engine) => old.reuse(memory),
            _ => engine.register(memory).map(|new| *handle = Some(new)),
        }
    };
    Ok(outcome.map_err(|error| Error::registering(memory.len, error))?)
}

/// What NCCL wants registered, unless that is no bytes.
fn describe(
    (start, len): (usize, usize),
    kind: PtrKind,
    dmabuf: Option<DmaBuf>,
    gpu: Option<GpuDirect>,
) -> Result<Option<Memory>> {
    let gpu = match kind {
        PtrKind::HOST => None,
        PtrKind::CUDA => Some(gpu.ok_or(Cause::NoGpuDirect)?),
        other => return Err(Cause::MemoryKind(other.bits()).into()),
    };
    if let Some(DmaBuf { fd: fd @ ..0, .. }) = dmabuf {
        return Err(Cause::Range("the dmabuf's descriptor", fd.into()).into());
    }
    if len == 0 {
        return Ok(None);
    }
    if start == 0 {
        return Err(Cause::Null("the memory to register").into());
    }
    let mut memory = match gpu {
        Some(gpu) => gpu.memory_at(start, len).ok_or(Cause::NotOnGpu(start))?,
        None => Memory::new(start, len, MemoryKind::Host),
    };
    memory.dmabuf = dmabuf;
    Ok(Some(memory))
}

/// A registration knows its engine, so the communicator is not needed.
pub(crate) unsafe extern "C" fn deregister(_comm: *mut c_void, mhandle: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("deregMr", || unsafe { pointers::close_memory(mhandle) })
}

unsafe fn close_comm(comm: *mut c_void, direction: Direction) -> Result {
    // SAFETY: NCCL's promise.
    if unsafe { pointers::close_comm(comm, direction) }? {
        contexts::end_unused();
    }
    Ok(())
}

pub(crate) unsafe extern "C" fn close_send(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeSend", || unsafe { close_comm(comm, Direction::Send) })
}

pub(crate) unsafe extern "C" fn close_recv(comm: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("closeRecv", || unsafe {
        close_comm(comm, Direction::Receive)
    })
}

pub(crate) extern "C" fn close_listen(listener: *mut c_void) -> ResultCode {
    guard("closeListen", || listeners::close(listener))
}
