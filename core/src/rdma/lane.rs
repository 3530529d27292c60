//! A rail behind a safe interface: each operation owns what it uses until it ends.
//!
//! # Access rules
//!
//! 1. An operation's packet, span and route move into `operations` when the rail accepts it, and
//!    leave only when its end has been polled or the rail has been closed.
//! 2. A token is in one of the free lists exactly while its place in `operations` is empty.
//! 3. A lane is given only packets, spans and routes of its own engine, so region and path number
//!    `index` belong to its rail. Connections check the user's slices with `check_engine`.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::memory::Span;
use super::packet::Packet;
use super::route::Route;
use super::wire::{ConnectionId, PACKET_BYTES};
use super::{Error, RequestId};
use crate::platform::{Platform, RailOf, RegionOf};
use crate::rail::{
    Address, Completion, Confirm, Failure, Limits, Local, Post, Rail, RailError, Region, Remote,
    Token,
};
use crate::sync::Arc;

/// What an operation's end means to the protocol.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// A posted receive.
    Listen,
    /// A message that no request waits for.
    Notice(ConnectionId),
    /// A message that carries a whole send.
    Carry(ConnectionId, RequestId),
    /// A write of one piece of a send.
    Piece {
        connection: ConnectionId,
        request: RequestId,
        piece: u8,
        len: u32,
    },
    /// One rail's read for a flush.
    Flush(ConnectionId, RequestId),
}

struct Operation<P: Platform> {
    purpose: Purpose,
    packet: Option<Packet<P>>,
    _span: Option<Span<P>>,
    _route: Option<Arc<Route<P>>>,
}

/// Whether the rail took an operation. If not, its packet comes back.
pub(super) type Posted<P> = (Result<Post, Error>, Option<Packet<P>>);

pub(super) struct Lane<P: Platform> {
    /// Declared first, so that it is closed before `operations` let go of their memory.
    rail: RailOf<P>,
    index: usize,
    limits: Limits,
    epoch: u32,
    operations: Box<[Option<Operation<P>>]>,
    free_transmits: Vec<Token>,
    free_receives: Vec<Token>,
}

impl<P: Platform> Lane<P> {
    pub(super) fn new(rail: RailOf<P>, index: usize) -> Self {
        let offered = rail.limits();
        let limits = Limits {
            transmits: offered.transmits.min(4096),
            receives: offered.receives.min(256),
            ..offered
        };
        let (transmits, all) = (
            limits.transmits as u16,
            (limits.transmits + limits.receives) as u16,
        );
        Self {
            rail,
            index,
            limits,
            epoch: 0,
            operations: (0..all).map(|_| None).collect(),
            free_transmits: (0..transmits).rev().map(Token).collect(),
            free_receives: (transmits..all).rev().map(Token).collect(),
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// The stable endpoint, the landing endpoint, and how often the latter has been replaced.
    pub(super) fn endpoints(&self) -> (Address, Address, u32) {
        (self.rail.address(), self.rail.landing_address(), self.epoch)
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    #[inline]
    pub(super) fn is_transmitting(&self) -> bool {
        self.free_transmits.len() < self.limits.transmits
    }

    #[inline]
    pub(super) fn wants_packets(&self) -> bool {
        !self.free_receives.is_empty()
    }

    /// Offers `packet` for an incoming message.
    #[inline]
    pub(super) fn listen(&mut self, packet: Packet<P>) -> Posted<P> {
        let Some(token) = self.free_receives.pop() else {
            return (Ok(Post::Refused), Some(packet));
        };
        let buffer = local::<P>(
            &packet,
            self.index,
            PACKET_BYTES.min(self.limits.message_bytes),
        );
        // SAFETY: rules 1 to 3.
        let result = unsafe { self.rail.post_receive(buffer, token) };
        self.keep(token, result, Purpose::Listen, Some(packet), None, None)
    }

    /// Sends the message in `packet` to the peer's stable endpoint.
    #[inline]
    pub(super) fn send(
        &mut self,
        route: &Arc<Route<P>>,
        packet: Packet<P>,
        purpose: Purpose,
    ) -> Posted<P> {
        let to = &route.path(self.index).stable;
        let message = local::<P>(&packet, self.index, *packet);
        let confirm = match purpose {
            Purpose::Carry(..) => Confirm::Delivered,
            _ => Confirm::Sent,
        };
        let Some(token) = self.free_transmits.pop() else {
            return (Ok(Post::Refused), Some(packet));
        };
        // SAFETY: rules 1 to 3.
        let result = unsafe { self.rail.post_send(to, message, confirm, token) };
        self.keep(token, result, purpose, Some(packet), None, Some(route))
    }

    /// Writes `span` through the peer's landing endpoint.
    #[inline]
    pub(super) fn write(
        &mut self,
        route: &Arc<Route<P>>,
        span: Span<P>,
        target: Remote,
        immediate: u32,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let to = route.path(self.index).landing.as_ref();
        let to = to.ok_or(Error::Protocol(
            "an advertisement before any landing address",
        ))?;
        let region = &span.regions()[self.index];
        let source = Local {
            address: span.start(),
            len: span.len() as usize,
            region,
        };
        let Some(token) = self.free_transmits.pop() else {
            return Ok(Post::Refused);
        };
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it unchanged.
        let result = unsafe { self.rail.post_write(to, source, target, immediate, token) };
        self.keep(token, result, purpose, None, Some(span), Some(route))
            .0
    }

    /// Reads `span` into `packet` by way of the NIC. `loopback` leads to this lane itself.
    pub(super) fn read_back(
        &mut self,
        loopback: &Arc<Route<P>>,
        span: Span<P>,
        packet: Packet<P>,
        purpose: Purpose,
    ) -> Posted<P> {
        let from = &loopback.path(self.index).stable;
        let source = span.regions()[self.index].remote(span.start());
        let buffer = local::<P>(&packet, self.index, span.len() as usize);
        let Some(token) = self.free_transmits.pop() else {
            return (Ok(Post::Refused), Some(packet));
        };
        // SAFETY: rules 1 to 3.
        let result = unsafe { self.rail.post_read(from, buffer, source, token) };
        self.keep(
            token,
            result,
            purpose,
            Some(packet),
            Some(span),
            Some(loopback),
        )
    }

    #[inline]
    fn keep(
        &mut self,
        token: Token,
        result: Result<Post, RailError>,
        purpose: Purpose,
        packet: Option<Packet<P>>,
        span: Option<Span<P>>,
        route: Option<&Arc<Route<P>>>,
    ) -> Posted<P> {
        if matches!(result, Ok(Post::Accepted)) {
            let operation = Operation {
                purpose,
                packet,
                _span: span,
                _route: route.cloned(),
            };
            self.operations[usize::from(token.0)] = Some(operation);
            (Ok(Post::Accepted), None)
        } else {
            self.free(token);
            (result.map_err(Error::on_rail(self.index)), packet)
        }
    }

    #[inline]
    fn free(&mut self, token: Token) {
        if usize::from(token.0) < self.limits.transmits {
            self.free_transmits.push(token);
        } else {
            self.free_receives.push(token);
        }
    }

    /// Reads a batch of events, for [`next`](Self::next) to give out.
    #[inline]
    pub(super) fn poll(&mut self, batch: &mut Batch) {
        (batch.lane, batch.next, batch.len) = (self.index, 0, 0);
        match self.rail.poll(&mut batch.completions) {
            Ok(len) => batch.len = len,
            Err(failure) => batch.failure = Some(failure),
        }
    }

    /// The next event of `batch`, which this lane filled.
    #[inline]
    pub(super) fn next(&mut self, batch: &mut Batch) -> Option<Event<P>> {
        assert_eq!(batch.lane, self.index, "a batch from another lane");
        let Some(&completion) = batch.completions[..batch.len].get(batch.next) else {
            return Some(match batch.failure.take()? {
                Failure::Operation(token, cause) => self.end(token, Err(cause)),
                Failure::Stray(_) => Event::Stray,
                Failure::Fatal(cause) => Event::Fatal(cause),
            });
        };
        batch.next += 1;
        Some(match completion {
            Completion::Done { token, len } => self.end(token, Ok(len)),
            Completion::Landed { immediate, len } => Event::Landed { immediate, len },
        })
    }

    #[inline]
    fn end(&mut self, token: Token, result: Result<u32, RailError>) -> Event<P> {
        let Some(operation) = self
            .operations
            .get_mut(usize::from(token.0))
            .and_then(Option::take)
        else {
            return Event::Stray;
        };
        self.free(token);
        Event::Ended {
            purpose: operation.purpose,
            packet: operation.packet,
            result,
        }
    }

    /// Replaces the landing endpoint.
    pub(super) fn fence(&mut self) -> Result<(), Error> {
        self.rail.fence().map_err(Error::on_rail(self.index))?;
        self.epoch += 1;
        Ok(())
    }

    /// Closes the rail, and hands each packet that was in flight to `recycle`.
    pub(super) fn close(&mut self, recycle: impl FnMut(Packet<P>)) {
        self.rail.close();
        (self.limits.transmits, self.limits.receives) = (0, 0);
        self.free_transmits.clear();
        self.free_receives.clear();
        self.operations
            .iter_mut()
            .filter_map(|operation| operation.take()?.packet)
            .for_each(recycle);
    }
}

#[inline]
fn local<P: Platform>(packet: &Packet<P>, rail: usize, len: usize) -> Local<'_, RegionOf<P>> {
    assert!(
        (1..=PACKET_BYTES).contains(&len),
        "more than a packet holds"
    );
    Local {
        address: packet.address(),
        len,
        region: &packet.registration()[rail],
    }
}

/// What a poll found. Only a lane can fill or read it, so no end of an operation can be forged.
pub(super) struct Batch {
    completions: [Completion; Self::LEN],
    failure: Option<Failure>,
    lane: usize,
    next: usize,
    len: usize,
}

impl Batch {
    pub(super) const LEN: usize = 16;

    pub(super) fn new() -> Self {
        let completions = [Completion::Landed {
            immediate: 0,
            len: 0,
        }; Self::LEN];
        Self {
            completions,
            failure: None,
            lane: 0,
            next: 0,
            len: 0,
        }
    }

    /// Whether the poll that filled it, or the part not yet given out, holds nothing.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.next == self.len && self.failure.is_none()
    }
}

pub(super) enum Event<P: Platform> {
    /// One of our operations ended. For a receive, the result is the message's length.
    Ended {
        purpose: Purpose,
        packet: Option<Packet<P>>,
        result: Result<u32, RailError>,
    },
    /// A peer's write is in place.
    Landed { immediate: u32, len: u32 },
    /// Something that concerns no operation of ours.
    Stray,
    /// The rail is broken.
    Fatal(RailError),
}
