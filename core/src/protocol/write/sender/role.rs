//! What RDMA's sender does as its connection opens, waits and ends.

use core::borrow::BorrowMut;

use zerocopy::FromZeros;

use super::Sender;
use crate::base::{Error, RailSet, RequestId, Result};
use crate::conn::Conn;
use crate::conn::role::{Context, Role};
use crate::mr::MrState;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::write::shared::Shared;
use crate::stats::{StallReason, Wait, Work};
use crate::wire::{Encoder, Message, Receipt, Routing};

impl<P: Platform, S: BorrowMut<Shared<P>>> Role<P, S> for Sender<P> {
    fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn receives_done(&self, _: &Conn<P>) -> u64 {
        self.matched
    }

    fn uses(&self, _: &Context<'_, P, S>, mr: &MrState<P>) -> bool {
        let mut spans = self.requests().filter_map(|it| it.span());
        spans.any(|span| span.is_in(mr))
    }

    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait> {
        let no_room = StallReason::NoRoom(cx.conn.route().home());
        let unmatched = |tag| match &self.current {
            None => StallReason::NotPosted,
            Some(current) if current.find(tag, &self.ring).is_none() => StallReason::WrongTag(tag),
            Some(_) => no_room,
        };
        let Some(request) = self.requests().min_by_key(|it| it.started.number) else {
            let send = cx.conn.sends.waiting(cx.transport.clock())?;
            return Some(Work::Send.waits(send.number, send.bytes, unmatched(send.tag)));
        };
        let number = request.started.number;
        let reason = match request.stall_reason(cx.conn, self.fences.is_routed()) {
            None => unmatched(request.tag()),
            Some(_) if self.is_in_unposted_bundle(number) => no_room,
            Some(reason) => reason,
        };
        Some(Work::Send.waits(number, request.size(), reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let cx = &mut cx.part();
        self.read_ring(cx);
        if let Some(receives) = cx.conn.remote_receives() {
            let is_stuck = self.matched >= receives && !self.unmatched.is_empty();
            return (!is_stuck).then_some(true).ok_or(Error::PeerClosed);
        }
        // Until a probe gets through, each write would only fail, and cost the receiver a fence.
        if !cx.conn.route().has_enabled_rail() {
            return Ok(false);
        }
        let is_sent = self.return_recalled(cx, None)?
            & (self.fences.request(cx)? && self.history.confirm(|filled| cx.notify(filled))?)
            & self.post_bundle(cx)?
            & self.ring.offer(cx)?;
        while self.fences.is_routed()
            && let Some(&id) = self.unposted.front()
        {
            if let Some(request) = &mut self.requests[id.index()]
                && !request.post(cx, id)?
            {
                break;
            }
            self.unposted.pop_front();
        }
        Ok(is_sent && self.unposted.is_empty())
    }

    fn poll_memory(&mut self, cx: &mut Context<'_, P, S>) {
        self.read_ring(&mut cx.part());
    }

    fn on_scan(&mut self, cx: &mut Context<'_, P, S>) {
        cx.post_barrier(self.sent_in_messages);
    }

    /// Writes in flight keep their own reference to the user's memory.
    fn discard(&mut self, cx: &mut Context<'_, P, S>) {
        let cx = &mut cx.part();
        let requests = self.requests.iter_mut().filter_map(Option::take);
        for mut request in requests.take(self.in_flight) {
            request.bundled_after = None;
            request.release(cx.transport);
            cx.shared.sends.put(request);
        }
        self.in_flight = 0;
        self.fences.keep(RailSet::NONE);
        self.unposted.clear();
        self.unmatched.clear();
        cx.transport.recycle(self.bundle.take().map(|it| it.0));
        cx.transport
            .recycle(self.current.take().and_then(|it| it.packet));
        self.adverts.drain().for_each(|it| cx.transport.recycle(it));
    }

    /// The receives that it completed settle the stripes that were sent to those.
    fn on_remote_closed(&mut self, cx: &mut Context<'_, P, S>, _: &[u8]) -> Result {
        let cx = &mut cx.part();
        let mut receipt = Receipt::new_zeroed();
        receipt.oldest = cx.conn.remote_receives().unwrap_or(0).into();
        self.on_receipt(cx, &receipt);
        Ok(())
    }

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        if let Message::Recall(recall) = message {
            self.recalled = self.recalled.max(recall.before.get());
            cx.mark_pending();
        }
        Ok(matches!(message, Message::Recall(_)))
    }

    /// Finishes `newest`, and the sends that were bundled with it.
    #[inline(always)]
    fn on_delivered(&mut self, cx: &mut Context<'_, P, S>, rail: usize, newest: RequestId) {
        let cx = &mut cx.part();
        cx.note_data_sent();
        let mut next = Some(newest);
        while let Some(id) = next
            && let Some(request) = &mut self.requests[id.index()]
        {
            next = request.bundled_after.take();
            self.sent_in_messages += 1;
            let bytes = request.on_message_done();
            cx.transport.stats().rail(rail).sent.count(bytes);
            self.finish_if_done(cx, id);
        }
    }

    fn was_received(&self, conn: &Conn<P>, request: RequestId) -> bool {
        let request = self.requests[request.index()].as_ref();
        request.is_some_and(|it| it.was_received(conn))
    }

    fn on_routing(
        &mut self,
        cx: &mut Context<'_, P, S>,
        routing: &Routing,
        route: SharedRoute<P>,
    ) -> Result {
        let cx = &mut cx.part();
        if cx.conn.is_first_routing(routing, &route)? | self.fences.note_routing(routing) {
            cx.conn.adopt_route(routing, route);
            self.secret = Some(routing.secret.get());
            self.credit = self.credit.max(routing.credit.get());
            self.history.on_receipt(&routing.receipt);
            self.on_receipt(cx, &routing.receipt);
        }
        Ok(())
    }

    /// It will not be there to answer a fence that has lost its immediates.
    fn write_close_trailer(&self, encoder: &mut Encoder<'_>) {
        self.history.all().for_each(|it| *encoder.push() = it);
    }

    fn write_error(&self) -> Option<Error> {
        self.fences.cause()
    }
}
