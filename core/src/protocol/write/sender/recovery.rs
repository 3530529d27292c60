//! How a sender gets over a failed write, and over a fence.
//!
//! A receiver replaces all its RMA targets when it aborts a connection, and one of them when a sender's
//! write there has failed. That stops every sender's writes to it. A failed stripe waits until the
//! receiver says what arrived, and where the rest should go. No stripe is written twice without that
//! word, since the first write may still land.

use super::Sender;
use super::request::Retry;
use crate::base::{Error, MAX_SENDS, RailSet, RequestId};
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::transport::StripeId;
use crate::wire::Receipt;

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
                self.fences.need(rail, error);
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
        self.fences.keep(rails);
    }
}
