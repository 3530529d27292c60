//! Opening a rail's endpoints, under names that late traffic cannot be meant for.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, RailError};

use crate::domain::Domain;
use crate::error::refusal;
use crate::lock;
use crate::nic::Nic;
use crate::ofi::{self, AddressVector, Class, CompletionQueue, Endpoint, EventQueue};

/// The names of the endpoints that this process closed last. On `tcp` a name is a port, which the
/// kernel may hand out again at once, to any rail.
static RETIRED: Mutex<Retired> = Mutex::new(Retired(VecDeque::new()));

/// The error of any call on a closed rail.
pub(crate) const fn closed(call: &'static str) -> RailError {
    refusal(call, sys::FI_EOPBADSTATE, "the rail is closed")
}

/// An endpoint whose name is retired with it.
#[derive(Debug)]
pub(crate) struct Named {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) name: Address,
}

impl Drop for Named {
    fn drop(&mut self) {
        lock(&RETIRED).push(self.name);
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

    pub(crate) fn open_endpoint(&self, class: Class) -> Result<Named, RailError> {
        let Self {
            completions,
            events,
            addresses,
            domain,
            nic,
        } = self;
        let open = || Endpoint::open((nic, class), domain, completions, events, addresses);
        let (endpoint, name) = open_fresh(&RETIRED, open)?;
        Ok(Named {
            endpoint: Arc::new(endpoint),
            name,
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

struct Retired(VecDeque<Address>);

impl Retired {
    const CAPACITY: usize = 256;

    fn push(&mut self, name: Address) {
        if self.0.len() == Self::CAPACITY {
            self.0.pop_front();
        }
        self.0.push_back(name);
    }
}

/// Calls `open` until it gives a name that is not retired.
fn open_fresh<T>(
    retired: &Mutex<Retired>,
    mut open: impl FnMut() -> Result<(T, Address), RailError>,
) -> Result<(T, Address), RailError> {
    // These stay open meanwhile, so that each try gets another name.
    let mut rejected = Vec::new();
    while rejected.len() <= Retired::CAPACITY {
        let (endpoint, name) = open()?;
        if !lock(retired).0.contains(&name) {
            return Ok((endpoint, name));
        }
        rejected.push(endpoint);
    }
    let reason = "every name on offer was in use a moment ago";
    Err(refusal("fi_endpoint", sys::FI_EADDRINUSE, reason))
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    fn name(port: usize) -> Address {
        Address::new(&port.to_le_bytes()).unwrap()
    }

    fn retired(ports: std::ops::Range<usize>) -> Mutex<Retired> {
        let mut retired = Retired(VecDeque::new());
        ports.for_each(|port| retired.push(name(port)));
        Mutex::new(retired)
    }

    #[test]
    fn a_provider_that_reuses_the_lowest_free_name_is_asked_until_it_gives_a_fresh_one() {
        let ports = Rc::new(());
        let open = || {
            let lowest_free = name(Rc::strong_count(&ports) - 1);
            Ok((Rc::clone(&ports), lowest_free))
        };
        let (_endpoint, fresh) = open_fresh(&retired(0..Retired::CAPACITY), open).unwrap();
        assert_eq!(fresh, name(Retired::CAPACITY));
        assert_eq!(Rc::strong_count(&ports), 2, "the rejected ones are closed");
    }

    #[test]
    fn only_the_oldest_names_come_back() {
        let retired = retired(0..Retired::CAPACITY + 1);
        assert!(open_fresh(&retired, || Ok(((), name(0)))).is_ok());
        let error = open_fresh(&retired, || Ok(((), name(1)))).unwrap_err();
        assert_eq!(error.code, libc::EADDRINUSE);
    }
}
