//! What becomes of a step whose operation has ended, and of its transfer.
//!
//! A write that has failed may still land. So it is done again, under the same number, only when the target
//! has fenced that rail and says that the number is missing.

use core::mem;

use super::post::{record, record_if_large};
use super::{Initiator, gather};
use crate::base::timeouts::FLUSH_WITHOUT_READ;
use crate::base::{Error, RailSet, SMALL_WRITE_BYTES, StepId, rarely};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::{Action, Owner, ReadBack, Stage};
use crate::rail::MAX_RAILS;
use crate::stats::{Direction, Step};

impl Initiator {
    /// The operation of a step has succeeded.
    #[inline(always)]
    pub(crate) fn on_done<P: Platform>(&mut self, cx: &mut Cx<'_, P>, id: StepId) {
        let (index, step) = (id.index(), &mut cx.shared.steps[id.index()]);
        self.posted[usize::from(step.rail) % MAX_RAILS] -= 1;
        if step.action == Action::Notice {
            self.end_step(cx, index);
        } else if step.read_back == ReadBack::AfterData {
            self.read_back(&mut cx.reborrow(), index);
        } else {
            self.end_landed_stripe(cx, index);
        }
    }

    #[cold]
    fn read_back<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let (step, unreachable) = (
            &mut cx.shared.steps[index],
            cx.transport.loopback().peer().disabled(),
        );
        step.read_back = ReadBack::Due;
        if step.action == Action::Get && unreachable.contains(step.rail.into()) {
            step.read_back = ReadBack::Skipped;
            self.skipped_until = cx.transport.now().plus(FLUSH_WITHOUT_READ);
        }
        self.post_again(cx, index);
    }

    /// The operation of a stripe has failed with `error`, or else has been cancelled.
    pub(crate) fn on_failed<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: StepId,
        error: Option<Error>,
    ) {
        let (index, step) = (id.index(), &mut cx.shared.steps[id.index()]);
        let rail = usize::from(step.rail);
        self.posted[rail] -= 1;
        step.stage = Stage::AwaitingFence;
        if step.read_back == ReadBack::Due {
            step.read_back = ReadBack::AfterData;
        }
        if !self.has_arrived(cx, id) {
            cx.transport.stats().rail(rail).retries += 1;
            record(cx, Step::PieceFailed, index);
        }
        if !self.recover(cx, index) {
            self.fences.need(rail, error);
            cx.mark_pending();
        }
    }

    /// Whether the target has said that it has the write or the notice of a step.
    pub(crate) fn has_arrived<P: Platform>(&self, cx: &Cx<'_, P>, id: StepId) -> bool {
        let number = cx.shared.steps[id.index()].number;
        number.is_some_and(|it| self.window.has_arrived(it))
    }

    /// Moves a failed stripe on, and returns false if it needs a fence first.
    fn recover<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) -> bool {
        let step = &cx.shared.steps[index];
        if self.has_arrived(cx, StepId::new(index)) {
            self.end_landed_stripe(cx, index);
        } else if step.epoch != cx.conn.route().epoch(step.rail.into()) {
            self.post_again(cx, index);
        } else {
            return false;
        }
        true
    }

    /// Applies the target's latest word to the stripes that have failed.
    pub(super) fn recover_all<P: Platform>(&mut self, cx: &mut Cx<'_, P>) {
        if self.fences.awaited().is_none() {
            return;
        }
        let mut rails = RailSet::NONE;
        for index in self.steps_to_search(cx) {
            if cx.shared.is_step_of(cx.conn.id().index(), index)
                && cx.shared.steps[index].stage == Stage::AwaitingFence
                && !self.recover(cx, index)
            {
                rails.insert(cx.shared.steps[index].rail.into());
            }
        }
        self.fences.keep(rails);
    }

    /// The indices among which its steps are.
    pub(super) fn steps_to_search<P: Platform>(&self, cx: &Cx<'_, P>) -> core::ops::Range<u32> {
        match self.unfinished {
            0 => 0..0,
            _ => cx.shared.steps.indices(),
        }
    }

    #[cold]
    fn post_again<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        self.note_left_target(cx, index);
        self.await_rail(cx, index);
    }

    /// Nothing that has been posted for the stripe at `index` can reach the target any more.
    #[inline(always)]
    fn note_left_target<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let step = &mut cx.shared.steps[index];
        let (delays_release, delays_cancel) =
            (mem::take(&mut step.delays_release), step.delays_cancel);
        if delays_cancel {
            self.stop_delaying_cancel(&mut cx.reborrow(), index);
        }
        if delays_release {
            rarely(&mut *self).delaying_release -= 1;
            cx.mark_pending();
        }
    }

    #[inline(always)]
    pub(super) fn end_landed_stripe<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let step = &cx.shared.steps[index];
        let tallies = match step.action {
            Action::Get => &mut self.traffic.gets,
            _ => &mut self.traffic.puts,
        };
        let tally = &mut tallies[usize::from(step.rail) % MAX_RAILS];
        tally.messages = tally.messages.get().wrapping_add(1).into();
        tally.bytes += u64::from(step.len);
        self.fences.note_one_sided_stripe();
        if let Some(number) = step.number {
            self.window.settle(number);
            if self.window.owes_settled() {
                self.send_settled_now(&mut cx.reborrow());
            }
        }
        record_if_large(cx, Step::PieceDone, index);
        self.note_left_target(cx, index);
        self.end_stripe(cx, index);
    }

    /// Ends a stripe of a failed transfer. Its notice must not be applied without it, and the two are
    /// settled in one message.
    #[cold]
    pub(super) fn give_up_stripe<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let step = &cx.shared.steps[index];
        let notice = cx.shared.completions.requests[step.request].notice;
        for number in step.number.into_iter().chain(notice) {
            self.window.give_up(number);
        }
        self.send_settled_now(cx);
        self.end_stripe(cx, index);
    }

    /// This cannot wait, as the owner may make no more calls. A refusal or an error is tried again.
    #[cold]
    fn send_settled_now<P: Platform>(&mut self, cx: &mut Cx<'_, P>) {
        if self.send_settled(cx) != Ok(true) {
            cx.mark_pending();
        }
    }

    #[inline(always)]
    fn end_stripe<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let step = &cx.shared.steps[index];
        let (request, is_numbered, batch) = (step.request, step.number.is_some(), step.batch);
        if step.len > SMALL_WRITE_BYTES {
            self.large_bytes -= u64::from(step.len);
            if !self.awaiting_bytes.is_empty() && self.has_room_for_bytes() {
                cx.mark_pending();
            }
        }
        if !is_numbered {
            let stream = cx.shared.completions.requests[request].stream;
            self.on_unnumbered_ended(&mut cx.reborrow(), stream, batch);
        }
        self.end_step(cx, index);
    }

    /// Frees a step that is in no list.
    #[inline(always)]
    pub(super) fn end_step<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let request = free_step(cx, index);
        let steps = &mut cx.shared.completions.requests[request].steps;
        *steps -= 1;
        if *steps == 0 {
            self.finish(cx, request);
        }
    }

    /// Shows the owner that the transfer at `index` has ended.
    #[inline(always)]
    pub(super) fn finish<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let request = &cx.shared.completions.requests[index];
        let (started, len, has_failed) = (request.started, request.len, request.error.is_some());
        match request.owner {
            Owner::Gone if has_failed => {}
            _ if has_failed => rarely(cx.reborrow()).record(Step::SendDone, started.number, 0),
            Owner::Sender(id) => cx.end_send(id, started, len),
            _ if request.is_recorded => cx.record_send_done(started, len),
            _ => cx.transport.stats().finish(Direction::Send, started),
        }
        cx.transport.stats().counts().one_sided += u64::from(!has_failed);
        (self.unfinished, self.finished) = (self.unfinished - 1, self.finished + 1);
        cx.shared.completions.finish(index);
    }
}

/// Returns the index of the step's transfer.
#[inline(always)]
pub(super) fn free_step<P: Platform>(cx: &mut Cx<'_, P>, index: u32) -> u32 {
    let step = &mut cx.shared.steps[index];
    let request = step.request;
    step.stage = Stage::Free;
    cx.transport.release(step.span.take());
    if step.next_segment.is_some() {
        gather::free(&mut cx.reborrow(), index);
    }
    cx.shared.steps.free(index);
    request
}
