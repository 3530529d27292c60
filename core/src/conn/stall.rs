//! Notices that a connection has waited too long: its peer is then probed, and later a stall is reported.

use core::time::Duration;

use super::Conn;
use super::role::{Context, Role};
use super::state::{StallTimer, State};
use crate::base::timeouts::PROBE_AFTER_WAITING;
use crate::path::ProbeReason;
use crate::platform::Platform;
use crate::stats::{ConnectionName, Stall, StallReason, Step, Wait, Work};

impl<P: Platform> Conn<P> {
    /// Whether the last check found it waiting, and if so whether that wait has become a stall.
    pub(crate) fn is_stalled(&self) -> Option<bool> {
        self.stall_timer.map(|timer| timer.has_expired)
    }
}

impl<P: Platform, S> Context<'_, P, S> {
    /// The connection's stall, if its wait has only now lasted for `limit`, and no other stall with
    /// the same peer has been reported meanwhile.
    pub(crate) fn check_stall(&mut self, role: &dyn Role<P, S>, limit: Duration) -> Option<Stall> {
        let (before, now) = (self.conn.stall_timer.take(), self.transport.clock());
        let wait = self.oldest_wait(role)?;
        if wait.reason == StallReason::NotSent && self.conn.allows_idle_receives {
            return None;
        }
        let awaited = (wait.work, wait.number);
        let same = before.filter(|timer| timer.awaited == awaited);
        let (since, had_expired) = same.map_or((now, false), |it| (it.since, it.has_expired));
        let has_expired = now.since(since) >= limit;
        self.conn.stall_timer = Some(StallTimer {
            awaited,
            since,
            has_expired,
        });
        if had_expired || !has_expired {
            return None;
        }
        self.transport.stats().counts().stalls += 1;
        self.record(Step::Stalled, wait.number, wait.bytes);
        let route = &self.conn.route;
        route.peer().claim_stall(since, now).then(|| Stall {
            wait,
            time: now.since(since),
            host: self.transport.info().host,
            peer_host: route.host(),
            peer_rank: route.peer().rank(),
            connection: ConnectionName::of(self.conn.id),
            peer_connection: self.conn.remote_id().map(ConnectionName::of),
            rails: route.rails(),
            rails_down: route.peer().disabled().to_bits(),
        })
    }

    /// Why its peer may need probing. A connection that moves needs no probe to show that it is there.
    pub(crate) fn probe_reason(&mut self, role: &dyn Role<P, S>) -> Option<ProbeReason> {
        let (conn, now) = (&mut *self.conn, self.transport.clock());
        let done = role.receives_done(conn);
        let is_waiting = conn.sends.take_has_refused() || conn.is_connecting() || !role.is_idle();
        conn.last_progress.take_if(|(before, _)| *before != done);
        let (_, moved_at) = *conn.last_progress.get_or_insert((done, now));
        let reason = match is_waiting && now.since(moved_at) >= PROBE_AFTER_WAITING {
            true => ProbeReason::Awaited,
            false => ProbeReason::Idle,
        };
        let is_unused = matches!(conn.state, State::Unused { .. });
        (!is_unused && !conn.has_ended() && !conn.is_remote_closed()).then_some(reason)
    }

    fn oldest_wait(&self, role: &dyn Role<P, S>) -> Option<Wait> {
        // A flush comes first, as its receive is older than any that is open.
        let flush = self.conn.flushes.as_ref().and_then(|it| it.oldest());
        let (work, number, reason) = match (self.conn.remote_id(), flush) {
            _ if matches!(self.conn.state, State::Unused { .. }) => return None,
            (None, _) if self.conn.was_reached => (Work::Connect, 0, StallReason::NotAccepted),
            (None, _) => (Work::Connect, 0, StallReason::Unreached),
            (_, Some(number)) => (Work::Flush, number, StallReason::OwnNic),
            (_, None) => return role.oldest_wait(self),
        };
        Some(work.waits(number, 0, reason))
    }
}
