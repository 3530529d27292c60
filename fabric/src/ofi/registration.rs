//! `fid_mr`.

use std::ptr;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::Access;

use super::domain::Domain;
use super::endpoint::{Descriptor, Endpoint};
use super::fid::Fid;
use crate::error::{RailError, Result, check};

const CALL: &str = "fi_mr_regattr";
const LOCAL_ACCESS: u32 = sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE;

/// `fi_mr_attr` grows between releases, and some providers copy it at the size that they know.
#[repr(C)]
#[derive(Default)]
struct PaddedAttributes(sys::fi_mr_attr, [u64; 8]);

/// Registered memory.
#[derive(Debug)]
pub(crate) struct Registration {
    fid: Fid<sys::fid_mr>,
    _domain: Arc<Domain>,
}

impl Registration {
    /// Registers `memory`. The provider ignores `key` if it chooses its own.
    ///
    /// # Safety
    ///
    /// As for [`Domain::register`](multirail_core::rail::Domain::register).
    pub(crate) unsafe fn new(
        domain: &Arc<Domain>,
        memory: &Memory,
        access: Access,
        key: u64,
    ) -> Result<Self> {
        let mut padded = PaddedAttributes::default();
        let attributes = &mut padded.0;
        attributes.iov_count = 1;
        attributes.access = match access {
            Access::Local => LOCAL_ACCESS.into(),
            Access::Remote => (LOCAL_ACCESS | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE).into(),
            _ => return Err(RailError::new(CALL, libc::ENOSYS, "unknown kind of access")),
        };
        attributes.requested_key = key;
        match memory.kind {
            MemoryKind::Host => attributes.iface = sys::fi_hmem_iface_FI_HMEM_SYSTEM,
            MemoryKind::Cuda(ordinal) => {
                attributes.iface = sys::fi_hmem_iface_FI_HMEM_CUDA;
                attributes.device.cuda = ordinal.cast_signed();
            }
            _ => return Err(RailError::new(CALL, libc::ENOSYS, "unknown kind of memory")),
        }

        let range = libc::iovec {
            iov_base: ptr::with_exposed_provenance_mut(memory.start),
            iov_len: memory.len,
        };
        let dmabuf = memory.dmabuf.map(|dmabuf| sys::fi_mr_dmabuf {
            fd: dmabuf.fd,
            offset: dmabuf.offset,
            len: memory.len,
            // The region starts at `base_addr + offset`.
            base_addr: range.iov_base.wrapping_byte_sub(dmabuf.offset as usize),
        });
        let flags = if let Some(dmabuf) = &dmabuf {
            attributes.__bindgen_anon_1.dmabuf = dmabuf;
            sys::FI_MR_DMABUF
        } else {
            attributes.__bindgen_anon_1.mr_iov = &raw const range;
            0
        };
        let (parent, attributes) = (domain.fid.as_ptr(), (&raw const padded).cast());
        // SAFETY: the attributes and what they point to outlive the call, which stores a new
        // region. The caller vouches for the memory.
        let fid = unsafe {
            Fid::open(CALL, |out| {
                sys::fi_mr_regattr(parent, attributes, flags, out)
            })
        }?;
        let _domain = Arc::clone(domain);
        Ok(Self { fid, _domain })
    }

    /// Makes the registration usable under `FI_MR_ENDPOINT`.
    ///
    /// # Safety
    ///
    /// The registration is dropped before `endpoint`, even if this fails.
    pub(crate) unsafe fn bind(&self, endpoint: &Endpoint) -> Result<()> {
        let region = self.fid.as_ptr();
        // SAFETY: both are open, and the caller closes them in the right order.
        let status = unsafe { sys::fi_mr_bind(region, endpoint.fid.as_fid(), 0) };
        check("fi_mr_bind", status)?;
        // SAFETY: it is open.
        check("fi_mr_enable", unsafe { sys::fi_mr_enable(region) })
    }

    /// The descriptor that posts use, and the key that peers use. Under `FI_MR_ENDPOINT`, the
    /// registration has neither until it is bound.
    pub(crate) fn handles(&self) -> (Descriptor, u64) {
        let region = self.fid.as_ptr();
        // SAFETY: the registration is open.
        unsafe { (Descriptor(sys::fi_mr_desc(region)), sys::fi_mr_key(region)) }
    }
}
