//! The stages of a connection's life, and the index that it holds throughout.

use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, ProtocolId, Result};
use crate::idpool::IdPool;
use crate::stats::{Suspect, Work};
use crate::sync::Arc;
use crate::time::Instant;

/// ```text
/// sender:    Connecting ─┬─────────────────────┬─> Open
///                        └─> Untaken ──────────┘
/// receiver:  Accepting ──┬─────────────────────┬─> Open
///                        └─> AwaitingReady ────┘
/// either:    any state ─> Failed ─> Closed, or straight to Closed
/// ```
///
/// The lower paths are those of a tentative connect, which opens only once the sender's owner has taken it.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum State {
    /// A link's initiator connects once it has a transfer.
    Unused {
        home: u8,
    },
    /// A sender waits for the listener's `Routing`.
    Connecting {
        home: u8,
        is_tentative: bool,
    },
    /// A sender only tells the listener that it speaks another protocol. It always fails with `error`.
    Rejecting {
        ours: ProtocolId,
        error: Error,
    },
    /// A tentative connect has been accepted, and its owner may never take it.
    Untaken,
    /// A receiver has yet to post its first `Routing`.
    Accepting {
        is_tentative: bool,
    },
    /// It has, and waits for the sender's `Ready`.
    AwaitingReady,
    Open,
    /// It takes no more traffic. The error is kept here until its owner may see it.
    Failed(Option<Error>),
    /// Its owner has let go of it.
    Closed,
}

impl State {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Closed)
    }

    /// Whether it comes of a tentative connect that the sender's owner has not taken.
    pub(super) fn is_tentative(&self) -> bool {
        match *self {
            Self::Connecting { is_tentative, .. } | Self::Accepting { is_tentative } => {
                is_tentative
            }
            Self::Untaken | Self::AwaitingReady => true,
            _ => false,
        }
    }

    pub(super) fn is_accepting(&self) -> bool {
        matches!(self, Self::Accepting { .. } | Self::AwaitingReady)
    }
}

/// What is known of the other end. If it fails or aborts, this end fails instead.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RemoteState {
    Open,
    /// It closed with nothing in flight, having seen so many receives through. Its owner may have
    /// been aborting other connections.
    Closed {
        receives: u64,
        in_abort: bool,
    },
    /// It no longer exists, and has not said how far it got.
    Vanished,
}

/// What a connection waits for with a timeout. Waiting for a peer that is there has none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Deadline {
    /// For the listener to have our `Reject`.
    Reject,
    /// For the last of what the peer sent before it closed.
    Drain,
    /// For the rail to take our `Close`.
    Close,
}

/// Since when a connection's oldest wait has been the same one.
#[derive(Clone, Copy)]
pub(super) struct StallTimer {
    /// The kind and the number of what is waiting.
    pub(super) awaited: (Work, u64),
    pub(super) since: Instant,
    pub(super) has_expired: bool,
    /// Once it has been reported, whom that blamed.
    pub(super) reported: Option<Suspect>,
}

/// Owns the index in a [`ConnectionId`], and gives it back on drop.
pub(crate) struct ConnectionIndex {
    indices: Arc<IdPool>,
    id: ConnectionId,
}

impl ConnectionIndex {
    pub(crate) fn take(indices: &Arc<IdPool>, serial: u64) -> Result<Self> {
        let index = indices
            .take()
            .map_err(|_| Error::TooManyConnections(MAX_CONNECTIONS))?;
        Ok(Self {
            indices: Arc::clone(indices),
            id: ConnectionId::new(index as u16, serial),
        })
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.id
    }
}

impl Drop for ConnectionIndex {
    fn drop(&mut self) {
        let freed = self.indices.free(self.id.index().into());
        debug_assert!(freed.is_ok(), "an index has one owner");
    }
}
