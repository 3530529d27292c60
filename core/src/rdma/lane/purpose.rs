//! What is remembered of an operation, to act on when it ends.

use crate::rdma::RequestId;
use crate::rdma::slots::Place;
use crate::rdma::wire::ConnectionId;

/// What an operation is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::rdma) enum Kind {
    None,
    /// A posted receive.
    Listen,
    /// A tagged receive into the user's buffer.
    Fill,
    /// A message, or if `piece` is 1 a write, that tests a path. `len` is its token.
    Probe,
    /// It has been given up, and its end means nothing. `piece` is 1 if it is a write or a read.
    Abandoned,
    /// An advertisement. If an eager message has filled its receive, that may be reported done
    /// already, while the sender still waits for this.
    Advert,
    /// Any other message that no request waits for.
    Notice,
    /// A message that carries a whole send.
    Carry,
    /// One that carries several. `request` is the newest.
    Bundle,
    /// A sender's `Connect`.
    Greeting,
    /// One piece of a send or a write.
    Piece,
    /// One piece of a read. Its bytes land here, where no fence stops them, so it must be cancelled
    /// before it is done again.
    Fetch,
    /// Reads back a few bytes of a one-sided piece, which makes it visible to the GPU that got it.
    Readback,
    /// One rail's read for a flush.
    Flush,
    /// Tells a listener that we have other terms.
    Objection,
    /// A write to ourselves, of an eager message into device memory.
    Copy,
}

impl Kind {
    /// Whether it has one of the ordinary transmit tokens, and something waits for its end.
    #[inline(always)]
    pub(super) fn is_awaited_transmit(self) -> bool {
        !matches!(
            self,
            Self::None | Self::Listen | Self::Fill | Self::Probe | Self::Abandoned
        )
    }

    /// Whether it is one of the protocol's messages, all of which may be sent twice. Under
    /// SENDRECV a `Carry` is not, but there nothing is sent twice.
    pub(in crate::rdma) fn is_message(self) -> bool {
        matches!(
            self,
            Self::Advert
                | Self::Notice
                | Self::Carry
                | Self::Bundle
                | Self::Greeting
                | Self::Objection
        )
    }
}

/// What an operation's end means to the protocol. Flat, so that it travels in registers.
#[derive(Clone, Copy, Debug)]
pub(in crate::rdma) struct Purpose {
    pub(in crate::rdma) kind: Kind,
    pub(in crate::rdma) connection: ConnectionId,
    pub(in crate::rdma) request: RequestId,
    /// For a piece, which one it is. For that or a `Carry`, how many of the user's bytes it has.
    pub(in crate::rdma) piece: u8,
    pub(in crate::rdma) len: u32,
    /// How often it has been posted before.
    pub(in crate::rdma) tries: u8,
}

impl Purpose {
    /// A message that has failed this often, with probes getting through in between, always will.
    pub(super) const TRIES_MAX: u8 = 16;

    pub(in crate::rdma) const NONE: Self = Self::of(Kind::None, ConnectionId(0), RequestId(0));

    #[inline]
    pub(in crate::rdma) const fn of(
        kind: Kind,
        connection: ConnectionId,
        request: RequestId,
    ) -> Self {
        Self {
            kind,
            connection,
            request,
            piece: 0,
            len: 0,
            tries: 0,
        }
    }

    /// For a message that carries all `len` bytes of a send.
    #[inline]
    pub(in crate::rdma) const fn carrying(
        connection: ConnectionId,
        request: RequestId,
        len: u32,
    ) -> Self {
        Self {
            len,
            ..Self::of(Kind::Carry, connection, request)
        }
    }

    /// For an operation that puts `len` bytes, at most, into the buffer at `place`.
    #[inline]
    pub(in crate::rdma) const fn filling(
        kind: Kind,
        connection: ConnectionId,
        place: Place,
        len: u32,
    ) -> Self {
        Self {
            piece: place.buffer,
            len,
            ..Self::of(kind, connection, RequestId(place.receive))
        }
    }

    /// Whether it is a write or a read, rather than a message.
    pub(super) fn is_rma(&self) -> bool {
        match self.kind {
            Kind::Piece | Kind::Fetch | Kind::Readback | Kind::Flush | Kind::Copy => true,
            Kind::Probe | Kind::Abandoned => self.piece == 1,
            _ => false,
        }
    }

    pub(in crate::rdma) fn is_last_try(&self) -> bool {
        self.tries >= Self::TRIES_MAX
    }

    /// The place that [`filling`](Self::filling) was given.
    #[inline]
    pub(in crate::rdma) fn place(&self) -> Place {
        Place {
            connection: self.connection.index(),
            receive: self.request.0,
            buffer: self.piece,
        }
    }

    #[inline]
    pub(in crate::rdma) const fn notice(connection: ConnectionId) -> Self {
        Self::of(Kind::Notice, connection, RequestId(0))
    }
}
