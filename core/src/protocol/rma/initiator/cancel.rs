//! Cancels one transfer, and leaves the link's others alone.
//!
//! None of its steps is posted again. Its queue hears once its stripes can no longer reach the target. If that
//! is overdue, the rails stop them, and the queue hears once they have let go of our memory. The records stay
//! until the target has fenced, since later signals depend on what became of those stripes.

use core::mem;

use super::Initiator;
use crate::base::{Error, RailSet};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::Stage;

impl Initiator {
    /// Cancels the transfer at `request`, unless that has been done.
    pub(crate) fn cancel<P: Platform>(&mut self, cx: &mut Cx<'_, P>, request: u32) {
        let record = &mut cx.shared.completions.requests[request];
        if record.delaying_cancel > 0 {
            return;
        }
        record.error.get_or_insert(Error::Cancelled);
        for index in cx.shared.steps.indices() {
            let step = &mut cx.shared.steps[index];
            if step.request == request && step.may_reach_target() {
                step.delays_cancel = true;
                record.delaying_cancel += 1;
                self.delaying_cancel += 1;
            }
        }
        match record.delaying_cancel {
            0 => cx.shared.completions.report_early(request),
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
                cx.shared.completions.report_early(step.request);
            }
        }
    }

    /// Stops waiting for the target, and returns the rails on which cancelled stripes are still posted.
    pub(super) fn hurry_cancels<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> RailSet {
        let mut rails = RailSet::NONE;
        for index in cx.shared.steps.indices() {
            let step = &cx.shared.steps[index];
            if step.delays_cancel && cx.shared.is_step_of(cx.conn.id().index(), index) {
                match step.stage {
                    Stage::Posted => rails.insert(step.rail.into()),
                    _ => self.stop_delaying_cancel(cx, index),
                }
            }
        }
        rails
    }
}
