//! Registered memory.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use allocator_api2::boxed::Box;
use libfabric_sys::bindgen as sys;
use multirail_core::rail::{self, Local, RailError, Remote};

use crate::endpoints::closed;
use crate::error::refusal;
use crate::keys::Key;
use crate::lock;
use crate::ofi::{Buffer, Descriptor, Endpoint, Registration};

/// Memory registered with a [`Domain`](crate::Domain). Dropping it deregisters the memory.
#[derive(Debug)]
pub struct Region {
    descriptor: Descriptor,
    key: u64,
    /// The local address that peers call zero.
    origin: usize,
    _owner: Owner,
}

/// A cache holds thousands of regions, so what only some providers need is boxed.
#[derive(Debug)]
enum Owner {
    Plain { _registration: Registration },
    Boxed { _parts: Box<Parts> },
}

#[derive(Debug)]
struct Parts {
    _holder: Holder,
    /// After the holder, so that the key is free only once the registration is gone.
    _own_key: Option<Key>,
}

#[derive(Debug)]
enum Holder {
    Region { _registration: Registration },
    Endpoint { regions: Arc<BoundRegions>, id: u64 },
}

impl Region {
    /// Takes over `registration`, first binding it if the provider needs that.
    pub(crate) fn new(
        registration: Registration,
        origin: usize,
        own_key: Option<Key>,
        bind_to: Option<&Arc<BoundRegions>>,
    ) -> Result<Self, RailError> {
        let boxed = |holder, own_key| {
            let parts = Box::try_new(Parts {
                _holder: holder,
                _own_key: own_key,
            });
            let parts =
                parts.map_err(|_| refusal("register", sys::FI_ENOMEM, "the heap is exhausted"))?;
            Ok(Owner::Boxed { _parts: parts })
        };
        let (descriptor, key, owner) = if let Some(regions) = bind_to {
            let (descriptor, key, holder) = regions.adopt(registration)?;
            (descriptor, key, boxed(holder, own_key)?)
        } else {
            let (descriptor, key) = (registration.descriptor(), registration.key());
            let owner = match own_key {
                None => Owner::Plain {
                    _registration: registration,
                },
                Some(_) => boxed(
                    Holder::Region {
                        _registration: registration,
                    },
                    own_key,
                )?,
            };
            (descriptor, key, owner)
        };
        Ok(Self {
            descriptor,
            key,
            origin,
            _owner: owner,
        })
    }

    #[inline]
    pub(crate) fn buffer(local: Local<'_, Self>) -> Buffer {
        Buffer {
            address: local.address,
            len: local.len,
            descriptor: local.region.descriptor,
        }
    }
}

impl rail::Region for Region {
    #[inline]
    fn remote(&self, address: usize) -> Remote {
        Remote {
            address: address.wrapping_sub(self.origin) as u64,
            key: self.key,
        }
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if let Self::Endpoint { regions, id } = self
            && let Some(bound) = &mut *lock(&regions.0)
        {
            bound.registrations.remove(id);
        }
    }
}

/// Under `FI_MR_ENDPOINT`, the registrations of a domain's one endpoint.
///
/// They must close before it does, however long their [`Region`]s live, so they are owned here.
#[derive(Debug)]
pub(crate) struct BoundRegions(Mutex<Option<Bound>>);

#[derive(Debug)]
struct Bound {
    /// Before the endpoint, so that they are dropped first.
    registrations: HashMap<u64, Registration>,
    endpoint: Arc<Endpoint>,
    next_id: u64,
}

impl BoundRegions {
    pub(crate) fn new(endpoint: Arc<Endpoint>) -> Arc<Self> {
        let bound = Bound {
            registrations: HashMap::new(),
            endpoint,
            next_id: 0,
        };
        Arc::new(Self(Mutex::new(Some(bound))))
    }

    fn adopt(
        self: &Arc<Self>,
        registration: Registration,
    ) -> Result<(Descriptor, u64, Holder), RailError> {
        let mut guard = lock(&self.0);
        let bound = guard.as_mut().ok_or(closed("register"))?;
        // SAFETY: it is dropped either here under the lock, or from `registrations`. Both come
        // before `Bound` lets go of the endpoint.
        if let Err(error) = unsafe { registration.bind(&bound.endpoint) } {
            drop(registration);
            return Err(error);
        }
        let (descriptor, key, id) = (registration.descriptor(), registration.key(), bound.next_id);
        bound.next_id += 1;
        bound.registrations.insert(id, registration);
        Ok((
            descriptor,
            key,
            Holder::Endpoint {
                regions: Arc::clone(self),
                id,
            },
        ))
    }

    /// Deregisters everything, and lets go of the endpoint.
    pub(crate) fn close(&self) {
        *lock(&self.0) = None;
    }
}
