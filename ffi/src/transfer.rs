//! The calls of NCCL's progress thread.
//!
//! Every function here is `unsafe` for the reasons in [`pointers`](crate::pointers), and each
//! `unsafe` block passes that promise on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use arrayvec::ArrayVec;
use multirail::raw::{RequestId, Slice};
use multirail::{MAX_GROUP, TransferError};
use multirail_nccl_abi::{GROUP_MAX, ResultCode};

use crate::comm::{Comm, End, MemoryHandle};
use crate::fault::{Cause, Fault, Result, guard};
use crate::pointers::{self, Out};

static_assertions::const_assert_eq!(MAX_GROUP, GROUP_MAX);

/// A size as some version of the ABI passes it.
pub(crate) trait Size: Copy {
    fn get(self) -> Result<usize>;
}

impl Size for usize {
    #[inline]
    fn get(self) -> Result<usize> {
        Ok(self)
    }
}

impl Size for c_int {
    #[inline]
    fn get(self) -> Result<usize> {
        self.try_into()
            .map_err(|_| Fault::from(Cause::Range("a size", self.into())))
    }
}

/// An empty buffer may have any pointer, and needs no memory handle.
#[inline(always)]
unsafe fn slice<'a>(data: *mut c_void, size: impl Size, mhandle: *mut c_void) -> Result<Slice<'a>> {
    let (start, len) = (data.expose_provenance(), size.get()?);
    if len == 0 {
        return Ok(Slice::EMPTY);
    }
    // SAFETY: NCCL's promise.
    let registration = &unsafe { pointers::object::<MemoryHandle>(mhandle) }?.value;
    Ok(registration
        .as_ref()
        .ok_or(TransferError::OutsideRegistration { start, len })?
        .slice(start, len)?)
}

/// NCCL 2.20 to 2.23 flush the size just received at the address after it, where only one byte is
/// sure to be registered. So a flush ignores the size, and reads what it can from `data` on.
unsafe fn slice_to_flush<'a>(data: *mut c_void, mhandle: *mut c_void) -> Result<Slice<'a>> {
    // SAFETY: NCCL's promise.
    let registration = &unsafe { pointers::object::<MemoryHandle>(mhandle) }?.value;
    let end = (registration.as_ref()).map_or(0, |it| it.memory().start + it.memory().len);
    // SAFETY: NCCL's promise.
    unsafe { slice(data, end.saturating_sub(data.addr()).max(1), mhandle) }
}

/// A buffer as NCCL names it: its address, size and memory handle.
type Buffer<S> = (*mut c_void, S, *mut c_void);

/// The `count` buffers of a receive or a flush.
#[inline(always)]
unsafe fn buffers<'a, S: Size + 'a>(
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    mhandles: *mut *mut c_void,
) -> Result<impl ExactSizeIterator<Item = Buffer<S>> + 'a> {
    let in_range = usize::try_from(count)
        .ok()
        .filter(|count| (1..=MAX_GROUP).contains(count));
    let count = in_range.ok_or_else(|| {
        Fault::from(Cause::Range(
            "the number of buffers, which must be 1 to 8,",
            count.into(),
        ))
    })?;
    // SAFETY: NCCL's promise.
    let (data, sizes, mhandles) = unsafe {
        (
            pointers::array(data, count, "the array of buffers")?,
            pointers::array(sizes, count, "the array of sizes")?,
            pointers::array(mhandles, count, "the array of memory handles")?,
        )
    };
    Ok((0..count).map(
        #[inline(always)]
        |index| (data[index], sizes[index], mhandles[index]),
    ))
}

/// Makes a call that may start a request on `comm`.
#[inline(always)]
unsafe fn start(
    call: &'static str,
    comm: *mut c_void,
    request: *mut *mut c_void,
    start: impl FnOnce(&mut End) -> Result<Option<RequestId>>,
) -> ResultCode {
    guard(call, || {
        // SAFETY: NCCL's promise.
        let (
            request,
            Comm {
                data_path, engine, ..
            },
        ) = unsafe {
            (
                Out::starting_at(null_mut(), request, "the place for the request")?,
                &pointers::object::<Comm>(comm)?.value,
            )
        };
        // SAFETY: NCCL's promise.
        unsafe { data_path.get() }.call(engine, |end| {
            request.set(pointers::request(comm, start(end)?));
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
        start("isend", comm, request, |end| {
            Ok(end.sender()?.send(slice(data, size, mhandle)?, tag)?)
        })
    }
}

/// NCCL may offer, in `*request`, to let a receive complete early. We never do: only our "not
/// done" keeps its buffer from being reused while a piece may still be written again.
pub(crate) unsafe extern "C" fn irecv<S: Size>(
    comm: *mut c_void,
    count: c_int,
    data: *mut *mut c_void,
    sizes: *mut S,
    tags: *mut c_int,
    mhandles: *mut *mut c_void,
    request: *mut *mut c_void,
) -> ResultCode {
    let receive = |end: &mut End| {
        // SAFETY: NCCL's promise.
        let mut slices = unsafe { buffers(count, data, sizes, mhandles) }?.map(
            #[inline(always)]
            // SAFETY: NCCL's promise.
            |(data, size, mhandle)| unsafe { slice(data, size, mhandle) },
        );
        // SAFETY: NCCL's promise.
        let tags = unsafe { pointers::array(tags, slices.len(), "the array of tags") }?;
        if let [tag] = *tags
            && let Some(slice) = slices.next()
        {
            return Ok(end.receiver()?.receive(&[(slice?, tag)])?);
        }
        let mut group = ArrayVec::<_, MAX_GROUP>::new();
        for (slice, &tag) in slices.zip(tags) {
            group.push((slice?, tag));
        }
        Ok(end.receiver()?.receive(&group)?)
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
    let flush = |end: &mut End| {
        // The buffers are on one GPU, so a read of any of them flushes them all.
        let mut last = None;
        // SAFETY: NCCL's promise.
        for (data, size, mhandle) in unsafe { buffers(count, data, sizes, mhandles) }? {
            last = (size.get()? > 0).then_some((data, mhandle)).or(last);
        }
        let last = match last {
            // SAFETY: NCCL's promise.
            Some((data, mhandle)) => unsafe { slice_to_flush(data, mhandle) }?,
            None => Slice::EMPTY,
        };
        let request = end.receiver()?.flush(last)?;
        // SAFETY: NCCL's promise.
        if let Some(gpu) = &unsafe { pointers::object::<Comm>(comm) }?.value.gpu
            && !last.is_empty()
        {
            gpu.flush_by_cuda()?;
        }
        Ok(request)
    };
    // SAFETY: NCCL's promise.
    unsafe { start("iflush", comm, request, flush) }
}

pub(crate) unsafe extern "C" fn test(
    request: *mut c_void,
    done: *mut c_int,
    sizes: *mut c_int,
) -> ResultCode {
    let report = |index: usize, size: usize| {
        if !sizes.is_null() {
            // SAFETY: NCCL gives room for a size per buffer, and a message is shorter than 2 GiB.
            unsafe { sizes.add(index).write(size as c_int) };
        }
    };
    guard("test", || {
        // SAFETY: NCCL's promise.
        let (done, (comm, id)) = unsafe {
            (
                Out::starting_at(0, done, "the place for the answer")?,
                pointers::split_request(request)?,
            )
        };
        // SAFETY: NCCL's promise.
        unsafe { comm.data_path.get() }.call(&comm.engine, |end| {
            match end {
                End::Send(sender) => {
                    let Some(size) = sender.test(id)? else {
                        return Ok(());
                    };
                    report(0, size);
                }
                End::Receive(receiver) => {
                    let Some(sizes) = receiver.test(id)? else {
                        return Ok(());
                    };
                    sizes
                        .iter()
                        .enumerate()
                        .for_each(|(index, &size)| report(index, size as usize));
                }
            }
            done.set(1);
            Ok(())
        })
    })
}
