//! Notices that a connection has waited too long for the same thing.

use core::mem;
use core::time::Duration;

use super::Conn;
use super::role::{Context, Role};
use super::state::StallTimer;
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
        let awaited = (wait.work, wait.number);
        let fresh = StallTimer {
            awaited,
            since: now,
            has_expired: false,
        };
        let timer = self
            .conn
            .stall_timer
            .insert(before.filter(|it| it.awaited == awaited).unwrap_or(fresh));
        let since = timer.since;
        if now.since(since) < limit || mem::replace(&mut timer.has_expired, true) {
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
            peer_connection: self.conn.remote_id.map(ConnectionName::of),
            rails: route.rails(),
            rails_down: route.peer().disabled().to_bits(),
        })
    }

    fn oldest_wait(&self, role: &dyn Role<P, S>) -> Option<Wait> {
        // A flush comes first, as its receive is older than any that is open.
        let flush = self.conn.flushes.as_ref().and_then(|it| it.oldest());
        let (work, number, reason) = match (self.conn.remote_id, flush) {
            (None, _) if self.conn.was_reached => (Work::Connect, 0, StallReason::NotAccepted),
            (None, _) => (Work::Connect, 0, StallReason::Unreached),
            (_, Some(number)) => (Work::Flush, number, StallReason::OwnNic),
            (_, None) => return role.oldest_wait(self),
        };
        Some(Wait::new(work, number, 0, reason))
    }
}
