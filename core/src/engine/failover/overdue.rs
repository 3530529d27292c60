//! Finds, at each tick, the peers that something has waited for too long, and has them probed.

use super::Failover;
use crate::base::ConnectionId;
use crate::base::timeouts::{RMA_TARGET_RETRY, TICKS_OVERDUE};
use crate::engine::connection::AnyRole;
use crate::engine::connections::Connections;
use crate::path::ProbeReason;
use crate::platform::Platform;
use crate::rail::Token;
use crate::transport::{AbortScope, OpKind};

/// Every connection is looked at within this many ticks.
const TICKS_PER_SCAN: usize = 16;
const CONNECTIONS_PER_TICK_MIN: usize = 64;

impl<P: Platform> Failover<P> {
    /// Looks at what is in flight or waits to be posted. Returns whether a peer is in doubt.
    pub(in crate::engine) fn tick(&mut self, conns: &mut Connections<P>) -> bool {
        self.retry_rma_targets(conns);
        self.prober.tick(&mut conns.transport);
        for rail in conns.transport.rails().iter() {
            for token in conns.transport.queue(rail).transmit_tokens() {
                self.evacuate_one(conns, rail, token);
                self.age_transmit(conns, rail, token);
            }
        }
        for (route, id) in self.retransmits.overdue() {
            self.prober
                .consider(&mut conns.transport, route, id, ProbeReason::Overdue);
        }
        for position in 0..conns.pending_count() {
            self.age_pending(conns, conns.pending_at(position));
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
        let queue = conns.transport.queue(rail);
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
        self.prober
            .consider(&mut conns.transport, &route, op.connection, reason);
    }

    fn age_pending(&mut self, conns: &mut Connections<P>, index: u16) {
        let rails_to_cancel = conns.at(index, |role, cx| {
            if !cx.conn.age_pending() {
                return None;
            }
            let has_refused_copy =
                matches!(role, AnyRole::WriteReceiver(it) if it.rail_of_refused_copy(cx).is_some());
            let id = cx.conn.id();
            if has_refused_copy || cx.conn.has_unposted_flush() {
                self.prober
                    .consider_loopback(cx.transport, id, ProbeReason::Overdue);
            }
            self.prober
                .consider(cx.transport, cx.conn.route(), id, ProbeReason::Overdue);
            // A failed sender's owner hears of the error only once its transmits have ended.
            cx.conn
                .withholds_error()
                .then(|| cx.transport.rails_using(&AbortScope::Connection(id)))
        });
        for rail in rails_to_cancel.flatten().unwrap_or_default().iter() {
            self.request(conns).cancel.insert(rail);
        }
    }

    /// Looks at the next connections, whose users may be waiting with nothing in flight. Returns
    /// whether any is.
    pub(in crate::engine) fn scan_connections(&mut self, conns: &mut Connections<P>) -> bool {
        self.prober
            .consider_loopback(&mut conns.transport, ConnectionId(0), ProbeReason::Idle);
        let (count, rounds_max) = (conns.len(), self.prober.rounds_max(&conns.transport));
        let mut is_any_waiting = false;
        for _ in 0..count
            .div_ceil(TICKS_PER_SCAN)
            .max(count.min(CONNECTIONS_PER_TICK_MIN))
        {
            // With very many peers, each simply gets its turn less often.
            if self.prober.rounds() >= rounds_max {
                break;
            }
            self.next_to_scan = (self.next_to_scan + 1) % count;
            conns.at(self.next_to_scan as u16, |role, cx| {
                let (is_idle, receives_done) =
                    (role.as_dyn().is_idle(), role.as_dyn().receives_done());
                if let Some(reason) =
                    cx.conn
                        .probe_reason(is_idle, receives_done, cx.transport.clock())
                {
                    is_any_waiting |= cx.conn.is_connecting() || !is_idle;
                    self.prober
                        .consider(cx.transport, cx.conn.route(), cx.conn.id(), reason);
                }
            });
        }
        is_any_waiting
    }
}
