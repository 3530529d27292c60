//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::ptr;

use libfabric_sys::bindgen as sys;

use super::{absent, close, device, fid, id_of, items, publish, status};
use crate::device::{Device, ensure};
use crate::memory::Span;

closed_by!(FID, close_region);
table!(TABLE: fi_ops_mr { reg: register, regv: register_vector, regattr: register_attributes });

pub(super) fn table() -> *mut sys::fi_ops_mr {
    super::shared(&TABLE)
}

unsafe extern "C" fn register(
    domain: *mut sys::fid,
    start: *const c_void,
    len: usize,
    access: u64,
    _offset: u64,
    _requested_key: u64,
    flags: u64,
    out: *mut *mut sys::fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: invariants 1 and 2. Registering memory lends it to the provider.
    status(|| unsafe {
        ensure(flags == 0, sys::FI_EBADFLAGS)?;
        let domain = id_of::<sys::fid_domain>(domain.cast());
        let span = Span::new(start.expose_provenance(), len);
        let registered = device().register(domain, span, access)?;
        let region = sys::fid_mr {
            fid: fid(sys::FI_CLASS_MR, context, &FID),
            mem_desc: ptr::without_provenance_mut(registered.descriptor as usize),
            key: registered.key,
        };
        publish(out, registered.id, region);
        Ok(())
    })
}

unsafe extern "C" fn register_vector(
    domain: *mut sys::fid,
    ranges: *const libc::iovec,
    count: usize,
    access: u64,
    _offset: u64,
    _requested_key: u64,
    flags: u64,
    out: *mut *mut sys::fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: invariant 1.
    unsafe {
        let [range] = items(ranges, count) else {
            return status(|| Err(sys::FI_EINVAL));
        };
        let (start, len) = (range.iov_base, range.iov_len);
        register(domain, start, len, access, 0, 0, flags, out, context)
    }
}

unsafe extern "C" fn register_attributes(
    domain: *mut sys::fid,
    attributes: *const sys::fi_mr_attr,
    flags: u64,
    out: *mut *mut sys::fid_mr,
) -> c_int {
    // SAFETY: invariant 1. Without `FI_MR_DMABUF`, the union holds ranges.
    unsafe {
        let sys::fi_mr_attr {
            iface,
            iov_count,
            access,
            context,
            ..
        } = *attributes;
        if iface != sys::fi_hmem_iface_FI_HMEM_SYSTEM || flags & sys::FI_MR_DMABUF != 0 {
            return status(|| Err(sys::FI_ENOSYS));
        }
        let ranges = (*attributes).__bindgen_anon_1.mr_iov;
        register_vector(domain, ranges, iov_count, access, 0, 0, flags, out, context)
    }
}

unsafe extern "C" fn close_region(region: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_mr>(region.cast(), Device::deregister) }
}
