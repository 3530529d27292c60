//! A rail's endpoints, and how those for RMA are replaced.

use std::sync::Arc;

use multirail_core::rail::Address;

use crate::error::Result;
use crate::mr::Registrar;
use crate::ofi::{DEFAULT_CLASS, Op, Queues};
use crate::provider::{Endpoint, Profile, Reservation};

/// The endpoints of an open rail. The RMA target and initiator are `None` if they were closed, and no
/// other could be opened.
#[derive(Debug)]
pub(super) struct Endpoints {
    /// A rail that cannot fence has none: writes land on its message endpoint.
    pub(super) target: Option<Arc<Endpoint>>,
    /// On a rail that cannot fence, this is the message endpoint.
    pub(super) initiator: Option<Arc<Endpoint>>,
    pub(super) message: Arc<Endpoint>,
    pub(super) queues: Arc<Queues>,
    pub(super) profile: Profile,
    _reservation: Option<Reservation>,
}

impl Endpoints {
    /// Opens the queues and endpoints of a rail, with a completion queue of `depth` entries.
    pub(super) fn open(registrar: &Registrar, depth: usize) -> Result<Self> {
        let profile = registrar.nic.profile.clone();
        let can_fence = profile.capabilities.can_fence;
        let _reservation = profile.reserve_endpoints(if can_fence { 3 } else { 1 })?;
        // Enabling the first endpoint can change the domain under a registration: the `efa` fabric
        // then closes the domain's shared-memory half, without a lock.
        let paused = registrar.pause();
        let queues = Queues::open(&registrar.domain, depth)?;
        let message = Endpoint::open(&profile, &queues, profile.message_class)?;
        drop(paused);
        let mut endpoints = Self {
            target: None,
            initiator: Some(Arc::clone(&message)),
            message,
            queues,
            profile,
            _reservation,
        };
        if can_fence {
            endpoints.target = Some(endpoints.open_another()?);
            endpoints.initiator = Some(endpoints.open_another()?);
        }
        Ok(endpoints)
    }

    /// The endpoint that posts `op`.
    pub(super) fn source_of(&self, op: Op) -> Option<&Endpoint> {
        match op {
            Op::Write(..) | Op::Read(_) => self.initiator.as_deref(),
            _ => Some(&self.message),
        }
    }

    /// Closes the RMA target, even if no other opens. Returns the name of the new one.
    pub(super) fn replace_target(&mut self) -> Result<Address> {
        let old = self.target.take();
        let new = self.replace(old)?;
        Ok(self.target.insert(new).name)
    }

    /// Closes the RMA initiator. If no other opens, writes and reads fail until `check` opens one.
    pub(super) fn replace_initiator(&mut self) {
        let old = self.initiator.take();
        self.initiator = self.replace(old).ok();
    }

    /// Tries to open an RMA initiator if there is none. Fails if peers cannot connect to an endpoint.
    pub(super) fn check(&mut self) -> Result<()> {
        self.initiator = self.initiator.take().or_else(|| self.open_another().ok());
        let mut listening = self.target.iter().chain([&self.message]);
        listening.try_for_each(|endpoint| endpoint.check_accepts())
    }

    fn replace(&self, old: Option<Arc<Endpoint>>) -> Result<Arc<Endpoint>> {
        // Opening first keeps the old name from coming back, but a NIC may have no endpoint to spare.
        let new = self.open_another();
        drop(old);
        new.or_else(|_| self.open_another())
    }

    fn open_another(&self) -> Result<Arc<Endpoint>> {
        Endpoint::open(&self.profile, &self.queues, DEFAULT_CLASS)
    }
}
