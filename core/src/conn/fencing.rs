//! What the two ends of a connection that carries writes know of the receiver's fences.

use super::role::Context;
use crate::base::timeouts::FENCE_RUN_GAP;
use crate::base::{Error, RailSet, Result};
use crate::platform::Platform;
use crate::time::Instant;
use crate::wire::{Encoder, Fence, Routing};

/// Writes that fail this often in a run, with no progress in between, would fail on any rail.
const FUTILE_FENCES_MAX: u8 = 16;

/// The end that writes.
#[derive(Default)]
pub(crate) struct SenderFences {
    /// The receiver's count of fences in its last `Routing`, and the highest in anything from it.
    routed: u32,
    known: u32,
    /// The rails on which stripes wait for a fence.
    needed: RailSet,
    /// Those of them that the receiver has been asked for.
    requested: RailSet,
    /// Those of them where a write has failed, rather than been cancelled.
    failed: RailSet,
    /// Why the first of those did.
    cause: Option<Error>,
    /// As in a [`Fence`].
    stripes: u32,
}

impl SenderFences {
    /// The receiver has had so many `fences`.
    pub(crate) fn note_count(&mut self, fences: u32) {
        self.known = self.known.max(fences);
    }

    /// That news can overtake the `Routing` of a fence, whose old RMA targets are closed.
    pub(crate) fn is_routed(&self) -> bool {
        self.known <= self.routed
    }

    /// Whether `routing` tells of a fence that no earlier one did.
    pub(crate) fn is_news(&self, routing: &Routing) -> bool {
        routing.fences() > self.routed
    }

    /// Takes in `routing`, and returns whether it was news.
    pub(crate) fn note_routing(&mut self, routing: &Routing) -> bool {
        let is_news = self.is_news(routing);
        self.routed = self.routed.max(routing.fences());
        is_news
    }

    pub(crate) fn note_one_sided_stripe(&mut self) {
        self.stripes = self.stripes.wrapping_add(1);
    }

    /// A stripe on `rail` has failed with `error`, or else has been cancelled.
    pub(crate) fn need(&mut self, rail: usize, error: Option<Error>) {
        self.needed.insert(rail);
        if error.is_some() {
            self.failed.insert(rail);
        }
        self.cause = self.cause.or(error);
    }

    /// From now on stripes wait only on these `rails`, which are asked for anew.
    pub(crate) fn keep(&mut self, rails: RailSet) {
        (self.needed, self.requested, self.failed) = (rails, RailSet::NONE, self.failed & rails);
        self.cause.take_if(|_| rails.is_empty());
    }

    /// The first rail on which a stripe waits.
    pub(crate) fn awaited(&self) -> Option<usize> {
        self.needed.iter().next()
    }

    /// The error of a write that has failed and not been done again.
    pub(crate) fn cause(&self) -> Option<Error> {
        self.cause
    }

    /// Asks for the fences that stripes wait for, and returns whether nothing is left.
    pub(crate) fn request<P: Platform, S>(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        for rail in (self.needed - self.requested).iter() {
            let fence = Fence {
                rail: rail as u8,
                epoch: cx.conn.route().epoch(rail).into(),
                has_failed: self.failed.contains(rail).into(),
                stripes: self.stripes.into(),
            };
            if !cx.notify(&fence)? {
                return Ok(false);
            }
            self.requested.insert(rail);
        }
        Ok(true)
    }
}

/// The end that is written to.
#[derive(Default)]
pub(crate) struct ReceiverFences {
    /// The engine's count of fences when the sender was last told where to write.
    routed_at: Option<u32>,
    /// Whether the sender is waiting to be told again.
    is_asked: bool,
    /// How many fences the sender has asked for in its latest run, with what progress, and when last.
    run: u8,
    progress: u64,
    asked_at: Instant,
}

impl ReceiverFences {
    pub(crate) fn routed_at(&self) -> Option<u32> {
        self.routed_at
    }

    /// Whether the sender knows of all the present RMA targets.
    pub(crate) fn is_routed<P: Platform, S>(&self, cx: &Context<'_, P, S>) -> bool {
        self.routed_at == Some(cx.transport.fences())
    }

    /// Whether the sender waits for a `Routing`.
    pub(crate) fn is_awaited(&self) -> bool {
        self.is_asked || self.routed_at.is_none()
    }

    /// As [`Context::send_routing`].
    pub(crate) fn send_routing<P: Platform, S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        routing: &Routing,
        trailer: impl FnOnce(&mut Encoder<'_>),
    ) -> Result<bool> {
        let is_sent = cx.send_routing(routing, trailer)?;
        if is_sent {
            (self.routed_at, self.is_asked) = (Some(cx.transport.fences()), false);
        }
        Ok(is_sent)
    }

    /// The sender cannot write. If a fence of ours explains that, it must be told of the fence. If none
    /// does, one is needed: then this returns true. `progress` is any count that grows as data arrives.
    pub(crate) fn on_request<P: Platform, S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        fence: Fence,
        progress: u64,
    ) -> Result<bool> {
        let (rail, now) = (usize::from(fence.rail), cx.transport.clock());
        if rail >= cx.conn.route().rails() {
            return Err(Error::Protocol("it named a rail that does not exist"));
        }
        let is_needed = fence.epoch.get() >= cx.transport.queue(rail).epoch();
        if is_needed && fence.has_failed != 0 {
            let progress = progress + u64::from(fence.stripes.get());
            if self.progress != progress || now.since(self.asked_at) > FENCE_RUN_GAP {
                self.run = 0;
            }
            (self.run, self.progress, self.asked_at) = (self.run + 1, progress, now);
            if !cx.conn.route().peer().fails_over() || self.run > FUTILE_FENCES_MAX {
                return Err(Error::PeerWriteFailed(rail));
            }
        }
        self.is_asked |= is_needed || !self.is_routed(cx);
        Ok(is_needed)
    }
}
