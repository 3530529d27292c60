//! What an operator should hear of, though no call fails.

use derive_more::Display;

use super::journal::ConnectionName;
use super::stall::Stall;
use crate::base::{HostName, PathError};
use crate::rail::RailError;

/// Something that an engine has survived. [`Engine::next_event`](crate::rdma::Engine::next_event) gives them.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A rail no longer reaches a peer, and others do. Not repeated until it has worked for a minute.
    #[display(
        "rail {rail} to {host} is down, and the other rails take over: {}",
        PathError(None, cause)
    )]
    #[non_exhaustive]
    RailDown {
        /// The rail's index.
        rail: usize,
        /// The peer's host.
        host: HostName,
        /// What it last reported, unless it has only been silent.
        cause: Option<RailError>,
    },
    /// That rail is in use again.
    #[display("rail {rail} to {host} is back in use")]
    #[non_exhaustive]
    RailUp {
        /// The rail's index.
        rail: usize,
        /// The peer's host.
        host: HostName,
    },
    /// A rail has stayed 8 times as slow as the best or worse, and carries next to nothing. Not repeated until
    /// it has kept up again.
    #[display("rail {rail} is far slower than the others, which take over its traffic")]
    #[non_exhaustive]
    RailSlow {
        /// The rail's index.
        rail: usize,
    },
    /// A peer has another number of rails. Only the first such peer is reported.
    #[display("{host} has {theirs} rails and we have {ours}, so only {} are used", ours.min(theirs))]
    #[non_exhaustive]
    UnequalRails {
        /// How many this engine has.
        ours: usize,
        /// How many the peer has.
        theirs: usize,
        /// The peer's host.
        host: HostName,
    },
    /// Something has waited too long, and goes on waiting.
    Stall(Stall),
    /// What a [`Stall`] was waiting for has come.
    #[display("The stall of connection {connection} is over")]
    #[non_exhaustive]
    StallEnded {
        /// Our end.
        connection: ConnectionName,
    },
}
