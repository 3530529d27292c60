//! What an engine's RDMA connections share. An idle connection holds none of it.

use super::receiver::request::ReceiveRequest;
use super::sender::request::SendRequest;
use super::slots::{SlotOwner, Slots};
use crate::base::{MAX_GROUP, MAX_SENDS, Result};
use crate::conn::role::Context;
use crate::mr::{Plain, Pool, SharedPool};
use crate::platform::Platform;
use crate::sync::Arc;
use crate::transport::EffectiveLimits;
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

    /// Leaves some of the completion queues' room for immediates to another protocol, and returns how much.
    pub(crate) fn give_up_immediates(&mut self) -> usize {
        self.slots.give_up_half()
    }
}
