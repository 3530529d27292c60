//! All that a rail has while it is open, and how its endpoints are replaced.

use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, Completion, Failure, Post, RailError, Token};

use crate::couriers::Couriers;
use crate::directory::Directory;
use crate::endpoints::{Bindings, Named};
use crate::error::{concerns_nic, concerns_peer, refusal};
use crate::handshakes::Handshakes;
use crate::poller::Poller;
use crate::region::BoundRegions;

/// The order of the fields is [invariant 2](crate::rail#invariants).
#[derive(Debug)]
pub(crate) struct Open {
    pub(crate) landing: Landing,
    /// Set under RDMA on the `efa` fabric.
    pub(crate) couriers: Option<Couriers>,
    /// Sends the short messages, if that is done in another traffic class.
    pub(crate) control: Option<Named>,
    pub(crate) stable: Named,
    /// Set where a write needs one.
    pub(crate) handshakes: Option<Handshakes>,
    pub(crate) poller: Poller,
    pub(crate) bindings: Bindings,
}

#[derive(Debug)]
pub(crate) enum Landing {
    Separate(Named),
    /// Writes land on the stable endpoint, which these regions are bound to.
    Stable(Arc<BoundRegions>),
    /// SENDRECV needs none, or a fence closed the old one and could not open another.
    Absent,
}

impl Open {
    /// Returns the name of the new landing endpoint.
    pub(crate) fn fence(&mut self) -> Result<Address, RailError> {
        if let Landing::Stable(_) = self.landing {
            let reason = "this provider ties memory to one endpoint, which cannot be replaced";
            return Err(refusal("fence", sys::FI_EOPNOTSUPP, reason));
        }
        self.poller.release_queue(&self.bindings);
        // Opening first keeps the old name from coming back, but a NIC may have no endpoint to spare.
        let landing = self.bindings.open_late_landing().or_else(|_| {
            self.replace_landing(Landing::Absent);
            // Before libfabric 2.3, `efa` would take the old one's completions for the new one's.
            if self.bindings.nic.profile.shakes_hands {
                _ = self.bindings.completions.read(&mut []);
            }
            self.bindings.open_late_landing()
        })?;
        let name = landing.name;
        self.replace_landing(Landing::Separate(landing));
        Ok(name)
    }

    pub(crate) fn seal(&mut self) -> bool {
        let can = !matches!(self.landing, Landing::Stable(_));
        if can {
            self.poller.release_queue(&self.bindings);
            self.replace_landing(Landing::Absent);
        }
        can
    }

    fn replace_landing(&mut self, landing: Landing) {
        self.landing = landing;
        self.list_side_queues();
        if let Some(receives) = &mut self.poller.immediate_receives {
            receives.endpoint_replaced();
        }
    }

    fn list_side_queues(&mut self) {
        let landing = match &self.landing {
            Landing::Separate(landing) => Some(landing.endpoint.completions()),
            Landing::Stable(_) | Landing::Absent => None,
        };
        let landing = landing.filter(|queue| !Arc::ptr_eq(queue, &self.bindings.completions));
        let couriers = self.couriers.iter().flat_map(Couriers::queues);
        self.bindings.side_queues = couriers.chain(landing).cloned().collect();
    }

    pub(crate) fn wants_mending(&self) -> bool {
        let Poller { gaps, knocks, .. } = &self.poller;
        let couriers = self.couriers.as_ref().zip(gaps.as_ref());
        knocks.wants_mending() || couriers.is_some_and(|(it, gaps)| it.wants_mending(gaps))
    }

    pub(crate) fn mend(&mut self, book: &Directory) {
        self.poller.release_queue(&self.bindings);
        self.poller.knocks.mend(&self.stable.endpoint, book);
        if let (Some(couriers), Some(gaps)) = (&mut self.couriers, &mut self.poller.gaps) {
            // A queue that outlived its courier would count against the NIC's.
            self.bindings.side_queues.clear();
            couriers.mend(gaps, &self.bindings, book);
            self.list_side_queues();
        }
    }

    /// A provider may find at once that a peer is gone, or its NIC. That fails the operation, not the rail.
    #[cold]
    pub(crate) fn post_failed(
        &mut self,
        token: Token,
        error: RailError,
    ) -> Result<Post, RailError> {
        if !concerns_peer(&error) && !concerns_nic(&error) {
            return Err(error);
        }
        self.poller.defer(Failure::Operation(token, error));
        Ok(Post::Accepted)
    }

    #[inline(never)]
    pub(crate) fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Failure> {
        // Before reading, so that an error here loses no completion.
        match self.replenish() {
            // A NIC that has died may take them again later.
            Err(error) if !concerns_nic(&error) => Err(Failure::Fatal(error)),
            _ => self.poller.poll(&self.bindings, completions),
        }
    }

    #[inline(always)]
    pub(crate) fn replenish(&mut self) -> Result<(), RailError> {
        match (&mut self.poller.immediate_receives, &self.landing) {
            (Some(receives), Landing::Separate(landing)) => receives.replenish(&landing.endpoint),
            _ => Ok(()),
        }
    }
}
