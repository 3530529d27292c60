//! What an initiator does as its link opens, hears from the target, waits and ends.

use core::borrow::BorrowMut;

use zerocopy::{FromBytes, IntoBytes};

use super::Initiator;
use super::completion::free_step;
use crate::base::{Error, RailSet, Result};
use crate::conn::Conn;
use crate::conn::role::{Context, Role};
use crate::mr::MrState;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::rma::shared::{Cx, Shared};
use crate::protocol::rma::step::{Action, Owner};
use crate::stats::{StallReason, Wait, Work};
use crate::transport::OpKind;
use crate::wire::{Encoder, Message, Released, Routing, Traffic, Window};

impl Initiator {
    /// The connection has taken the route of `routing`, or of a later one.
    pub(crate) fn on_rerouted<P: Platform>(&mut self, cx: &mut Cx<'_, P>, routing: &Routing) {
        if self.fences.note_routing(routing) {
            self.window.on_fence();
            self.recover_all(cx);
        }
    }

    /// Has the answer to the target's withdrawals wait for the stripes that can still reach those regions.
    fn find_withdrawn<P: Platform>(&mut self, cx: &mut Cx<'_, P>) {
        for index in self.steps_to_search(cx) {
            let step = &cx.shared.steps[index];
            if cx.shared.is_step_of(cx.conn.id().index(), index)
                && step.may_reach_target()
                && !step.delays_release
                && step.region.is_some_and(|it| self.refusal(cx, it).is_some())
            {
                cx.shared.steps[index].delays_release = true;
                self.delaying_release += 1;
            }
        }
    }

    /// These return whether nothing is left that a rail has refused.
    fn send_released<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let withdrawals = self.regions.withdrawals;
        if self.released < withdrawals.get() && self.delaying_release == 0 {
            if !cx.notify(&Released { withdrawals })? {
                return Ok(false);
            }
            self.released = withdrawals.get();
        }
        Ok(true)
    }

    pub(super) fn send_settled<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if self.window.owes_settled() && !cx.conn.is_remote_closed() {
            if !cx.send(cx.op(OpKind::Barrier, 0), &self.window.settled(), |_| {})? {
                return Ok(false);
            }
            self.window.note_settled_sent();
        }
        Ok(true)
    }

    /// The target has no completion for a get, nor for every put.
    fn send_traffic<P: Platform, S>(&mut self, cx: &mut Context<'_, P, S>) {
        let has_any = self.traffic.as_bytes().iter().any(|&byte| byte != 0);
        if has_any && !cx.conn.is_remote_closed() && cx.notify(&self.traffic) == Ok(true) {
            self.traffic = Traffic::default();
        }
    }

    /// Whether anything waits that only the target could let go on.
    fn has_unposted(&self) -> bool {
        let has_queued = |it: &super::Stream| !it.queued.is_empty() || !it.held.is_empty();
        !self.unposted.is_empty()
            || !self.notices.is_empty()
            || self.fences.awaited().is_some()
            || self.streams.iter().any(has_queued)
    }

    /// Ends the transfers whose steps have been discarded, with `error`, if their owner passes `test`.
    fn fail_requests<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        error: Error,
        test: fn(Owner) -> bool,
    ) {
        let (link, mut indices) = (
            cx.conn.id().index(),
            cx.shared.completions.requests.indices(),
        );
        while self.unfinished > 0
            && let Some(index) = indices.next()
        {
            let request = &mut cx.shared.completions.requests[index];
            if request.link == link && test(request.owner) {
                request.error = Some(error);
                self.finish(cx, index);
            }
        }
    }
}

impl<P: Platform, S: BorrowMut<Shared<P>>> Role<P, S> for Initiator {
    fn is_idle(&self) -> bool {
        self.unfinished == 0
    }

    fn receives_done(&self, _: &Conn<P>) -> u64 {
        self.window.next()
    }

    fn uses(&self, cx: &Context<'_, P, S>, mr: &MrState<P>) -> bool {
        let shared: &Shared<P> = (*cx.shared).borrow();
        let uses = |index| {
            shared.is_step_of(cx.conn.id().index(), index)
                && shared.steps[index]
                    .span
                    .as_ref()
                    .is_some_and(|it| it.is_in(mr))
        };
        self.unfinished > 0 && shared.steps.indices().any(uses)
    }

    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait> {
        let (stripe, busy) = (0, self.posted.iter().position(|&count| count > 0));
        let reason = match (self.fences.awaited(), busy) {
            _ if self.unfinished == 0 => return None,
            (Some(rail), _) => StallReason::Unfenced { stripe, rail },
            (_, Some(rail)) => StallReason::Unacknowledged { stripe, rail },
            _ if !self.fences.is_routed() => StallReason::Unrouted,
            _ if !self.notices.is_empty() => StallReason::NotApplied,
            _ => StallReason::NoRoom(cx.conn.route().home()),
        };
        Some(Work::Transfer.waits(self.finished, 0, reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let cx = &mut cx.part();
        if cx.conn.is_remote_closed() {
            return (!self.has_unposted())
                .then_some(self.delaying_cancel == 0)
                .ok_or(Error::PeerClosed);
        }
        // Until a probe gets through, each write would only fail, and cost the target a fence.
        if !cx.conn.route().has_enabled_rail() {
            return Ok(false);
        }
        Ok(self.fences.request(cx)?
            & self.send_settled(cx)?
            & self.send_released(cx)?
            & self.post_all(cx)?
            & (self.delaying_cancel == 0))
    }

    fn on_scan(&mut self, cx: &mut Context<'_, P, S>) {
        self.send_traffic(cx);
    }

    /// Operations in flight keep their own reference to the user's memory, so a queue hears of its transfers
    /// only with the link's error.
    fn discard(&mut self, cx: &mut Context<'_, P, S>) {
        let cx = &mut cx.part();
        for index in self.steps_to_search(cx) {
            if cx.shared.is_step_of(cx.conn.id().index(), index) {
                let step = &mut cx.shared.steps[index];
                if step.action == Action::Put && step.region.is_some() && step.may_reach_target() {
                    cx.conn.route().peer().note_aborted_writes();
                }
                (step.delays_release, step.delays_cancel) = (false, false);
                free_step(cx, index);
            }
        }
        self.fail_requests(cx, Error::Aborted, |it| {
            matches!(it, Owner::Sender(_) | Owner::Gone)
        });
    }

    fn on_error_shown(&mut self, cx: &mut Context<'_, P, S>, error: Error) {
        self.fail_requests(&mut cx.part(), error, |it| matches!(it, Owner::Queue(..)));
    }

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        let (Message::Window(window), true) = (message, self.is_open) else {
            return Ok(false);
        };
        self.window.update(window)?;
        if !self.notices.is_empty() {
            cx.mark_pending();
        }
        Ok(true)
    }

    fn on_remote_closed(&mut self, cx: &mut Context<'_, P, S>, trailer: &[u8]) -> Result {
        if let (Ok(window), true) = (Window::ref_from_bytes(trailer), self.is_open) {
            self.window.update(window)?;
            self.recover_all(&mut cx.part());
        }
        Ok(())
    }

    fn on_routing(
        &mut self,
        cx: &mut Context<'_, P, S>,
        routing: &Routing,
        route: SharedRoute<P>,
    ) -> Result {
        let (cx, is_first) = (&mut cx.part(), !self.is_open);
        cx.conn.is_first_routing(routing, &route)?;
        let has_withdrawn = routing.regions.withdrawals > self.regions.withdrawals;
        if is_first {
            self.window.open(&routing.window)?;
        } else if has_withdrawn || self.fences.is_news(routing) {
            self.window.update(&routing.window)?;
        } else {
            return Ok(());
        }
        cx.conn.adopt_route(routing, route);
        (self.is_open, self.regions) = (true, routing.regions);
        self.on_rerouted(cx, routing);
        if has_withdrawn {
            self.find_withdrawn(cx);
        }
        Ok(())
    }

    fn before_close(&mut self, cx: &mut Context<'_, P, S>) {
        self.send_traffic(cx);
    }

    /// It will not be there to answer a fence that has lost its immediates.
    fn write_close_trailer(&self, encoder: &mut Encoder<'_>) {
        *encoder.push() = self.window.settled();
    }

    fn rails_to_cancel(&mut self, cx: &mut Context<'_, P, S>) -> RailSet {
        match self.delaying_cancel > 0 && !cx.conn.has_ended() {
            true => self.hurry_cancels(&mut cx.part()),
            false => RailSet::NONE,
        }
    }

    fn write_error(&self) -> Option<Error> {
        self.fences.cause()
    }
}
