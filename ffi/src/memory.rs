//! The entry points that register and deregister memory.
//!
//! A function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and for those of
//! [`Engine::register`].
#![allow(unsafe_code)]

use std::ffi::c_void;

use multirail::Error;
use multirail::nccl::{self, Failure, Result};
use multirail::raw::{DmaBuf, Engine, Memory};
use multirail_nccl_abi::{PtrKind, ResultCode};

use crate::guard::guard;
use crate::objects::{self, CommHandle, MemoryHandle};
use crate::pointers::{Out, Size};

pub(crate) unsafe fn register(
    comm: *mut c_void,
    data: *mut c_void,
    size: impl Size,
    kind: PtrKind,
    dmabuf: Option<DmaBuf>,
    mhandle: *mut *mut c_void,
) -> ResultCode {
    guard(dmabuf.map_or("regMr", |_| "regMrDmaBuf"), || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(mhandle, "the place for the memory handle") }?;
        // SAFETY: NCCL's promise.
        let comm = unsafe { objects::get::<CommHandle>(comm) }?;
        let (start, len) = (data.expose_provenance(), size.get()?);
        let gpu = is_cuda(kind)?
            .then(|| comm.parent.gpudirect())
            .transpose()?;
        let memory = nccl::memory_to_register(start, len, gpu, dmabuf)?;
        let fill = |handle: &mut _| match memory {
            // SAFETY: NCCL keeps the memory while it has requests on it, and leaves alone what is in
            // flight. It may free GPU memory before `deregMr`, so `memory` names its allocation.
            Some(memory) => unsafe { register_in(handle, &comm.value.engine, memory) },
            None => Ok(()),
        };
        out.set(objects::give_memory(&comm.parent, fill)?);
        Ok(())
    })
}

/// Registers `memory`, reusing the registration that `handle` has if that is for the same engine.
#[inline(always)]
unsafe fn register_in(handle: &mut MemoryHandle, engine: &Engine, memory: Memory) -> Result {
    // SAFETY: the caller's promise.
    let outcome = unsafe {
        match handle {
            Some(old) if old.is_for(engine) => old.reuse(memory),
            _ => engine.register(memory).map(|new| *handle = Some(new)),
        }
    };
    Ok(outcome.map_err(|error| Error::registering(memory.len, error))?)
}

#[inline(always)]
pub(crate) fn is_cuda(kind: PtrKind) -> Result<bool> {
    match kind {
        PtrKind::HOST => Ok(false),
        PtrKind::CUDA => Ok(true),
        other => Err(bad_kind(other)),
    }
}

#[cold]
fn bad_kind(kind: PtrKind) -> Failure {
    Failure::argument(format!(
        "memory of type {} cannot be registered: it must be host (1) or CUDA (2) memory",
        kind.bits()
    ))
}

/// A registration knows its engine, so the communicator is not needed.
pub(crate) unsafe extern "C" fn deregister(_comm: *mut c_void, mhandle: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("deregMr", || unsafe { objects::close_memory(mhandle) })
}
