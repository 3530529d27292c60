//! What the engines on one group of NICs share.

use alloc::vec::Vec;
use core::fmt;

use super::memory::Regions;
use super::{Engine, Error, MAX_CONNECTIONS, Options, ProtocolId};
use crate::idpool::IdPool;
use crate::mr_cache::MrCache;
use crate::platform::Platform;
use crate::rail::{Domain, MAX_RAILS};
use crate::sync::Arc;

pub(super) struct Common<P: Platform> {
    pub(super) platform: P,
    pub(super) options: Options,
    pub(super) terms: ProtocolId,
    pub(super) cache: MrCache<Regions<P>>,
    pub(super) ids: IdPool,
    pub(super) domains: Vec<P::Domain>,
}

/// NICs that work as one, with the registrations and connection ids of all engines on them.
pub struct Device<P: Platform>(Arc<Common<P>>);

impl<P: Platform> Device<P> {
    /// A device with a rail through each of `domains`, of which there are 1 to [`MAX_RAILS`].
    pub fn new(platform: P, domains: Vec<P::Domain>, options: Options) -> Result<Self, Error> {
        if !(1..=MAX_RAILS).contains(&domains.len()) {
            return Err(Error::Unsupported("a device has 1 to 4 rails"));
        }
        let cache = if options.cache_registrations {
            MrCache::new(platform.page_size())
        } else {
            MrCache::disabled(platform.page_size())
        };
        let ids = IdPool::new(MAX_CONNECTIONS);
        Ok(Self(Arc::new(Common {
            platform,
            options,
            terms: ProtocolId::new(options.protocol, domains[0].fabric())
                .taking_receives(domains[0].immediates_take_receives()),
            cache,
            ids,
            domains,
        })))
    }

    /// Opens an engine, with endpoints of its own on every rail.
    pub fn open_engine(&self) -> Result<Engine<P>, Error> {
        Engine::open(Arc::clone(&self.0))
    }
}

impl<P: Platform> fmt::Debug for Device<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("rails", &self.0.domains.len())
            .finish_non_exhaustive()
    }
}
