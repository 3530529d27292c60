//! Gives the scheduler the writes and reads of every protocol, which share the rails.

use super::Transport;
use super::op::{Op, OpKind};
use crate::base::{RailSet, SMALL_WRITE_BYTES};
use crate::path::Route;
use crate::platform::Platform;
use crate::scheduler::{Plan, Transfer};
use crate::stats::WriteEdge;

impl<P: Platform> Transport<P> {
    /// Cuts `len` bytes for the address `destination` into stripes. It is not for a small write.
    #[inline(always)]
    pub(crate) fn plan(
        &mut self,
        route: &Route<P>,
        len: u32,
        destination: u32,
        stripes_max: usize,
    ) -> Plan {
        let transfer = Transfer {
            len,
            destination,
            rails: route.rails(),
            stripes_max,
        };
        self.scheduler.plan_without(transfer, route.unwritable())
    }

    #[inline(always)]
    pub(crate) fn on_stripe_posted(&mut self, rail: usize, len: u32) {
        if len > SMALL_WRITE_BYTES {
            let now = || self.stats.time_of(WriteEdge::Start);
            self.scheduler.started(rail, len, now);
        }
    }

    /// Counts a stripe that has succeeded on `rail`.
    #[inline(always)]
    pub(crate) fn on_stripe_done(&mut self, rail: usize, op: Op) {
        match op.kind {
            OpKind::Write(_) | OpKind::Put(_) => self.stats.rail(rail).sent.count(op.len),
            OpKind::Get(_) => self.stats.rail(rail).received.count(op.len),
            _ => {}
        }
        if op.len > SMALL_WRITE_BYTES {
            let now = self.stats.time_of(WriteEdge::End);
            self.scheduler.finished(rail, op.len, now);
        }
    }

    pub(crate) fn on_stripe_failed(&mut self, rail: usize, len: u32) {
        if len > SMALL_WRITE_BYTES {
            self.scheduler.failed(rail, len);
        }
    }

    pub(crate) fn take_slow_rails(&mut self) -> RailSet {
        self.scheduler.take_slow_rails()
    }
}
