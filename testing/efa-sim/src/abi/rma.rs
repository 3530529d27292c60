//! `fi_ops_rma`.

use libfabric_sys::bindgen as sys;

use super::calls::{self, Bytes, Pointer, entries, post_in, single, transmit};
use super::{items, unsupported};
use crate::device::{Remote, Request};
use crate::rules::broken;
use crate::wire::Kind;

table!(TABLE: fi_ops_rma {
    read: read,
    readv: unsupported::of8,
    readmsg: read_message,
    write: write,
    writev: unsupported::of8,
    writemsg: write_message,
    inject: inject,
    writedata: write_data,
    injectdata: inject_data,
});

pub(super) fn table() -> *mut sys::fi_ops_rma {
    super::shared(&TABLE)
}

fn rma(kind: Kind, address: u64, key: u64) -> Request {
    Request {
        kind,
        remote: Remote { address, key },
        ..Request::default()
    }
}

/// # Safety
///
/// These are the arguments of `fi_readmsg` or `fi_writemsg`.
#[inline(always)]
unsafe fn transmit_message(
    ep: *mut sys::fid_ep,
    kind: Kind,
    message: &sys::fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: the caller's promise.
    unsafe {
        let [remote] = items(message.rma_iov, message.rma_iov_count) else {
            broken(2, "RMA takes exactly one remote range");
        };
        let request = rma(kind, remote.addr, remote.key).with_flags(flags, message.data);
        transmit(ep, post_in!(message), request)
    }
}

entries! {
    fn read(
        ep, start: Pointer, len: usize, desc: Pointer, slot: u64, address: u64, key: u64,
        context: Pointer
    ) {
        transmit(ep, single(start, len, desc, slot, context), rma(Kind::Read, address, key))
    }

    fn read_message(ep, message: *const sys::fi_msg_rma, flags: u64) {
        transmit_message(ep, Kind::Read, &*message, flags)
    }

    fn write(
        ep, start: Bytes, len: usize, desc: Pointer, slot: u64, address: u64, key: u64,
        context: Pointer
    ) {
        transmit(ep, single(start, len, desc, slot, context), rma(Kind::Write, address, key))
    }

    fn write_data(
        ep, start: Bytes, len: usize, desc: Pointer, data: u64, slot: u64, address: u64, key: u64,
        context: Pointer
    ) {
        let request = rma(Kind::Write, address, key).with_data(data);
        transmit(ep, single(start, len, desc, slot, context), request)
    }

    fn write_message(ep, message: *const sys::fi_msg_rma, flags: u64) {
        transmit_message(ep, Kind::Write, &*message, flags)
    }

    fn inject(ep, start: Bytes, len: usize, slot: u64, address: u64, key: u64) {
        calls::inject(ep, start, len, slot, rma(Kind::Write, address, key))
    }

    fn inject_data(ep, start: Bytes, len: usize, data: u64, slot: u64, address: u64, key: u64) {
        calls::inject(ep, start, len, slot, rma(Kind::Write, address, key).with_data(data))
    }
}
