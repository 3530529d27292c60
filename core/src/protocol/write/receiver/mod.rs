//! RDMA's receiver: opens each receive, and learns that its buffers are filled.
//!
//! [`advertise`] tells the sender of receives and of where to write, and [`eager`] matches the messages
//! that did not wait for that.

mod advertise;
mod eager;
pub(super) mod request;
pub(super) mod ring;
mod role;

use alloc::vec::Vec;
use core::slice;

use arrayvec::ArrayVec;

use self::request::ReceiveRequest;
use self::ring::RingWindow;
use super::shared::{Cx, EAGER_WINDOW};
use super::slots::SlotOwner;
use crate::base::{
    BufferId, Error, MAX_RECEIVES, RequestId, Result, SMALL_WRITE_BYTES, heap, rarely,
};
use crate::conn::fencing::ReceiverFences;
use crate::freelist::Entry;
use crate::mr::{Packet, Slice, Span};
use crate::msgbuff::{MsgBuff, Seq};
use crate::platform::Platform;
use crate::stats::Step;
use crate::wire::{BundledSends, Filled, Immediate, Location, RemoteBuffer};

/// Counts the sends that come in messages. `tcp` reconnects in silence after a reset, which loses those
/// that were on their way.
#[derive(Default)]
struct MessageCounts {
    /// All but the eager ones, which are numbered.
    arrived: u64,
    /// How many of all kinds the latest `Barrier` said were sent, and what that count was at the last scan.
    sent: u64,
    due: u64,
}

pub(crate) struct Receiver<P: Platform> {
    /// The open receives, by number. One leaves when it is both filled and advertised: a sender
    /// needs the advertisement even of a receive that its eager message filled.
    requests: [Option<Entry<ReceiveRequest<P>, ()>>; MAX_RECEIVES],
    /// `oldest <= advertised <= next <= oldest + MAX_RECEIVES`.
    oldest: u64,
    advertised: u64,
    next: u64,
    /// Receives before this one have been recalled.
    recalled: u64,
    owes_recall: bool,
    /// Whether the last advertisement was of several receives. Then the next waits for others too.
    is_streaming: bool,
    /// The sender's ring, once it has offered one.
    ring: Option<Location>,
    ring_window: RingWindow,
    /// Whether the last write was small, and so kept to the home rail. Until one is not, the other rails
    /// are polled only now and then.
    expects_small: bool,
    /// Where eager messages wait for their receives, by the message's number. Its tail is `eager_oldest`.
    eager: MsgBuff<Packet<P>, ()>,
    /// The oldest eager message that has not left for its buffer, and the first that has not come.
    eager_oldest: u64,
    eager_next: u64,
    /// Eager messages that have met a buffer in device memory, and whose copy the rail has yet to take.
    unposted_copies: ArrayVec<(Packet<P>, BufferId), EAGER_WINDOW>,
    fences: ReceiverFences,
    messages: MessageCounts,
    /// A span of each registration that a buffer has been exported from.
    exports: Vec<Span<P>>,
    /// Signs the descriptions of exported buffers.
    secret: u64,
}

impl<P: Platform> Receiver<P> {
    pub(crate) fn new(secret: u64) -> Result<Self> {
        Ok(Self {
            requests: [const { None }; MAX_RECEIVES],
            oldest: 0,
            advertised: 0,
            next: 0,
            recalled: 0,
            owes_recall: false,
            is_streaming: false,
            ring: None,
            ring_window: RingWindow::default(),
            expects_small: false,
            eager: MsgBuff::try_new(EAGER_WINDOW, Seq(0)).map_err(heap::exhausted)?,
            eager_oldest: 0,
            eager_next: 0,
            unposted_copies: ArrayVec::new(),
            fences: ReceiverFences::default(),
            messages: MessageCounts::default(),
            exports: Vec::new(),
            secret,
        })
    }

    fn request(&mut self, number: u64) -> &mut Option<Entry<ReceiveRequest<P>, ()>> {
        &mut self.requests[number as usize % MAX_RECEIVES]
    }

    fn open_request(&self, number: u64) -> Option<&ReceiveRequest<P>> {
        self.requests[number as usize % MAX_RECEIVES].as_deref()
    }

    /// The number of the open receive that has `buffer`.
    fn number_of(&self, buffer: BufferId) -> u64 {
        self.oldest + u64::from(buffer.receive).wrapping_sub(self.oldest) % MAX_RECEIVES as u64
    }

    fn has_open_receives(&self) -> bool {
        self.oldest != self.next
    }

    /// Starts a receive as request `id`, or returns false if it must be offered again later.
    ///
    /// If it `is_one_of_many`, its advertisement waits for the next poll, to go with the others.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        group: &[(Slice<'_, P>, i32)],
        is_one_of_many: bool,
    ) -> Result<bool> {
        match group {
            [buffer] => self.receive_one(cx, id, buffer, is_one_of_many),
            _ => self.start(cx, id, group, false),
        }
    }

    /// A function of its own, so that it is compiled without loops.
    #[inline(never)]
    fn receive_one(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        buffer: &(Slice<'_, P>, i32),
        is_one_of_many: bool,
    ) -> Result<bool> {
        self.start(cx, id, slice::from_ref(buffer), is_one_of_many)
    }

    fn start(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        group: &[(Slice<'_, P>, i32)],
        is_one_of_many: bool,
    ) -> Result<bool> {
        let number = self.next;
        if number - self.oldest == MAX_RECEIVES as u64
            || (!cx.shared.slots.has_room_to_run_ahead(group.len()) && self.has_open_receives())
        {
            return rarely(Ok(false));
        }
        let Some(mut request) = cx.shared.receives.take() else {
            return rarely(Ok(false));
        };
        request.start(id, group.len());
        let len_max = cx.transport.limits().message_bytes_max;
        for (index, (slice, tag)) in group.iter().enumerate() {
            let span = cx.transport.span(slice, len_max);
            let grant = span.as_ref().map(|span| {
                let is_large = span.len() > SMALL_WRITE_BYTES;
                let any_rail = is_large && !self.expects_small;
                let is_striped = is_large && span.len() >= cx.shared.stripe_bytes_min;
                let rails = cx.conn.route().rails();
                let stripes = if is_striped { rails } else { 1 };
                let owner = SlotOwner {
                    connection: cx.conn.id().index(),
                    buffer: BufferId::new(number, index),
                };
                cx.shared.slots.grant(owner, stripes as u8, any_rail)
            });
            request.add_buffer(*tag, span, grant);
        }
        request.started = cx.start_receive(number, request.buffers()[0].capacity());
        *self.request(number) = Some(request);
        self.next += 1;
        if self.eager_oldest != self.eager_next {
            self.match_waiting_eager(cx)?;
        }
        if is_one_of_many || self.is_streaming || !self.advertise_newest(cx)? {
            cx.mark_pending();
        }
        Ok(true)
    }

    /// A stripe of `len` bytes has landed in `buffer`.
    #[inline(always)]
    pub(crate) fn on_stripe(
        &mut self,
        cx: &mut Cx<'_, P>,
        buffer: BufferId,
        immediate: Immediate,
        len: u32,
    ) -> Result {
        let request = self.requests[usize::from(buffer.receive) % MAX_RECEIVES].as_mut();
        let request = request.expect("a granted slot has its receive");
        let number = request.started.number;
        self.ring_window.note_read_before(number + 1);
        self.expects_small = len <= SMALL_WRITE_BYTES;
        if cx.transport.stats().records_stripe_of(len) {
            rarely(&mut *cx).record_stripe(Step::PieceLanded, number, len, immediate.stripe, 0);
        }
        request.add_stripe(&mut cx.slots(), buffer.index.into(), immediate, len)?;
        self.finish_if_filled(cx, number);
        Ok(())
    }

    /// The sender says that a buffer is filled, or that `payload` fills it.
    #[inline(always)]
    fn on_filled_message(&mut self, cx: &mut Cx<'_, P>, filled: Filled, payload: &[u8]) -> Result {
        let (number, index) = (filled.number.get(), usize::from(filled.buffer));
        if number >= self.advertised {
            return Err(Error::Protocol(
                "it filled a receive that was never advertised",
            ));
        }
        self.ring_window.note_read_before(number + 1);
        // The message may repeat, so one for a finished receive or a filled buffer is no fault.
        let (is_open, is_recalled) = (number >= self.oldest, number < self.recalled);
        let Some(request) = self.request(number).as_mut().filter(|_| is_open) else {
            return Ok(());
        };
        let Some(buffer) = request.buffers().get(index) else {
            return Err(Error::Protocol("it filled a buffer that does not exist"));
        };
        if buffer.is_taken() {
            return Ok(());
        }
        if filled.size == Filled::RETURNED && is_recalled {
            request.return_buffer(&mut cx.slots(), index)?;
        } else if buffer.copy_in(payload).is_some() {
            request.fill(&mut cx.slots(), index, filled.size.get())?;
        } else {
            return Err(Error::Protocol("it bundled a send to device memory"));
        }
        self.finish_if_filled(cx, number);
        Ok(())
    }

    #[inline(never)]
    pub(crate) fn on_bundle(
        &mut self,
        cx: &mut Cx<'_, P>,
        rail: usize,
        mut sends: BundledSends<'_>,
    ) -> Result {
        sends.try_for_each(|(&filled, payload)| {
            cx.transport.count_received(rail, filled.size.get());
            self.messages.arrived += 1;
            self.on_filled_message(cx, filled, payload)
        })
    }

    #[inline(always)]
    fn finish_if_filled(&mut self, cx: &mut Cx<'_, P>, number: u64) {
        let is_advertised = number < self.advertised;
        let open = self.request(number);
        let Some(request) = open.take_if(|it| is_advertised && it.is_filled()) else {
            return;
        };
        cx.end_receive(request.id, request.started, request.sizes());
        cx.shared.receives.put(request);
        while self.has_open_receives() && self.open_request(self.oldest).is_none() {
            self.oldest += 1;
        }
        debug_assert!(self.oldest <= self.advertised && self.advertised <= self.next);
    }

    pub(crate) fn on_ring_write_done(&mut self, entry: u8) {
        self.ring_window.on_write_done(entry);
    }

    /// [Recalls](crate::rdma::Receiver::recall) every open receive.
    pub(crate) fn recall(&mut self) {
        self.owes_recall |= self.has_open_receives() && self.recalled < self.next;
        self.recalled = self.next;
    }

    /// Describes `buffer` for the sender, and keeps its registration until the connection is over.
    pub(crate) fn export(&mut self, cx: &mut Cx<'_, P>, buffer: Slice<'_, P>) -> RemoteBuffer {
        let (mut location, mut is_host) = (Location::default(), true);
        if let Some(span) = cx.transport.span(&buffer, 1) {
            (location, is_host) = (span.location(), span.is_host());
            cx.shared.exporters += usize::from(self.exports.is_empty());
            match self.exports.iter().any(|kept| kept.is_in(span.mr())) {
                true => cx.transport.release(span),
                false => self.exports.push(span),
            }
            cx.mark_pending();
        }
        let fences = cx.transport.fences();
        RemoteBuffer::new(location, is_host, buffer.len(), fences, self.secret)
    }
}
