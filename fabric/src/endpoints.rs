//! Opening a rail's endpoints, under names that late traffic cannot be meant for.

use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, RailError};

use crate::domain::Domain;
use crate::error::refusal;
use crate::nic::Nic;
use crate::ofi::{self, AddressVector, Class, CompletionQueue, Endpoint, EventQueue};
use crate::retired::Retired;

/// The error of any call on a closed rail.
pub(crate) const fn closed(call: &'static str) -> RailError {
    refusal(call, sys::FI_EOPBADSTATE, "the rail is closed")
}

/// An endpoint whose name is retired with it.
#[derive(Debug)]
pub(crate) struct Named {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) name: Address,
    retired: &'static Retired,
}

impl Drop for Named {
    fn drop(&mut self) {
        self.retired.push(self.name);
    }
}

/// What the endpoints of one rail are bound to.
#[derive(Debug)]
pub(crate) struct Bindings {
    pub(crate) completions: Arc<CompletionQueue>,
    pub(crate) events: Arc<EventQueue>,
    pub(crate) addresses: Arc<AddressVector>,
    domain: Arc<ofi::Domain>,
    nic: Nic,
}

impl Bindings {
    pub(crate) fn open(domain: &Domain) -> Result<Self, RailError> {
        Ok(Self {
            completions: CompletionQueue::open(&domain.raw, domain.queue_depth)?,
            events: EventQueue::open(&domain.raw)?,
            addresses: AddressVector::open(&domain.raw)?,
            domain: Arc::clone(&domain.raw),
            nic: domain.nic.clone(),
        })
    }

    /// For an endpoint whose name no peer will learn.
    pub(crate) fn open_any(&self, class: Class) -> Result<(Endpoint, Address), RailError> {
        let Self {
            completions,
            events,
            addresses,
            domain,
            nic,
        } = self;
        Endpoint::open((nic, class), domain, completions, events, addresses)
            .map_err(|error| (nic.ledger.quota.as_ref()).map_or(error, |it| it.explain(error)))
    }

    pub(crate) fn open_endpoint(&self, class: Class) -> Result<Named, RailError> {
        let retired = &self.nic.ledger.retired;
        let (endpoint, name) =
            retired.open_fresh(self.nic.profile.avoids, || self.open_any(class))?;
        Ok(Named {
            endpoint: Arc::new(endpoint),
            name,
            retired,
        })
    }

    /// Closes `endpoint`, even if it fails to put another in its place. Returns the new name.
    pub(crate) fn replace(&self, endpoint: &mut Option<Named>) -> Result<Address, RailError> {
        // Opening first keeps the old name from coming back, but a NIC may have no endpoint to spare.
        let new = self.open_endpoint(Class::Default).or_else(|_| {
            *endpoint = None;
            self.open_endpoint(Class::Default)
        })?;
        Ok(endpoint.insert(new).name)
    }
}
