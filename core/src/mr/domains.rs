//! Registers a range on every NIC of a device, or finds it in the device's MR cache.
#![allow(unsafe_code)]

use alloc::vec::Vec;

use arrayvec::ArrayVec;

use crate::base::{Error, Result, rarely};
use crate::memory::Memory;
use crate::mr_cache::{AcquireError, Lease, MrCache};
use crate::options::Options;
use crate::platform::{Platform, RegionOf};
use crate::rail::{Access, Domain, MAX_RAILS};

/// One range, registered on every rail of a device.
pub(crate) type Regions<P> = ArrayVec<RegionOf<P>, MAX_RAILS>;

/// A device's NICs, by rail.
pub(crate) struct Domains<P: Platform> {
    /// Declared first, so that its regions close before their domains.
    cache: MrCache<Regions<P>>,
    user_access: Access,
    domains: Vec<P::Domain>,
}

impl<P: Platform> Domains<P> {
    pub(crate) fn new(domains: Vec<P::Domain>, page_size: usize, options: &Options) -> Self {
        Self {
            cache: match options.cache_registrations {
                true => MrCache::new(page_size),
                false => MrCache::disabled(page_size),
            },
            // Only writes, reads and flushes reach memory by its key.
            user_access: match options.protocol.uses_rma() || options.flush_by_read {
                true => Access::Remote,
                false => Access::Local,
            },
            domains,
        }
    }

    pub(crate) fn all(&self) -> &[P::Domain] {
        &self.domains
    }

    /// Registers `memory` on all rails, or on none.
    ///
    /// # Safety
    ///
    /// As for [`Domain::register`].
    #[inline(never)]
    pub(super) unsafe fn register(&self, memory: &Memory, access: Access) -> Result<Regions<P>> {
        let register = |(rail, domain): (usize, &P::Domain)| {
            // SAFETY: the caller's contract.
            unsafe { domain.register(memory, access) }.map_err(Error::on_rail(rail))
        };
        self.domains.iter().enumerate().map(register).collect()
    }

    /// Returns regions that cover the user's `memory`, and whether the cache had them.
    ///
    /// # Safety
    ///
    /// The memory stays mapped for as long as the lease lives.
    #[inline(always)]
    pub(super) unsafe fn lease(&self, memory: &Memory) -> Result<(Lease<Regions<P>>, bool)> {
        let mut is_hit = true;
        let lease = self.cache.acquire(memory, |pages| {
            is_hit = false;
            // SAFETY: the pages that hold mapped memory are mapped.
            unsafe { self.register(pages, self.user_access) }
        });
        let Memory { start, len, .. } = *memory;
        let lease = lease.map_err(|error| match rarely(error) {
            AcquireError::Register(error) => error,
            AcquireError::OutOfMemory => Error::OutOfMemory,
            _ => Error::BadRange { start, len },
        })?;
        Ok((lease, is_hit))
    }
}
