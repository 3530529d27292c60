//! `fid_fabric` and `fid_domain`.

use std::ptr;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

use super::{Fid, Info};

/// A provider's network.
#[derive(Debug)]
pub(super) struct Fabric {
    pub(super) fid: Fid<sys::fid_fabric>,
}

impl Fabric {
    fn open(info: &Info) -> Result<Self, RailError> {
        // SAFETY: the attributes came from `fi_getinfo`.
        let fid = unsafe {
            Fid::open("fi_fabric", |fabric| {
                sys::fi_fabric((*info.as_ptr()).fabric_attr, fabric, ptr::null_mut())
            })
        }?;
        Ok(Self { fid })
    }
}

/// An open NIC.
#[derive(Debug)]
pub(crate) struct Domain {
    pub(super) fid: Fid<sys::fid_domain>,
    pub(super) fabric: Arc<Fabric>,
    pub(super) info: Info,
}

impl Domain {
    pub(crate) fn open(info: &Info) -> Result<Arc<Self>, RailError> {
        let info = info.try_clone()?;
        let fabric = Arc::new(Fabric::open(&info)?);
        // SAFETY: the fabric was opened from this same entry.
        let fid = unsafe {
            Fid::open("fi_domain", |domain| {
                sys::fi_domain(fabric.fid.as_ptr(), info.as_ptr(), domain, ptr::null_mut())
            })
        }?;
        Ok(Arc::new(Self { fid, fabric, info }))
    }
}
