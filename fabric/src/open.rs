//! All that a rail has while it is open, and how its endpoints are replaced.

use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, Completion, Failure, Post, RailError, Token};

use crate::endpoints::{Bindings, Named};
use crate::error::{concerns_nic, concerns_peer, refusal};
use crate::handshakes::Handshakes;
use crate::ofi::Class;
use crate::poller::Poller;
use crate::region::BoundRegions;

/// The order of the fields is [invariant 2](crate::rail#invariants).
#[derive(Debug)]
pub(crate) struct Open {
    pub(crate) landing: Landing,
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
    /// The rail cannot fence, and has only its stable endpoint. Regions may be bound to that.
    Stable(Option<Arc<BoundRegions>>),
    /// A fence closed the old one and could not open another.
    Absent,
}

impl Open {
    /// Returns the name of the new landing endpoint.
    pub(crate) fn fence(&mut self) -> Result<Address, RailError> {
        if let Landing::Stable(_) = self.landing {
            let reason = "the rail has only one endpoint, which cannot be replaced";
            return Err(refusal("fence", sys::FI_EOPNOTSUPP, reason));
        }
        self.poller.release_queue(&self.bindings);
        // Opening first keeps the old name from coming back, but a NIC may have no endpoint to spare.
        let landing = self.bindings.open_endpoint(Class::Default).or_else(|_| {
            self.replace_landing(Landing::Absent);
            self.bindings.open_endpoint(Class::Default)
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
        if let Some(receives) = &mut self.poller.immediate_receives {
            receives.endpoint_replaced();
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
