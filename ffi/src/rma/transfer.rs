//! The data calls, which one of NCCL's proxy threads makes for each collComm.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::num::NonZeroU64;
use std::ptr::without_provenance_mut;

use multirail::nccl::rma::{ContextSet, Place, Proxy, Request, Span, Target, Window};
use multirail::nccl::{Failure, Result};
use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::rma::SignalOp;

use super::objects::CollComm;
use crate::guard::guard;
use crate::objects::get;
use crate::pointers::Out;

type Ptr = *mut c_void;

/// A set of contexts, one of its contexts, and a rank.
type RawTarget = (Ptr, c_int, u32);
/// An offset, and the memory handle of its window.
type RawPlace = (u64, Ptr);
/// This rank's end, the peer's end, and the number of bytes.
type RawSpan = (RawPlace, RawPlace, usize);

#[inline(always)]
unsafe fn place<'a>((offset, mhandle): RawPlace) -> Result<Place<'a>> {
    // SAFETY: NCCL's promise.
    let window = &unsafe { get::<Window>(mhandle) }?.value;
    Ok(Place { window, offset })
}

/// No bytes need no memory handles.
#[inline(always)]
unsafe fn span<'a>((local, remote, len): RawSpan) -> Result<Option<Span<'a>>> {
    if len == 0 {
        return Ok(None);
    }
    // SAFETY: NCCL's promise.
    let (local, remote) = unsafe { (place(local)?, place(remote)?) };
    Ok(Some(Span { local, remote, len }))
}

/// Makes a call that starts a request. That takes no memory: its pointer is a number.
#[inline(always)]
unsafe fn start(
    call: &'static str,
    (set, context, rank): RawTarget,
    request: *mut Ptr,
    start: impl FnOnce(&mut Proxy, Target<'_>) -> Result<Request>,
) -> ResultCode {
    guard(call, || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(request, "the place for the request") }?;
        // SAFETY: NCCL's promise.
        let set = unsafe { get::<ContextSet>(set) }?;
        let comm = set.parent.comm();
        let target = Target {
            group: &comm.group,
            set: &set.value,
            context,
            rank,
        };
        let start = |proxy: &mut _| {
            out.set(without_provenance_mut(
                start(proxy, target)?.0.get() as usize
            ));
            Ok(())
        };
        // SAFETY: NCCL's promise.
        unsafe { comm.call(start) }
    })
}

#[inline(never)]
pub(crate) unsafe fn iput(to: RawTarget, bytes: RawSpan, request: *mut Ptr) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        start("iput", to, request, |proxy, to| {
            proxy.put(to, span(bytes)?, None)
        })
    }
}

#[inline(never)]
pub(crate) unsafe fn iput_signal(
    to: RawTarget,
    bytes: RawSpan,
    (counter, value, op): (RawPlace, u64, SignalOp),
    request: *mut Ptr,
) -> ResultCode {
    let put = |proxy: &mut Proxy, to: Target<'_>| {
        let add = match op {
            SignalOp::INC => 1,
            SignalOp::ADD => value,
            SignalOp(other) => {
                let name = "the signal's operation, which must be 1 or 2,";
                return Err(Failure::out_of_range(name, other.cast_signed()));
            }
        };
        // SAFETY: NCCL's promise.
        unsafe { proxy.put(to, span(bytes)?, Some((place(counter)?, add))) }
    };
    // SAFETY: NCCL's promise.
    unsafe { start("iputSignal", to, request, put) }
}

#[inline(never)]
pub(crate) unsafe fn iget(from: RawTarget, bytes: RawSpan, request: *mut Ptr) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        start("iget", from, request, |proxy, from| {
            proxy.get(from, span(bytes)?)
        })
    }
}

pub(crate) unsafe extern "C" fn iflush(
    set: Ptr,
    context: c_int,
    _mhandle: Ptr,
    rank: u32,
    request: *mut Ptr,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe { start("iflush", (set, context, rank), request, Proxy::flush) }
}

pub(crate) unsafe extern "C" fn test(comm: Ptr, request: Ptr, done: *mut c_int) -> ResultCode {
    guard("test", || {
        // SAFETY: NCCL's promise.
        let done = unsafe { Out::cleared(done, "the place for the answer") }?;
        // SAFETY: NCCL's promise.
        let comm = &unsafe { get::<CollComm>(comm) }?.value;
        let test = |proxy: &mut Proxy| {
            let request = NonZeroU64::new(request.addr() as u64);
            let request = Request(request.ok_or_else(|| Failure::null("the request"))?);
            done.set(proxy.test(&comm.group, request)?.into());
            Ok(())
        };
        // SAFETY: NCCL's promise.
        unsafe { comm.call(test) }
    })
}

pub(crate) unsafe extern "C" fn progress(set: Ptr) -> ResultCode {
    let progress = |proxy: &mut Proxy| {
        proxy.progress();
        Ok(())
    };
    // SAFETY: NCCL's promise.
    guard("rmaProgress", || unsafe {
        get::<ContextSet>(set)?.parent.comm().call(progress)
    })
}
