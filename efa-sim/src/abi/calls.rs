//! What the calls that post have in common. As in EFA, short calls are spelt out as `msg` forms.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::{id_of, items, status, with_device};
use crate::device::{Buffer, Filter, Post, Request, ensure};
use crate::memory::Span;
use crate::wire::Kind;

/// Reads the fields that `fi_msg`, `fi_msg_tagged` and `fi_msg_rma` share. It is as unsafe as
/// [`post_of`].
macro_rules! post_in {
    ($message:expr) => {{
        let it = $message;
        calls::post_of(it.msg_iov, it.desc, it.iov_count, it.addr, it.context)
    }};
}
pub(super) use post_in;

/// # Safety
///
/// These are being posted, so they are lent to the provider as libfabric's contract has it.
pub(super) unsafe fn post_of(
    ranges: *const libc::iovec,
    descriptors: *const *mut c_void,
    count: usize,
    slot: sys::fi_addr_t,
    context: *mut c_void,
) -> Post {
    // SAFETY: the caller's promise. The device touches a context only under `FI_CONTEXT2`.
    unsafe {
        let (ranges, descriptors) = (items(ranges, count), items(descriptors, count));
        let buffers = ranges.iter().enumerate().map(|(index, range)| Buffer {
            span: Span::new(range.iov_base.expose_provenance(), range.iov_len),
            descriptor: descriptors.get(index).map_or(0, |it| it.addr() as u64),
        });
        let context = Span::new(context.expose_provenance(), size_of::<sys::fi_context2>());
        Post {
            buffers: buffers.collect(),
            slot,
            context: Some(context),
        }
    }
}

/// # Safety
///
/// As for [`post_of`].
pub(super) unsafe fn single(
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    context: *mut c_void,
) -> Post {
    let range = libc::iovec {
        iov_base: start.cast_mut(),
        iov_len: len,
    };
    // SAFETY: the caller's promise.
    unsafe { post_of(&range, &descriptor, 1, slot, context) }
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
/// `endpoint` is open.
pub(super) unsafe fn transmit(endpoint: *mut sys::fid_ep, post: Post, request: Request) -> isize {
    // SAFETY: the caller's promise.
    let id = unsafe { id_of(endpoint) };
    status(|| with_device(|device| device.post(id, post, request, Instant::now()))) as isize
}

/// Likewise, for the calls that copy their bytes at once and report no success.
///
/// # Safety
///
/// As for [`transmit`] and [`post_of`].
pub(super) unsafe fn inject(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    slot: sys::fi_addr_t,
    mut request: Request,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let mut post = single(start, len, null_mut(), slot, null_mut());
        (post.context, request.inject) = (None, true);
        transmit(endpoint, post, request)
    }
}

/// # Safety
///
/// `endpoint` is open.
pub(super) unsafe fn receive(
    endpoint: *mut sys::fid_ep,
    post: Post,
    filter: Option<Filter>,
    flags: u64,
) -> isize {
    let known = u64::from(sys::FI_COMPLETION | sys::FI_MORE);
    // SAFETY: the caller's promise.
    let id = unsafe { id_of(endpoint) };
    status(|| {
        ensure(flags & !known == 0, sys::FI_ENOSYS)?;
        with_device(|device| device.post_receive(id, post, filter, Instant::now()))
    }) as isize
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
