//! `fi_ops_rma`.

use std::ffi::c_void;

use libfabric_sys::bindgen as sys;

use super::messages::{Short, WITH_DATA, transmit};
use super::{absent, items, shared};
use crate::device::Remote;
use crate::rules::broken;
use crate::wire::Kind;

table!(TABLE: fi_ops_rma {
    read: read,
    readv: absent::of8,
    readmsg: long::<true>,
    write: write,
    writev: absent::of8,
    writemsg: long::<false>,
    inject: absent::of6,
    writedata: write_data,
    injectdata: absent::of7,
});

pub(super) fn table() -> *mut sys::fi_ops_rma {
    shared(&TABLE)
}

const fn kind(is_read: bool) -> Kind {
    if is_read { Kind::Read } else { Kind::Write }
}

/// `fi_readmsg` or `fi_writemsg`.
unsafe extern "C" fn long<const IS_READ: bool>(
    endpoint: *mut sys::fid_ep,
    message: *const sys::fi_msg_rma,
    flags: u64,
) -> isize {
    // SAFETY: invariant 1.
    unsafe {
        let message = &*message;
        let [
            sys::fi_rma_iov {
                addr: address, key, ..
            },
        ] = *items(message.rma_iov, message.rma_iov_count)
        else {
            broken(2, "RMA takes exactly one remote range");
        };
        let local = sys::fi_msg {
            msg_iov: message.msg_iov,
            desc: message.desc,
            iov_count: message.iov_count,
            addr: message.addr,
            context: message.context,
            data: message.data,
        };
        transmit(
            endpoint,
            kind(IS_READ),
            &local,
            Remote { address, key },
            flags,
        )
    }
}

unsafe extern "C" fn read(
    endpoint: *mut sys::fid_ep,
    start: *mut c_void,
    len: usize,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    let (mut call, source) = (
        Short::new(start, len, descriptor, slot, context),
        Remote { address, key },
    );
    // SAFETY: invariant 1.
    unsafe { transmit(endpoint, Kind::Read, &call.message(0), source, 0) }
}

unsafe extern "C" fn write(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    slot: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    let mut call = Short::new(start, len, descriptor, slot, context);
    // SAFETY: invariant 1.
    unsafe {
        transmit(
            endpoint,
            Kind::Write,
            &call.message(0),
            Remote { address, key },
            0,
        )
    }
}

unsafe extern "C" fn write_data(
    endpoint: *mut sys::fid_ep,
    start: *const c_void,
    len: usize,
    descriptor: *mut c_void,
    data: u64,
    slot: sys::fi_addr_t,
    address: u64,
    key: u64,
    context: *mut c_void,
) -> isize {
    let mut call = Short::new(start, len, descriptor, slot, context);
    let target = Remote { address, key };
    // SAFETY: invariant 1.
    unsafe {
        transmit(
            endpoint,
            Kind::Write,
            &call.message(data),
            target,
            WITH_DATA,
        )
    }
}
