//! What senders and receivers have in common, on their owner's side, and what that may know of the peer.

use core::{fmt, mem};

use super::engine::Engine;
use crate::base::{ConnectionId, Error, HostName, MAX_SENDS, ProcessName, RequestId, rarely};
use crate::conn::RequestStatus;
use crate::engine::{Connection, Driver, Waiter};
use crate::path::PeerState;
use crate::platform::Platform;
use crate::sync::FallibleArc;
use crate::sync::try_lock::Guard;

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

    /// What it [calls itself](super::Options::process), once a handshake has brought that.
    pub fn process(&self) -> ProcessName {
        self.state.process()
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
#[debug("connection {}", id.index())]
pub(super) struct End<P: Platform> {
    pub(super) engine: Engine<P>,
    pub(super) id: ConnectionId,
    pub(super) status: FallibleArc<RequestStatus>,
    /// The number of shared rails, once the connection is open.
    pub(super) rails: usize,
    /// The home rail, not yet taken modulo `rails`.
    home: u8,
    /// The calls that start a request, and those that test one.
    starter: Waiter,
    tester: Waiter,
    /// A bit for each request that has not been reported done.
    pub(super) in_use: [u64; MAX_SENDS / 64],
    /// Whether the engine batches posts, and if so whether nothing has been tested since the last.
    may_batch: bool,
    pub(super) is_batching: bool,
    pub(super) has_exported: bool,
    /// Whether closing it leaves its posted transmits to end by themselves.
    pub(super) is_detached: bool,
    /// Whether it has failed and been closed, ahead of its drop.
    is_aborted: bool,
    pub(super) peer: Peer,
    /// What the peer gave in the handshake, once the connection is open.
    pub(super) private_data: u64,
}

impl<P: Platform> End<P> {
    pub(super) fn install(engine: &Engine<P>, connection: Connection<P>, home: u8) -> Self {
        let conn = connection.conn();
        let (id, status) = (conn.id(), conn.status().clone());
        let peer = Peer::new(conn.route().peer().clone(), conn.route().host());
        let waiter = Waiter::new(0, &engine.0.mailbox.reads);
        engine.install(connection);
        Self {
            engine: engine.clone(),
            id,
            status,
            rails: 0,
            home,
            starter: waiter,
            tester: waiter,
            in_use: [0; _],
            may_batch: engine.0.limits.has_slow_posts,
            is_batching: false,
            has_exported: false,
            is_detached: false,
            is_aborted: false,
            peer,
            private_data: 0,
        }
    }

    /// Whether the handshake is over.
    pub(super) fn poll_open(&mut self) -> Result<bool, Error> {
        self.engine.run_jobs();
        let Some((rails, private_data)) = self.status.opened()? else {
            return Ok(false);
        };
        let waiter = Waiter::new(self.home % rails as u8, &self.engine.0.mailbox.reads);
        (self.starter, self.tester) = (waiter, waiter);
        (self.rails, self.private_data) = (rails, private_data);
        Ok(true)
    }

    pub(super) fn abort_if_failed(&mut self) {
        if self.status.has_failed() && !mem::replace(&mut self.is_aborted, true) {
            self.engine.abort_connection(self.id, false);
        }
    }

    /// What a call answers that has `started` a request, or must say "not yet".
    #[inline(always)]
    pub(super) fn answer(
        &mut self,
        started: Option<RequestId>,
    ) -> Result<Option<RequestId>, Error> {
        let Some(request) = started else {
            return self.status.check().map(|()| None);
        };
        self.in_use[request.index() / 64] |= 1 << (request.index() % 64);
        self.engine.count_untested(1);
        self.is_batching = self.may_batch;
        Ok(started)
    }

    /// The driver, a free id and the caller's waiter, if the first two are to be had. The request's result has `width` places in the status.
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        width: usize,
    ) -> Option<(Guard<'_, Driver<P>>, RequestId, &mut Waiter)> {
        let mut driver = self.engine.enter()?;
        let word = self.in_use.iter().position(|&word| word != u64::MAX);
        let free = word.map(|word| word * 64 + self.in_use[word].trailing_ones() as usize);
        let Some(free) = free.filter(|free| free * width < MAX_SENDS) else {
            driver.progress_if_due(&mut self.starter);
            return None;
        };
        self.status.begin(free * width);
        Some((driver, RequestId(free as u8), &mut self.starter))
    }

    /// The first size of `request`, which stands at `index` in the status, if that is done. Otherwise it
    /// makes progress if that is due, and looks again. `prepare` forces that, and acts on the driver first.
    #[inline(always)]
    pub(super) fn test(
        &mut self,
        request: RequestId,
        index: usize,
        prepare: Option<impl FnOnce(&mut Driver<P>)>,
    ) -> Result<Option<u32>, Error> {
        let (word, bit) = (request.index() / 64, 1 << (request.index() % 64));
        if self.in_use[word] & bit == 0 {
            return rarely(Err(Error::UnknownRequest));
        }
        let has_batch = mem::take(&mut self.is_batching);
        let mut size = self.status.outcome(index);
        if size.is_none() {
            let is_due = self.tester.is_poll_due(&self.engine.0.mailbox.reads);
            if (is_due || has_batch || prepare.is_some())
                && let Some(mut driver) = self.engine.enter()
            {
                prepare.into_iter().for_each(|it| it(&mut driver));
                driver.progress(&mut self.tester);
            }
            // In this order, so that a request that finished before the failure is still done.
            let has_failed = self.status.has_failed();
            size = self.status.outcome(index);
            if has_failed && size.is_none() {
                self.status.check()?;
            }
        }
        if size.is_some() {
            self.in_use[word] &= !bit;
            self.engine.count_untested(-1);
        }
        Ok(size)
    }
}

impl<P: Platform> Drop for End<P> {
    fn drop(&mut self) {
        if self.is_aborted {
            return;
        }
        // The call that failed a connection may have left work behind, and got no request for it.
        let (is_busy, was_open) = (self.in_use != [0; _], self.rails > 0);
        if is_busy || self.has_exported || (was_open && self.status.has_failed()) {
            self.engine.abort_connection(self.id, self.is_detached);
        } else {
            self.engine.close_connection(self.id);
        }
    }
}
