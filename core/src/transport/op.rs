//! What is remembered of an operation, to act on when it ends.

use crate::base::{BufferId, ConnectionId, RequestId, StepId};

/// Names one stripe of a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StripeId {
    pub(crate) request: RequestId,
    pub(crate) index: u8,
}

/// What an operation is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum OpKind {
    /// The token is not in use.
    Free,
    /// A receive into a packet.
    Recv,
    /// A tagged receive into the user's buffer.
    TaggedRecv(BufferId),
    /// Tests the path to a peer.
    Probe { is_write: bool },
    /// It has been given up, and its end means nothing.
    Abandoned { is_rma: bool },

    /// A `Connect` message.
    Connect,
    /// A `Reject` message.
    Reject,
    /// An advertisement. An eager send is not done until this arrives, though its receive may be.
    Advert,
    /// One that is written to this entry of a ring. It counts as a message, and is tried again as one.
    RingAdvert(u8),
    /// A message that vouches for earlier work which is done here: sends that had no delivery
    /// acknowledgement, or writes whose immediates were lost.
    Barrier,
    /// Any other message that no request waits for.
    Control,
    /// A message that carries a whole send, or a bundle of which that is the newest.
    Data(RequestId),
    /// A tagged message from the user's buffer.
    TaggedSend(RequestId),

    /// One stripe of a send.
    Write(StripeId),
    /// One stripe of a put.
    Put(StepId),
    /// One stripe of a get. No fence stops it, so it must be cancelled before it is done again.
    Get(StepId),
    /// Reads a few bytes of either, which makes it visible to the GPU that got it.
    ReadBack(StepId),
    /// A message with a signal or a notification.
    Notice(StepId),
    /// One rail's read for the flush with this index.
    Flush(u8),
    /// A write to ourselves, of an eager message into device memory.
    EagerCopy(BufferId),
}

impl OpKind {
    /// Whether it is a transmit whose end something waits for.
    pub(crate) fn is_awaited_transmit(self) -> bool {
        use OpKind::*;
        !matches!(
            self,
            Free | Recv | TaggedRecv(_) | Probe { .. } | Abandoned { .. }
        )
    }

    pub(crate) fn is_message(self) -> bool {
        self.is_awaited_transmit() && !self.is_rma()
    }

    /// Whether it is part of a send or a transfer that is done again after a fence, if it fails.
    pub(crate) fn is_stripe(self) -> bool {
        matches!(
            self,
            Self::Write(_) | Self::Put(_) | Self::Get(_) | Self::ReadBack(_)
        )
    }

    /// Whether it is a write or a read.
    pub(crate) fn is_rma(self) -> bool {
        use OpKind::*;
        match self {
            Write(_) | Put(_) | Get(_) | ReadBack(_) | Flush(_) | EagerCopy(_) => true,
            Probe { is_write: is_rma } | Abandoned { is_rma } => is_rma,
            _ => false,
        }
    }

    /// Whether a peer's request may depend on it, though all of ours are done. A closing engine waits for those.
    pub(crate) fn is_owed_to_peer(self) -> bool {
        matches!(self, Self::Advert | Self::RingAdvert(_) | Self::Barrier)
    }

    pub(crate) fn is_abandoned(self) -> bool {
        matches!(self, Self::Abandoned { .. })
    }

    /// Whether its completion must mean that the message has reached the peer, even with no other rail
    /// to send it again on. Data's need not if its queue `defers_confirmation` to a barrier.
    pub(super) fn needs_delivery(self, defers_confirmation: bool) -> bool {
        match self {
            Self::Connect | Self::Reject | Self::Barrier | Self::Notice(_) => true,
            Self::Data(_) => !defers_confirmation,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub(crate) kind: OpKind,
    pub(crate) connection: ConnectionId,
    /// How many of the user's bytes it moves.
    pub(crate) len: u32,
    /// How often it has been posted before.
    tries: u8,
}

impl Op {
    /// A message that has failed this often, with probes getting through in between, always will.
    const TRIES_MAX: u8 = 16;

    pub(super) const FREE: Self = Self::new(OpKind::Free, ConnectionId(0), 0);

    pub(crate) const fn new(kind: OpKind, connection: ConnectionId, len: u32) -> Self {
        Self {
            kind,
            connection,
            len,
            tries: 0,
        }
    }

    pub(crate) fn next_try(self) -> Self {
        let tries = self.tries.saturating_add(1);
        let kind = match self.kind {
            OpKind::RingAdvert(_) => OpKind::Advert,
            kind => kind,
        };
        Self {
            kind,
            tries,
            ..self
        }
    }

    pub(crate) fn is_last_try(&self) -> bool {
        self.tries >= Self::TRIES_MAX
    }

    pub(super) fn make_last_try(&mut self) {
        self.tries = Self::TRIES_MAX;
    }

    /// If this is owed by a connection that passes `test`, a closing engine no longer waits for it.
    pub(crate) fn forget_owed_if(&mut self, test: impl Fn(ConnectionId) -> bool) {
        if self.kind.is_owed_to_peer() && test(self.connection) {
            self.kind = OpKind::Control;
        }
    }
}
