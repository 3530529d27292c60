//! Notices that a connection has waited too long: its peer is then probed, and later a stall is reported.

use core::mem;
use core::time::Duration;

use super::Conn;
use super::role::{Context, Role};
use super::state::{StallTimer, State};
use crate::base::timeouts::PROBE_AFTER_WAITING;
use crate::path::ProbeReason;
use crate::platform::Platform;
use crate::stats::{ConnectionName, Event, Stall, StallReason, Step, Suspect, Wait, Work};

impl<P: Platform> Conn<P> {
    /// Whether the last check found it waiting, and if so whether that wait has become a stall.
    pub(crate) fn is_stalled(&self) -> Option<bool> {
        self.stall_timer.map(|timer| timer.has_expired)
    }

    pub(crate) fn note_overdue_transmit(&mut self, rail: usize) {
        self.overdue_rail = Some(rail as u8);
    }
}

impl<P: Platform, S> Context<'_, P, S> {
    /// The end of the stall that the connection has reported, or else its stall, if its wait has lasted
    /// for `limit` and no other report of the same peer stands for it.
    pub(crate) fn check_stall(&mut self, role: &dyn Role<P, S>, limit: Duration) -> Option<Event> {
        let (before, now) = (self.conn.stall_timer.take(), self.transport.clock());
        let overdue_rail = self.conn.overdue_rail.take();
        let is_idle_receive =
            |wait: &Wait| wait.reason == StallReason::NotSent && self.conn.allows_idle_receives;
        let wait = self.oldest_wait(role).filter(|it| !is_idle_receive(it));
        let awaited = wait.map(|wait| (wait.work, wait.number));
        let Some(mut timer) = before.filter(|timer| Some(timer.awaited) == awaited) else {
            self.conn.stall_timer = awaited.map(|awaited| StallTimer {
                awaited,
                since: now,
                has_expired: false,
                reported: None,
            });
            return self.end_stall(before?);
        };
        let (mut wait, time) = (wait?, now.since(timer.since));
        // Otherwise the two ends of a lost advertisement would blame each other.
        if let (Suspect::Peer, Some(rail)) = (wait.reason.suspect(), overdue_rail) {
            wait.reason = StallReason::MessageUnacknowledged(rail.into());
        }
        if time >= limit && !mem::replace(&mut timer.has_expired, true) {
            self.transport.stats().counts().stalls += 1;
            self.record(Step::Stalled, wait.number, wait.bytes);
        }
        let suspect = wait.reason.suspect();
        let is_news = timer.has_expired
            && timer.reported.is_none()
            && (self.conn.route.peer()).claim_stall(suspect, timer.since, now, limit);
        timer.reported = timer.reported.or(is_news.then_some(suspect));
        self.conn.stall_timer = Some(timer);
        let route = &self.conn.route;
        is_news.then(|| {
            Event::Stall(Stall {
                wait,
                time,
                host: self.transport.info().host,
                peer_host: route.host(),
                peer_process: route.peer().process(),
                peer_rank: route.peer().rank(),
                connection: ConnectionName::of(self.conn.id),
                peer_connection: self.conn.remote_id().map(ConnectionName::of),
                rails: route.rails(),
                rails_down: route.peer().disabled().to_bits(),
            })
        })
    }

    /// A wait that was given up is not over: its report is what explains the abort that follows.
    fn end_stall(&self, timer: StallTimer) -> Option<Event> {
        let (conn, suspect) = (&*self.conn, timer.reported?);
        let is_given_up = conn.is_remote_closed()
            || matches!(timer.awaited, (Work::Send, number) if number >= conn.sends.started());
        (!is_given_up).then(|| {
            (conn.route.peer()).note_stall_ended(suspect, self.transport.clock());
            Event::StallEnded {
                connection: ConnectionName::of(conn.id),
            }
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
