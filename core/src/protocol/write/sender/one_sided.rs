//! The local side of a write or a read that the receiver did not ask for, and does not hear of.
//!
//! Such a request is striped and posted as a send is. No receipt speaks of it, so a stripe that a
//! fence has stopped is simply done again.

use crate::base::Result;
use crate::conn::role::Context;
use crate::mr::{Packet, Span};
use crate::platform::Platform;
use crate::rail::{Post, Remote};
use crate::scheduler::Stripe;
use crate::transport::{OpKind, Opcode, Payload, StripeId, Transport};

/// It has at least one byte.
pub(crate) enum OneSided<P: Platform> {
    Write(Span<P>),
    /// A copy of the bytes, kept in case they must be written again.
    Inline(Packet<P>),
    Read(Span<P>),
}

impl<P: Platform> OneSided<P> {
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

    /// Posts `stripe`, whose far end is at `remote`.
    #[inline(never)]
    pub(super) fn post<S>(
        &self,
        cx: &mut Context<'_, P, S>,
        id: StripeId,
        stripe: Stripe,
        remote: Remote,
    ) -> Result<Post> {
        let (Stripe { rail, offset, len }, mut copy) = (stripe, None);
        let (kind, opcode) = match self {
            Self::Read(_) => (OpKind::Read(id), Opcode::Read(remote)),
            _ => (OpKind::Write(id), Opcode::Write(remote, None)),
        };
        let payload = match self {
            Self::Write(span) | Self::Read(span) => Payload::User { span, offset, len },
            Self::Inline(kept) => {
                copy = cx.transport.packet_with(&kept.bytes()[..**kept]);
                Payload::message(&mut copy)
            }
        };
        let post = cx
            .transport
            .transmit(rail, cx.conn.route(), cx.op(kind, len), opcode, payload);
        cx.transport.recycle(copy);
        post
    }

    /// Reads the bytes of `stripe` from its destination, which for a write is at `remote`.
    pub(super) fn read_back<S>(
        &self,
        cx: &mut Context<'_, P, S>,
        id: StripeId,
        stripe: Stripe,
        remote: Remote,
    ) -> Result<Post> {
        let (Stripe { rail, offset, len }, op) = (stripe, cx.op(OpKind::ReadBack(id), 0));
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
            Self::Write(span) | Self::Read(span) => {
                Span::release(Some(span), transport.lock_token())
            }
            Self::Inline(packet) => transport.recycle(packet),
        }
    }
}
