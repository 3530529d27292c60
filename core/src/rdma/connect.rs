//! The connecting side of a handshake. Nothing here waits for the peer: the caller polls.

use super::end::{End, Peer};
use super::engine::Engine;
use super::sender::Sender;
use crate::base::Error;
use crate::engine::{Command, Connection};
use crate::path::{RouteKey, SharedRoute};
use crate::platform::Platform;
use crate::sync::Ordering;
use crate::wire::Handle;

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
    /// What the peer reads from [`Receiver::peer_private_data`](super::Receiver::peer_private_data).
    pub private_data: u64,
}

impl<P: Platform> Engine<P> {
    /// Starts to connect to a listener, which may be this engine's own.
    ///
    /// If that has another [`ProtocolId`](super::ProtocolId), both ends get an [`Error::Mismatch`]. A
    /// listener on another fabric cannot be told from here: only this call fails.
    pub fn connect(&self, handle: &Handle) -> Result<Connecting<P>, Error> {
        self.connect_with(handle, ConnectOptions::default())
    }

    /// As [`connect`](Self::connect), with `options`.
    pub fn connect_with(
        &self,
        handle: &Handle,
        options: ConnectOptions,
    ) -> Result<Connecting<P>, Error> {
        if handle.protocol() != self.0.device.protocol_id {
            return self.report_mismatch(handle);
        }
        // Connections take turns, so that small messages are spread over the rails.
        let home = self.0.control.next_home.fetch_add(1, Ordering::Relaxed) as u8;
        let (route, is_tentative) = (self.route_to_listener(handle, home)?, options.is_tentative);
        let mut conn = self.new_conn(route, options.private_data)?;
        conn.connect(handle.token(), home, is_tentative);
        let connection = Connection::sender(conn, self.protocol())?;
        let end = Some(End::install(self, connection, home));
        Ok(Connecting { end, is_tentative })
    }

    /// Tells a listener that speaks another protocol that we cannot connect. This always ends in
    /// [`Error::Mismatch`]: once the listener has been told, after a timeout, or now if it cannot be.
    fn report_mismatch(&self, handle: &Handle) -> Result<Connecting<P>, Error> {
        let (ours, theirs) = (self.0.device.protocol_id, handle.protocol());
        let mismatch = self.0.device.options.mismatch(ours, theirs);
        if !theirs.shares_fabric(&ours) {
            return Err(mismatch);
        }
        let start = || {
            let mut conn = self.new_conn(self.route_to_listener(handle, 0)?, 0)?;
            conn.reject(handle.token(), ours, mismatch);
            Connection::sender(conn, self.protocol()).map(|it| End::install(self, it, 0))
        };
        let (end, is_tentative) = (Some(start().map_err(|_| mismatch)?), false);
        Ok(Connecting { end, is_tentative })
    }

    pub(super) fn route_to_listener(
        &self,
        handle: &Handle,
        home: u8,
    ) -> Result<SharedRoute<P>, Error> {
        let (addresses, host) = handle.addresses();
        let shared = addresses.into_iter().take(self.rails());
        self.route(&RouteKey::to_endpoints(shared, host, home)?)
    }
}

/// A connection that has not been accepted yet. Dropping it gives up.
#[derive(derive_more::Debug)]
#[debug("Connecting({end:?})")]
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
            end.engine.run_jobs();
        }
        Ok(self.end.take().map(Sender::new))
    }

    /// The listener's engine, until [`poll`](Self::poll) has returned the sender.
    pub fn peer(&self) -> Option<&Peer> {
        self.end.as_ref().map(|end| &end.peer)
    }

    /// Whether it has failed. Unlike [`poll`](Self::poll), this never takes the connection.
    pub fn has_failed(&self) -> bool {
        self.end.as_ref().is_some_and(|end| end.status.has_failed())
    }
}
