//! What an engine's RDMA connections share. An idle connection holds none of it.

use super::receiver::request::ReceiveRequest;
use super::sender::request::SendRequest;
use super::slots::{SlotOwner, Slots};
use crate::base::{MAX_GROUP, MAX_SENDS, RailSet, Result, SMALL_WRITE_BYTES};
use crate::conn::role::Context;
use crate::mr::{Plain, Pool, SharedPool};
use crate::platform::Platform;
use crate::scheduler::Scheduler;
use crate::stats::WriteEdge;
use crate::sync::Arc;
use crate::transport::{EffectiveLimits, Op, OpKind, Transport};
use crate::wire::SlotId;

/// The most eager messages that a receiver holds for one connection.
pub(super) const EAGER_WINDOW: usize = 16;

/// How many requests a pool's block holds. Loom builds an engine for each interleaving.
const REQUESTS_PER_BLOCK: usize = if cfg!(loom) { 8 } else { 32 };
/// A pool starts with one connection's whole window.
const SENDS_MIN: usize = if cfg!(loom) { 16 } else { MAX_SENDS };
const RECEIVES_MIN: usize = SENDS_MIN / MAX_GROUP;

pub(super) type Cx<'a, P> = Context<'a, P, Shared<P>>;

impl<P: Platform> Cx<'_, P> {
    /// The context of a receive request.
    pub(super) fn slots(&mut self) -> Context<'_, P, Slots> {
        Context::new(self.conn, self.transport, &mut self.shared.slots)
    }

    /// The context of a send request.
    pub(super) fn scheduler(&mut self) -> Context<'_, P, Scheduler> {
        Context::new(self.conn, self.transport, &mut self.shared.scheduler)
    }
}

/// The ends of the request pools that other threads grow.
pub(crate) struct Pools<P: Platform> {
    sends: Arc<SharedPool<Plain<SendRequest<P>>, P>>,
    receives: Arc<SharedPool<Plain<ReceiveRequest<P>>, P>>,
}

impl<P: Platform> Pools<P> {
    pub(crate) fn new(pages: &P) -> Result<Self> {
        Ok(Self {
            sends: SharedPool::plain(SENDS_MIN, REQUESTS_PER_BLOCK, pages)?,
            receives: SharedPool::plain(RECEIVES_MIN, REQUESTS_PER_BLOCK, pages)?,
        })
    }

    /// Grows each pool that ran out, and returns whether any did.
    pub(crate) fn grow_if_empty(&self) -> Result<bool> {
        let (sends, receives) = (self.sends.grow_if_empty(), self.receives.grow_if_empty());
        Ok(sends? | receives?)
    }
}

pub(crate) struct Shared<P: Platform> {
    pub(super) scheduler: Scheduler,
    pub(super) slots: Slots,
    pub(super) sends: Pool<Plain<SendRequest<P>>, P>,
    pub(super) receives: Pool<Plain<ReceiveRequest<P>>, P>,
    /// How many connections have exported a buffer.
    pub(super) exporters: usize,
    pub(super) stripe_bytes_min: u32,
    /// A send that is shorter than this may go in a bundle, rather than as a write.
    pub(super) bundle_below: usize,
}

impl<P: Platform> Shared<P> {
    pub(crate) fn new(pools: &Pools<P>, limits: &EffectiveLimits, stripe_bytes_min: u32) -> Self {
        Self {
            scheduler: Scheduler::new(stripe_bytes_min),
            slots: Slots::new(limits.immediates),
            sends: Pool::new(&pools.sends),
            receives: Pool::new(&pools.receives),
            exporters: 0,
            stripe_bytes_min,
            bundle_below: usize::from(limits.has_slow_posts) * limits.eager_below,
        }
    }

    pub(crate) fn has_exports(&self) -> bool {
        self.exporters > 0
    }

    /// Whether peers may write on any rail, rather than only on their connections' home rails.
    pub(crate) fn expects_writes_on_all_rails(&self) -> bool {
        self.slots.expects_any_rail() || self.has_exports()
    }

    /// The buffer that a write with this immediate data was for, unless that is stale.
    pub(crate) fn owner_of(&self, slot: SlotId) -> Option<SlotOwner> {
        self.slots.find(slot)
    }

    /// Counts a stripe that has succeeded on `rail`, and tells the scheduler.
    pub(crate) fn on_stripe_done(&mut self, transport: &mut Transport<P>, rail: usize, op: Op) {
        let stats = transport.stats();
        match op.kind {
            OpKind::Write(_) => stats.rail(rail).sent.count(op.len),
            OpKind::Read(_) => stats.rail(rail).received.count(op.len),
            _ => {}
        }
        if op.len > SMALL_WRITE_BYTES {
            let now = stats.time_of(WriteEdge::End);
            self.scheduler.finished(rail, op.len, now);
        }
    }

    pub(crate) fn on_stripe_failed(&mut self, rail: usize, len: u32) {
        if len > SMALL_WRITE_BYTES {
            self.scheduler.failed(rail, len);
        }
    }

    pub(crate) fn take_slow_rails(&mut self) -> RailSet {
        self.scheduler.take_slow_rails()
    }
}
