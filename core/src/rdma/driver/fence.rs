//! Replaces endpoints to stop the writes in flight: a peer's by a fence, and our own by cancelling.

use core::time::Duration;

use super::Driver;
use super::repairs::Repair;
use crate::platform::Platform;
use crate::rdma::connection::Role;
use crate::rdma::{Error, bits};
use crate::time::Instant;

/// The pause in a run of aborts after which senders are told of its fence. It is long where the
/// rest are likely to be aborted too.
const PAUSE: Duration = Duration::from_millis(10);
const PAUSE_IN_A_COMMUNICATORS_ABORT: Duration = Duration::from_millis(500);

/// A run that goes on for this many pauses holds up the other connections no longer.
const PAUSES_MAX: u32 = 16;

/// When to tell senders of the fence of an abort. If they learnt of it at once, the next abort
/// would need another, and a run of aborts would cost the square of its length.
pub(super) struct Rerouting {
    /// The engine's count of fences when all its landing endpoints were last replaced together.
    pub(super) fences_at_abort: u32,
    /// The time of the first fence that senders have not been told of.
    fenced_at: Instant,
    pause: Duration,
    /// Set while senders have yet to be told.
    due_at: Option<Instant>,
}

impl Rerouting {
    /// See [`closes_together`](crate::rdma::Options::closes_together).
    pub(super) fn new(closes_together: bool) -> Self {
        Self {
            fences_at_abort: 0,
            fenced_at: Instant(0),
            pause: match closes_together {
                true => PAUSE_IN_A_COMMUNICATORS_ABORT,
                false => PAUSE,
            },
            due_at: None,
        }
    }

    /// An abort has fenced every rail, which brings the engine's count to `fences`.
    pub(super) fn note_fence(&mut self, fences: u32, now: Instant) {
        self.fences_at_abort = fences;
        if !self.is_pending() {
            (self.fenced_at, self.due_at) = (now, Some(now));
        }
    }

    /// An open receive has been aborted, with or without a fence of its own.
    pub(super) fn note_abort(&mut self, now: Instant) {
        if let Some(due_at) = &mut self.due_at {
            *due_at = (now.plus(self.pause)).min(self.fenced_at.plus(self.pause * PAUSES_MAX));
        }
    }

    pub(super) fn is_pending(&self) -> bool {
        self.due_at.is_some()
    }
}

impl<P: Platform> Driver<P> {
    /// Stops every write to this engine on `rails` that is under way or yet to come, until its
    /// sender has been [told](Self::reroute_senders) of the new landing endpoints.
    ///
    /// After an error the rails must be closed.
    pub(super) fn fence(&mut self, rails: u8) -> Result<(), Error> {
        if core::mem::replace(&mut self.fence_failed, true) {
            return Err(Error::EngineClosed);
        }
        let count = self.io.lanes.len();
        for rail in bits(rails).filter(|&rail| rail < count) {
            // Closing may lose unread immediates, and each loss costs a round trip.
            self.drain(rail);
            self.io.fences += u32::from(self.io.lanes[rail].fence()?);
            self.repairs.note_done(Repair::Fence, rail);
            // A receipt must count all that arrived: the sender writes the rest again, and that
            // must not land after a forgotten immediate has completed its receive.
            self.empty_queue(rail)?;
        }
        if self.io.lanes.iter().all(|lane| lane.is_sealed()) {
            return Err(Error::Unsupported(
                "no rail can open an endpoint to take writes",
            ));
        }
        self.fence_failed = false;
        Ok(())
    }

    /// Has each receiver that expects writes tell its sender where they are to go.
    pub(super) fn reroute_senders(&mut self) {
        self.rerouting.due_at = None;
        for index in self.indices() {
            self.at(index, |connection, _| {
                connection.link.needs_visit |=
                    matches!(&connection.role, Role::Receiver(incoming) if incoming.follows_fences());
            });
        }
    }

    pub(super) fn reroute_senders_if_due(&mut self, now: Instant) {
        if self.rerouting.due_at.is_some_and(|at| now >= at) {
            self.reroute_senders();
        }
    }

    /// Stops all our writes and reads on `rail`. Connections that still want theirs do them again.
    ///
    /// After an error the rails must be closed.
    pub(super) fn cancel_rma(&mut self, rail: usize) -> Result<(), Error> {
        self.repairs.note_done(Repair::Cancel, rail);
        self.cancelled_at = Some(self.io.platform.now());
        self.drain(rail);
        self.io.lanes[rail].cancel_rma()?;
        self.empty_queue(rail)?;
        for token in self.io.lanes[rail].cancelled_tokens() {
            if let Some(casualty) = self.io.lanes[rail].take_cancelled(token) {
                self.on_cancelled(rail, casualty);
            }
        }
        Ok(())
    }

    fn empty_queue(&mut self, rail: usize) -> Result<(), Error> {
        let depth = self.queue_depth(rail);
        match depth > 0 && self.drain(rail) == depth {
            true => Err(Error::Unsupported(
                "a completion queue that cannot be emptied",
            )),
            false => Ok(()),
        }
    }
}
