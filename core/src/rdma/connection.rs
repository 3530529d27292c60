//! One end of a connection inside its engine, and how it ends.

use core::time::Duration;

use super::driver::Vigil;
use super::health::Need;
use super::heap::Box;
use super::incoming::Incoming;
use super::io::Io;
use super::lane::{Purpose, Target};
use super::link::Link;
use super::outgoing::Outgoing;
use super::pinned::Pinned;
use super::wire::{Close, Encoder, Landed};
use super::{Error, Step};
use crate::platform::Platform;
use crate::rail::{Post, RailError};
use crate::time::Instant;

/// A connection that moves needs no probe to show that its peer is there.
const STALLED_AFTER: Duration = Duration::from_secs(2);

/// What a connection waits for with a deadline. Waiting for a peer that is there has none.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Deadline {
    /// For the listener to have our `Objection`.
    Objection,
    /// For the last of what a peer sent before it closed.
    Stragglers,
    /// For the rail to take our `Close`.
    Farewell,
}

impl Deadline {
    fn limit(self) -> Duration {
        Duration::from_secs(match self {
            Self::Stragglers => 10,
            Self::Objection => 2,
            Self::Farewell => 5,
        })
    }
}

pub(super) enum Role<P: Platform> {
    Sender(Box<Outgoing<P>>),
    Receiver(Box<Incoming<P>>),
}

pub(super) struct Connection<P: Platform> {
    pub(super) link: Link<P>,
    pub(super) role: Role<P>,
    /// Whether it is in the driver's queue of connections to visit.
    pub(super) queued: bool,
    /// How many ticks have found it there since the rails last took all its posts.
    pub(super) ticks_refused: u8,
    /// Whether it has failed or been closed, and so takes no more traffic.
    ended: bool,
    /// The error that failed it, until its owner has been shown that.
    failure: Option<Error>,
    /// Whether its owner has let go of it.
    closed: bool,
    /// Whether the peer closed it in good order, but as part of an abort.
    peer_is_aborting: bool,
    /// What the peer has yet to be told of that.
    farewell: Option<Close>,
    wait: Option<(Deadline, Instant)>,
    /// How many receives it had seen through when that was last seen to change, and when that was.
    last_moved: (u64, Instant),
    pub(super) vigil: Option<Vigil>,
    /// Set if it exists only to tell a listener of this mismatch. However it fails, that is why.
    pub(super) doom: Option<Error>,
}

impl<P: Platform> Connection<P> {
    pub(super) fn new(link: Link<P>, role: Role<P>) -> Self {
        Self {
            link,
            role,
            queued: false,
            ticks_refused: 0,
            ended: false,
            failure: None,
            closed: false,
            peer_is_aborting: false,
            farewell: None,
            wait: None,
            last_moved: (u64::MAX, Instant(0)),
            vigil: None,
            doom: None,
        }
    }

    /// One that exists only to turn its peer away.
    pub(super) fn refusal(link: Link<P>, role: Role<P>, reason: u8) -> Self {
        let farewell = Some(Close {
            reason,
            receives: 0.into(),
        });
        Self {
            ended: true,
            closed: true,
            farewell,
            ..Self::new(link, role)
        }
    }

    #[inline]
    pub(super) fn has_ended(&self) -> bool {
        self.ended
    }

    /// Whether nothing more will come of it, so that it can be dropped.
    pub(super) fn is_spent(&self) -> bool {
        self.closed && self.farewell.is_none()
    }

    pub(super) fn is_idle(&self) -> bool {
        match &self.role {
            Role::Sender(outgoing) => outgoing.is_idle(),
            Role::Receiver(incoming) => incoming.is_idle(),
        }
    }

    /// Whether it comes of a tentative connect that the sender's owner has not taken.
    fn is_tentative(&self) -> bool {
        match &self.role {
            Role::Sender(outgoing) => outgoing.is_tentative(),
            Role::Receiver(incoming) => incoming.is_tentative(),
        }
    }

    /// Whether the handshake waits for the peer. An untaken connect waits for its listener to close.
    pub(super) fn is_connecting(&self) -> bool {
        self.link.peer.is_none() || self.is_tentative()
    }

    /// Why its peer may need probing. Only offers to send since the last call count.
    pub(super) fn need(&mut self, now: Instant) -> Option<Need> {
        let is_awaited =
            core::mem::take(&mut self.link.is_wanted) || self.is_connecting() || !self.is_idle();
        if self.receives_done() != self.last_moved.0 {
            self.last_moved = (self.receives_done(), now);
        }
        let is_stalled = is_awaited && now.since(self.last_moved.1) >= STALLED_AFTER;
        let need = if is_stalled {
            Need::Awaited
        } else {
            Need::Idle
        };
        (!self.ended && self.link.peer_finished.is_none()).then_some(need)
    }

    /// How many receives this end has seen through.
    fn receives_done(&self) -> u64 {
        match &self.role {
            Role::Sender(outgoing) => outgoing.receives_matched(),
            Role::Receiver(incoming) => incoming.receives_finished(),
        }
    }

    pub(super) fn uses(&mut self, pinned: &Pinned<P>) -> bool {
        match &mut self.role {
            Role::Sender(outgoing) => outgoing.uses(pinned),
            Role::Receiver(incoming) => incoming.uses(&mut self.link, pinned),
        }
    }

    pub(super) fn owes_farewell(&self) -> bool {
        self.farewell.is_some()
    }

    /// Fails every request that is not done. Only the first error counts.
    #[cold]
    pub(super) fn fail(&mut self, io: &mut Io<P>, error: Error) {
        if !self.ended {
            let error = match error {
                Error::PeerClosed if self.peer_is_aborting => Error::PeerAborted,
                _ => error,
            };
            self.failure = Some(self.doom.unwrap_or(error));
            // Of several tentative connects, all but one are refused.
            let has_lost = error == Error::Refused && self.is_tentative();
            io.observer.counts.failures += u64::from(!has_lost);
            io.observer.note(&self.link, Step::Failed, 0, 0);
            io.lanes
                .iter_mut()
                .for_each(|lane| lane.disown_adverts(self.link.id));
            self.end(Close {
                reason: match error {
                    Error::Aborted | Error::EngineClosed => Close::ABORTED,
                    _ => Close::FAILED,
                },
                receives: 0.into(),
            });
        }
        self.discard(io);
        self.report_failure(io);
    }

    /// Shows the owner its error, unless that must wait. A sender's gives the memory of its requests
    /// back, so where transmits can be stopped it waits until they have ended.
    pub(super) fn report_failure(&mut self, io: &Io<P>) {
        let must_wait = || {
            matches!(self.role, Role::Sender(_))
                && io.bounds.can_fence
                && !self.closed
                && io.rails_holding(Target::Connection(self.link.id)) != 0
        };
        if let Some(error) = self.failure.filter(|_| !must_wait()) {
            self.failure = None;
            self.link.board.fail(error);
        }
    }

    pub(super) fn withholds_failure(&self) -> bool {
        self.failure.is_some()
    }

    /// No rail reaches the peer, so there is nobody to tell.
    pub(super) fn lose(&mut self, io: &mut Io<P>, rail: Option<usize>, cause: Option<RailError>) {
        self.fail(io, self.link.loss(rail, cause));
        self.farewell = None;
    }

    /// The owner lets go. Any work in flight has been aborted. `in_abort` is for the peer's error.
    pub(super) fn close(&mut self, io: &mut Io<P>, in_abort: bool) {
        io.observer.note(&self.link, Step::Closed, 0, 0);
        if !self.ended {
            self.end(Close {
                reason: match (self.is_tentative(), &self.role) {
                    (true, Role::Sender(_)) => Close::ABORTED,
                    (true, Role::Receiver(_)) => Close::UNACCEPTED,
                    (false, _) if in_abort => Close::FINISHED_IN_ABORT,
                    (false, _) => Close::FINISHED,
                },
                receives: self.receives_done().into(),
            });
        }
        self.discard(io);
        (self.closed, self.link.needs_visit) = (true, true);
    }

    fn end(&mut self, farewell: Close) {
        // A receiver that has yet to accept is turned away when it does.
        let listening = self.link.peer.is_some() && self.link.peer_finished.is_none();
        self.farewell = listening.then_some(farewell);
        (self.ended, self.link.needs_visit) = (true, true);
    }

    fn discard(&mut self, io: &mut Io<P>) {
        match &mut self.role {
            Role::Sender(outgoing) => outgoing.discard(io),
            Role::Receiver(incoming) => incoming.discard(io),
        }
    }

    pub(super) fn on_close(
        &mut self,
        io: &mut Io<P>,
        close: Close,
        landed: &[Landed],
    ) -> Result<(), Error> {
        match close.reason {
            _ if self.ended => self.farewell = None,
            _ if close.is_orderly() => {
                self.peer_is_aborting = close.reason == Close::FINISHED_IN_ABORT;
                // Only a connection that was taken can finish, and this may overtake its `Ready`.
                if let Role::Receiver(incoming) = &mut self.role {
                    incoming.on_ready(&self.link);
                }
                self.on_peer_finished(io, close.receives.get(), landed)?;
            }
            // The connect was dropped. Waiting for stragglers would hold up the listener.
            Close::UNKNOWN if self.is_tentative() => {
                self.fail(io, Error::PeerClosed);
                self.farewell = None;
            }
            // Its own `Close` may be just behind this one, and says how far it got.
            Close::UNKNOWN if matches!(self.role, Role::Receiver(_)) => {
                self.on_peer_finished(
                    io,
                    self.link.peer_finished.unwrap_or(Link::<P>::UNKNOWN),
                    &[],
                )?;
            }
            // The answer to a repeat of the `Connect` that was accepted.
            Close::REFUSED if self.link.peer.is_some() => {}
            reason => {
                let error = match reason {
                    Close::REFUSED | Close::UNACCEPTED => Error::Refused,
                    // Its fence may have failed our writes, which is then no fault of the rail's.
                    Close::ABORTED => Error::PeerAborted,
                    _ => self.frozen_by().unwrap_or(Error::PeerAborted),
                };
                self.fail(io, error);
                self.farewell = None;
            }
        }
        Ok(())
    }

    /// The news may have overtaken the last of the data, so what was sent still completes.
    fn on_peer_finished(
        &mut self,
        io: &mut Io<P>,
        receives: u64,
        landed: &[Landed],
    ) -> Result<(), Error> {
        let link = &mut self.link;
        (link.peer_finished, link.needs_visit) = (Some(receives), true);
        match &mut self.role {
            Role::Sender(outgoing) => outgoing.on_peer_finished(link, io, receives),
            Role::Receiver(incoming) => landed
                .iter()
                .try_for_each(|&landed| incoming.on_landed(link, io, landed, &[]))?,
        }
        Ok(())
    }

    fn frozen_by(&self) -> Option<Error> {
        match &self.role {
            Role::Sender(outgoing) => outgoing.frozen_by(),
            Role::Receiver(_) => None,
        }
    }

    /// Posts what is owed and checks the deadline. Sets `needs_visit` if there is more to come.
    pub(super) fn visit(&mut self, io: &mut Io<P>) {
        let mut all_posted = true;
        if !self.ended {
            let pumped = match &mut self.role {
                Role::Sender(outgoing) => outgoing.pump(&mut self.link, io),
                Role::Receiver(incoming) => incoming.pump(&mut self.link, io),
            };
            match pumped {
                Ok(done) => all_posted = done,
                Err(error) => self.fail(io, error),
            }
        }
        if self.say_farewell(io) != Ok(false) {
            self.farewell = None;
        }
        self.check_deadline(io);
        self.report_failure(io);
        all_posted &= !self.withholds_failure();
        if all_posted && self.farewell.is_none() {
            self.ticks_refused = 0;
        }
        self.link.needs_visit = !all_posted || self.wait.is_some() || self.farewell.is_some();
    }

    fn say_farewell(&self, io: &mut Io<P>) -> Result<bool, Error> {
        let Some(farewell) = self.farewell else {
            return Ok(true);
        };
        let last_words = |encoder: &mut Encoder<'_>| {
            if let (Role::Sender(outgoing), true) = (&self.role, farewell.is_orderly()) {
                outgoing
                    .last_words()
                    .for_each(|landed| *encoder.push() = landed);
            }
        };
        let link = &self.link;
        Ok(io.send(
            &link.route,
            link.to(),
            &farewell,
            last_words,
            Purpose::notice(link.id),
        )? == Post::Accepted)
    }

    fn waiting_for(&self) -> Option<Deadline> {
        let is_accepting =
            matches!(&self.role, Role::Receiver(incoming) if incoming.is_accepting());
        if self.ended {
            self.farewell.map(|_| Deadline::Farewell)
        } else if self.doom.is_some() {
            Some(Deadline::Objection)
        } else {
            let expects_more =
                self.link.peer_finished.is_some() && (is_accepting || !self.is_idle());
            expects_more.then_some(Deadline::Stragglers)
        }
    }

    fn check_deadline(&mut self, io: &mut Io<P>) {
        let Some(wait) = self.waiting_for() else {
            self.wait = None;
            return;
        };
        let now = io.clock;
        let since = self
            .wait
            .filter(|&(known, _)| known == wait)
            .map_or(now, |(_, since)| since);
        self.wait = Some((wait, since));
        if now.since(since) > wait.limit() {
            match wait {
                Deadline::Farewell => self.farewell = None,
                Deadline::Objection => self.fail(io, self.link.loss(None, None)),
                Deadline::Stragglers => {
                    self.fail(io, self.frozen_by().unwrap_or(Error::PeerClosed))
                }
            }
        }
    }
}
