//! `fid_av`.
//!
//! Providers read an address without being told its length, so they are only ever shown a copy that
//! is padded with zeros beyond the longest.

use std::ptr;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, RailError};

use super::{Domain, Fid};
use crate::error::{check, refusal};

/// How many slots a table by slot has room for. They count up from 0.
pub(crate) const SLOTS: usize = 1 << 20;

/// An address's place in an address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Slot(pub(super) sys::fi_addr_t);

impl Slot {
    #[cfg(test)]
    pub(crate) fn numbered(number: u64) -> Self {
        Self(number)
    }

    /// `FI_ADDR_UNSPEC`, and also `FI_ADDR_NOTAVAIL`.
    pub(crate) const NONE: Self = Self(u64::MAX);

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Room for a `sockaddr_storage`, with its alignment.
#[repr(C, align(8))]
struct Padded([u8; 128]);

/// The addresses that some endpoints can reach.
#[derive(Debug)]
pub(crate) struct AddressVector {
    pub(super) fid: Fid<sys::fid_av>,
    _domain: Arc<Domain>,
}

impl AddressVector {
    pub(crate) fn open(domain: &Arc<Domain>) -> Result<Arc<Self>, RailError> {
        let mut attributes = sys::fi_av_attr::default();
        // SAFETY: the domain is open, and zeroed attributes leave every choice to the provider.
        let fid = unsafe {
            Fid::open("fi_av_open", |vector| {
                sys::fi_av_open(
                    domain.fid.as_ptr(),
                    &raw mut attributes,
                    vector,
                    ptr::null_mut(),
                )
            })
        }?;
        let _domain = Arc::clone(domain);
        Ok(Arc::new(Self { fid, _domain }))
    }

    /// Inserts `address`. Providers differ on whether a repeat is counted.
    ///
    /// # Safety
    ///
    /// The first endpoint bound to this vector is still open: old EFA providers reach through it.
    pub(crate) unsafe fn insert(&self, address: &Address) -> Result<Slot, RailError> {
        let mut padded = Padded([0; 128]);
        padded.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let mut slot = Slot::NONE;
        let (vector, name) = (self.fid.as_ptr(), (&raw const padded).cast());
        // SAFETY: there is one padded address, and room for one result.
        let inserted =
            unsafe { sys::fi_av_insert(vector, name, 1, &raw mut slot.0, 0, ptr::null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 || slot == Slot::NONE {
            let reason = "the provider refused the peer's address";
            return Err(refusal("fi_av_insert", sys::FI_EADDRNOTAVAIL, reason));
        }
        Ok(slot)
    }

    /// Frees `slot` for another address.
    ///
    /// # Safety
    ///
    /// As for [`insert`](Self::insert). Also, `slot` is taken and no operation uses it, now or later.
    pub(crate) unsafe fn remove(&self, mut slot: Slot) -> Result<(), RailError> {
        // SAFETY: the caller's promise.
        let status = unsafe { sys::fi_av_remove(self.fid.as_ptr(), &raw mut slot.0, 1, 0) };
        check("fi_av_remove", status)
    }
}
