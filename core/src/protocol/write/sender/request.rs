//! One send, from its posting to its last completion.

use core::mem;

use derive_where::derive_where;

use crate::base::{RailSet, RequestId, Result, SMALL_WRITE_BYTES, bits, rarely};
use crate::conn::Conn;
use crate::conn::role::Context;
use crate::mr::{Slice, Span};
use crate::platform::Platform;
use crate::rail::{MAX_RAILS, Post};
use crate::scheduler::{Plan, Stripe};
use crate::stats::{StallReason, Started, Step};
use crate::transport::{OpKind, Opcode, Payload, StripeId, Transport};
use crate::wire::{BufferDesc, Filled, Immediate, Location, Receipt, SlotId};

/// The buffer that a send has met.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub(super) receive: u64,
    pub(super) buffer: usize,
}

/// Where each stripe stands, a bit for each. One that is `incomplete`, but neither `unposted` nor
/// `awaiting_fence`, is in flight.
#[derive(Clone, Copy, Default)]
#[repr(align(8))]
struct StripeStates {
    incomplete: u8,
    unposted: u8,
    /// These failed, and may yet land. Only a fence makes it safe to write them again.
    awaiting_fence: u8,
    /// The receiver has said that these arrived, so they are complete however their writes end.
    arrived: u8,
    last_stripe: u8,
}

/// What has become of a stripe whose write failed.
pub(super) enum Retry {
    /// Nothing is needed, as it arrived.
    Arrived,
    /// It waits for the receiver to fence this rail.
    AfterFence(usize),
    /// Its target has been fenced since, so it can be posted again.
    Now,
}

/// A send that travels as a message, because it is eager, bundled or empty, has one stripe of no bytes.
#[derive_where(Default)]
pub(in crate::protocol::write) struct SendRequest<P: Platform> {
    /// Until it meets its buffer, its whole length. Then as much as that takes.
    size: u32,
    /// How many of its bytes went in a message, whatever its buffer then took.
    message_len: u32,
    tag: i32,
    pub(super) started: Started,
    target: Option<Target>,
    stripes: [Stripe; MAX_RAILS],
    /// By stripe, the epoch of the RMA target that it was last posted to.
    epochs: [u32; MAX_RAILS],
    states: StripeStates,
    /// The send before it in its bundle, until that has arrived.
    pub(super) bundled_after: Option<RequestId>,
    /// The user's bytes, kept while any is in flight or may have to be written again.
    source: Option<Span<P>>,
    slot: SlotId,
    remote: Location,
}

impl<P: Platform> SendRequest<P> {
    /// Becomes a send whose bytes are in a message. An eager one has no `target` yet.
    pub(super) fn start_in_message(&mut self, size: u32, tag: i32, target: Option<Target>) {
        (self.stripes[0].len, self.message_len) = (0, size);
        (self.size, self.tag, self.target) = (size, tag, target);
        self.states = StripeStates {
            incomplete: 1,
            ..StripeStates::default()
        };
    }

    /// The message that carried it has arrived. Returns how many of its bytes were in that.
    pub(super) fn on_message_done(&mut self) -> u32 {
        self.states.incomplete = 0;
        mem::take(&mut self.message_len)
    }

    /// An eager send has met a buffer of `capacity` bytes.
    pub(super) fn meet(&mut self, target: Target, capacity: u32) {
        debug_assert!(self.target.is_none(), "a send meets one buffer");
        (self.size, self.target) = (self.size.min(capacity), Some(target));
    }

    /// Becomes a write of as much of `data` as fits into the buffer that `desc` describes.
    #[inline(always)]
    pub(super) fn start_write<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        data: Slice<'_, P>,
        target: Target,
        desc: &BufferDesc,
    ) {
        let len = data.len().min(desc.capacity.get() as usize) as u32;
        self.size = len;
        match len <= SMALL_WRITE_BYTES {
            true => self.set_stripes(&Plan::whole(cx.conn.route().preferred_home(), len)),
            false => self.schedule(cx.conn, cx.transport, desc),
        }
        (self.target, self.remote) = (Some(target), desc.location);
        self.slot = SlotId(desc.slot.get());
        self.source = cx.transport.span(&data, len);
    }

    #[inline(never)]
    fn schedule(&mut self, conn: &Conn<P>, transport: &mut Transport<P>, desc: &BufferDesc) {
        let (destination, stripes_max) = (desc.location.alignment.into(), desc.stripes.into());
        self.set_stripes(&transport.plan(conn.route(), self.size, destination, stripes_max));
    }

    #[inline(always)]
    fn set_stripes(&mut self, stripes: &[Stripe]) {
        self.stripes[..stripes.len()].copy_from_slice(stripes);
        let all = (1 << stripes.len()) - 1;
        self.states = StripeStates {
            incomplete: all,
            unposted: all,
            last_stripe: stripes.len() as u8 - 1,
            ..StripeStates::default()
        };
    }

    /// As [`post`](Self::post), for a request that has just started.
    #[inline(always)]
    pub(super) fn post_new<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        request: RequestId,
    ) -> Result<bool> {
        // The usual case, without the loop.
        if self.states.unposted == 1 && self.source.is_some() {
            return self.post_stripe(cx, StripeId { request, index: 0 });
        }
        self.post(&mut cx.reborrow(), request)
    }

    /// Posts the stripes that are waiting, and returns whether none is left.
    #[inline(never)]
    pub(super) fn post<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        request: RequestId,
    ) -> Result<bool> {
        for index in bits(self.states.unposted) {
            let index = index as u8;
            self.post_stripe(cx, StripeId { request, index })?;
        }
        Ok(self.states.unposted == 0)
    }

    /// Returns whether a rail took it.
    #[inline(always)]
    fn post_stripe<S>(&mut self, cx: &mut Context<'_, P, S>, id: StripeId) -> Result<bool> {
        let (index, route) = (usize::from(id.index) % MAX_RAILS, cx.conn.route());
        debug_assert!(
            self.states.awaiting_fence >> index & 1 == 0,
            "data is written again only after a fence"
        );
        let Stripe { rail, offset, len } = self.stripes[index];
        let rail = route.writable_for(rail) % MAX_RAILS;
        let is_posted = if let Some(span) = &self.source {
            let immediate = Immediate {
                slot: self.slot,
                stripe: id.index,
                last_stripe: self.states.last_stripe,
            };
            let immediate = (self.slot != SlotId::NONE).then(|| immediate.to_bits());
            let opcode = Opcode::Write(self.remote.at(rail, offset), immediate);
            let op = cx.op(OpKind::Write(id), len);
            let payload = Payload::User { span, offset, len };
            cx.transport.transmit(rail, route, op, opcode, payload)? == Post::Accepted
        } else {
            self.post_empty(cx, id.request)?
        };
        if !is_posted {
            return rarely(Ok(false));
        }
        (self.stripes[index].rail, self.epochs[index]) = (rail, cx.conn.route().epoch(rail));
        self.states.unposted &= !(1 << index);
        cx.transport.on_stripe_posted(rail, len);
        self.record_if_large(cx, Step::PieceStarted, id.index);
        Ok(true)
    }

    /// A zero-length write needs a valid key, so a `Filled` stands in for it.
    #[cold]
    fn post_empty<S>(&self, cx: &mut Context<'_, P, S>, request: RequestId) -> Result<bool> {
        let Target { receive, buffer } = self.target.expect("an eager send starts in flight");
        let filled = Filled::new(receive, buffer, 0);
        cx.send(cx.op(OpKind::Data(request), 0), &filled, |_| {})
    }

    #[inline(always)]
    pub(super) fn on_stripe_done<S>(&mut self, cx: &mut Context<'_, P, S>, stripe: u8) {
        self.states.incomplete &= !(1 << stripe);
        self.record_if_large(cx, Step::PieceDone, stripe);
    }

    /// The operation of `stripe` has failed, or been cancelled.
    pub(super) fn on_stripe_failed<S>(&mut self, cx: &mut Context<'_, P, S>, stripe: u8) -> Retry {
        let (index, bit) = (usize::from(stripe), 1 << stripe);
        if self.was_received(cx.conn) || self.states.arrived & bit != 0 {
            return Retry::Arrived;
        }
        let rail = self.stripes[index].rail;
        cx.transport.stats().rail(rail).retries += 1;
        self.record(cx, Step::PieceFailed, stripe);
        if self.is_fenced(cx.conn, index) {
            self.states.unposted |= bit;
            return Retry::Now;
        }
        self.states.awaiting_fence |= bit;
        Retry::AfterFence(rail)
    }

    /// Whether the receiver has reported a fence of the RMA target that stripe `index` was posted to.
    fn is_fenced(&self, conn: &Conn<P>, index: usize) -> bool {
        self.epochs[index] != conn.route().epoch(self.stripes[index].rail)
    }

    /// Applies the receiver's word on the stripes written before its latest fences. Returns the rails
    /// that it still needs a fence on.
    pub(super) fn on_receipt(&mut self, conn: &Conn<P>, receipt: &Receipt) -> RailSet {
        let (mut states, mut rails) = (self.states, RailSet::NONE);
        if let (Some(target), Some(_)) = (self.target, &self.source) {
            states.arrived |= receipt.arrived(target.receive, target.buffer);
        }
        states.incomplete &= !(states.arrived & (states.awaiting_fence | states.unposted));
        states.awaiting_fence &= states.incomplete;
        states.unposted &= states.incomplete;
        for index in bits(states.awaiting_fence) {
            if self.is_fenced(conn, index) {
                states.awaiting_fence &= !(1 << index);
                states.unposted |= 1 << index;
            } else {
                rails.insert(self.stripes[index].rail);
            }
        }
        self.states = states;
        rails
    }

    fn record_if_large<S>(&self, cx: &mut Context<'_, P, S>, step: Step, stripe: u8) {
        if cx.transport.stats().records_stripe_of(self.size) && self.stripes[0].len > 0 {
            self.record(cx, step, stripe);
        }
    }

    fn record<S>(&self, cx: &mut Context<'_, P, S>, step: Step, stripe: u8) {
        let Stripe { rail, len, .. } = self.stripes[usize::from(stripe) % MAX_RAILS];
        cx.record_stripe(step, self.started.number, len, stripe, rail);
    }

    pub(super) fn size(&self) -> u32 {
        self.size
    }

    pub(super) fn tag(&self) -> i32 {
        self.tag
    }

    pub(super) fn has_unposted(&self) -> bool {
        self.states.unposted != 0
    }

    pub(super) fn is_finished(&self) -> bool {
        self.states.incomplete == 0 && self.target.is_some()
    }

    /// Whether its receiver closed with it complete.
    pub(super) fn was_received(&self, conn: &Conn<P>) -> bool {
        self.target
            .is_some_and(|target| conn.remote_completed(target.receive))
    }

    /// What its first incomplete stripe is waiting for, if it has one.
    pub(super) fn stall_reason(&self, conn: &Conn<P>, is_routed: bool) -> Option<StallReason> {
        let index = bits(self.states.incomplete).next()?;
        let (stripe, rail) = match self.stripes[index] {
            Stripe { len: 0, .. } => (0, conn.route().home()),
            Stripe { rail, .. } => (index as u8, rail),
        };
        let awaits_fence = self.states.awaiting_fence >> index & 1 == 1;
        Some(match self.states.unposted >> index & 1 {
            _ if awaits_fence => StallReason::Unfenced { stripe, rail },
            0 => StallReason::Unacknowledged { stripe, rail },
            _ if !is_routed => StallReason::Unrouted,
            _ => StallReason::NoRoom(conn.route().writable_for(rail)),
        })
    }

    pub(super) fn span(&self) -> Option<&Span<P>> {
        self.source.as_ref()
    }

    /// Lets go of its bytes, and returns the receive buffer that they were written to, if any.
    #[inline(always)]
    pub(super) fn release(&mut self, transport: &mut Transport<P>) -> Option<Target> {
        transport.release(self.source.take()?);
        self.target
    }
}
