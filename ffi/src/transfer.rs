//! The data calls, which NCCL's proxy thread makes.
//!
//! Every function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each
//! `unsafe` block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use arrayvec::ArrayVec;
use multirail::MAX_GROUP;
use multirail::nccl::{self, Comm, Failure, Result};
use multirail::raw::{Registration, RequestId, Slice};
use multirail_nccl_abi::{GROUP_MAX, OPTIONAL_RECV_COMPLETION, ResultCode};

use crate::guard::guard;
use crate::objects::{self, MemoryHandle};
use crate::pointers::{self, Out, Size};

static_assertions::const_assert_eq!(MAX_GROUP, GROUP_MAX);

unsafe fn registration<'a>(mhandle: *mut c_void) -> Result<Option<&'a Registration>> {
    // SAFETY: NCCL's promise.
    let handle = unsafe { objects::get::<MemoryHandle>(mhandle) }?;
    Ok(handle.value.as_ref())
}

/// An empty buffer may have any pointer, and needs no memory handle.
#[inline(always)]
unsafe fn slice<'a>(data: *mut c_void, size: impl Size, mhandle: *mut c_void) -> Result<Slice<'a>> {
    let (start, len) = (data.expose_provenance(), size.get()?);
    if len == 0 {
        return Ok(Slice::EMPTY);
    }
    // SAFETY: NCCL's promise.
    nccl::slice(unsafe { registration(mhandle) }?, start, len)
}

/// A buffer as NCCL names it: its address, size and memory handle.
type Buffer<S> = (*mut c_void, S, *mut c_void);

/// The `count` buffers of a receive or a flush.
unsafe fn buffers<'a, S: Size + 'a>(
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    mhandles: *mut *mut c_void,
) -> Result<impl ExactSizeIterator<Item = Buffer<S>> + 'a> {
    if !(1..=MAX_GROUP as c_int).contains(&count) {
        let name = "the number of buffers, which must be 1 to 8,";
        return Err(Failure::out_of_range(name, count));
    }
    let count = count as usize;
    // SAFETY: NCCL's promise.
    let data = unsafe { pointers::array(data, count, "the array of buffers") }?;
    // SAFETY: NCCL's promise.
    let sizes = unsafe { pointers::array(sizes, count, "the array of sizes") }?;
    // SAFETY: NCCL's promise.
    let mhandles = unsafe { pointers::array(mhandles, count, "the array of memory handles") }?;
    Ok((0..count).map(|index| (data[index], sizes[index], mhandles[index])))
}

/// Makes a call that may start a request on `comm`.
#[inline(always)]
unsafe fn start(
    call: &'static str,
    comm: *mut c_void,
    request: *mut *mut c_void,
    start: impl FnOnce(&mut Comm) -> Result<Option<RequestId>>,
) -> ResultCode {
    guard(call, || {
        // SAFETY: NCCL's promise.
        let out = unsafe { Out::cleared(request, "the place for the request") }?;
        // SAFETY: NCCL's promise.
        unsafe { objects::comm(comm) }?.call(|it| {
            out.set(objects::request(comm, start(it)?));
            Ok(())
        })
    })
}

pub(crate) unsafe extern "C" fn isend<S: Size>(
    comm: *mut c_void,
    data: *mut c_void,
    size: S,
    tag: c_int,
    mhandle: *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode {
    // SAFETY: NCCL's promise.
    unsafe {
        start("isend", comm, request, |comm| {
            Ok(comm.sender()?.send(slice(data, size, mhandle)?, tag)?)
        })
    }
}

/// For LL and LL128, NCCL offers in `*request` to let a receive complete early. The offer is never
/// taken: only our "not done" keeps NCCL from reusing the buffer while a stripe may be written again.
pub(crate) unsafe extern "C" fn irecv<S: Size>(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode {
    // SAFETY: NCCL's promise. From v9 it sets `*request` before the call.
    let is_ll = S::MARKS_LL && unsafe { request.as_ref() } == Some(&OPTIONAL_RECV_COMPLETION);
    let receive = |comm: &mut Comm| {
        if is_ll {
            comm.check_ll()?;
        }
        // SAFETY: NCCL's promise.
        let mut slices = unsafe { buffers(count, data, sizes, mhandles) }?.map(
            // SAFETY: NCCL's promise.
            |(data, size, mhandle)| unsafe { slice(data, size, mhandle) },
        );
        // SAFETY: NCCL's promise.
        let tags = unsafe { pointers::array(tags, slices.len(), "the array of tags") }?;
        if let [tag] = *tags
            && let Some(slice) = slices.next()
        {
            return Ok(comm.receiver()?.receive(&[(slice?, tag)])?);
        }
        let mut group = ArrayVec::<_, MAX_GROUP>::new();
        for (slice, &tag) in slices.zip(tags) {
            group.push((slice?, tag));
        }
        Ok(comm.receiver()?.receive(&group)?)
    };
    // SAFETY: NCCL's promise.
    unsafe { start("irecv", comm, request, receive) }
}

pub(crate) unsafe extern "C" fn iflush(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode {
    let flush = |comm: &mut Comm| {
        // SAFETY: NCCL's promise.
        let buffers = unsafe { buffers(count, data, sizes, mhandles) }?;
        let sized = buffers.map(|(data, size, mhandle)| Ok(((data, mhandle), size.get()?)));
        comm.flush(match nccl::buffer_to_flush(sized)? {
            Some((data, mhandle)) => {
                // SAFETY: NCCL's promise.
                nccl::flush_slice(unsafe { registration(mhandle) }?, data.expose_provenance())?
            }
            None => Slice::EMPTY,
        })
    };
    // SAFETY: NCCL's promise.
    unsafe { start("iflush", comm, request, flush) }
}

pub(crate) unsafe extern "C" fn test(
    request: *mut c_void,
    done: *mut c_int,
    sizes: *mut c_int,
) -> ResultCode {
    let set_size = |index: usize, size: usize| {
        if !sizes.is_null() {
            // SAFETY: NCCL gives room for a size per buffer, and a message is shorter than 2 GiB.
            unsafe { sizes.add(index).write(size as c_int) };
        }
    };
    guard("test", || {
        // SAFETY: NCCL's promise.
        let done = unsafe { Out::cleared(done, "the place for the answer") }?;
        // SAFETY: NCCL's promise.
        let (comm, id) = unsafe { objects::split_request(request) }?;
        comm.call(|comm| {
            if comm.test(id, set_size)? {
                done.set(1);
            }
            Ok(())
        })
    })
}
