//! Flushes: a completion can be seen before its data is visible to a GPU, but a read through the
//! same NIC cannot pass that data. So a flush reads a few of the received bytes on every rail.
//!
//! A NIC that has died reads nothing. A flush then waits [`FLUSH_WITHOUT_READ`] instead.
//!
//! Here a flush is named by its index among its connection's flushes.
//!
//! # Evidence
//!
//! A flush is never turned away or lost: see the models `a_flush_is_queued_while_upkeep_holds_the_lock_and_then_ends`
//! and `deregistering_finds_a_flush_that_was_queued_behind_upkeep`.

use core::{iter, mem};

use arrayvec::ArrayVec;
use derive_where::derive_where;

use super::status::RequestStatus;
use crate::base::timeouts::FLUSH_WITHOUT_READ;
use crate::base::{ConnectionId, MAX_RECEIVES, MAX_SENDS, Result, bits};
use crate::mr::{MrState, QueuedSpan};
use crate::platform::Platform;
use crate::rail::Post;
use crate::sync::try_lock::{Guard, TryLock};
use crate::sync::{AtomicU32, FallibleArc, Ordering};
use crate::time::Instant;
use crate::transport::{Op, OpKind, Transport};

/// Where a flush's result stands in the [`RequestStatus`].
pub(crate) fn flush_status_index(flush: usize) -> usize {
    MAX_SENDS + flush
}

/// Hands flushes from their owner to the engine. A flush cannot be refused while another thread has
/// the engine's lock, since "no request" would mean "flushed".
#[derive_where(Default)]
pub(crate) struct FlushQueue<P: Platform> {
    /// A cell is the owner's until its bit is set, and then the engine's until the flush is done,
    /// so the locks are always free.
    cells: [TryLock<Option<QueuedSpan<P>>>; MAX_RECEIVES],
    pushed: AtomicU32,
}

impl<P: Platform> FlushQueue<P> {
    pub(crate) fn push(&self, flush: usize, span: QueuedSpan<P>) {
        *self.cell(flush) = Some(span);
        self.pushed.fetch_or(1 << flush, Ordering::Release);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pushed.load(Ordering::Relaxed) == 0
    }

    /// The flushes that have been pushed since the last call. Their cells are now the engine's.
    fn take(&self) -> impl Iterator<Item = usize> + use<P> {
        bits(self.pushed.swap(0, Ordering::Acquire))
    }

    fn cell(&self, flush: usize) -> Guard<'_, Option<QueuedSpan<P>>> {
        let cell = self.cells[flush].try_lock();
        cell.expect("a cell has one user at a time")
    }
}

/// A receiver's flushes, at the engine.
pub(super) struct Flushes<P: Platform> {
    queue: FallibleArc<FlushQueue<P>>,
    rails: u8,
    /// Flushes taken from the queue, each with the next rail to read on.
    unposted: ArrayVec<(u8, u8), MAX_RECEIVES>,
    /// How many reads each flush has seen end.
    reads_done: [u8; MAX_RECEIVES],
    /// How many of each one's reads count as done at `skipped_until`.
    skipped: [u8; MAX_RECEIVES],
    skipped_until: Option<Instant>,
    /// How many flushes have been taken, and how many of those are done.
    taken: u64,
    done: u64,
}

impl<P: Platform> Flushes<P> {
    pub(super) fn new(queue: FallibleArc<FlushQueue<P>>, rails: usize) -> Self {
        Self {
            queue,
            rails: rails as u8,
            unposted: ArrayVec::new(),
            reads_done: [0; _],
            skipped: [0; _],
            skipped_until: None,
            taken: 0,
            done: 0,
        }
    }

    fn collect(&mut self) {
        for flush in self.queue.take() {
            self.unposted.push((flush as u8, 0));
            self.taken += 1;
        }
    }

    /// The number of the oldest flush that is not done.
    pub(super) fn oldest(&self) -> Option<u64> {
        (self.done < self.taken).then_some(self.done)
    }

    pub(super) fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// Posts the reads of queued flushes, and returns whether nothing is left.
    pub(super) fn post(
        &mut self,
        id: ConnectionId,
        status: &RequestStatus,
        transport: &mut Transport<P>,
    ) -> Result<bool> {
        if !self.queue.is_empty() {
            self.collect();
        }
        while let Some(&(flush, rail)) = self.unposted.first() {
            if transport.loopback().peer().disabled().contains(rail.into()) {
                self.skip_read(flush, transport.now());
            } else {
                let cell = self.queue.cell(flush.into());
                let span = transport.queued_span(cell.as_ref().expect("it is unposted"));
                let op = Op::new(OpKind::Flush(flush), id, 0);
                let post = transport.read_own(rail.into(), op, &span, 0, span.len());
                transport.release(span);
                if post? == Post::Refused {
                    return Ok(false);
                }
            }
            self.unposted[0].1 += 1;
            if rail + 1 == self.rails {
                self.unposted.remove(0);
                *self.queue.cell(flush.into()) = None;
            }
        }
        if self.skipped_until.is_some_and(|at| transport.now() >= at) {
            self.skipped_until = None;
            for (flush, reads) in (0..).zip(mem::take(&mut self.skipped)) {
                (0..reads).for_each(|_| self.on_read(status, flush));
            }
        }
        Ok(self.skipped_until.is_none())
    }

    /// Waits in place of one read of `flush`.
    pub(super) fn skip_read(&mut self, flush: u8, now: Instant) {
        self.skipped[usize::from(flush)] += 1;
        self.skipped_until = Some(now.plus(FLUSH_WITHOUT_READ));
    }

    pub(super) fn on_read(&mut self, status: &RequestStatus, flush: u8) {
        let reads = &mut self.reads_done[usize::from(flush)];
        *reads += 1;
        if *reads == self.rails {
            (*reads, self.done) = (0, self.done + 1);
            status.finish(flush_status_index(flush.into()), 0, iter::empty());
        }
    }

    pub(super) fn uses(&mut self, mr: &MrState<P>) -> bool {
        self.collect();
        let mut cells = self.unposted.iter().map(|it| self.queue.cell(it.0.into()));
        cells.any(|cell| cell.as_ref().is_some_and(|span| span.is_in(mr)))
    }

    pub(super) fn discard(&mut self) {
        self.collect();
        for (flush, _) in self.unposted.drain(..) {
            *self.queue.cell(flush.into()) = None;
        }
    }
}
