//! What senders and receivers have in common, on their owner's side, and what that may know of the peer.

use core::fmt;

use super::engine::Engine;
use crate::base::{ConnectionId, Error, HostName};
use crate::conn::{Conn, RequestStatus};
use crate::engine::{AnyRole, Driver};
use crate::path::PeerState;
use crate::platform::Platform;
use crate::sync::FallibleArc;

/// The engine at the other end of a connection, which may have others with the same one.
#[derive(Clone, derive_more::Debug)]
#[debug("Peer({})", self)]
pub struct Peer {
    pub(super) state: FallibleArc<PeerState>,
    host: HostName,
    /// How many of its failures had been claimed when this connection was made.
    claims_before: u32,
}

impl Peer {
    pub(super) fn new(state: FallibleArc<PeerState>, host: HostName) -> Self {
        Self {
            claims_before: state.failure_claims(),
            state,
            host,
        }
    }

    /// Its host.
    pub fn host(&self) -> HostName {
        self.host
    }

    /// Its rank, if [tags are ranks](super::Options::tags_are_ranks) and any connection has had a
    /// receive from it. Of a peer that sends for several ranks, this is a recent one.
    pub fn rank(&self) -> Option<u32> {
        self.state.rank()
    }

    /// Returns true for the first of its connections to ask, so that its failure is reported once.
    /// Connections that are made after that start anew.
    pub fn claim_failure(&self) -> bool {
        self.state.claim_failure(self.claims_before)
    }
}

/// Such as `rank 5 on north`, or `on north`.
impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(rank) = self.rank() {
            write!(f, "rank {rank} ")?;
        }
        write!(f, "on {}", self.host)
    }
}

/// The owner's handle on one end of a connection. Dropping it closes that end.
#[derive(derive_more::Debug)]
#[debug("connection {} with {outstanding} outstanding", id.index())]
pub(super) struct End<P: Platform> {
    pub(super) engine: Engine<P>,
    pub(super) id: ConnectionId,
    pub(super) status: FallibleArc<RequestStatus>,
    /// The number of shared rails and the home rail, once the connection is open.
    pub(super) rails: usize,
    pub(super) home: usize,
    /// How many requests have not been reported done.
    outstanding: usize,
    pub(super) has_exported: bool,
    /// Whether closing it leaves its posted transmits to end by themselves.
    pub(super) is_detached: bool,
    pub(super) peer: Peer,
    /// What the peer gave in the handshake, once the connection is open.
    pub(super) private_data: u32,
}

impl<P: Platform> End<P> {
    pub(super) fn install(
        engine: &Engine<P>,
        conn: Conn<P>,
        role: AnyRole<P>,
        home: u8,
    ) -> Result<Self, Error> {
        let (id, status) = (conn.id(), conn.status().clone());
        let peer = Peer::new(conn.route().peer().clone(), conn.route().host());
        engine.install(conn, role)?;
        Ok(Self {
            engine: engine.clone(),
            id,
            status,
            rails: 0,
            home: home.into(),
            outstanding: 0,
            has_exported: false,
            is_detached: false,
            peer,
            private_data: 0,
        })
    }

    /// Whether the handshake is over.
    pub(super) fn poll_open(&mut self) -> Result<bool, Error> {
        self.engine.run_jobs();
        let Some((rails, private_data)) = self.status.opened()? else {
            return Ok(false);
        };
        (self.rails, self.home) = (rails, self.home % rails);
        self.private_data = private_data;
        Ok(true)
    }

    #[inline(always)]
    pub(super) fn note_started(&mut self) {
        self.outstanding += 1;
        self.engine.count_untested(1);
    }

    #[inline(always)]
    pub(super) fn note_reported_done(&mut self) {
        self.outstanding -= 1;
        self.engine.count_untested(-1);
    }

    /// What a call answers that could not start its request.
    #[inline(always)]
    pub(super) fn not_yet<T>(&self) -> Result<Option<T>, Error> {
        self.status.check().map(|()| None)
    }

    /// The first size at `index` in the status, if that request is done. Otherwise it lets `prepare`
    /// act on the driver, makes progress once, and looks again.
    #[inline(always)]
    pub(super) fn test(
        &self,
        index: usize,
        prepare: impl FnOnce(&mut Driver<P>),
    ) -> Result<Option<u32>, Error> {
        if let Some(size) = self.status.outcome(index) {
            return Ok(Some(size));
        }
        if let Some(mut driver) = self.engine.enter() {
            prepare(&mut driver);
            driver.progress(self.home);
        }
        // In this order, so that a request that finished before the failure is still done.
        let failed = self.status.has_failed();
        match self.status.outcome(index) {
            None if failed => self.not_yet(),
            size => Ok(size),
        }
    }
}

impl<P: Platform> Drop for End<P> {
    fn drop(&mut self) {
        // The call that failed a connection may have left work behind, and got no request for it.
        let was_open = self.rails > 0;
        if self.outstanding > 0 || self.has_exported || (was_open && self.status.has_failed()) {
            self.engine.abort_connection(self.id, self.is_detached);
        } else {
            self.engine.close_connection(self.id);
        }
    }
}
