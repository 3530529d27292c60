//! Polls each completion queue once for a round of the owner's calls, and not once for each call.
//!
//! NCCL goes round its connections, and most of its calls end in "not yet". Such a call polls only if
//! nobody has read its rail since the same call was last made. So the first of a round polls for all.
//!
//! The counts order nothing. A stale one causes a poll, or puts one off until the next call.

use core::mem;

use crossbeam_utils::CachePadded;

use crate::rail::MAX_RAILS;
use crate::sync::{AtomicU32, Ordering};

/// By rail, how often a data call has read its queue and left nothing to do. Only the driver writes it.
#[derive(Default)]
pub(crate) struct QueueReads(CachePadded<[AtomicU32; MAX_RAILS]>);

impl QueueReads {
    fn of(&self, rail: usize) -> u32 {
        self.0[rail % MAX_RAILS].load(Ordering::Relaxed)
    }

    pub(super) fn count(&self, rail: usize) {
        self.0[rail % MAX_RAILS].store(self.of(rail).wrapping_add(1), Ordering::Relaxed);
    }
}

/// One of the calls that a connection's owner repeats.
#[derive(Clone, Copy)]
pub(crate) struct Waiter {
    home: u8,
    reads_seen: u32,
}

impl Waiter {
    /// For a connection with this `home` rail.
    pub(crate) fn new(home: u8, reads: &QueueReads) -> Self {
        let reads_seen = reads.of(home.into());
        Self { home, reads_seen }
    }

    pub(crate) fn home(self) -> usize {
        usize::from(self.home) % MAX_RAILS
    }

    /// Whether its home rail has gone unread since it last asked.
    pub(crate) fn is_poll_due(&mut self, reads: &QueueReads) -> bool {
        let count = reads.of(self.home());
        mem::replace(&mut self.reads_seen, count) == count
    }
}
