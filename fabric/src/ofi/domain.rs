//! `fid_fabric` and `fid_domain`.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;

use super::fid::Fid;
use super::info::Info;
use crate::error::Result;

/// An open NIC.
#[derive(Debug)]
pub(crate) struct Domain {
    pub(super) fid: Fid<sys::fid_domain>,
    pub(super) fabric: Fid<sys::fid_fabric>,
    pub(super) info: Info,
}

impl Domain {
    /// Opens the NIC with a `threading` model that [invariant 3](super#invariants) meets.
    pub(crate) fn open(info: &Info, threading: sys::fi_threading) -> Result<Arc<Self>> {
        let info = info.try_clone()?;
        let entry = info.as_ptr();
        // SAFETY: the copy is ours alone, and has its attributes.
        unsafe { (*(*entry).domain_attr).threading = threading };
        // SAFETY: the attributes came from `fi_getinfo`.
        let open = |out| unsafe { sys::fi_fabric((*entry).fabric_attr, out, null_mut()) };
        // SAFETY: that call stores a new fabric.
        let fabric = unsafe { Fid::open("fi_fabric", open) }?;
        // SAFETY: the fabric was opened from this same entry.
        let open = |out| unsafe { sys::fi_domain(fabric.as_ptr(), entry, out, null_mut()) };
        // SAFETY: that call stores a new domain.
        let fid = unsafe { Fid::open("fi_domain", open) }?;
        Ok(Arc::new(Self { fid, fabric, info }))
    }
}
