//! All that a rail has while it is open, and how its endpoints are replaced.

use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, Completion, Failure, Post, RailError, Token};

use crate::endpoints::{Bindings, Named};
use crate::error::{concerns_nic, concerns_peer, refusal};
use crate::handshakes::Handshakes;
use crate::ofi::Class;
use crate::poller::Poller;
use crate::quota::Share;
use crate::region::BoundRegions;

/// The order of the fields is [invariant 2](crate::rail#invariants).
#[derive(Debug)]
pub(crate) struct Open {
    pub(crate) rma: Rma,
    pub(crate) stable: Named,
    /// Set where a write needs one.
    pub(crate) handshakes: Option<Handshakes>,
    pub(crate) poller: Poller,
    pub(crate) bindings: Bindings,
    pub(crate) _share: Option<Share>,
}

/// The endpoints of writes and reads.
#[derive(Debug)]
pub(crate) enum Rma {
    /// One is `None` if it was closed, and no other could be opened.
    Separate {
        landing: Option<Named>,
        initiator: Option<Named>,
    },
    /// The rail cannot fence, and has only its stable endpoint. Regions may be bound to that.
    Stable(Option<Arc<BoundRegions>>),
}

const fn only_one_endpoint(call: &'static str) -> RailError {
    let reason = "the rail has only one endpoint, which cannot be replaced";
    refusal(call, sys::FI_EOPNOTSUPP, reason)
}

impl Open {
    /// Returns the name of the new landing endpoint.
    pub(crate) fn fence(&mut self) -> Result<Address, RailError> {
        let Rma::Separate { landing, .. } = &mut self.rma else {
            return Err(only_one_endpoint("fence"));
        };
        self.poller.release_queue(&self.bindings);
        self.poller.forget_immediate_receives();
        self.bindings.replace(landing)
    }

    pub(crate) fn close_rma_target(&mut self) -> bool {
        let Rma::Separate { landing, .. } = &mut self.rma else {
            return false;
        };
        self.poller.release_queue(&self.bindings);
        self.poller.forget_immediate_receives();
        *landing = None;
        true
    }

    pub(crate) fn cancel_rma(&mut self) -> Result<(), RailError> {
        let Rma::Separate { initiator, .. } = &mut self.rma else {
            return Err(only_one_endpoint("cancel"));
        };
        self.poller.release_queue(&self.bindings);
        // Closing the old one is all that was asked. Until a check opens another, this rail's writes fail.
        _ = self.bindings.replace(initiator);
        Ok(())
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

    /// Opens an initiator if there is none. Fails if peers cannot connect to one of its endpoints.
    pub(crate) fn check(&mut self) -> Result<(), RailError> {
        if let Rma::Separate { landing, initiator } = &mut self.rma {
            if initiator.is_none() {
                self.poller.release_queue(&self.bindings);
                *initiator = self.bindings.open_endpoint(Class::Default).ok();
            }
            (landing.iter()).try_for_each(|landing| landing.endpoint.check_accepts())?;
        }
        self.stable.endpoint.check_accepts()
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
        match (&mut self.poller.immediate_receives, &self.rma) {
            (
                Some(receives),
                Rma::Separate {
                    landing: Some(landing),
                    ..
                },
            ) => receives.replenish(&landing.endpoint),
            _ => Ok(()),
        }
    }
}
