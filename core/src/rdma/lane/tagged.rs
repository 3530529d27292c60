//! A lane's tagged operations, which carry SENDRECV's data.
//!
//! Each can wait for the peer's user for as long as that likes, with a token in hand. So the last
//! quarter of the tokens is kept for each connection's `first` operation, lest those that run ahead
//! shut out the ones that the peer is waiting for.

use super::{Kind, Lane, Operation, Purpose, local, part, spare};
use crate::platform::{Platform, RegionOf};
use crate::rail::{Local, Post, Rail, TaggedLimits, Token};
use crate::rdma::memory::Span;
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::rdma::wire::ConnectionId;
use crate::rdma::{Error, Protocol, rarely};
use crate::sync::FallibleArc;

const RECEIVES_MAX: usize = 16384;

/// What a lane uses of `rail`'s tagged messages.
pub(super) fn limits(rail: &impl Rail, protocol: Protocol) -> TaggedLimits {
    match rail.capabilities().tagged {
        Some(offered) if protocol == Protocol::SendRecv => TaggedLimits {
            receives: offered.receives.min(RECEIVES_MAX),
            ..offered
        },
        _ => TaggedLimits {
            message_bytes: 0,
            receives: 0,
            unexpected: 0,
        },
    }
}

/// How soon a tagged receive is likely to end, and so how few free tokens it may leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::rdma) enum Rank {
    /// Its connection has an older one open.
    Ahead,
    First,
    /// Its message is on its way.
    Announced,
}

/// The local side of a tagged operation.
pub(in crate::rdma) enum Payload<'a, P: Platform> {
    User(&'a Span<P>),
    /// A NIC checks the memory even of no bytes, so a packet stands in. It is taken if the rail
    /// accepts the operation.
    Empty(&'a mut Option<Packet<P>>),
}

impl<P: Platform> Payload<'_, P> {
    #[inline(always)]
    fn on(&self, rail: usize) -> Option<Local<'_, RegionOf<P>>> {
        match self {
            Self::User(span) => Some(part(span, rail, 0, span.len())),
            Self::Empty(packet) => packet.as_ref().map(|packet| Local {
                len: 0,
                ..local::<P>(packet, rail, 1)
            }),
        }
    }

    #[inline(always)]
    fn lend_to(self, lane: &mut Lane<P>, token: Token) {
        let operation = &mut lane.operations[usize::from(token.0)];
        match self {
            Self::User(span) => operation.hold = Some(span.hold(&mut lane.custody)),
            Self::Empty(packet) => operation.packet = packet.take(),
        }
    }
}

impl<P: Platform> Lane<P> {
    pub(in crate::rdma) fn tagged_limits(&self) -> &TaggedLimits {
        &self.tagged
    }

    /// Sends `payload` to the peer's stable endpoint.
    #[inline(always)]
    pub(in crate::rdma) fn send_tagged(
        &mut self,
        route: &FallibleArc<Route<P>>,
        payload: Payload<'_, P>,
        (tag, first): (u64, bool),
        purpose: Purpose,
    ) -> Result<Post, Error> {
        // Even first sends leave some, for the credits that the peer's sends wait for.
        let reserve = self.transmits_awaited_max / if first { 16 } else { 4 };
        let (Some(token), Some(message)) =
            (spare(&self.free_transmits, reserve), payload.on(self.index))
        else {
            return rarely(Ok(Post::Refused));
        };
        let to = route.stable(self.index);
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it unchanged.
        let post = unsafe { self.rail.post_tagged_send(to, message, tag, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.begin(token, purpose, route);
            payload.lend_to(self, token);
        }
        Ok(post)
    }

    /// Offers `payload` for the message with `tag`. The purpose is a [`Kind::Fill`].
    #[inline(always)]
    pub(in crate::rdma) fn receive_tagged(
        &mut self,
        payload: Payload<'_, P>,
        (tag, rank): (u64, Rank),
        purpose: Purpose,
    ) -> Result<Post, Error> {
        debug_assert!(purpose.kind == Kind::Fill, "its token would be misfiled");
        let reserve = match rank {
            Rank::Ahead => self.tagged.receives / 4,
            Rank::First => self.tagged.receives.div_ceil(16),
            Rank::Announced => 0,
        };
        let (Some(token), Some(buffer)) =
            (spare(&self.free_fills, reserve), payload.on(self.index))
        else {
            return rarely(Ok(Post::Refused));
        };
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it alone.
        let post = unsafe { self.rail.post_tagged_receive(buffer, tag, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.free_fills.pop();
            self.operations[usize::from(token.0)].purpose = purpose;
            payload.lend_to(self, token);
        }
        Ok(post)
    }

    /// Asks the rail to fail the tagged receives of `connection`.
    pub(in crate::rdma) fn cancel_fills(&mut self, connection: ConnectionId) {
        for (token, Operation { purpose, .. }) in (0..).zip(&self.operations) {
            if purpose.kind == Kind::Fill && purpose.connection == connection {
                self.rail.cancel_tagged_receive(Token(token));
            }
        }
    }
}
