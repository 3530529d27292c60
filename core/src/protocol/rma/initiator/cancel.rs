//! Cancels one transfer, and leaves the link's others alone.
//!
//! None of its steps is posted again. Its queue hears once its stripes can no longer reach the target. If that
//! is overdue, the rails stop them, and the queue hears once they have let go of our memory. The records stay
//! until the target has fenced, since later signals depend on what became of those stripes.

use core::mem;

use super::Initiator;
use crate::base::timeouts::{ABORT_GRACE, GRACE_WITHOUT_FENCE};
use crate::base::{Error, RailSet};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::{Owner, Request, Stage};
use crate::stats::Step;

impl Initiator {
    /// Cancels the transfer at `request`, unless that has been done.
    pub(crate) fn cancel<P: Platform>(&mut self, cx: &mut Cx<'_, P>, request: u32) {
        let record = &mut cx.shared.completions.requests[request];
        if record.delaying_cancel > 0 {
            return;
        }
        record.error.get_or_insert(Error::Cancelled);
        record.cancelled_at = cx.transport.clock();
        let steps = if record.has_started {
            cx.shared.steps.indices()
        } else {
            0..0
        };
        for index in steps {
            let step = &mut cx.shared.steps[index];
            if step.request == request && step.may_reach_target() {
                step.delays_cancel = true;
                record.delaying_cancel += 1;
                self.delaying_cancel += 1;
            }
        }
        match record.delaying_cancel {
            0 => report_early(cx, request),
            _ => cx.mark_pending(),
        }
    }

    /// A cancel no longer waits for the stripe at `index`, if it did.
    #[cold]
    pub(super) fn stop_delaying_cancel<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        let step = &mut cx.shared.steps[index];
        if mem::take(&mut step.delays_cancel) {
            let record = &mut cx.shared.completions.requests[step.request];
            record.delaying_cancel -= 1;
            self.delaying_cancel -= 1;
            if record.delaying_cancel == 0 {
                let request = step.request;
                report_early(cx, request);
            }
        }
    }

    /// Stops waiting for the target where that is overdue, and returns the rails that still have such stripes.
    pub(super) fn hurry_cancels<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> RailSet {
        let grace = match cx.transport.limits().can_fence {
            true => ABORT_GRACE,
            false => GRACE_WITHOUT_FENCE,
        };
        // A write that was given up on a dead rail would read its source again if that rail came back.
        let (id, mut rails) = (cx.conn.id(), RailSet::NONE);
        let abandoned = cx.transport.rails_with_abandoned(id);
        for index in cx.shared.steps.indices() {
            let step = &cx.shared.steps[index];
            if step.delays_cancel
                && cx.shared.is_step_of(id.index(), index)
                && let since = cx.shared.completions.requests[step.request].cancelled_at
                && cx.transport.clock().since(since) >= grace
            {
                match step.stage == Stage::Posted || abandoned.contains(step.rail.into()) {
                    true => rails.insert(step.rail.into()),
                    false => self.stop_delaying_cancel(cx, index),
                }
            }
        }
        rails
    }

    /// Whether any of its transfers is still wanted, or a stripe can still reach the target.
    pub(crate) fn has_work_to_abort<P: Platform>(&self, cx: &Cx<'_, P>) -> bool {
        self.steps_to_search(cx).any(|index| {
            let step = &cx.shared.steps[index];
            cx.shared.is_step_of(cx.conn.id().index(), index)
                && (step.may_reach_target()
                    || !is_reported(&cx.shared.completions.requests[step.request]))
        })
    }
}

fn is_reported(request: &Request) -> bool {
    request.owner == Owner::Gone && request.error.is_some()
}

/// The journal's record also wakes whoever waits for the transfer.
fn report_early<P: Platform>(cx: &mut Cx<'_, P>, request: u32) {
    cx.record(
        Step::SendDone,
        cx.shared.completions.requests[request].started.number,
        0,
    );
    cx.shared.completions.report_early(request);
}
