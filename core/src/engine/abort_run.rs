//! Shares the costs of a run of aborts. NCCL aborts a communicator one registration at a time.
//!
//! - The run waits for silent peers only once.
//! - Senders are told of its fence only when it pauses. If they learnt of it at once, the next abort
//!   would need another fence, and a run would cost the square of its length.

use core::time::Duration;

use crate::base::timeouts::*;
use crate::time::Instant;

/// A run that goes on for this many pauses holds up the other connections no longer.
const PAUSES_MAX: u32 = 16;

#[derive(Default)]
pub(super) struct AbortRun {
    /// When transmits were last cancelled.
    cancelled_at: Option<Instant>,
    /// The engine's count of fences when an abort last replaced all its RMA targets.
    fences: u32,
    pause: Duration,
    /// Set while senders have yet to be told of a fence: when the first was made, and when they will be.
    reroute: Option<(Instant, Instant)>,
}

impl AbortRun {
    /// See [`closes_together`](crate::rdma::Options::closes_together).
    pub(super) fn new(closes_together: bool) -> Self {
        let pause = match closes_together {
            true => REROUTE_AFTER_IN_JOINT_ABORT,
            false => REROUTE_AFTER,
        };
        Self {
            pause,
            ..Self::default()
        }
    }

    /// How long an abort waits for transmits before it cancels them.
    pub(super) fn grace(&self, now: Instant) -> Duration {
        match self.cancelled_at {
            Some(at) if now.since(at) < ABORT_RUN_GAP => Duration::ZERO,
            _ => ABORT_GRACE,
        }
    }

    pub(super) fn note_cancel(&mut self, now: Instant) {
        self.cancelled_at = Some(now);
    }

    /// Whether a sender that was told where to write after `routed_at` fences knows a present RMA target.
    pub(super) fn needs_fence_for(&self, routed_at: Option<u32>) -> bool {
        routed_at >= Some(self.fences)
    }

    /// An abort has fenced every rail, which brings the engine's count to `fences`.
    pub(super) fn note_fence(&mut self, fences: u32, now: Instant) {
        self.fences = fences;
        self.reroute.get_or_insert((now, now));
    }

    /// An open receive has been aborted, with or without a fence of its own.
    pub(super) fn note_aborted_receive(&mut self, now: Instant) {
        if let Some((fenced_at, due_at)) = &mut self.reroute {
            let latest = fenced_at.plus(self.pause * PAUSES_MAX);
            *due_at = now.plus(self.pause).min(latest);
        }
    }

    /// When senders are to be told of the run's fence, if they have not been.
    pub(super) fn reroute_at(&self) -> Option<Instant> {
        self.reroute.map(|(_, due_at)| due_at)
    }

    pub(super) fn note_rerouted(&mut self) {
        self.reroute = None;
    }
}
