//! What an owner may know of the engine at the other end of a connection.

use core::fmt;

use crate::base::HostName;
use crate::path::PeerState;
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
