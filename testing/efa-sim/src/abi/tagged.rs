//! `fi_ops_tagged`.

use libfabric_sys::bindgen as sys;

use super::calls::{self, Bytes, Pointer, entries, post_in, single, transmit};
use super::unsupported;
use crate::device::{Filter, Request};

table!(TABLE: fi_ops_tagged {
    recv: receive,
    recvv: unsupported::of8,
    recvmsg: receive_message,
    send: send,
    sendv: unsupported::of7,
    sendmsg: send_message,
    inject: inject,
    senddata: send_data,
    injectdata: inject_data,
});

pub(super) fn table() -> *mut sys::fi_ops_tagged {
    super::shared(&TABLE)
}

fn tagged(tag: u64) -> Request {
    Request {
        tag: Some(tag),
        ..Request::default()
    }
}

entries! {
    fn receive(
        ep, start: Pointer, len: usize, desc: Pointer, slot: u64, tag: u64, ignore: u64,
        context: Pointer
    ) {
        calls::receive(ep, single(start, len, desc, slot, context), Some(Filter { tag, ignore }), 0)
    }

    fn receive_message(ep, message: *const sys::fi_msg_tagged, flags: u64) {
        let sys::fi_msg_tagged { tag, ignore, .. } = *message;
        calls::receive(ep, post_in!(*message), Some(Filter { tag, ignore }), flags)
    }

    fn send(ep, start: Bytes, len: usize, desc: Pointer, slot: u64, tag: u64, context: Pointer) {
        transmit(ep, single(start, len, desc, slot, context), tagged(tag))
    }

    fn send_data(
        ep, start: Bytes, len: usize, desc: Pointer, data: u64, slot: u64, tag: u64,
        context: Pointer
    ) {
        transmit(ep, single(start, len, desc, slot, context), tagged(tag).with_data(data))
    }

    fn send_message(ep, message: *const sys::fi_msg_tagged, flags: u64) {
        let sys::fi_msg_tagged { tag, data, .. } = *message;
        transmit(ep, post_in!(*message), tagged(tag).with_flags(flags, data))
    }

    fn inject(ep, start: Bytes, len: usize, slot: u64, tag: u64) {
        calls::inject(ep, start, len, slot, tagged(tag))
    }

    fn inject_data(ep, start: Bytes, len: usize, data: u64, slot: u64, tag: u64) {
        calls::inject(ep, start, len, slot, tagged(tag).with_data(data))
    }
}
