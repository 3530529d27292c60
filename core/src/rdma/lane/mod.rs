//! A rail behind a safe interface: each operation owns what it uses until it ends.
//!
//! # Access rules
//!
//! 1. An operation's packet, route and hold on the user's memory are in `operations` from when the
//!    rail accepts it, until its end has been polled, or the rail has cancelled it or been closed.
//! 2. A token is in one of the free lists exactly while its operation is [`Kind::None`].
//! 3. A lane is given only packets, spans and routes of its own engine, so region and path number
//!    `index` belong to its rail. Connections check the user's slices with `check_for`.
#![allow(unsafe_code)]

mod cancel;
mod loopback;
mod overdue;
mod polling;
mod probing;
mod purpose;
mod share;
mod tagged;

use alloc::vec::Vec;
use core::mem;

pub(super) use self::cancel::Target;
use self::polling::Batch;
pub(super) use self::polling::{Casualty, Done, Event, Trouble};
pub(super) use self::purpose::{Kind, Purpose};
pub(super) use self::tagged::{Payload, Rank};
use super::memory::Span;
use super::packet::Packet;
use super::pinned::{Custody, Hold};
use super::route::Route;
use super::wire::{ConnectionId, PACKET_BYTES};
use super::{Error, Protocol, rarely};
use crate::platform::{PeerOf, Platform, RailOf, RegionOf};
use crate::rail::{Address, Confirm, Limits, Local, Post, Rail, Remote, TaggedLimits, Token};
use crate::sync::FallibleArc;

struct Operation<P: Platform> {
    purpose: Purpose,
    /// How many ticks it has been in flight.
    age: u8,
    /// Whether the rail has [cancelled](cancel) it, and may yet report it.
    is_cancelled: bool,
    packet: Option<Packet<P>>,
    hold: Option<Hold<P>>,
    /// Kept when the operation ends: the token's next one most likely takes the same route.
    route: Option<FallibleArc<Route<P>>>,
}

impl<P: Platform> Operation<P> {
    const UNUSED: Self = Self {
        purpose: Purpose::NONE,
        age: 0,
        is_cancelled: false,
        packet: None,
        hold: None,
        route: None,
    };
}

/// How many receives a rail posts before it has peers.
const RECEIVES_MIN: usize = 64;

/// How many more an engine posts for each peer, over all its rails: NCCL's window on a connection.
/// A message that finds none waits out the NIC's back-off, and a late rank takes none for a while.
const RECEIVES_PER_PEER: usize = 8;

pub(super) struct Lane<P: Platform> {
    /// Declared first, so that it is closed before `operations` let go of their memory.
    rail: RailOf<P>,
    index: usize,
    limits: Limits,
    /// All 0 unless the protocol is SENDRECV.
    tagged: TaggedLimits,
    epoch: u32,
    /// The greatest age at which an operation has ended, since that was last asked.
    longest_wait: u8,
    /// Whether it has no landing endpoint just now.
    sealed: bool,
    /// By token: probes, other transmits, receives and tagged receives, in that order.
    /// It has capacity for all, and gets those of receives as they are needed.
    operations: Vec<Operation<P>>,
    /// Probes have tokens of their own, so that a busy rail does not look dead.
    probes: usize,
    free_probes: Vec<Token>,
    /// How many other transmits are neither free nor abandoned, when none is free.
    transmits_awaited_max: usize,
    free_transmits: Vec<Token>,
    /// How many of them are [rationed](share).
    reserve: usize,
    free_receives: Vec<Token>,
    free_fills: Vec<Token>,
    /// No token before the first of these has a route, nor any from the second on.
    first_routed_token: usize,
    routed_tokens: usize,
    batch: Batch,
    custody: Custody,
}

impl<P: Platform> Lane<P> {
    pub(super) fn new(rail: RailOf<P>, index: usize, protocol: Protocol) -> Self {
        let (offered, tagged) = (rail.limits(), tagged::limits(&rail, protocol));
        // The tokens of tagged receives leave no room for more of the others.
        let receives_max = if tagged.receives > 0 {
            RECEIVES_MIN
        } else {
            4096
        };
        let limits = Limits {
            transmits: offered.transmits.min(4096),
            receives: offered.receives.min(receives_max),
            ..offered
        };
        let (transmits, probes) = (limits.transmits as u16, (limits.transmits / 6).min(128));
        let untagged = transmits + limits.receives.min(RECEIVES_MIN) as u16;
        let all = untagged + tagged.receives as u16;
        let mut operations =
            Vec::with_capacity(limits.transmits + limits.receives + tagged.receives);
        operations.resize_with(all.into(), || Operation::UNUSED);
        let mut free_receives = Vec::with_capacity(limits.receives);
        free_receives.extend((transmits..untagged).rev().map(Token));
        Self {
            rail,
            index,
            limits,
            tagged,
            epoch: 0,
            longest_wait: 0,
            sealed: false,
            probes,
            free_probes: (0..probes as u16).rev().map(Token).collect(),
            transmits_awaited_max: limits.transmits - probes,
            operations,
            first_routed_token: usize::MAX,
            routed_tokens: 0,
            batch: Batch::new(),
            // SAFETY: a lane is part of its engine's driver, and rule 3.
            custody: unsafe { Custody::new() },
            reserve: share::reserve(limits.transmits - probes, protocol),
            free_transmits: (probes as u16..transmits).rev().map(Token).collect(),
            free_receives,
            free_fills: (untagged..all).rev().map(Token).collect(),
        }
    }

    pub(super) fn limits(&self) -> &Limits {
        &self.limits
    }

    /// How many receives it keeps posted.
    pub(super) fn receives(&self) -> usize {
        let others = self.limits.transmits + self.tagged.receives;
        self.operations.len().saturating_sub(others)
    }

    /// Keeps its share of receives posted for so many `peers`, who have so many `rails` to use.
    pub(super) fn expect_peers(&mut self, peers: usize, rails: usize) {
        let wanted = RECEIVES_MIN + RECEIVES_PER_PEER * peers / rails;
        while self.receives() < wanted.min(self.limits.receives) {
            self.free_receives.push(Token(self.operations.len() as u16));
            self.operations.push(Operation::UNUSED);
        }
    }

    /// The stable endpoint, the landing endpoint, and how often the latter has been replaced.
    pub(super) fn endpoints(&self) -> (Address, Option<Address>, u32) {
        let landing = (!self.sealed).then(|| self.rail.landing_address());
        (self.rail.address(), landing, self.epoch)
    }

    pub(super) fn is_offloaded(&self) -> bool {
        self.rail.capabilities().is_offloaded
    }

    pub(super) fn confirms_at_a_cost(&self) -> bool {
        self.rail.capabilities().has_slow_posts
    }

    pub(super) fn resolves_concurrently(&self) -> bool {
        self.rail.capabilities().resolves_concurrently
    }

    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.rail.check().map_err(Error::on_rail(self.index))
    }

    pub(super) fn can_fence(&self) -> bool {
        self.rail.capabilities().can_fence
    }

    pub(super) fn is_sealed(&self) -> bool {
        self.sealed
    }

    pub(super) fn epoch(&self) -> u32 {
        self.epoch
    }

    #[inline]
    pub(super) fn is_transmitting(&self) -> bool {
        self.free_transmits.len() < self.transmits_awaited_max
    }

    #[inline]
    pub(super) fn wants_packets(&self) -> bool {
        !self.free_receives.is_empty()
    }

    /// Offers a packet for an incoming message.
    ///
    /// This and the other posts take the packet out of `packet` only if the rail accepts it.
    #[inline(always)]
    pub(super) fn listen(&mut self, packet: &mut Option<Packet<P>>) -> Result<Post, Error> {
        let (Some(&token), Some(buffer)) = (self.free_receives.last(), &*packet) else {
            return rarely(Ok(Post::Refused));
        };
        let buffer = local::<P>(
            buffer,
            self.index,
            PACKET_BYTES.min(self.limits.message_bytes),
        );
        // SAFETY: rules 1 to 3.
        let post =
            unsafe { self.rail.post_receive(buffer, token) }.map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.free_receives.pop();
            let operation = &mut self.operations[usize::from(token.0)];
            (operation.purpose.kind, operation.packet) = (Kind::Listen, packet.take());
        }
        Ok(post)
    }

    /// Sends the message in `packet` to the peer's stable endpoint.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        route: &FallibleArc<Route<P>>,
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let (Some(token), Some(message)) = (self.token_for(route), &*packet) else {
            return rarely(Ok(Post::Refused));
        };
        let (to, message) = (
            route.stable(self.index),
            local::<P>(message, self.index, **message),
        );
        let confirm = match purpose.kind {
            Kind::Carry | Kind::Bundle | Kind::Greeting | Kind::Objection => Confirm::Delivered,
            // It may be lost with its rail, so it is kept until it is known to have arrived.
            _ if route.neighbour.fails_over => Confirm::Delivered,
            _ => Confirm::Sent,
        };
        // SAFETY: rules 1 to 3.
        let post = unsafe { self.rail.post_send(to, message, confirm, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.begin(token, purpose, route).packet = packet.take();
        }
        Ok(post)
    }

    /// Writes `purpose.len` bytes from `offset` in `span` through the peer's landing endpoint.
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        route: &FallibleArc<Route<P>>,
        (span, offset): (&Span<P>, u32),
        target: Remote,
        immediate: Option<u32>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let Some(token) = self.token_for(route) else {
            return rarely(Ok(Post::Refused));
        };
        let (to, source) = (
            route.landing(self.index)?,
            part(span, self.index, offset, purpose.len),
        );
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it unchanged.
        let post = unsafe { self.rail.post_write(to, source, target, immediate, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.begin(token, purpose, route).hold = Some(span.hold(&mut self.custody));
        }
        Ok(post)
    }

    /// Reads `purpose.len` bytes to `offset` in `span` through the peer's landing endpoint.
    pub(super) fn read(
        &mut self,
        route: &FallibleArc<Route<P>>,
        (span, offset): (&Span<P>, u32),
        source: Remote,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let Some(token) = self.token_for(route) else {
            return Ok(Post::Refused);
        };
        let (from, buffer) = (
            route.landing(self.index)?,
            part(span, self.index, offset, purpose.len),
        );
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it alone.
        let post = unsafe { self.rail.post_read(from, buffer, source, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.begin(token, purpose, route).hold = Some(span.hold(&mut self.custody));
        }
        Ok(post)
    }

    /// Writes the bytes in `packet` through the peer's landing endpoint.
    pub(super) fn write_packet(
        &mut self,
        route: &FallibleArc<Route<P>>,
        packet: &mut Option<Packet<P>>,
        target: Remote,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let (Some(token), Some(source)) = (self.token_for(route), &*packet) else {
            return Ok(Post::Refused);
        };
        let (to, source) = (
            route.landing(self.index)?,
            local::<P>(source, self.index, **source),
        );
        // SAFETY: rules 1 to 3.
        let post = unsafe { self.rail.post_write(to, source, target, None, token) }
            .map_err(Error::on_rail(self.index))?;
        if post.is_accepted() {
            self.begin(token, purpose, route).packet = packet.take();
        }
        Ok(post)
    }

    /// Reads `len` bytes of `source` into `packet` through the peer's landing endpoint.
    pub(super) fn read_packet(
        &mut self,
        route: &FallibleArc<Route<P>>,
        (source, len): (Remote, u32),
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Post, Error> {
        let from = route.landing(self.index)?;
        let token = self.read_into_packet(route, (from, source, len), packet, purpose)?;
        Ok(token.map_or(Post::Refused, |_| Post::Accepted))
    }

    /// Returns the read's token, if the rail accepted it. `from` is an endpoint of `route`.
    fn read_into_packet(
        &mut self,
        route: &FallibleArc<Route<P>>,
        (from, source, len): (&PeerOf<P>, Remote, u32),
        packet: &mut Option<Packet<P>>,
        purpose: Purpose,
    ) -> Result<Option<Token>, Error> {
        let (Some(token), Some(buffer)) = (self.token_for(route), &*packet) else {
            return Ok(None);
        };
        let buffer = local::<P>(buffer, self.index, len as usize);
        // SAFETY: rules 1 to 3.
        let post = unsafe { self.rail.post_read(from, buffer, source, token) }
            .map_err(Error::on_rail(self.index))?;
        if post == Post::Refused {
            return Ok(None);
        }
        self.begin(token, purpose, route).packet = packet.take();
        Ok(Some(token))
    }

    /// Records a transmit that the rail accepted with `token`, the last of the free ones.
    #[inline(always)]
    fn begin(
        &mut self,
        token: Token,
        purpose: Purpose,
        route: &FallibleArc<Route<P>>,
    ) -> &mut Operation<P> {
        self.free_transmits.pop();
        self.record(token, purpose, route)
    }

    #[inline(always)]
    fn record(
        &mut self,
        token: Token,
        purpose: Purpose,
        route: &FallibleArc<Route<P>>,
    ) -> &mut Operation<P> {
        let kept = self.operations[usize::from(token.0)].route.as_ref();
        if !kept.is_some_and(|kept| FallibleArc::ptr_eq(kept, route)) {
            self.reroute(token, route);
        }
        let operation = &mut self.operations[usize::from(token.0)];
        (operation.purpose, operation.age, operation.is_cancelled) = (purpose, 0, false);
        operation
    }

    #[cold]
    fn reroute(&mut self, token: Token, route: &FallibleArc<Route<P>>) {
        self.operations[usize::from(token.0)].route = Some(route.clone());
        self.note_routed(token.0.into());
    }

    /// Whether an advertisement that matters is in flight.
    pub(super) fn is_advertising(&self) -> bool {
        self.operations[..self.routed_tokens]
            .iter()
            .any(|operation| operation.purpose.kind == Kind::Advert)
    }

    /// Notes that the advertisements of a connection that has failed matter no more.
    pub(super) fn disown_adverts(&mut self, connection: ConnectionId) {
        for Operation { purpose, .. } in &mut self.operations[..self.routed_tokens] {
            if purpose.kind == Kind::Advert && purpose.connection == connection {
                purpose.kind = Kind::Notice;
            }
        }
    }

    /// Lets go of the routes of operations that have ended, so that their peers can be forgotten.
    pub(super) fn release_routes(&mut self) {
        let first = mem::replace(&mut self.first_routed_token, usize::MAX);
        for token in first..mem::take(&mut self.routed_tokens) {
            match &mut self.operations[token] {
                operation if operation.purpose.kind == Kind::None => operation.route = None,
                _ => self.note_routed(token),
            }
        }
    }

    fn note_routed(&mut self, token: usize) {
        self.first_routed_token = self.first_routed_token.min(token);
        self.routed_tokens = self.routed_tokens.max(token + 1);
    }

    /// Replaces the landing endpoint, or failing that does without one. Returns whether anything
    /// has changed.
    pub(super) fn fence(&mut self) -> Result<bool, Error> {
        self.sealed = match self.rail.fence() {
            Ok(()) => false,
            Err(_) if self.sealed => return Ok(false),
            Err(_) if self.rail.close_rma_target() => true,
            Err(cause) => return Err(Error::on_rail(self.index)(cause)),
        };
        self.epoch += 1;
        Ok(true)
    }

    /// Closes the rail, and returns the packets that were in flight.
    pub(super) fn close(&mut self) -> impl Iterator<Item = Packet<P>> + use<P> {
        self.rail.close();
        (self.limits.transmits, self.limits.receives) = (0, 0);
        (self.transmits_awaited_max, self.routed_tokens) = (0, 0);
        self.sealed = true;
        for free in [
            &mut self.free_probes,
            &mut self.free_transmits,
            &mut self.free_receives,
            &mut self.free_fills,
        ] {
            free.clear();
        }
        for operation in &mut self.operations {
            self.custody.release(operation.hold.take());
        }
        (mem::take(&mut self.operations).into_iter()).filter_map(|operation| operation.packet)
    }
}

#[inline(always)]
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

#[inline(always)]
fn part<P: Platform>(span: &Span<P>, rail: usize, offset: u32, len: u32) -> Local<'_, RegionOf<P>> {
    Local {
        address: span.address_of(offset, len),
        len: len as usize,
        region: &span.regions()[rail],
    }
}

/// The next of the `free` tokens, unless no more than `reserve` are left.
#[inline(always)]
fn spare(free: &[Token], reserve: usize) -> Option<Token> {
    free.last().copied().filter(|_| free.len() > reserve)
}
