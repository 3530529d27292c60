//! `fi_ops_msg`. As in EFA, the short calls are spelt out as their `msg` forms.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::{absent, device, id_of, items, network, shared, status};
use crate::device::{Buffer, Remote, Request};
use crate::memory::Span;
use crate::wire::Kind;

pub(super) const WITH_DATA: u64 = sys::FI_REMOTE_CQ_DATA as u64;
const INJECT: u64 = sys::FI_INJECT as u64;

table!(TABLE: fi_ops_msg {
    recv: receive,
    recvv: absent::of6,
    recvmsg: receive_message,
    send: send,
    sendv: absent::of6,
    sendmsg: send_message,
    inject: inject,
    senddata: send_data,
    injectdata: absent::of5,
});

pub(super) fn table() -> *mut sys::fi_ops_msg {
    shared(&TABLE)
}

/// The arguments of a call that takes one buffer.
pub(super) struct Short {
    range: libc::iovec,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    context: *mut c_void,
}

impl Short {
    pub(super) fn new(
        start: *const c_void,
        len: usize,
        descriptor: *mut c_void,
        slot: sys::fi_addr_t,
        context: *mut c_void,
    ) -> Self {
        let range = libc::iovec {
            iov_base: start.cast_mut(),
            iov_len: len,
        };
        Self {
            range,
            descriptor,
            slot,
            context,
        }
    }

    /// The result points into `self`.
    pub(super) fn message(&mut self, data: u64) -> sys::fi_msg {
        sys::fi_msg {
            msg_iov: &raw const self.range,
            desc: &raw mut self.descriptor,
            iov_count: 1,
            addr: self.slot,
            context: self.context,
            data,
        }
    }
}

/// # Safety
///
/// `message` is being posted, as libfabric's contract has it.
unsafe fn buffers_and_context(message: &sys::fi_msg) -> (Vec<Buffer>, Option<Span>) {
    let (count, context) = (message.iov_count, message.context.expose_provenance());
    // SAFETY: the caller's promise. Under `FI_CONTEXT2`, a context is lent to the provider.
    let (ranges, descriptors, context) = unsafe {
        let context = (context != 0).then(|| Span::new(context, size_of::<sys::fi_context2>()));
        (
            items(message.msg_iov, count),
            items(message.desc, count),
            context,
        )
    };
    let buffers = ranges.iter().enumerate().map(|(index, range)| Buffer {
        // SAFETY: the caller's promise.
        span: unsafe { Span::new(range.iov_base.expose_provenance(), range.iov_len) },
        descriptor: descriptors.get(index).map_or(0, |it| it.addr() as u64),
    });
    (buffers.collect(), context)
}

/// Posts a send, a write or a read.
///
/// # Safety
///
/// As for [`buffers_and_context`], and `endpoint` is open.
pub(super) unsafe fn transmit(
    endpoint: *mut sys::fid_ep,
    kind: Kind,
    message: &sys::fi_msg,
    remote: Remote,
    flags: u64,
) -> isize {
    // SAFETY: the caller's promise.
    let (endpoint, (buffers, context)) = unsafe { (id_of(endpoint), buffers_and_context(message)) };
    let request = Request {
        kind,
        inject: flags & INJECT != 0,
        buffers,
        slot: message.addr,
        remote,
        immediate: (flags & WITH_DATA != 0 && kind != Kind::Read).then_some(message.data),
        context,
        more: flags & u64::from(sys::FI_MORE) != 0,
    };
    let outcome = device().post(endpoint, request, Instant::now());
    network().ring();
    status(|| outcome) as isize
}

unsafe extern "C" fn receive_message(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg,
    _flags: u64,
) -> isize {
    // SAFETY: invariants 1 and 2.
    let (endpoint, (buffers, context)) =
        unsafe { (id_of(endpoint), buffers_and_context(&*message)) };
    status(|| device().post_receive(endpoint, &buffers, context)) as isize
}

unsafe extern "C" fn receive(
    endpoint: *mut sys::fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let mut call = Short::new(start, len, descriptor, slot, context);
    // SAFETY: invariant 1.
    unsafe { receive_message(endpoint, &call.message(0), 0) }
}

unsafe extern "C" fn send_message(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg,
    flags: u64,
) -> isize {
    // SAFETY: invariant 1.
    unsafe { transmit(endpoint, Kind::Send, &*message, Remote::default(), flags) }
}

unsafe extern "C" fn send(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let mut call = Short::new(start, len, descriptor, slot, context);
    // SAFETY: invariant 1.
    unsafe { send_message(endpoint, &call.message(0), 0) }
}

unsafe extern "C" fn send_data(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    data: u64,
    slot: sys::fi_addr_t,
    context: *mut c_void,
) -> isize {
    let mut call = Short::new(start, len, descriptor, slot, context);
    // SAFETY: invariant 1.
    unsafe { send_message(endpoint, &call.message(data), WITH_DATA) }
}

unsafe extern "C" fn inject(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    slot: sys::fi_addr_t,
) -> isize {
    let mut call = Short::new(start, len, null_mut(), slot, null_mut());
    // SAFETY: invariant 1.
    unsafe { send_message(endpoint, &call.message(0), INJECT) }
}
