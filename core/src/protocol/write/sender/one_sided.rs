//! The local side of a write or a read that the receiver did not ask for, and does not hear of.
//!
//! Such a request is striped and posted as a send is. No receipt speaks of it, so a stripe that a
//! fence has stopped is simply done again.

use crate::base::{FLUSH_BYTES, Result};
use crate::conn::role::Context;
use crate::mr::{Packet, Slice, Span, contents};
use crate::platform::Platform;
use crate::rail::Post;
use crate::scheduler::Stripe;
use crate::transport::{OpKind, Opcode, Payload, StripeId, Transport};
use crate::wire::Location;

/// An operation, as its owner offers it.
pub(crate) enum Operation<'a, P: Platform> {
    Write(&'a Slice<'a, P>),
    Inline(&'a [u8]),
    Read(&'a Slice<'a, P>),
}

/// One that is in flight. It has at least one byte.
pub(super) enum OneSided<P: Platform> {
    Write(Span<P>),
    /// A copy of the bytes, kept in case they must be written again.
    Inline(Packet<P>),
    Read(Span<P>),
}

impl<P: Platform> OneSided<P> {
    /// Gives `None` if there is no packet for it.
    pub(super) fn new(operation: Operation<'_, P>, transport: &mut Transport<P>) -> Option<Self> {
        match operation {
            Operation::Write(data) => transport.span(data, u32::MAX).map(Self::Write),
            Operation::Inline(data) => transport.packet_with(data).map(Self::Inline),
            Operation::Read(buffer) => transport.span(buffer, u32::MAX).map(Self::Read),
        }
    }

    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Write(span) | Self::Read(span) => span.len(),
            Self::Inline(packet) => **packet as u32,
        }
    }

    pub(super) fn span(&self) -> Option<&Span<P>> {
        match self {
            Self::Write(span) | Self::Read(span) => Some(span),
            Self::Inline(_) => None,
        }
    }

    /// Posts `stripe`, of an operation whose far end starts at `far`.
    #[cold]
    pub(super) fn post<S>(
        &self,
        cx: &mut Context<'_, P, S>,
        id: StripeId,
        stripe: Stripe,
        far: &Location,
    ) -> Result<Post> {
        let (Stripe { rail, offset, len }, mut copy) = (stripe, None);
        let remote = far.at(rail, offset);
        let (kind, opcode) = match self {
            Self::Read(_) => (OpKind::Read(id), Opcode::Read(remote)),
            _ => (OpKind::Write(id), Opcode::Write(remote, None)),
        };
        let payload = match self {
            Self::Write(span) | Self::Read(span) => Payload::User { span, offset, len },
            Self::Inline(kept) => {
                copy = cx.transport.packet_with(contents::<P>(kept));
                Payload::message(&mut copy)
            }
        };
        let (route, op) = (cx.conn.route(), cx.op(kind, len));
        let post = cx.transport.transmit(rail, route, op, opcode, payload);
        cx.transport.recycle(copy);
        post
    }

    /// Reads the first bytes of `stripe` from its destination.
    pub(super) fn read_back<S>(
        &self,
        cx: &mut Context<'_, P, S>,
        id: StripeId,
        stripe: Stripe,
        far: &Location,
    ) -> Result<Post> {
        let (Stripe { rail, offset, len }, op) = (stripe, cx.op(OpKind::ReadBack(id), 0));
        let (len, remote) = (len.min(FLUSH_BYTES), far.at(rail, offset));
        match self {
            Self::Read(span) => cx.transport.read_own(rail, op, span, offset, len),
            _ => cx.transport.with_scratch(len, |transport, payload| {
                transport.transmit(rail, cx.conn.route(), op, Opcode::Read(remote), payload)
            }),
        }
    }

    #[cold]
    pub(super) fn release(self, transport: &mut Transport<P>) {
        match self {
            Self::Write(span) | Self::Read(span) => transport.release(span),
            Self::Inline(packet) => transport.recycle(packet),
        }
    }
}
