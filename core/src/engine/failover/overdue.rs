//! Finds, at each tick, the peers that something has waited for too long, and has them probed.

use super::Failover;
use crate::base::timeouts::{GRACE_WITHOUT_FENCE, RMA_TARGET_RETRY, TICK, TICKS_OVERDUE};
use crate::base::{ConnectionId, RailSet};
use crate::engine::connections::Connections;
use crate::engine::scan::CONNECTIONS_PER_TICK_MIN;
use crate::path::ProbeReason;
use crate::platform::Platform;
use crate::rail::Token;
use crate::transport::{AbortScope, OpKind};

/// Every connection is looked at within this many ticks.
const TICKS_PER_SCAN: usize = 16;

impl<P: Platform> Failover<P> {
    /// Looks at what is in flight or waits to be posted. Returns whether a peer is in doubt.
    pub(in crate::engine) fn tick(&mut self, conns: &mut Connections<P>) -> bool {
        self.retry_rma_targets(conns);
        self.prober.tick(&mut conns.transport);
        for (rail, token) in conns.transport.transmits() {
            self.evacuate_one(conns, rail, token);
            self.age_transmit(conns, rail, token);
        }
        for (route, id) in self.retransmits.overdue() {
            self.prober
                .consider(&mut conns.transport, route, id, ProbeReason::Overdue);
        }
        for position in 0..conns.transport.pending.len() {
            self.age_pending(conns, conns.transport.pending[position]);
        }
        self.prober.rounds() + self.retransmits.len() > 0
    }

    fn retry_rma_targets(&mut self, conns: &Connections<P>) {
        let now = conns.transport.clock();
        if now.since(self.targets_retried_at) >= RMA_TARGET_RETRY {
            self.targets_retried_at = now;
            for rail in conns.transport.without_rma_target().iter() {
                self.request(conns).fence.insert(rail);
            }
        }
    }

    fn age_transmit(&mut self, conns: &mut Connections<P>, rail: usize, token: Token) {
        let queue = conns.queue(rail);
        let Some((op, route)) = queue.awaited(token) else {
            return;
        };
        if queue.age(token) < TICKS_OVERDUE {
            return;
        }
        if route.peer().fails_over() && conns.has_arrived(op) {
            // Its receiver may have exited, so no probe could show that this rail is at fault.
            return conns.abandon(rail, token, None);
        }
        let reason = match op.kind {
            // A tagged send waits for the peer's user, so it is never late.
            OpKind::TaggedSend(_) => ProbeReason::Awaited,
            _ => ProbeReason::Overdue,
        };
        if reason == ProbeReason::Overdue {
            conns.with(op.connection, |_, cx| cx.conn.note_overdue_transmit(rail));
        }
        self.prober
            .consider(&mut conns.transport, &route, op.connection, reason);
    }

    fn age_pending(&mut self, conns: &mut Connections<P>, index: u16) {
        let (prober, mut to_cancel) = (&mut self.prober, RailSet::NONE);
        conns.at(index, |role, cx| {
            let ticks = cx.conn.age_pending();
            if ticks < TICKS_OVERDUE {
                return;
            }
            let id = cx.conn.id();
            if role.rail_of_refused_copy(cx).is_some() || cx.conn.has_unposted_flush() {
                prober.consider_loopback(cx.transport, id, ProbeReason::Overdue);
            }
            prober.consider(cx.transport, cx.conn.route(), id, ProbeReason::Overdue);
            // A failed sender's owner hears of the error only once its transmits have ended.
            if !cx.conn.withholds_error() {
                to_cancel = role.rails_to_cancel(cx);
            } else if cx.transport.limits().can_fence || TICK * ticks.into() >= GRACE_WITHOUT_FENCE
            {
                to_cancel = cx.transport.rails_using(&AbortScope::Connection(id));
            }
        });
        for rail in to_cancel.iter() {
            self.request(conns).cancel.insert(rail);
        }
    }

    /// Looks at the next connections, whose users may be waiting with nothing in flight. Returns
    /// whether any is.
    pub(in crate::engine) fn scan_connections(&mut self, conns: &mut Connections<P>) -> bool {
        let (prober, count) = (&mut self.prober, conns.len());
        prober.consider_loopback(&mut conns.transport, ConnectionId(0), ProbeReason::Idle);
        let (rounds_max, mut is_any_waiting) = (prober.rounds_max(&conns.transport), false);
        let share = count.div_ceil(TICKS_PER_SCAN).max(CONNECTIONS_PER_TICK_MIN);
        for _ in 0..share.min(count) {
            // With very many peers, each simply gets its turn less often.
            if prober.rounds() >= rounds_max {
                break;
            }
            self.next_to_scan = (self.next_to_scan + 1) % count;
            conns.at(self.next_to_scan as u16, |role, cx| {
                if let Some(reason) = cx.probe_reason(role) {
                    is_any_waiting |= cx.conn.is_connecting() || !role.is_idle();
                    prober.consider(cx.transport, cx.conn.route(), cx.conn.id(), reason);
                }
            });
        }
        is_any_waiting
    }
}
