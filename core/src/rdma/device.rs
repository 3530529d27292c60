//! What the engines on one group of NICs share.

use alloc::vec::Vec;

use crate::base::{Error, MAX_CONNECTIONS, ProtocolId};
use crate::idpool::IdPool;
use crate::mr::Domains;
use crate::options::Options;
use crate::platform::Platform;
use crate::rail::{Domain, MAX_RAILS};
use crate::sync::Arc;

/// NICs that work as one, with the registrations and connection ids of all engines on them.
///
/// Clones are the same device.
#[derive(Clone, derive_more::Debug)]
#[debug("Device({} rails)", domains.all().len())]
pub struct Device<P: Platform> {
    pub(super) platform: P,
    pub(super) options: Options,
    pub(super) protocol_id: ProtocolId,
    pub(super) connection_indices: Arc<IdPool>,
    pub(super) domains: Arc<Domains<P>>,
}

impl<P: Platform> Device<P> {
    /// A device with a rail through each of `domains`, of which there are 1 to [`MAX_RAILS`].
    pub fn new(platform: P, domains: Vec<P::Domain>, options: Options) -> Result<Self, Error> {
        if !(1..=MAX_RAILS).contains(&domains.len()) {
            return Err(Error::Unsupported("a device has 1 to 4 rails"));
        }
        Ok(Self {
            protocol_id: ProtocolId::new(options.protocol, domains[0].fabric())
                .taking_receives(domains[0].immediates_take_receives()),
            connection_indices: Arc::new(IdPool::new(MAX_CONNECTIONS)),
            domains: Arc::new(Domains::new(domains, platform.page_size(), &options)),
            platform,
            options,
        })
    }
}
