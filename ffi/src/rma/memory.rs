//! The entry points that register and deregister windows.
#![allow(unsafe_code)]

use std::ffi::c_void;

use multirail::Error;
use multirail::nccl::rma::{Window, WindowSpec};
use multirail::raw::{DmaBuf, Engine, Memory};
use multirail_nccl_abi::rma::MrFlags;
use multirail_nccl_abi::{PtrKind, ResultCode};

use super::objects::{self, CollComm};
use crate::guard::guard;
use crate::memory::is_cuda;
use crate::objects::get;
use crate::pointers::Out;

/// `gin_handle`, in the table that has it, is what kernels name the window by when they queue a put.
pub(crate) unsafe fn register(
    comm: *mut c_void,
    (data, len): (*mut c_void, usize),
    (kind, flags): (PtrKind, MrFlags),
    dmabuf: Option<DmaBuf>,
    mhandle: *mut *mut c_void,
    gin_handle: Option<*mut *mut c_void>,
) -> ResultCode {
    guard(dmabuf.map_or("regMrSym", |_| "regMrSymDmaBuf"), || {
        // SAFETY: NCCL's promise.
        let clear = |it| unsafe { Out::cleared(it, "the place for the memory handle") };
        let outs = [clear(mhandle)?, clear(gin_handle.unwrap_or(mhandle))?];
        // SAFETY: NCCL's promise.
        let comm = &unsafe { get::<CollComm>(comm) }?.value;
        let spec = is_cuda(kind).map(|is_cuda| WindowSpec {
            start: data.expose_provenance(),
            len,
            is_cuda,
            dmabuf,
            is_for_signals: flags.contains(MrFlags::FORCE_SO),
            is_never_reset: flags.contains(MrFlags::SIGNAL_NEVER_RESET),
        });
        let register = |engine: &Engine, memory: Memory| {
            // SAFETY: NCCL keeps the memory while any rank has requests on it, and reaches what peers
            // may write only from the GPU, or atomically.
            let outcome = unsafe { engine.register(memory) };
            Ok(outcome.map_err(|error| Error::registering(len, error))?)
        };
        let window = objects::give_to(comm, comm.group.register(spec, register)?);
        outs.iter().for_each(|out| out.set(window));
        Ok(())
    })
}

/// A window knows its collComm.
pub(crate) unsafe extern "C" fn deregister(_comm: *mut c_void, mhandle: *mut c_void) -> ResultCode {
    // SAFETY: NCCL's promise.
    guard("deregMrSym", || unsafe {
        objects::close::<Window>(mhandle, |group, it| group.deregister(&it.value, it.key))
    })
}
