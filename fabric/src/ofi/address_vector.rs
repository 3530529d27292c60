//! `fid_av`.
//!
//! Providers read an address without being told its length, so they are only ever shown a copy that
//! is padded with zeros beyond the longest.

use std::ptr::null_mut;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::Address;

use super::domain::Domain;
use super::fid::Fid;
use crate::error::{RailError, Result, check};

/// An `fi_addr_t`: an address's index in an address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FiAddr(pub(crate) sys::fi_addr_t);

impl FiAddr {
    /// `FI_ADDR_UNSPEC`, and also `FI_ADDR_NOTAVAIL`.
    pub(crate) const NONE: Self = Self(u64::MAX);
    /// The length of a table that is indexed by these. They count up from 0.
    pub(crate) const TABLE_LEN: usize = 1 << 20;

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Room for a `sockaddr_storage`, with its alignment.
#[repr(C, align(8))]
struct Padded([u8; 128]);

/// The addresses that some endpoints can reach.
#[derive(Debug)]
pub(crate) struct AddressVector(pub(super) Fid<sys::fid_av>);

impl AddressVector {
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        let (domain, mut attributes) = (domain.fid.as_ptr(), sys::fi_av_attr::default());
        // SAFETY: the domain is open, and zeroed attributes leave every choice to the provider.
        let open = |out| unsafe { sys::fi_av_open(domain, &raw mut attributes, out, null_mut()) };
        // SAFETY: that call stores a new address vector.
        unsafe { Fid::open("fi_av_open", open) }.map(Self)
    }

    /// Inserts `address`. Providers differ on whether a repeat is counted.
    ///
    /// # Safety
    ///
    /// The first endpoint bound to this vector is still open: some providers reach through it.
    pub(crate) unsafe fn insert(&self, address: &Address) -> Result<FiAddr> {
        let mut padded = Padded([0; 128]);
        padded.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let mut addr = FiAddr::NONE;
        let (vector, name) = (self.0.as_ptr(), (&raw const padded).cast());
        // SAFETY: there is one padded address, and room for one result.
        let inserted =
            unsafe { sys::fi_av_insert(vector, name, 1, &raw mut addr.0, 0, null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 || addr == FiAddr::NONE {
            let reason = "the provider refused the peer's address";
            return Err(RailError::new("fi_av_insert", libc::EADDRNOTAVAIL, reason));
        }
        Ok(addr)
    }

    /// Frees `addr` for another address.
    ///
    /// # Safety
    ///
    /// As for [`insert`](Self::insert). Also, `addr` was inserted, and no operation uses it, now or later.
    pub(crate) unsafe fn remove(&self, mut addr: FiAddr) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { sys::fi_av_remove(self.0.as_ptr(), &raw mut addr.0, 1, 0) };
        check("fi_av_remove", status)
    }
}
