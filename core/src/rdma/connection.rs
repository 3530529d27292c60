//! One end of a connection inside its engine, and how it ends.

use core::time::Duration;

use super::Error;
use super::incoming::Incoming;
use super::io::Io;
use super::lane::Purpose;
use super::link::Link;
use super::memory::Pinned;
use super::outgoing::Outgoing;
use super::wire::{Close, Encoder, Landed};
use crate::platform::Platform;
use crate::rail::Post;
use crate::time::Instant;

/// What a connection waits for with a deadline. Waiting for the peer's user has none.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    /// For the rail to take our half of the handshake.
    Handshake,
    /// For the listener to have our `Objection`.
    Objection,
    /// For the receiver's word on a failed write.
    Verdict,
    /// For the last of what a peer sent before it closed.
    Stragglers,
    /// For the rail to take our `Close`.
    Farewell,
}

impl Wait {
    fn limit(self) -> Duration {
        Duration::from_secs(match self {
            Self::Handshake => 30,
            Self::Verdict | Self::Stragglers => 10,
            Self::Objection => 2,
            Self::Farewell => 1,
        })
    }
}

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost the data path a load, to save 3 KiB"
)]
pub(super) enum Role<P: Platform> {
    Sender(Outgoing<P>),
    Receiver(Incoming<P>),
}

pub(super) struct Connection<P: Platform> {
    pub(super) link: Link<P>,
    pub(super) role: Role<P>,
    /// Whether it is in the driver's queue of connections to visit.
    pub(super) queued: bool,
    /// Whether it has failed or been closed, and so takes no more traffic.
    ended: bool,
    /// Whether its owner has let go of it.
    closed: bool,
    /// What the peer has yet to be told of that.
    farewell: Option<Close>,
    wait: Option<(Wait, Instant)>,
    /// Set if it exists only to tell a listener of this mismatch. However it fails, that is why.
    pub(super) doom: Option<Error>,
}

impl<P: Platform> Connection<P> {
    pub(super) fn new(link: Link<P>, role: Role<P>) -> Self {
        Self {
            link,
            role,
            queued: false,
            ended: false,
            closed: false,
            farewell: None,
            wait: None,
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
            self.link.board.fail(self.doom.unwrap_or(error));
            io.lanes[self.link.route.home()].disown_adverts(self.link.id);
            self.end(Close {
                reason: Close::ABORTED,
                receives: 0.into(),
            });
        }
        self.discard(io);
    }

    /// The owner lets go. Any work in flight has been aborted.
    pub(super) fn close(&mut self, io: &mut Io<P>) {
        if !self.ended {
            let receives = match &self.role {
                Role::Sender(outgoing) => outgoing.receives_matched(),
                Role::Receiver(incoming) => incoming.receives_finished(),
            };
            self.end(Close {
                reason: Close::FINISHED,
                receives: receives.into(),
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
            Close::FINISHED => self.on_peer_finished(io, close.receives.get(), landed)?,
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
                let reported = if reason == Close::REFUSED {
                    Error::Refused
                } else {
                    Error::PeerAborted
                };
                self.fail(io, self.frozen_by().unwrap_or(reported));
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
                .try_for_each(|&landed| incoming.on_landed(link, io, landed))?,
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
        self.link.needs_visit = !all_posted || self.wait.is_some() || self.farewell.is_some();
    }

    fn say_farewell(&self, io: &mut Io<P>) -> Result<bool, Error> {
        let Some(farewell) = self.farewell else {
            return Ok(true);
        };
        let last_words = |encoder: &mut Encoder<'_>| {
            if let (Role::Sender(outgoing), Close::FINISHED) = (&self.role, farewell.reason) {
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

    fn waiting_for(&self) -> Option<Wait> {
        let unannounced = match &self.role {
            Role::Sender(outgoing) => outgoing.is_unannounced(),
            Role::Receiver(incoming) => incoming.is_unannounced(),
        };
        if self.ended {
            self.farewell.map(|_| Wait::Farewell)
        } else if self.doom.is_some() {
            Some(Wait::Objection)
        } else if self.link.peer_finished.is_some() {
            (unannounced || !self.is_idle()).then_some(Wait::Stragglers)
        } else if unannounced {
            Some(Wait::Handshake)
        } else {
            self.frozen_by().map(|_| Wait::Verdict)
        }
    }

    fn check_deadline(&mut self, io: &mut Io<P>) {
        let Some(wait) = self.waiting_for() else {
            self.wait = None;
            return;
        };
        let now = io.platform.now();
        let since = self
            .wait
            .filter(|&(known, _)| known == wait)
            .map_or(now, |(_, since)| since);
        self.wait = Some((wait, since));
        if now.since(since) > wait.limit() {
            match wait {
                Wait::Farewell => self.farewell = None,
                Wait::Handshake | Wait::Objection => self.fail(io, Error::Unreachable),
                Wait::Verdict | Wait::Stragglers => {
                    self.fail(io, self.frozen_by().unwrap_or(Error::PeerClosed))
                }
            }
        }
    }
}
