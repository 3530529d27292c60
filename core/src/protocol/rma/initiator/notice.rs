//! Sends each stream's notices in order, as soon as the target can tell when to apply them.
//!
//! It cannot see a stripe that has no number, so a notice is held until those before it have ended.

use zerocopy::FromZeros;

use super::Initiator;
use crate::base::{Result, StepId, rarely};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::Stage;
use crate::rail::{MAX_RAILS, Post};
use crate::transport::{Op, OpKind};
use crate::wire::{Counter, Notice};

impl Initiator {
    /// Sends the notice at `index`, all of whose stream's earlier steps have started, or else has it wait.
    #[inline(always)]
    pub(super) fn start_notice<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        stream: u32,
        index: u32,
    ) {
        let (state, steps) = (&mut self.streams[stream as usize], &mut cx.shared.steps);
        if state.unnumbered > 0 || !state.held.is_empty() {
            (steps[index].batch, steps[index].awaited) = (state.batch, state.unnumbered);
            (state.batch, state.unnumbered) = (state.batch.wrapping_add(1), 0);
            return state.held.push(steps, index);
        }
        let may_send = self.notices.is_empty() && self.window.has_room();
        if !may_send || !matches!(self.send_notice(cx, index), Ok(true)) {
            self.await_number(cx, index);
        }
    }

    #[cold]
    fn await_number<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        self.notices.push(&mut cx.shared.steps, index);
        cx.mark_pending();
    }

    /// A stripe of `stream` that had no number has ended. It was in this `batch`.
    pub(super) fn on_unnumbered_ended<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        stream: u16,
        batch: u32,
    ) {
        let (state, steps) = (&mut self.streams[usize::from(stream)], &mut cx.shared.steps);
        if batch == state.batch {
            state.unnumbered -= 1;
            return;
        }
        let mut notice = state.held.front();
        while let Some(other) = notice.filter(|&it| steps[it].batch != batch) {
            notice = state.held.behind(steps, other);
        }
        steps[notice.expect("a notice waits for it")].awaited -= 1;
        while let held = &mut self.streams[usize::from(stream)].held
            && let Some(index) = held.front().filter(|&it| cx.shared.steps[it].awaited == 0)
        {
            held.pop(&mut cx.shared.steps);
            self.await_number(cx, index);
        }
    }

    /// Sends the notices that can have a number, and returns whether no rail has refused one.
    pub(super) fn send_notices<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        while let Some(index) = self.notices.front().filter(|_| self.window.has_room()) {
            let is_given_up = self.is_given_up(cx, index);
            if !is_given_up && !self.send_notice(cx, index)? {
                return Ok(false);
            }
            self.notices.pop(&mut cx.shared.steps);
            if is_given_up {
                self.end_step(cx, index);
            }
        }
        Ok(true)
    }

    /// Returns whether the rail took it.
    #[inline(never)]
    fn send_notice<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) -> Result<bool> {
        let (step, completions) = (&mut cx.shared.steps[index], &mut cx.shared.completions);
        let (request, bytes) = (
            &completions.requests[step.request],
            completions.bytes(step.request),
        );
        let stream = &mut self.streams[usize::from(request.stream)];
        let notice = Notice {
            number: self.window.next().into(),
            base: self.window.base().into(),
            after: stream.numbers(&self.window).into(),
            has_signal: request.counter.is_some().into(),
            has_notification: request.has_notification.into(),
            counter: request.counter.unwrap_or_else(Counter::new_zeroed),
        };
        let mut packet = cx.transport.encode(cx.conn.to(), &notice, |encoder| {
            if !bytes.is_empty() {
                encoder.extend(bytes.len()).copy_from_slice(bytes);
            }
        });
        let op = Op::new(OpKind::Notice(StepId::new(index)), cx.conn.id(), 0);
        let post = cx.transport.send(cx.conn.route(), op, &mut packet);
        if !matches!(post, Ok(Post::Accepted)) {
            cx.transport.recycle(rarely(packet));
            return post.map(|_| false);
        }
        let (number, rail) = (
            Some(stream.take_number(&mut self.window)),
            cx.conn.route().home() % MAX_RAILS,
        );
        completions.requests[step.request].notice = number;
        (step.stage, step.number, step.rail) = (Stage::Posted, number, rail as u8);
        self.posted[rail] += 1;
        Ok(true)
    }
}
