//! Replaces endpoints to stop the writes in flight: a peer's by a fence, and our own by cancelling.
//!
//! All of this may block. After an error from any of it, the rails must be closed.

use core::mem;

use super::Driver;
use crate::base::{Error, RailSet, Result};
use crate::engine::failover::Repairs;
use crate::platform::Platform;
use crate::time::Instant;

impl<P: Platform> Driver<P> {
    /// Makes the repairs that failover has asked for.
    pub(crate) fn repair_rails(&mut self) -> Result {
        while self.closed_by.is_none() && self.failover.repairs() != Repairs::default() {
            self.review_probes();
            for rail in self.failover.repairs().cancel.iter() {
                self.cancel_rma(rail)?;
            }
            let rails = self.failover.repairs().fence;
            if !rails.is_empty() {
                self.fence(rails)?;
                self.reroute_senders();
            }
        }
        self.conns.mailbox.set_needs_repair(false);
        self.post_pending(usize::MAX);
        self.conns.mailbox.note_activity();
        Ok(())
    }

    /// Has each rail look for a fault that no poll would show.
    pub(crate) fn check_rails(&mut self) -> Result {
        let mut rails = self.conns.transport.rails().iter();
        rails.try_for_each(|rail| self.conns.queue(rail).check())
    }

    /// Stops every write to this engine on `rails` that is under way or yet to come, until its
    /// sender has been [told](Self::reroute_senders) of the new RMA targets.
    pub(super) fn fence(&mut self, rails: RailSet) -> Result {
        if mem::replace(&mut self.fence_failed, true) {
            return Err(Error::EngineClosed);
        }
        for rail in rails.iter() {
            // Closing an endpoint may lose unread immediates, and each loss costs a round trip.
            self.drain(rail);
            self.conns.transport.fence(rail)?;
            self.failover.note_fenced(rail);
            // A receipt must count all that arrived: the sender writes the rest again, and that
            // must not land after a forgotten immediate has completed its receive.
            self.empty_queue(rail)?;
        }
        if self.conns.transport.without_rma_target() == self.conns.transport.rails() {
            return Err(Error::Unsupported(
                "no rail can open an endpoint to take writes",
            ));
        }
        if rails == self.conns.transport.rails() {
            self.conns
                .protocols
                .rma
                .on_fenced(self.conns.transport.fences());
        }
        self.fence_failed = false;
        Ok(())
    }

    /// Has each receiver that expects writes tell its sender where they are to go.
    fn reroute_senders(&mut self) {
        self.aborts.note_rerouted();
        self.conns.for_each(|role, cx| {
            if role.follows_fences() {
                cx.mark_pending();
            }
        });
    }

    pub(super) fn reroute_senders_if_due(&mut self, now: Instant) {
        if self.aborts.reroute_at().is_some_and(|at| now >= at) {
            self.reroute_senders();
        }
    }

    /// Stops all our writes and reads on `rail`. Connections that still want theirs do them again.
    pub(super) fn cancel_rma(&mut self, rail: usize) -> Result {
        self.failover.note_cancelled(rail);
        self.aborts.note_cancel(self.conns.transport.now());
        self.drain(rail);
        let tokens = self.conns.queue(rail).cancel_rma()?;
        self.empty_queue(rail)?;
        for token in tokens {
            if let Some(cancelled) = self.conns.queue(rail).take_cancelled(token) {
                self.failover.on_cancelled(&mut self.conns, cancelled);
            }
        }
        Ok(())
    }

    fn empty_queue(&mut self, rail: usize) -> Result {
        let depth = self.conns.queue(rail).depth();
        let endless = Error::Unsupported("a completion queue that cannot be emptied");
        let is_empty = depth == 0 || self.drain(rail) < depth;
        is_empty.then_some(()).ok_or(endless)
    }
}
