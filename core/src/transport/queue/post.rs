//! Posts operations, and shares a rail's tokens among peers.
//!
//! A transmit to a peer that is dead or paused may keep its token for ever. So once only a reserve
//! is left, a peer gets another only while it holds fewer than are free. Each such peer can then
//! take half of what remains, and never all.
//!
//! A tagged operation can wait for the peer's user for as long as that likes. So the last quarter of
//! the tokens is kept for each connection's first, which those that run ahead would otherwise shut out.

use arrayvec::ArrayVec;

use super::OpQueue;
use super::in_flight::tokens;
use super::table::{Class, Entry, TRANSMITS};
use crate::base::{ConnectionId, Error, Result, rarely};
use crate::mr::{EngineLockToken, Packet, Span};
use crate::path::{Route, SharedRoute};
use crate::platform::{Platform, RegionOf};
use crate::rail::{Confirm, Local, MAX_WRITE_SEGMENTS, Post, Rail, Region, Remote};
use crate::transport::op::{Op, OpKind};
use crate::wire::PACKET_BYTES;

/// What a transmit does, and where.
pub(crate) enum Opcode<'a, P: Platform> {
    /// A message to the peer's message endpoint.
    Send,
    /// The same with a tag.
    TaggedSend(u64, Priority),
    /// A write through the peer's RMA target, with any immediate data.
    Write(Remote, Option<u32>),
    /// The same of several spans, which lie in the payload's registration.
    GatheredWrite(&'a [(&'a Span<P>, Remote)], Option<u32>),
    /// A write through the peer's message endpoint.
    ControlWrite(Remote),
    /// A read through the peer's RMA target.
    Read(Remote),
    /// A write to the start of the user's bytes, through our own message endpoint. This is no read,
    /// because only writes can be granted the order that LL128 needs.
    WriteOwn(&'a Span<P>),
    /// A read of the user's bytes from this offset, through our own message endpoint.
    ReadOwn(&'a Span<P>, u32),
}

/// How soon a tagged operation is likely to end, and so how few free tokens it may leave.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    /// Its connection has an older one in flight.
    Ahead,
    First,
    /// It is a receive whose message is on its way.
    Announced,
}

impl Priority {
    pub(crate) fn of(is_first: bool) -> Self {
        if is_first { Self::First } else { Self::Ahead }
    }
}

/// The local side of an operation: `len` bytes from `offset`.
pub(crate) enum Payload<'a, P: Platform> {
    User {
        span: &'a Span<P>,
        offset: u32,
        len: u32,
    },
    /// All of a span, which is taken only if the rail accepts the operation.
    Whole(&'a mut Option<Span<P>>),
    /// The packet is taken only if the rail accepts the operation. Without one the post is refused.
    Packet {
        packet: &'a mut Option<Packet<P>>,
        offset: usize,
        len: usize,
    },
}

impl<'a, P: Platform> Payload<'a, P> {
    /// The first `len` bytes of `packet`.
    pub(crate) fn packet(packet: &'a mut Option<Packet<P>>, len: usize) -> Self {
        Self::Packet {
            packet,
            offset: 0,
            len,
        }
    }

    /// The message in `packet`.
    pub(crate) fn message(packet: &'a mut Option<Packet<P>>) -> Self {
        let len = packet.as_deref().copied().unwrap_or(0);
        Self::packet(packet, len)
    }

    #[inline(always)]
    pub(super) fn on_rail(&self, rail: usize) -> Option<Local<'_, RegionOf<P>>> {
        Some(match *self {
            Self::User { span, offset, len } => Local {
                address: span.address_of(offset, len),
                len: len as usize,
                region: &span.regions()[rail],
            },
            Self::Whole(ref span) => {
                let span = span.as_ref()?;
                Local {
                    address: span.start(),
                    len: span.len() as usize,
                    region: &span.regions()[rail],
                }
            }
            Self::Packet {
                ref packet,
                offset,
                len,
            } => {
                let packet = packet.as_ref()?;
                assert!(offset + len <= PACKET_BYTES, "more than a packet holds");
                Local {
                    address: packet.address() + offset,
                    len,
                    region: &packet.registration()[rail],
                }
            }
        })
    }

    /// Rule 1.
    fn give_to(self, entry: &mut Entry<P>, lock: &mut EngineLockToken) {
        match self {
            Self::User { span, .. } => entry.mr = Some(span.mr_ref(lock)),
            Self::Whole(span) => entry.mr = span.take().map(Span::into_mr_ref),
            Self::Packet { packet, .. } => entry.packet = packet.take(),
        }
    }
}

impl<P: Platform> OpQueue<P> {
    #[inline(always)]
    pub(in crate::transport) fn transmit(
        &mut self,
        route: &SharedRoute<P>,
        op: Op,
        opcode: Opcode<'_, P>,
        payload: Payload<'_, P>,
    ) -> Result<Post> {
        debug_assert!(op.kind.is_awaited_transmit(), "it would be misfiled");
        let (rail, free) = (self.index, self.free_transmits());
        let has_room = match opcode {
            // Even first sends leave some tokens, for the credits that the peer's sends wait for.
            Opcode::TaggedSend(_, Priority::Ahead) => free > self.usable_transmits() / 4,
            Opcode::TaggedSend(..) => free > self.usable_transmits() / 16,
            _ => free > self.reserve || self.is_within_share(route),
        };
        let (true, Some(local)) = (has_room, payload.on_rail(rail)) else {
            return rarely(Ok(Post::Refused));
        };
        let token = self.table.next_token();
        let len = local.len as u32;
        let own = |span: &Span<P>, at| span.regions()[rail].remote(span.address_of(at, len));
        let (nic, messages) = (&mut self.rail, || route.message_endpoint(rail));
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it alone.
        let post = unsafe {
            match opcode {
                Opcode::Send => nic.post_send(
                    messages(),
                    local,
                    confirm(op, route, self.defers_confirmation),
                    token,
                ),
                Opcode::TaggedSend(tag, _) => nic.post_tagged_send(messages(), local, tag, token),
                Opcode::Write(target, immediate) => {
                    nic.post_write(route.rma_target(rail)?, local, target, immediate, token)
                }
                Opcode::GatheredWrite(spans, immediate) => {
                    let segments = segments_in(local.region, spans, rail);
                    nic.post_gathered_write(route.rma_target(rail)?, &segments, immediate, token)
                }
                Opcode::ControlWrite(to) => nic.post_control_write(messages(), local, to, token),
                Opcode::Read(from) => nic.post_read(route.rma_target(rail)?, local, from, token),
                Opcode::WriteOwn(span) => {
                    nic.post_write(messages(), local, own(span, 0), None, token)
                }
                Opcode::ReadOwn(span, at) => nic.post_read(messages(), local, own(span, at), token),
            }
        };
        if post.map_err(Error::on_rail(rail))? == Post::Refused {
            return rarely(Ok(Post::Refused));
        }
        let entry = self.table.begin(Class::Transmit, op, Some(route));
        let lock = &mut self.lock;
        payload.give_to(entry, lock);
        if let Opcode::WriteOwn(span) | Opcode::ReadOwn(span, _) = opcode {
            assert!(entry.mr.is_none(), "the local side must be a packet");
            entry.mr = Some(span.mr_ref(lock));
        }
        Ok(Post::Accepted)
    }

    /// Offers `packet` for an incoming message. If the caller `has_more`, it must offer another next.
    #[inline(always)]
    pub(in crate::transport) fn receive(
        &mut self,
        packet: &mut Option<Packet<P>>,
        has_more: bool,
    ) -> Result<Post> {
        let payload = Payload::<P>::packet(packet, PACKET_BYTES.min(self.limits.message_bytes));
        let (1.., Some(buffer)) = (self.receives_wanted(), payload.on_rail(self.index)) else {
            return rarely(Ok(Post::Refused));
        };
        let token = self.table.next_token();
        // SAFETY: rules 1 to 3.
        let post = unsafe {
            match has_more {
                true => self.rail.post_receive_with_more(buffer, token),
                false => self.rail.post_receive(buffer, token),
            }
        };
        let post = post.map_err(Error::on_rail(self.index))?;
        if post == Post::Accepted {
            let op = Op::new(OpKind::Recv, ConnectionId(0), 0);
            self.table.begin(Class::Receive, op, None).packet = packet.take();
        }
        Ok(post)
    }

    /// Offers `payload` for the message with `tag`.
    #[inline(always)]
    pub(crate) fn receive_tagged(
        &mut self,
        op: Op,
        tag: u64,
        priority: Priority,
        payload: Payload<'_, P>,
    ) -> Result<Post> {
        debug_assert!(
            matches!(op.kind, OpKind::TaggedRecv(_)),
            "it would be misfiled"
        );
        let reserve = match priority {
            Priority::Ahead => self.tagged.receives / 4,
            Priority::First => self.tagged.receives.div_ceil(16),
            Priority::Announced => 0,
        };
        let has_room = self.table.count(Class::TaggedReceive) + reserve < self.tagged.receives;
        let (true, Some(buffer)) = (has_room, payload.on_rail(self.index)) else {
            return rarely(Ok(Post::Refused));
        };
        let token = self.table.next_token();
        // SAFETY: rules 1 to 3. A span lies in its regions, and the user leaves it alone.
        let post = unsafe { self.rail.post_tagged_receive(buffer, tag, token) }
            .map_err(Error::on_rail(self.index))?;
        if post == Post::Accepted {
            let entry = self.table.begin(Class::TaggedReceive, op, None);
            payload.give_to(entry, &mut self.lock);
        }
        Ok(post)
    }

    /// Asks the rail to fail the tagged receives of `connection`.
    pub(crate) fn cancel_tagged_receives(&mut self, connection: ConnectionId) {
        for token in tokens(self.table.extent(&[Class::TaggedReceive])) {
            if let Some(Entry { op, class, .. }) = self.table.get(token)
                && let (Class::TaggedReceive, OpKind::TaggedRecv(_)) = (class, op.kind)
                && op.connection == connection
            {
                self.rail.cancel_tagged_receive(token);
            }
        }
    }

    /// How many transmit tokens are free or awaited, which is all but the abandoned ones.
    fn usable_transmits(&self) -> usize {
        self.transmits_max - self.table.count(Class::Abandoned)
    }

    fn free_transmits(&self) -> usize {
        self.usable_transmits() - self.table.count(Class::Transmit)
    }

    #[cold]
    fn is_within_share(&self, route: &Route<P>) -> bool {
        let free = self.free_transmits();
        self.table.to_peer(TRANSMITS, route).take(free).count() < free
    }

    /// Whether the peer of `route` could have no token even if every awaited transmit were to end.
    pub(super) fn is_exhausted_for(&self, route: &Route<P>) -> bool {
        let (abandoned, usable) = (
            self.table.to_peer(&[Class::Abandoned], route),
            self.usable_transmits(),
        );
        usable <= self.reserve && abandoned.count() >= usable
    }
}

/// The operation holds only the registration that has `region`, so all `spans` must lie in that.
fn segments_in<'a, P: Platform>(
    region: &'a RegionOf<P>,
    spans: &[(&Span<P>, Remote)],
    rail: usize,
) -> ArrayVec<(Local<'a, RegionOf<P>>, Remote), MAX_WRITE_SEGMENTS> {
    let segment = |&(span, target): &(&Span<P>, Remote)| {
        assert!(core::ptr::eq(region, &span.regions()[rail]));
        let (address, len) = (span.start(), span.len() as usize);
        (
            Local {
                address,
                len,
                region,
            },
            target,
        )
    };
    spans.iter().map(segment).collect()
}

/// A message that may be lost with its rail is kept until it is known to have arrived.
fn confirm<P: Platform>(op: Op, route: &Route<P>, defers_confirmation: bool) -> Confirm {
    match op.kind.needs_delivery(defers_confirmation) || route.peer().fails_over() {
        true => Confirm::Delivered,
        false => Confirm::Sent,
    }
}
