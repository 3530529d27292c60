//! `fi_ops_msg`.

use libfabric_sys::bindgen as sys;

use super::calls::{self, Bytes, Pointer, entries, post_in, single, transmit};
use super::unsupported;
use crate::device::Request;

table!(TABLE: fi_ops_msg {
    recv: receive,
    recvv: unsupported::of6,
    recvmsg: receive_message,
    send: send,
    sendv: unsupported::of6,
    sendmsg: send_message,
    inject: inject,
    senddata: send_data,
    injectdata: inject_data,
});

pub(super) fn table() -> *mut sys::fi_ops_msg {
    super::shared(&TABLE)
}

entries! {
    fn receive(ep, start: Pointer, len: usize, desc: Pointer, slot: u64, context: Pointer) {
        calls::receive(ep, single(start, len, desc, slot, context), None, 0)
    }

    fn receive_message(ep, message: *const sys::fi_msg, flags: u64) {
        calls::receive(ep, post_in!(*message), None, flags)
    }

    fn send(ep, start: Bytes, len: usize, desc: Pointer, slot: u64, context: Pointer) {
        transmit(ep, single(start, len, desc, slot, context), Request::default())
    }

    fn send_data(
        ep, start: Bytes, len: usize, desc: Pointer, data: u64, slot: u64, context: Pointer
    ) {
        transmit(ep, single(start, len, desc, slot, context), Request::default().with_data(data))
    }

    fn send_message(ep, message: *const sys::fi_msg, flags: u64) {
        transmit(ep, post_in!(*message), Request::default().with_flags(flags, (*message).data))
    }

    fn inject(ep, start: Bytes, len: usize, slot: u64) {
        calls::inject(ep, start, len, slot, Request::default())
    }

    fn inject_data(ep, start: Bytes, len: usize, data: u64, slot: u64) {
        calls::inject(ep, start, len, slot, Request::default().with_data(data))
    }
}
