//! What the calls that post have in common. As in EFA, short calls are spelt out as `msg` forms.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::slice;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::{INSTANT, id_of, items, status, with_device};
use crate::device::{Buffer, Device, Filter, Post, Request, Result};
use crate::instant::{HostBuffers, Operation};
use crate::memory::Span;
use crate::wire::Kind;

/// What every post has, as the client gave it.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    buffers: Buffers<'a>,
    slot: sys::fi_addr_t,
    /// `None` for the inject calls, which have no completion.
    context: Option<Pointer>,
}

/// Ranges, and their descriptors.
#[derive(Clone, Copy)]
enum Buffers<'a> {
    One(libc::iovec, Pointer),
    Listed(&'a [libc::iovec], &'a [Pointer]),
}

impl Buffers<'_> {
    #[inline(always)]
    fn lists(&self) -> (&[libc::iovec], &[Pointer]) {
        match self {
            Self::One(range, descriptor) => (slice::from_ref(range), slice::from_ref(descriptor)),
            Self::Listed(ranges, descriptors) => (ranges, descriptors),
        }
    }
}

impl Call<'_> {
    /// # Safety
    ///
    /// It is being posted, so its memory is lent to the provider as libfabric's contract has it.
    unsafe fn post(self) -> Post {
        let (ranges, descriptors) = self.buffers.lists();
        // SAFETY: the caller's promise. The device touches a context only under `FI_CONTEXT2`.
        let span = |start: Pointer, len| unsafe { Span::new(start.expose_provenance(), len) };
        let buffers = ranges.iter().enumerate().map(|(index, range)| Buffer {
            span: span(range.iov_base, range.iov_len),
            descriptor: descriptors.get(index).map_or(0, |it| it.addr() as u64),
        });
        Post {
            buffers: buffers.collect(),
            slot: self.slot,
            context: (self.context).map(|it| span(it, size_of::<sys::fi_context2>())),
        }
    }

    /// # Safety
    ///
    /// As for [`Self::post`].
    #[inline(always)]
    unsafe fn operation(self) -> Operation {
        Operation {
            // SAFETY: the caller's promise. Whoever asks for the instant path vouches for the rest.
            bytes: unsafe { HostBuffers::new(self.buffers.lists().0) },
            slot: self.slot,
            context: self.context.map(Pointer::expose_provenance),
        }
    }
}

/// Reads the fields that `fi_msg`, `fi_msg_tagged` and `fi_msg_rma` share. It is as unsafe as
/// [`listed`].
macro_rules! post_in {
    ($message:expr) => {{
        let it = $message;
        calls::listed(it.msg_iov, it.desc, it.iov_count, it.addr, it.context)
    }};
}
pub(super) use post_in;

/// # Safety
///
/// Each list is null, or has `count` items that outlive the result.
#[inline(always)]
pub(super) unsafe fn listed<'a>(
    ranges: *const libc::iovec,
    descriptors: *const Pointer,
    count: usize,
    slot: sys::fi_addr_t,
    context: Pointer,
) -> Call<'a> {
    Call {
        // SAFETY: the caller's promise.
        buffers: unsafe { Buffers::Listed(items(ranges, count), items(descriptors, count)) },
        slot,
        context: Some(context),
    }
}

#[inline(always)]
pub(super) fn single(
    start: Bytes,
    len: usize,
    descriptor: Pointer,
    slot: sys::fi_addr_t,
    context: Pointer,
) -> Call<'static> {
    let range = libc::iovec {
        iov_base: start.cast_mut(),
        iov_len: len,
    };
    Call {
        buffers: Buffers::One(range, descriptor),
        slot,
        context: Some(context),
    }
}

impl Request {
    pub(super) fn with_flags(self, flags: u64, data: u64) -> Self {
        let has = |flag: u32| flags & u64::from(flag) != 0;
        Self {
            immediate: (has(sys::FI_REMOTE_CQ_DATA) && self.kind != Kind::Read).then_some(data),
            inject: has(sys::FI_INJECT),
            more: has(sys::FI_MORE),
            awaits_delivery: has(sys::FI_DELIVERY_COMPLETE),
            ..self
        }
    }

    pub(super) fn with_data(self, data: u64) -> Self {
        Self {
            immediate: Some(data),
            ..self
        }
    }
}

/// Posts a send, a write or a read.
///
/// # Safety
///
/// `endpoint` is open, and `call` is as for [`Call::post`].
#[inline(always)]
pub(super) unsafe fn transmit(
    endpoint: *mut sys::fid_ep,
    call: Call<'_>,
    request: Request,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let id = id_of(endpoint);
        let Some(instant) = INSTANT.get() else {
            return simulate(move |it| it.post(id, call.post(), request, Instant::now()));
        };
        instant.transmit(id, call.operation(), request);
    }
    0
}

/// Posts on the simulated device. It is out of line, so that the instant path keeps its arguments
/// in registers.
#[inline(never)]
fn simulate(post: impl FnOnce(&mut Device) -> Result<()>) -> isize {
    status(|| with_device(post)) as isize
}

/// Posts an inject, which copies its bytes at once and reports no success.
///
/// # Safety
///
/// As for [`transmit`].
#[inline(always)]
pub(super) unsafe fn inject(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    slot: sys::fi_addr_t,
    mut request: Request,
) -> isize {
    let mut call = single(start, len, null_mut(), slot, null_mut());
    (call.context, request.inject) = (None, true);
    // SAFETY: the caller's promise.
    unsafe { transmit(endpoint, call, request) }
}

/// # Safety
///
/// As for [`transmit`].
#[inline(always)]
pub(super) unsafe fn receive(
    endpoint: *mut sys::fid_ep,
    call: Call<'_>,
    filter: Option<Filter>,
    flags: u64,
) -> isize {
    let known = u64::from(sys::FI_COMPLETION | sys::FI_MORE);
    if flags & !known != 0 {
        return status(|| Err(sys::FI_ENOSYS)) as isize;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let id = id_of(endpoint);
        let Some(instant) = INSTANT.get() else {
            return simulate(move |it| it.post_receive(id, call.post(), filter, Instant::now()));
        };
        instant.receive(id, call.operation(), filter);
    }
    0
}

/// Defines entries of a table of transfers. Each takes an endpoint, then the arguments listed.
macro_rules! entries {
    ($(fn $name:ident($endpoint:ident $(, $argument:ident: $type:ty)*) $body:block)*) => {$(
        unsafe extern "C" fn $name($endpoint: *mut sys::fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: invariants 1 and 2.
            unsafe { $body }
        }
    )*};
}
pub(super) use entries;

pub(super) type Bytes = *const c_void;
pub(super) type Pointer = *mut c_void;
