//! Under `FI_MR_ENDPOINT`, the registrations of a domain's one endpoint.
//!
//! They must close before the endpoint does, however long their regions live, so they are owned here.
//!
//! # Evidence
//!
//! `ofi::tests::with_endpoint_regions_one_endpoint_does_everything_and_closes_last`.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use crate::error::{Result, closed};
use crate::ofi::{Descriptor, Registration};
use crate::provider::Endpoint;
use crate::sync::lock;

/// A shared handle on the registrations that are bound to one endpoint.
#[derive(Clone, Debug, Default)]
pub(crate) struct BoundRegions(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// This comes before the endpoint, so that it is dropped first.
    registrations: HashMap<u64, Registration>,
    /// Set while the rail is open.
    endpoint: Option<Arc<Endpoint>>,
    next_id: u64,
}

/// One bound registration. Dropping this closes it, unless its rail has done so already.
#[derive(Debug)]
pub(super) struct Binding {
    regions: BoundRegions,
    id: u64,
}

impl BoundRegions {
    /// Names the endpoint that registrations are bound to. Call it once.
    pub(crate) fn open(&self, endpoint: &Arc<Endpoint>) {
        lock(&self.0).endpoint = Some(Arc::clone(endpoint));
    }

    /// Binds and takes over `registration`. Also returns its [handles](Registration::handles).
    pub(super) fn bind(&self, registration: Registration) -> Result<((Descriptor, u64), Binding)> {
        let state = &mut *lock(&self.0);
        let endpoint = state.endpoint.as_ref().ok_or(closed("register"))?;
        // SAFETY: the registration is dropped either here under the lock, or from `registrations`.
        // Both come before `State` lets go of the endpoint.
        if let Err(error) = unsafe { registration.bind(&endpoint.raw) } {
            drop(registration);
            return Err(error);
        }
        let (handles, regions, id) = (registration.handles(), self.clone(), state.next_id);
        state.next_id += 1;
        state.registrations.insert(id, registration);
        Ok((handles, Binding { regions, id }))
    }

    /// Deregisters everything, and lets go of the endpoint.
    pub(crate) fn close(&self) {
        *lock(&self.0) = State::default();
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        lock(&self.regions.0).registrations.remove(&self.id);
    }
}
