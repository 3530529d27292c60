//! How a connection opens: a `Connect`, a `Routing` in answer, and for a tentative connect a `Ready`.

use core::mem;

use zerocopy::FromZeros;

use super::Conn;
use super::flush::{FlushQueue, Flushes};
use super::role::Context;
use super::state::State;
use crate::base::{ConnectionId, Error, ProtocolId, Result, VERSION, heap};
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::sync::FallibleArc;
use crate::transport::OpKind;
use crate::wire::{Close, Connect, Encoder, Ready, Reject, Routing, WireAddress};

impl<P: Platform> Conn<P> {
    /// Becomes a sender that connects to the listener that has `token`.
    pub(crate) fn connect(&mut self, token: u64, home: u8, is_tentative: bool) {
        (self.to, self.owes_handshake) = (token, true);
        self.state = State::Connecting { home, is_tentative };
    }

    /// Becomes a link to the agent that has `token`, which connects when it is [first used](Self::note_use).
    pub(crate) fn link(&mut self, token: u64, home: u8) {
        (self.to, self.is_link, self.state) = (token, true, State::Unused { home });
    }

    pub(crate) fn note_use(&mut self) {
        if let State::Unused { home } = self.state {
            self.connect(self.to, home, false);
        }
    }

    /// Becomes a sender that tells that listener that it speaks `ours`, and then fails with `error`.
    pub(crate) fn reject(&mut self, token: u64, ours: ProtocolId, error: Error) {
        (self.to, self.owes_handshake) = (token, true);
        self.state = State::Rejecting { ours, error };
    }

    /// Becomes a receiver that accepts `connect`.
    pub(crate) fn accept(&mut self, connect: &Connect) {
        let is_tentative = connect.is_tentative != 0;
        self.remote_private_data = connect.private_data.get();
        (self.to, self.knows_remote, self.was_reached) = (connect.from.get(), true, true);
        (self.is_receiver, self.is_link) = (true, connect.is_link != 0);
        self.state = State::Accepting { is_tentative };
    }

    /// Returns where a receiver's owner leaves flushes.
    pub(crate) fn open_flush_queue(&mut self) -> Result<FallibleArc<FlushQueue<P>>> {
        let queue = heap::share(FlushQueue::default())?;
        self.flushes = Some(Flushes::new(queue.clone(), self.route.rails()));
        Ok(queue)
    }

    /// Stays closed, and only sends a `Close` for `reason` to a peer that we have no connection with.
    pub(crate) fn refuse(&mut self, remote: ConnectionId, reason: u8) {
        (self.to, self.knows_remote, self.was_reached) = (remote.0, true, true);
        self.pending_close = Some(Close::new(reason, 0));
    }

    /// Whether it is a sender that takes a `Routing`.
    pub(crate) fn takes_routing(&self) -> bool {
        let has_asked = !matches!(self.state, State::Unused { .. } | State::Rejecting { .. });
        has_asked && !self.has_ended() && !self.is_receiver
    }

    /// Returns whether `routing` is the first. If not, it must be from the same receiver.
    pub(crate) fn is_first_routing(&self, routing: &Routing, route: &Route<P>) -> Result<bool> {
        match self.remote_id() {
            None => Ok(true),
            Some(id) if id.0 == routing.from.get() && route.rails() == self.route.rails() => {
                Ok(false)
            }
            Some(_) => Err(Error::Protocol("it changed its identity or its rails")),
        }
    }

    /// Takes the route that a `Routing` describes. The first opens the connection.
    pub(crate) fn adopt_route(&mut self, routing: &Routing, route: SharedRoute<P>) {
        self.note_receiver(routing);
        (self.route, self.was_reached) = (route, true);
        if let State::Connecting { is_tentative, .. } = self.state {
            (self.remote_private_data, self.owes_handshake) = (routing.private_data.get(), false);
            self.open();
            if is_tentative {
                self.state = State::Untaken;
            }
        }
    }

    /// Notes who sent `routing`, so that even a sender that cannot use its route can say so.
    pub(crate) fn note_receiver(&mut self, routing: &Routing) {
        if !mem::replace(&mut self.knows_remote, true) {
            self.to = routing.from.get();
        }
    }

    /// The owner has taken the connection of a tentative connect.
    pub(crate) fn confirm(&mut self) {
        if let State::Untaken = self.state {
            (self.state, self.owes_handshake) = (State::Open, true);
        }
    }

    /// The sender says that its owner has taken the connection.
    pub(crate) fn on_ready(&mut self) {
        match &mut self.state {
            State::Accepting { is_tentative } => *is_tentative = false,
            State::AwaitingReady => self.open(),
            _ => {}
        }
    }

    /// Whether it is a receiver that has yet to post its first `Routing`.
    pub(crate) fn owes_acceptance(&self) -> bool {
        matches!(self.state, State::Accepting { .. })
    }

    fn open(&mut self) {
        self.state = State::Open;
        self.status
            .open(self.route.rails(), self.remote_private_data);
    }
}

impl<P: Platform, S> Context<'_, P, S> {
    /// Posts what a sender's handshake owes the peer, and returns whether nothing is left.
    pub(super) fn post_handshake(&mut self) -> Result<bool> {
        if !self.conn.owes_handshake {
            return Ok(true);
        }
        let is_sent = match self.conn.state {
            State::Connecting { home, is_tentative } => {
                let connect = self.connect_message(home, is_tentative);
                self.send(self.op(OpKind::Connect, 0), &connect, |_| {})?
            }
            State::Rejecting { ours: protocol, .. } => {
                self.send(self.op(OpKind::Reject, 0), &Reject { protocol }, |_| {})?
            }
            State::Open => self.notify(&Ready { reserved: 0 })?,
            _ => true,
        };
        self.conn.owes_handshake = !is_sent;
        Ok(is_sent)
    }

    fn connect_message(&self, home: u8, is_tentative: bool) -> Connect {
        let mut connect = Connect {
            version: VERSION.into(),
            from: self.conn.id.0.into(),
            engine: self.transport.info(),
            home,
            private_data: self.conn.private_data.into(),
            is_tentative: is_tentative.into(),
            is_link: self.conn.is_link.into(),
            needs_fence: self.conn.route.peer().has_aborted_writes().into(),
            ..Connect::new_zeroed()
        };
        for (address, queue) in connect.addresses.iter_mut().zip(self.transport.queues()) {
            *address = WireAddress::new(&queue.address());
        }
        connect
    }

    /// A `Routing` with our endpoints, to which the protocol adds its part.
    #[cold]
    pub(crate) fn routing(&self) -> Routing {
        let conn = &*self.conn;
        let mut routing = Routing {
            from: conn.id.0.into(),
            rails: conn.route.rails() as u8,
            home: conn.route.preferred_home() as u8,
            private_data: conn.private_data.into(),
            engine: self.transport.info(),
            ..Routing::new_zeroed()
        };
        for (endpoints, queue) in routing.endpoints.iter_mut().zip(self.transport.queues()) {
            endpoints.messages = WireAddress::new(&queue.address());
            endpoints.epoch = queue.epoch().into();
            if let Some(target) = queue.rma_target() {
                endpoints.rma_target = WireAddress::new(&target);
            }
        }
        routing
    }

    /// Returns whether the rail took `routing`. The first accepts the connection.
    #[cold]
    pub(crate) fn send_routing(
        &mut self,
        routing: &Routing,
        trailer: impl FnOnce(&mut Encoder<'_>),
    ) -> Result<bool> {
        let is_sent = self.send(self.op(OpKind::Control, 0), routing, trailer)?;
        match self.conn.state {
            State::Accepting { is_tentative: true } if is_sent => {
                self.conn.state = State::AwaitingReady
            }
            State::Accepting { .. } if is_sent => self.conn.open(),
            _ => {}
        }
        Ok(is_sent)
    }
}
