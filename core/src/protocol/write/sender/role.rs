//! What RDMA's sender does as its connection opens, waits and ends.

use zerocopy::FromZeros;

use super::{FencesNeeded, Sender};
use crate::base::{Error, Result};
use crate::conn::role::Role;
use crate::mr::MrState;
use crate::msgbuff::Parked;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::write::shared::{Cx, Shared};
use crate::stats::{StallReason, Wait, Work};
use crate::wire::{Encoder, Filled, Receipt, Routing};

impl<P: Platform> Role<P, Shared<P>> for Sender<P> {
    fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn receives_done(&self) -> u64 {
        self.matched
    }

    fn uses(&self, mr: &MrState<P>) -> bool {
        self.requests()
            .filter_map(|it| it.span())
            .any(|span| span.is_in(mr))
    }

    fn oldest_wait(&self, cx: &Cx<'_, P>) -> Option<Wait> {
        let no_room = StallReason::NoRoom(cx.conn.route().home());
        let unmatched = |tag| match &self.current {
            None => StallReason::NotPosted,
            Some(current) if current.find(tag).is_none() => StallReason::WrongTag(tag),
            Some(_) => no_room,
        };
        let Some(request) = self.requests().min_by_key(|it| it.started.number) else {
            let send = self.numbers.waiting(cx.transport.clock())?;
            return Some(Wait::new(
                Work::Send,
                send.number,
                send.bytes,
                unmatched(send.tag),
            ));
        };
        let number = request.started.number;
        let reason = match request.stall_reason(cx.conn, self.is_routed()) {
            None => unmatched(request.tag()),
            Some(_) if self.is_in_unposted_bundle(number) => no_room,
            Some(reason) => reason,
        };
        Some(Wait::new(Work::Send, number, request.size(), reason))
    }

    fn post_pending(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if let Some(receives) = cx.conn.remote_receives() {
            let is_stuck = (self.matched >= receives && !self.unmatched.is_empty())
                || self.requests().any(|it| it.is_blocked_one_sided());
            return if is_stuck {
                Err(Error::PeerClosed)
            } else {
                Ok(true)
            };
        }
        // Until a probe gets through, each write would only fail, and cost the receiver a fence.
        if !cx.conn.route().has_enabled_rail() {
            return Ok(false);
        }
        let is_sent = self.return_recalled(cx, None)?
            & (self.request_fences(cx)? && self.history.confirm(|filled| cx.notify(filled))?)
            & self.post_bundle(cx)?;
        while self.is_routed()
            && let Some(&id) = self.unposted.front()
        {
            if let Some(request) = &mut self.requests[id.index()]
                && !request.post(&mut cx.narrow(|it| &mut it.scheduler), id)?
            {
                break;
            }
            self.unposted.pop_front();
        }
        Ok(is_sent && self.unposted.is_empty())
    }

    /// Writes in flight keep their own reference to the user's memory.
    fn discard(&mut self, cx: &mut Cx<'_, P>) {
        for mut request in self
            .requests
            .iter_mut()
            .filter_map(Option::take)
            .take(self.in_flight)
        {
            request.bundled_after = None;
            request.release(cx.transport);
            cx.shared.sends.put(request);
        }
        (self.in_flight, self.fences_needed) = (0, FencesNeeded::default());
        self.unposted.clear();
        self.unmatched.clear();
        cx.transport
            .recycle(self.bundle.take().map(|(packet, _)| packet));
        cx.transport
            .recycle(self.current.take().map(|it| it.packet));
        for (_, parked) in self.adverts.drain() {
            if let Parked::Message(advert) = parked {
                cx.transport.recycle(advert.packet);
            }
        }
    }

    /// The receives that it completed settle the stripes that were sent to those.
    fn on_remote_closed(&mut self, cx: &mut Cx<'_, P>, _: &[Filled]) -> Result {
        let oldest = cx.conn.remote_receives().unwrap_or(0).into();
        self.on_receipt(
            cx,
            &Receipt {
                oldest,
                ..Receipt::new_zeroed()
            },
        );
        Ok(())
    }

    fn on_routing(
        &mut self,
        cx: &mut Cx<'_, P>,
        routing: &Routing,
        route: SharedRoute<P>,
    ) -> Result {
        if cx.conn.is_first_routing(routing, &route)? || routing.fences() > self.fences_routed {
            cx.conn.adopt_route(routing, route);
            (self.fences_routed, self.secret) = (routing.fences(), Some(routing.secret.get()));
            self.credit = self.credit.max(routing.credit.get());
            self.history.on_receipt(&routing.receipt);
            self.on_receipt(cx, &routing.receipt);
        }
        Ok(())
    }

    /// It will not be there to answer a fence that has lost its immediates.
    fn write_close_trailer(&self, encoder: &mut Encoder<'_>) {
        self.history
            .all()
            .for_each(|filled| *encoder.push() = filled);
    }

    fn write_error(&self) -> Option<Error> {
        self.fences_needed.cause
    }
}
