//! Making connections. Nothing here waits for the peer: both ends poll.

use core::fmt;

use zerocopy::FromZeros;

use super::connection::{Connection, Role};
use super::driver::Command;
use super::end::End;
use super::heap;
use super::incoming::{Acceptance, FlushQueue, Incoming};
use super::link::Link;
use super::outgoing::{Greeting, Outgoing};
use super::route::Itinerary;
use super::service::Backlog;
use super::wire::{Connect, ConnectionId, Objection, VERSION, WireAddress};
use super::{Engine, Error, Handle, Peer, ProtocolId, Receiver, Sender};
use crate::platform::Platform;
use crate::sync::{FallibleArc, Ordering};

const ACCEPT_FAILURES_MAX: u8 = 8;

/// How to [connect](Engine::connect_with). Start from `default()`, and set its fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ConnectOptions {
    /// Whether the listener's `accept` waits until [`Connecting::poll`] has returned the sender.
    ///
    /// So a caller may start a connect to each of several listeners and keep the first to succeed,
    /// and the peer gets that one too. Meanwhile a listener accepts no other. The peer should then
    /// close the rest, since a connect that is dropped fails one `accept` of its listener.
    pub is_tentative: bool,
    /// What the peer reads from [`Receiver::peer_private_data`].
    pub private_data: u32,
}

impl<P: Platform> Engine<P> {
    /// Starts to listen. Peers need its [`handle`](Listener::handle).
    pub fn listen(&self) -> Result<Listener<P>, Error> {
        self.listen_with(0)
    }

    /// As [`listen`](Self::listen). Peers read `private_data` from [`Sender::peer_private_data`].
    pub fn listen_with(&self, private_data: u32) -> Result<Listener<P>, Error> {
        let (token, backlog) = (self.0.service.secrets.draw(), heap::share(Backlog::new())?);
        self.0.service.listeners.push((token, backlog.clone()))?;
        Ok(Listener {
            engine: self.clone(),
            token,
            private_data,
            backlog,
            accepting: None,
            failed_peer: None,
        })
    }

    /// Starts to connect to a listener, which may be this engine's own.
    ///
    /// If that has other [`ProtocolId`], both ends get an [`Error::Mismatch`]. A listener on another
    /// fabric cannot be told from here: only this call fails.
    pub fn connect(&self, handle: &Handle) -> Result<Connecting<P>, Error> {
        self.connect_with(handle, ConnectOptions::default())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(
        &self,
        handle: &Handle,
        options: ConnectOptions,
    ) -> Result<Connecting<P>, Error> {
        let (service, ours) = (&self.0.service, self.device().terms);
        if handle.terms != ours {
            return self.object(handle, ours);
        }
        // Connections take turns, so that small messages are spread over the rails.
        let home = service.next_home.fetch_add(1, Ordering::Relaxed) as u8;
        let link = self.link_to(handle, home)?;
        let mut connect = Connect {
            version: VERSION.into(),
            from: link.id.0.into(),
            introduction: service.introduction,
            home,
            private_data: options.private_data.into(),
            is_tentative: options.is_tentative.into(),
            ..Connect::new_zeroed()
        };
        for (place, address) in connect.stable.iter_mut().zip(&service.addresses) {
            *place = WireAddress::new(address);
        }
        let role = Role::Sender(Outgoing::new(handle.token, Greeting::Connect(connect))?);
        Ok(Connecting {
            end: Some(End::install(self, Connection::new(link, role), home)?),
            is_tentative: options.is_tentative,
        })
    }

    /// Tells a listener on this engine's fabric that a peer with the terms `ours` cannot connect.
    ///
    /// It always ends in [`Error::Mismatch`]: once the listener has been told, or after 2 seconds,
    /// or now if it cannot be.
    fn object(&self, handle: &Handle, ours: ProtocolId) -> Result<Connecting<P>, Error> {
        let theirs = handle.terms;
        let advice = (self.device().options.mismatch_advice)(&ours, &theirs);
        let mismatch = Error::Mismatch {
            ours,
            theirs,
            advice,
        };
        if !theirs.shares_fabric(&self.device().terms) {
            return Err(mismatch);
        }
        let start = || {
            let greeting = Greeting::Objection(Objection { terms: ours });
            let role = Role::Sender(Outgoing::new(handle.token, greeting)?);
            let mut connection = Connection::new(self.link_to(handle, 0)?, role);
            connection.doom = Some(mismatch);
            End::install(self, connection, 0)
        };
        Ok(Connecting {
            end: Some(start().map_err(|_| mismatch)?),
            is_tentative: false,
        })
    }

    fn link_to(&self, handle: &Handle, home: u8) -> Result<Link<P>, Error> {
        let (addresses, host) = handle.places();
        let itinerary = Itinerary::to_endpoints(&addresses, host, home, self.rails())?;
        self.link(None, self.route(&itinerary)?)
    }
}

/// A connection that has not been accepted yet. Dropping it gives up.
pub struct Connecting<P: Platform> {
    end: Option<End<P>>,
    is_tentative: bool,
}

impl<P: Platform> Connecting<P> {
    /// Returns the sending end, once, when the listener has answered.
    pub fn poll(&mut self) -> Result<Option<Sender<P>>, Error> {
        let end = self.end.as_mut().ok_or(Error::UnknownRequest)?;
        if !end.poll_open()? {
            return Ok(None);
        }
        if self.is_tentative {
            end.engine.command(Command::Confirm(end.id));
            end.engine.attend();
        }
        Ok(self.end.take().map(Sender::new))
    }

    /// The listener's engine, until [`poll`](Self::poll) has returned the sender.
    pub fn peer(&self) -> Option<&Peer> {
        self.end.as_ref().map(|end| &end.peer)
    }

    /// Whether it has failed. Unlike [`poll`](Self::poll), this never takes the connection.
    pub fn has_failed(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.board.has_failed())
    }
}

impl<P: Platform> fmt::Debug for Connecting<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Connecting").field(&self.end).finish()
    }
}

/// A connection whose acceptance has yet to leave, or to be confirmed.
type Accepting<P> = (End<P>, FallibleArc<FlushQueue<P>>);

/// Accepts any number of connections. Dropping it refuses those that are still waiting.
pub struct Listener<P: Platform> {
    engine: Engine<P>,
    token: u64,
    private_data: u32,
    backlog: FallibleArc<Backlog>,
    accepting: Option<Accepting<P>>,
    failed_peer: Option<Peer>,
}

impl<P: Platform> Listener<P> {
    /// What a peer passes to [`Engine::connect`].
    pub fn handle(&self) -> Handle {
        let (service, terms) = (&self.engine.0.service, self.engine.device().terms);
        Handle::new(
            self.token,
            terms,
            &service.addresses,
            service.introduction.host,
        )
    }

    /// Returns the receiving end of the next connection, if one is ready.
    ///
    /// After an error the listener still works. The connect that could not be served is tried again
    /// by later calls, and refused after 8 failures. If even a refusal finds no memory, only this
    /// end gets an error. A peer with other terms causes one [`Error::Mismatch`].
    pub fn accept(&mut self) -> Result<Option<Receiver<P>>, Error> {
        self.failed_peer = None;
        if self.accepting.is_none() {
            self.engine.attend();
            self.accepting = self.start_next()?;
        }
        let Some((mut end, flushes)) = self.accepting.take() else {
            return Ok(None);
        };
        let is_open = end.poll_open();
        if is_open.inspect_err(|_| self.failed_peer = Some(end.peer.clone()))? {
            return Ok(Some(Receiver::new(end, flushes)));
        }
        self.accepting = Some((end, flushes));
        Ok(None)
    }

    /// The peer of the connection that failed the last [`accept`](Self::accept), if one did.
    pub fn failed_peer(&self) -> Option<&Peer> {
        self.failed_peer.as_ref()
    }

    fn start_next(&self) -> Result<Option<Accepting<P>>, Error> {
        if self.engine.is_closed() {
            return Err(Error::EngineClosed);
        }
        if self.backlog.lost_one.swap(false, Ordering::Relaxed) {
            return Err(Error::OutOfMemory);
        }
        if let Some(theirs) = self.backlog.objection.lock().take() {
            let ours = self.engine.device().terms;
            let advice = (self.engine.device().options.mismatch_advice)(&ours, &theirs);
            return Err(Error::Mismatch {
                ours,
                theirs,
                advice,
            });
        }
        let Some(mut waiting) = self.backlog.pop() else {
            return Ok(None);
        };
        let connect = waiting.connect;
        self.start(&connect).map(Some).inspect_err(|_| {
            waiting.failures += 1;
            if waiting.failures == ACCEPT_FAILURES_MAX
                || self.backlog.waiting.push(waiting).is_err()
            {
                _ = self.engine.refuse(&connect);
            }
        })
    }

    fn start(&self, connect: &Connect) -> Result<Accepting<P>, Error> {
        let (engine, sender) = (&self.engine, ConnectionId(connect.from.get()));
        let service = &engine.0.service;
        let route = engine.route_to_sender(connect)?;
        service.compare_rails(&connect.introduction);
        let link = engine.link(Some(sender), route)?;
        let flushes = heap::share(FlushQueue::new())?;
        let acceptance = Acceptance {
            secret: service.secrets.draw(),
            private_data: self.private_data,
            peer_private_data: connect.private_data.get(),
            awaits_ready: connect.is_tentative != 0,
        };
        let role = Role::Receiver(Incoming::new(flushes.clone(), acceptance)?);
        let end = End::install(engine, Connection::new(link, role), connect.home)?;
        Ok((end, flushes))
    }
}

impl<P: Platform> Drop for Listener<P> {
    fn drop(&mut self) {
        let listeners = &self.engine.0.service.listeners;
        listeners.with(|all| {
            all.swap_remove_back(all.iter().position(|(token, _)| *token == self.token)?)
        });
        self.engine.refuse_all(&self.backlog);
    }
}

impl<P: Platform> fmt::Debug for Listener<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("waiting", &self.backlog.len())
            .finish_non_exhaustive()
    }
}
