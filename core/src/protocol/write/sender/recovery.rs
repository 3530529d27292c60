//! How a sender gets over a failed write, and over a fence.
//!
//! A receiver replaces all its RMA targets when it aborts a connection, and one of them when a sender's
//! write there has failed. That stops every sender's writes to it. A failed stripe waits until the
//! receiver says what arrived, and where the rest should go. No stripe is written twice without that
//! word, since the first write may still land.

use super::request::Retry;
use super::{FencesNeeded, Sender};
use crate::base::{Error, MAX_SENDS, RailSet, RequestId, Result};
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::transport::StripeId;
use crate::wire::{Fence, Receipt};

impl<P: Platform> Sender<P> {
    /// A stripe has failed with `error`, or else has been cancelled.
    pub(crate) fn on_stripe_failed(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: StripeId,
        error: Option<Error>,
    ) {
        let Some(request) = &mut self.requests[id.request.index()] else {
            return;
        };
        match request.on_stripe_failed(cx, id.index) {
            Retry::Arrived => self.on_stripe_done(cx, id),
            Retry::Now => self.queue_unposted(cx, id.request),
            Retry::AfterFence(rail) => {
                let needed = &mut self.fences_needed;
                needed.rails.insert(rail);
                if error.is_some() {
                    needed.failed.insert(rail);
                }
                needed.cause = needed.cause.or(error);
                cx.mark_pending();
            }
        }
    }

    /// Settles the stripes that `receipt` speaks of, and queues those that can be posted again.
    pub(super) fn on_receipt(&mut self, cx: &mut Cx<'_, P>, receipt: &Receipt) {
        let mut rails = RailSet::NONE;
        let ids = if self.in_flight == 0 { 0 } else { MAX_SENDS };
        for id in (0..ids).map(|index| RequestId(index as u8)) {
            let Some(request) = &mut self.requests[id.index()] else {
                continue;
            };
            rails = rails | request.on_receipt(cx.conn, receipt);
            if request.has_unposted() {
                self.queue_unposted(cx, id);
            }
            self.finish_if_done(cx, id);
        }
        self.unposted
            .retain(|id| self.requests[id.index()].is_some());
        self.fences_needed = FencesNeeded {
            rails,
            requested: RailSet::NONE,
            failed: self.fences_needed.failed & rails,
            cause: self.fences_needed.cause.filter(|_| !rails.is_empty()),
        };
    }

    /// Asks for the fences that stripes wait for, and returns whether nothing is left.
    pub(super) fn request_fences(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let needed = &mut self.fences_needed;
        for rail in (needed.rails - needed.requested).iter() {
            let fence = Fence {
                rail: rail as u8,
                epoch: cx.conn.route().epoch(rail).into(),
                has_failed: needed.failed.contains(rail).into(),
            };
            if !cx.notify(&fence)? {
                return Ok(false);
            }
            needed.requested.insert(rail);
        }
        Ok(true)
    }
}
