//! `fid_mr`.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;

use libfabric_sys::bindgen as sys;

use super::{close, device, fid, id_of, publish, status, unsupported};
use crate::device::{Device, Registration, Result, ensure};
use crate::gpu::Export;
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
    let range = libc::iovec {
        iov_base: start.cast_mut(),
        iov_len: len,
    };
    // SAFETY: invariant 1.
    unsafe { register_vector(domain, &range, 1, access, 0, 0, flags, out, context) }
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
    let mut attributes = sys::fi_mr_attr {
        iov_count: count,
        access,
        context,
        ..Default::default()
    };
    attributes.__bindgen_anon_1.mr_iov = ranges;
    // SAFETY: invariant 1.
    unsafe { register_attributes(domain, &attributes, flags, out) }
}

unsafe extern "C" fn register_attributes(
    domain: *mut sys::fid,
    attributes: *const sys::fi_mr_attr,
    flags: u64,
    out: *mut *mut sys::fid_mr,
) -> c_int {
    // SAFETY: invariants 1 and 2.
    status(|| unsafe {
        let domain = id_of::<sys::fid_domain>(domain.cast());
        let registered = device().register(domain, registration(attributes, flags)?)?;
        let region = sys::fid_mr {
            fid: fid(sys::FI_CLASS_MR, (*attributes).context, &FID),
            mem_desc: ptr::without_provenance_mut(registered.descriptor as usize),
            key: registered.key,
        };
        publish(out, registered.id, region);
        Ok(())
    })
}

/// # Safety
///
/// These are the arguments of `fi_mr_regattr`.
unsafe fn registration(attributes: *const sys::fi_mr_attr, flags: u64) -> Result<Registration> {
    let known = sys::FI_MR_DMABUF | sys::FI_HMEM_DEVICE_ONLY;
    ensure(flags & !known == 0, sys::FI_EBADFLAGS)?;
    // SAFETY: the caller's promise. `iface` and `flags` say what the unions hold, and registering
    // memory lends it to the provider. A descriptor that is not open only fails to be read.
    unsafe {
        let gpu = match (*attributes).iface {
            sys::fi_hmem_iface_FI_HMEM_SYSTEM => None,
            sys::fi_hmem_iface_FI_HMEM_CUDA => Some((*attributes).device.cuda as usize),
            _ => return Err(sys::FI_ENOSYS),
        };
        let memory = (*attributes).__bindgen_anon_1;
        ensure(
            (*attributes).iov_count == 1 && !memory.mr_iov.is_null(),
            sys::FI_EINVAL,
        )?;
        let (start, len, dmabuf) = if flags & sys::FI_MR_DMABUF == 0 {
            ((*memory.mr_iov).iov_base, (*memory.mr_iov).iov_len, None)
        } else {
            let dmabuf = *memory.dmabuf;
            let descriptor = (dmabuf.fd >= 0).then(|| BorrowedFd::borrow_raw(dmabuf.fd));
            let export = descriptor.and_then(|it| Export::behind(it, dmabuf.base_addr.addr()));
            let export = export.ok_or(sys::FI_EBADF)?;
            let offset = dmabuf.offset as usize;
            let start = dmabuf.base_addr.wrapping_byte_add(offset);
            (start, dmabuf.len, Some((export, offset)))
        };
        Ok(Registration {
            span: Span::new(start.expose_provenance(), len),
            access: (*attributes).access,
            gpu,
            dmabuf,
        })
    }
}

unsafe extern "C" fn close_region(region: *mut sys::fid) -> c_int {
    // SAFETY: invariant 2.
    unsafe { close::<sys::fid_mr>(region.cast(), Device::deregister) }
}
