//! How a connection opens: a `Connect`, a `Routing` in answer, and for a tentative connect a `Ready`.

use zerocopy::FromZeros;

use super::Conn;
use super::flush::{FlushQueue, Flushes};
use super::role::Context;
use super::state::{ConnectionIndex, State};
use crate::base::{ConnectionId, Error, ProtocolId, Result, VERSION};
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::sync::FallibleArc;
use crate::transport::OpKind;
use crate::wire::{Close, Connect, Ready, Reject, Routing, WireAddress};

impl<P: Platform> Conn<P> {
    /// A sender that connects to the listener that has `token`.
    pub(crate) fn connecting(
        route: SharedRoute<P>,
        index: ConnectionIndex,
        token: u64,
        home: u8,
        is_tentative: bool,
        private_data: u32,
    ) -> Result<Self> {
        let state = State::Connecting {
            token,
            home,
            is_tentative,
            is_posted: false,
        };
        Ok(Self {
            private_data,
            ..Self::new(index, route, None, state)?
        })
    }

    /// A sender that tells that listener that it speaks `ours`, and then fails with `error`.
    pub(crate) fn rejecting(
        route: SharedRoute<P>,
        index: ConnectionIndex,
        token: u64,
        ours: ProtocolId,
        error: Error,
    ) -> Result<Self> {
        let state = State::Rejecting {
            token,
            ours,
            error,
            is_posted: false,
        };
        Self::new(index, route, None, state)
    }

    /// A receiver that accepts `connect`.
    pub(crate) fn accepting(
        route: SharedRoute<P>,
        index: ConnectionIndex,
        connect: &Connect,
        private_data: u32,
        flushes: FallibleArc<FlushQueue<P>>,
    ) -> Result<Self> {
        let (sender, is_tentative) = (ConnectionId(connect.from.get()), connect.is_tentative != 0);
        let state = State::Accepting { is_tentative };
        Ok(Self {
            private_data,
            remote_private_data: connect.private_data.get(),
            flushes: Some(Flushes::new(flushes, index.id(), route.rails())),
            ..Self::new(index, route, Some(sender), state)?
        })
    }

    /// One that exists only to send a `Close` for `reason` to a peer that we have no connection with.
    pub(crate) fn refusing(
        route: SharedRoute<P>,
        index: ConnectionIndex,
        remote_id: ConnectionId,
        reason: u8,
    ) -> Result<Self> {
        Ok(Self {
            pending_close: Some(Close::new(reason, 0)),
            ..Self::new(index, route, Some(remote_id), State::Closed)?
        })
    }

    /// Whether it is a sender that takes a `Routing`.
    pub(crate) fn takes_routing(&self) -> bool {
        !(self.has_ended() || self.is_receiver() || matches!(self.state, State::Rejecting { .. }))
    }

    /// Returns whether `routing` is the first. If not, it must be from the same receiver.
    pub(crate) fn is_first_routing(&self, routing: &Routing, route: &Route<P>) -> Result<bool> {
        match self.remote_id {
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
            self.remote_private_data = routing.private_data.get();
            self.open();
            if is_tentative {
                self.state = State::Untaken;
            }
        }
        self.mark_pending();
    }

    /// Notes who sent `routing`, so that even a sender that cannot use its route can say so.
    pub(crate) fn note_receiver(&mut self, routing: &Routing) {
        self.remote_id
            .get_or_insert(ConnectionId(routing.from.get()));
    }

    /// The owner has taken the connection of a tentative connect.
    pub(crate) fn confirm(&mut self) {
        if let State::Untaken = self.state {
            self.state = State::Confirming;
            self.mark_pending();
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
        let is_sent = match self.conn.state {
            State::Connecting {
                token,
                home,
                is_tentative,
                is_posted: false,
            } => {
                let connect = self.connect_message(home, is_tentative);
                self.send_to(token, self.op(OpKind::Connect, 0), &connect, |_| {})?
            }
            State::Rejecting {
                token,
                ours,
                is_posted: false,
                ..
            } => {
                let reject = Reject { protocol: ours };
                self.send_to(token, self.op(OpKind::Reject, 0), &reject, |_| {})?
            }
            State::Confirming => self.notify(&Ready { reserved: 0 })?,
            _ => return Ok(true),
        };
        match &mut self.conn.state {
            State::Connecting { is_posted, .. } | State::Rejecting { is_posted, .. } => {
                *is_posted = is_sent
            }
            confirming if is_sent => *confirming = State::Open,
            _ => {}
        }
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
            ..Connect::new_zeroed()
        };
        for (address, queue) in connect.addresses.iter_mut().zip(self.transport.queues()) {
            *address = WireAddress::new(&queue.address());
        }
        connect
    }

    /// Sends a `Routing` with our endpoints, and what the protocol `adds`. The first accepts the
    /// connection. Returns whether the rail took it.
    #[cold]
    pub(crate) fn send_routing(&mut self, adds: impl FnOnce(&mut Routing)) -> Result<bool> {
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
        adds(&mut routing);
        let is_sent = self.notify(&routing)?;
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
