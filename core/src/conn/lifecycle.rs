//! How a connection of any protocol is kept moving, fails and closes.

use super::flush::Flushes;
use super::role::{Context, Role};
use super::state::{Deadline, RemoteState, State};
use crate::base::{Error, Result, timeouts};
use crate::mr::MrState;
use crate::platform::Platform;
use crate::stats::Step;
use crate::transport::{AbortScope, OpKind};
use crate::wire::{Barrier, Close};

impl<P: Platform, S> Context<'_, P, S> {
    /// Posts what the connection owes, and checks its deadline. It stays pending if more is to come.
    pub(crate) fn post_pending(&mut self, role: &mut dyn Role<P, S>) {
        let mut is_done = self.conn.has_ended()
            || self.post_traffic(role).unwrap_or_else(|error| {
                self.fail(role, error);
                true
            });
        if self.post_close(role) != Ok(false) {
            self.conn.pending_close = None;
        }
        self.check_deadline(role);
        self.report_error(role);
        is_done &= !self.conn.withholds_error() && !self.conn.owes_close();
        if is_done {
            self.conn.ticks_pending = 0;
        }
        if !is_done || self.conn.deadline.is_some() {
            self.mark_pending();
        }
    }

    fn post_traffic(&mut self, role: &mut dyn Role<P, S>) -> Result<bool> {
        let is_done = self.post_handshake()? && role.post_pending(self)?;
        let conn = &mut *self.conn;
        match &mut conn.flushes {
            Some(flushes) => Ok(flushes.post(conn.id, &conn.status, self.transport)? & is_done),
            None => Ok(is_done),
        }
    }

    fn post_close(&mut self, role: &dyn Role<P, S>) -> Result<bool> {
        let Some(close) = self.conn.pending_close else {
            return Ok(true);
        };
        let is_link = self.conn.is_link;
        let is_barrier = self.conn.has_unconfirmed && close.reason == Close::FINISHED;
        let kind = if is_barrier {
            OpKind::Barrier
        } else {
            OpKind::Control
        };
        self.send(self.op(kind, 0), &close, |encoder| {
            if close.is_orderly() || is_link {
                role.write_close_trailer(encoder);
            }
        })
    }

    /// The message that carried a send has ended.
    pub(crate) fn note_data_sent(&mut self) {
        let may_fail_over = self.conn.route.peer().fails_over();
        self.conn.has_unconfirmed = self.transport.limits().defers_confirmation && !may_fail_over;
    }

    /// Sends a barrier if any of the `sends` that went in messages lacks one. So a connection that has
    /// been idle has nothing to wait for as it closes.
    pub(crate) fn post_barrier(&mut self, sends: u64) {
        if self.conn.has_unconfirmed && !self.conn.is_remote_closed() {
            let sends = sends.into();
            let is_sent = self.send(self.op(OpKind::Barrier, 0), &Barrier { sends }, |_| {});
            self.conn.has_unconfirmed = is_sent != Ok(true);
        }
    }

    fn check_deadline(&mut self, role: &mut dyn Role<P, S>) {
        let conn = &mut *self.conn;
        let expects_more = || conn.state.is_accepting() || !role.is_idle();
        let awaited = match conn.state {
            State::Failed(_) | State::Closed => conn.owes_close().then_some(Deadline::Close),
            State::Rejecting { .. } => Some(Deadline::Reject),
            _ => (conn.is_remote_closed() && expects_more()).then_some(Deadline::Drain),
        };
        conn.deadline.take_if(|(known, _)| Some(*known) != awaited);
        let (Some(awaited), now) = (awaited, self.transport.clock()) else {
            return;
        };
        let (_, since) = *conn.deadline.get_or_insert((awaited, now));
        let waited = now.since(since);
        match awaited {
            Deadline::Close if waited > timeouts::CLOSE => conn.pending_close = None,
            Deadline::Reject if waited > timeouts::REJECT => self.fail(role, Error::Refused),
            Deadline::Drain if waited > timeouts::DRAIN => {
                let error = role.write_error().unwrap_or(Error::PeerClosed);
                self.fail(role, error);
            }
            _ => {}
        }
    }

    /// Gives the value of `outcome`, or else fails the connection with its error.
    pub(crate) fn check<T>(&mut self, role: &mut dyn Role<P, S>, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|it| self.reborrow().fail(role, it)).ok()
    }

    /// Fails every request that is not done. Only the first error counts.
    #[cold]
    pub(crate) fn fail(&mut self, role: &mut dyn Role<P, S>, error: Error) {
        if !self.conn.has_ended() {
            let shown = match (self.conn.state, self.conn.remote, error) {
                (State::Rejecting { error, .. }, ..) => error,
                (_, RemoteState::Closed { in_abort: true, .. }, Error::PeerClosed) => {
                    Error::PeerAborted
                }
                _ => error,
            };
            // Of several tentative connects all but one are refused, which is no fault.
            let is_fault = error != Error::Refused || !self.conn.state.is_tentative();
            self.transport.stats().counts().failures += u64::from(is_fault);
            self.record(Step::Failed, 0, 0);
            self.transport.forget_owed(self.conn.id);
            let is_unharmed = self.conn.is_link && (self.conn.is_receiver || role.is_idle());
            self.owe_close(match error {
                Error::EngineClosed if is_unharmed => {
                    Close::new(Close::FINISHED, role.receives_done(self.conn))
                }
                Error::Aborted | Error::EngineClosed => Close::new(Close::ABORTED, 0),
                _ => Close::new(Close::FAILED, 0),
            });
            self.conn.state = State::Failed(Some(shown));
            if !self.transport.limits().can_fence {
                self.conn.ticks_pending = 0;
            }
        }
        self.discard(role);
        self.report_error(role);
    }

    /// Fails the connection without telling the peer, which has closed or cannot be reached.
    pub(crate) fn fail_quietly(&mut self, role: &mut dyn Role<P, S>, error: Error) {
        self.fail(role, error);
        self.conn.pending_close = None;
    }

    /// Shows the owner its error. A sender's error gives the memory of its requests back, so on a link, and
    /// where transmits can be stopped, it waits until they have ended.
    pub(crate) fn report_error(&mut self, role: &mut dyn Role<P, S>) {
        let State::Failed(Some(error)) = self.conn.state else {
            return;
        };
        let scope = AbortScope::Connection(self.conn.id);
        let may_wait =
            !self.conn.is_receiver && (self.conn.is_link || self.transport.limits().can_fence);
        if !may_wait || self.transport.users_of(&scope).next().is_none() {
            self.conn.state = match self.conn.is_link && self.conn.is_receiver {
                true => State::Closed,
                false => State::Failed(None),
            };
            self.conn.status.fail(error);
            role.on_error_shown(self, error);
        }
    }

    /// The owner lets go. Any work in flight has been aborted. `in_abort` is for the peer's error.
    pub(crate) fn close(&mut self, role: &mut dyn Role<P, S>, in_abort: bool) {
        self.record(Step::Closed, 0, 0);
        if !self.conn.has_ended() {
            let reason = match self.conn.state.is_tentative() {
                true if self.conn.is_receiver => Close::UNACCEPTED,
                true => Close::ABORTED,
                false if in_abort => Close::FINISHED_IN_ABORT,
                false => Close::FINISHED,
            };
            role.before_close(self);
            self.owe_close(Close::new(reason, role.receives_done(self.conn)));
        }
        self.discard(role);
        self.conn.state = State::Closed;
        self.mark_pending();
    }

    fn owe_close(&mut self, close: Close) {
        // A receiver that has yet to accept is sent a `Close` when its `Routing` comes.
        let is_heard = self.conn.knows_remote && !self.conn.is_remote_closed();
        self.conn.pending_close = is_heard.then_some(close);
        self.mark_pending();
    }

    fn discard(&mut self, role: &mut dyn Role<P, S>) {
        self.conn.flushes.iter_mut().for_each(Flushes::discard);
        role.discard(self);
    }

    /// Has `role` take in what the peer has written, before anything is decided by its requests.
    pub(crate) fn catch_up(&mut self, role: &mut dyn Role<P, S>) {
        if !self.conn.has_ended() {
            role.poll_memory(self);
        }
    }

    /// Takes in the peer's `Close`.
    pub(crate) fn on_close(
        &mut self,
        role: &mut dyn Role<P, S>,
        close: Close,
        trailer: &[u8],
    ) -> Result {
        self.mark_pending();
        self.catch_up(role);
        // The transfers that were done before an abort stay so.
        if self.conn.is_link && !close.is_orderly() && !trailer.is_empty() && !self.conn.has_ended()
        {
            role.on_remote_closed(self, trailer)?;
        }
        let conn = &mut *self.conn;
        match close.reason {
            _ if conn.has_ended() => conn.pending_close = None,
            // This may have overtaken the last of the data, so what was sent still completes.
            _ if close.is_orderly() => {
                let receives = close.receives.get();
                let in_abort = close.reason == Close::FINISHED_IN_ABORT;
                conn.remote = RemoteState::Closed { receives, in_abort };
                // Only a connection that was taken can finish, and this may overtake its `Ready`.
                conn.on_ready();
                role.on_remote_closed(self, trailer)?;
            }
            // The connect was dropped. Waiting for its data would hold up the listener.
            Close::UNKNOWN if conn.state.is_tentative() => {
                self.fail_quietly(role, Error::PeerClosed)
            }
            // The sender's own `Close` may be just behind this one, and says how far it got.
            Close::UNKNOWN if conn.is_receiver && conn.is_remote_closed() => {}
            Close::UNKNOWN if conn.is_receiver => conn.remote = RemoteState::Vanished,
            // This answers a repeat of the `Connect` that was accepted.
            Close::REFUSED if conn.knows_remote => {}
            Close::REFUSED | Close::UNACCEPTED => self.fail_quietly(role, Error::Refused),
            // The peer's fence may have failed our writes, which is then no fault of the rail's.
            Close::ABORTED => self.fail_quietly(role, Error::PeerAborted),
            _ => {
                let error = role.write_error().unwrap_or(Error::PeerAborted);
                self.fail_quietly(role, error);
            }
        }
        Ok(())
    }

    /// Whether the connection holds a reference to `mr`, besides those of its posted operations.
    pub(crate) fn uses(&mut self, role: &dyn Role<P, S>, mr: &MrState<P>) -> bool {
        let is_flushing = self.conn.flushes.as_mut().is_some_and(|it| it.uses(mr));
        // Looking has taken any queued flushes from their owner, who would have started them.
        if self.conn.has_unposted_flush() {
            self.mark_pending();
        }
        is_flushing || role.uses(self, mr)
    }
}
