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

/// Which address vector an endpoint has.
#[derive(Clone, Copy)]
enum Addresses {
    Shared,
    Own,
}

/// What the endpoints of one rail are bound to.
#[derive(Debug)]
pub(crate) struct Bindings {
    pub(crate) completions: Arc<CompletionQueue>,
    /// Those of the endpoints that have their own.
    pub(crate) side_queues: Vec<Arc<CompletionQueue>>,
    pub(crate) events: Arc<EventQueue>,
    /// For the endpoints that come and go, if peers can cause events there. Events name no endpoint.
    pub(crate) landing_events: Option<Arc<EventQueue>>,
    pub(crate) addresses: Arc<AddressVector>,
    domain: Arc<ofi::Domain>,
    pub(crate) nic: Nic,
    queue_depth: usize,
}

impl Bindings {
    pub(crate) fn open(domain: &Domain) -> Result<Self, RailError> {
        Ok(Self {
            completions: CompletionQueue::open(&domain.raw, domain.queue_depth)?,
            side_queues: Vec::new(),
            events: EventQueue::open(&domain.raw)?,
            landing_events: (domain.nic.profile.shakes_hands)
                .then(|| EventQueue::open(&domain.raw))
                .transpose()?,
            addresses: AddressVector::open(&domain.raw)?,
            domain: Arc::clone(&domain.raw),
            nic: domain.nic.clone(),
            queue_depth: domain.queue_depth,
        })
    }

    pub(crate) fn open_stable(&self) -> Result<Named, RailError> {
        self.open_endpoint(
            Class::Default,
            &self.completions,
            &self.events,
            Addresses::Shared,
        )
    }

    /// One that only sends, so that no peer need know of it.
    pub(crate) fn open_control(&self) -> Result<Named, RailError> {
        self.open_endpoint(
            Class::LowLatency,
            &self.completions,
            &self.events,
            Addresses::Shared,
        )
    }

    pub(crate) fn open_landing(&self) -> Result<Named, RailError> {
        self.open_landing_on(&self.completions)
    }

    /// The same, once the completion queue may have been read.
    pub(crate) fn open_late_landing(&self) -> Result<Named, RailError> {
        match self.nic.profile.serves_late_endpoints {
            true => self.open_landing(),
            false => self.open_landing_on(&self.open_side_queue()?),
        }
    }

    /// One that cannot share the address vector gets an empty one, which the provider fills as
    /// writers introduce themselves.
    fn open_landing_on(&self, queue: &Arc<CompletionQueue>) -> Result<Named, RailError> {
        let addresses = match self.nic.profile.shares_address_vector {
            true => Addresses::Shared,
            false => Addresses::Own,
        };
        self.open_endpoint(Class::Default, queue, self.passing_events(), addresses)
    }

    /// One that only sends, with an address vector and a queue of its own. Before libfabric 2.3,
    /// completions that it left in another would be taken for its successor's.
    pub(crate) fn open_courier(&self) -> Result<Named, RailError> {
        let queue = self.open_side_queue()?;
        self.open_endpoint(
            Class::FewReceives,
            &queue,
            self.passing_events(),
            Addresses::Own,
        )
    }

    fn passing_events(&self) -> &Arc<EventQueue> {
        self.landing_events.as_ref().unwrap_or(&self.events)
    }

    fn open_side_queue(&self) -> Result<Arc<CompletionQueue>, RailError> {
        CompletionQueue::open(&self.domain, self.queue_depth)
    }

    fn open_endpoint(
        &self,
        class: Class,
        queue: &Arc<CompletionQueue>,
        events: &Arc<EventQueue>,
        addresses: Addresses,
    ) -> Result<Named, RailError> {
        let kind = (&self.nic, class);
        let open = || {
            let vector = match addresses {
                Addresses::Shared => Arc::clone(&self.addresses),
                Addresses::Own => AddressVector::open(&self.domain)?,
            };
            Endpoint::open(kind, &self.domain, queue, events, &vector)
        };
        let (endpoint, name) = open_fresh(&RETIRED, open)?;
        Ok(Named {
            endpoint: Arc::new(endpoint),
            name,
        })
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
