//! Starts each stream's steps in order, and takes the streams in turn.
//!
//! A NIC serves its queue in order. So a link keeps only a few MiB there, and a small step of one stream never
//! waits for all of another's large ones.

use static_assertions::const_assert;

use super::{Initiator, gather};
use crate::base::{Error, FLUSH_BYTES, Result, SMALL_WRITE_BYTES, StepId, rarely};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::{Action, ReadBack, Stage};
use crate::protocol::rma::transfer::Segment;
use crate::rail::{MAX_RAILS, Post};
use crate::scheduler::CUT_ALIGNMENT;
use crate::stats::Step;
use crate::transport::{Op, OpKind, Opcode, Payload};
use crate::wire::RegionId;

/// The most of a segment that starts at once, and how much may be in flight before more has to wait.
const CHUNK_BYTES: u32 = 2 << 20;
const LARGE_BYTES_MAX: u64 = 8 << 20;
const_assert!(gather::GATHERED_BYTES_MAX <= CHUNK_BYTES);
/// Only longer stripes are recorded without a tracer. One list of pages would fill the journal.
const UNRECORDED_BYTES: u32 = 64 << 10;

impl Initiator {
    pub(super) fn may_start(&self) -> bool {
        self.is_open && self.unposted.is_empty() && self.fences.is_routed()
    }

    pub(super) fn has_room_for_bytes(&self) -> bool {
        self.large_bytes < LARGE_BYTES_MAX || !self.limits_bytes
    }

    /// Has `stream` served at the next poll.
    #[cold]
    pub(super) fn await_turn<P: Platform>(&mut self, cx: &mut Cx<'_, P>, stream: u32) {
        self.ready.push(&mut self.streams, stream);
        cx.mark_pending();
    }

    /// Posts `segment` as the only stripe of the transfer at `index`, whose `stream` has nothing queued. Returns
    /// false, having done nothing, unless it is a small put that can have a number and a rail now.
    #[inline(always)]
    pub(super) fn put_at_once<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        (index, stream): (u32, u16),
        segment: &Segment,
    ) -> bool {
        let (len, len_max) = (segment.len, cx.transport.limits().message_bytes_max);
        if len > SMALL_WRITE_BYTES.min(len_max)
            || segment.needs_flush
            || !(self.window.has_credit() && self.may_start())
            || cx.transport.stats().is_tracing()
            || self.refusal(cx, segment.remote).is_some()
        {
            return false;
        }
        let Ok(id) = cx.shared.steps.take() else {
            return false;
        };
        let (regions, lock) = (&mut cx.shared.regions, cx.transport.lock_token());
        let Ok(span) = regions.span(segment.local, segment.local_offset, len, lock) else {
            rarely(&mut cx.shared.steps).free(id);
            return false;
        };
        let (route, immediate) = (cx.conn.route(), self.window.immediate(self.window.next()));
        let rail = route.writable_for(route.preferred_home()) % MAX_RAILS;
        let opcode = Opcode::Write(segment.location.at(rail, 0), Some(immediate));
        let (op, offset) = (Op::new(OpKind::Put(StepId::new(id)), cx.conn.id(), len), 0);
        let payload = Payload::User {
            span: &span,
            offset,
            len,
        };
        if !matches!(
            cx.transport.transmit(rail, route, op, opcode, payload),
            Ok(Post::Accepted)
        ) {
            rarely(&mut cx.shared.steps).free(id);
            cx.transport.release(span);
            return false;
        }
        let step = &mut cx.shared.steps[id];
        (step.request, step.action, step.read_back) = (index, Action::Put, ReadBack::Needless);
        (step.span, step.len) = (Some(span), len);
        (step.remote, step.region) = (segment.location, Some(segment.remote));
        (step.stage, step.rail, step.epoch) = (Stage::Posted, rail as u8, route.epoch(rail));
        step.number = Some(self.streams[usize::from(stream)].take_number(&mut self.window));
        self.posted[rail] += 1;
        let request = &mut cx.shared.completions.requests[index];
        (request.steps, request.len, request.has_started) = (1, len, true);
        true
    }

    /// Posts what waits, and returns whether none of it waits for a rail.
    pub(super) fn post_all<P: Platform>(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        // A `Routing` has the link served again.
        if !self.is_open || !self.fences.is_routed() {
            return Ok(true);
        }
        while let Some(step) = self.unposted.front() {
            if cx.shared.steps[step].read_back == ReadBack::Skipped {
                if cx.transport.now() < self.skipped_until {
                    return Ok(false);
                }
                self.unposted.pop(&mut cx.shared.steps);
                self.end_landed_stripe(cx, step);
                continue;
            }
            let is_given_up = self.is_given_up(cx, step);
            if !is_given_up && self.post_stripe(cx, step)? == Post::Refused {
                return Ok(false);
            }
            self.unposted.pop(&mut cx.shared.steps);
            if is_given_up {
                self.give_up_stripe(cx, step);
            }
        }
        let are_sent = self.send_notices(cx)?;
        while self.unposted.is_empty() {
            let list = match self.has_room_for_bytes() && !self.awaiting_bytes.is_empty() {
                true => &mut self.awaiting_bytes,
                false => &mut self.ready,
            };
            let Some(stream) = list.pop(&mut self.streams) else {
                return Ok(are_sent);
            };
            self.try_serve(cx, stream, true)?;
        }
        Ok(false)
    }

    /// As [`try_serve`](Self::try_serve), out of turn. An error is left for the next try, as the owner must get
    /// an id for any stripe that is in flight.
    #[inline(always)]
    pub(super) fn serve<P: Platform>(&mut self, cx: &mut Cx<'_, P>, stream: u32) {
        if self.try_serve(cx, stream, false).is_err() {
            self.await_turn(cx, stream);
        }
    }

    /// Starts the steps of `stream` until one must wait, and has the stream wait for that.
    /// Only a stream that `has_turn` passes those that wait for bytes, and only once.
    #[inline(always)]
    fn try_serve<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        stream: u32,
        mut has_turn: bool,
    ) -> Result {
        while let Some(index) = self.streams[stream as usize].queued.front() {
            let step = &cx.shared.steps[index];
            let (action, len) = (step.action, step.len);
            if self.is_given_up(cx, index) {
                rarely(&mut *self).dequeue(cx, stream);
                self.end_step(cx, index);
            } else if !self.unposted.is_empty() {
                self.await_turn(cx, stream);
                break;
            } else if action == Action::Notice {
                self.dequeue(cx, stream);
                self.start_notice(cx, stream, index);
            } else if len <= SMALL_WRITE_BYTES.min(cx.transport.limits().message_bytes_max) {
                self.dequeue(cx, stream);
                self.start_stripe(cx, stream, index, cx.conn.route().preferred_home());
            } else if self.has_room_for_bytes() && (has_turn || self.awaiting_bytes.is_empty()) {
                has_turn = false;
                self.start_chunk(cx, stream, index)?;
            } else {
                self.awaiting_bytes.push(&mut self.streams, stream);
                break;
            }
        }
        Ok(())
    }

    fn dequeue<P: Platform>(&mut self, cx: &mut Cx<'_, P>, stream: u32) {
        self.streams[stream as usize]
            .queued
            .pop(&mut cx.shared.steps);
    }

    /// Whether the transfer of the step at `index` has failed, as it now does if the step's region is gone.
    #[inline(always)]
    pub(super) fn is_given_up<P: Platform>(&self, cx: &mut Cx<'_, P>, index: u32) -> bool {
        let step = &cx.shared.steps[index];
        let (request, refusal) = (
            step.request,
            step.region.and_then(|it| self.refusal(cx, it)),
        );
        let error = &mut cx.shared.completions.requests[request].error;
        if let Some(refusal) = refusal {
            rarely(&mut *error).get_or_insert(refusal);
        }
        error.is_some()
    }

    /// Why the link may not reach `region`, if it may not.
    #[inline(always)]
    pub(super) fn refusal<P: Platform>(&self, cx: &Cx<'_, P>, region: RegionId) -> Option<Error> {
        let serial = region.serial.get();
        if region.engine != self.regions.engine {
            return rarely(Some(Error::ForeignRegion));
        }
        let is_live = serial >= self.regions.listed_before.get()
            || cx.conn.route().region_in(region.slot.get()) == Some(serial);
        (!is_live).then(|| rarely(Error::RegionWithdrawn))
    }

    /// Cuts stripes off the front of the segment at `index`, and starts them.
    #[inline(never)]
    fn start_chunk<P: Platform>(&mut self, cx: &mut Cx<'_, P>, stream: u32, index: u32) -> Result {
        let step = &cx.shared.steps[index];
        let destination = match (step.action, &step.span) {
            (Action::Get, Some(into)) => into.start() as u32,
            _ => step.remote.alignment.into(),
        };
        let mut len = cx.transport.limits().message_bytes_max;
        if self.limits_bytes {
            len = len.min(CHUNK_BYTES);
        }
        if len < step.len && len > CUT_ALIGNMENT {
            len -= destination.wrapping_add(len) % CUT_ALIGNMENT;
        }
        let stripes_max = step.next_segment.map_or(MAX_RAILS, |_| 1);
        let plan =
            (cx.transport).plan(cx.conn.route(), len.min(step.len), destination, stripes_max);
        for stripe in plan.iter() {
            let mut part = index;
            match stripe.len < cx.shared.steps[index].len {
                true => part = split_front(cx, index, stripe.len)?,
                false => self.dequeue(cx, stream),
            }
            if stripe.len > SMALL_WRITE_BYTES {
                self.large_bytes += u64::from(stripe.len);
            }
            self.start_stripe(cx, stream, part, stripe.rail);
        }
        Ok(())
    }

    /// Gives a stripe its place in the order of `stream`, and posts it or else has it wait.
    #[inline(always)]
    fn start_stripe<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        stream: u32,
        index: u32,
        rail: usize,
    ) {
        let (step, stream) = (
            &mut cx.shared.steps[index],
            &mut self.streams[stream as usize],
        );
        // An immediate says nothing of a read-back.
        let is_write = step.action != Action::Get && step.read_back == ReadBack::Needless;
        match is_write && self.window.has_credit() {
            true => step.number = Some(stream.take_number(&mut self.window)),
            false => (step.batch, stream.unnumbered) = (stream.batch, stream.unnumbered + 1),
        }
        step.rail = rail as u8;
        cx.shared.completions.requests[step.request].has_started = true;
        if !matches!(self.post_stripe(cx, index), Ok(Post::Accepted)) {
            self.await_rail(cx, index);
        }
    }

    #[cold]
    pub(super) fn await_rail<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) {
        cx.shared.steps[index].stage = Stage::Unposted;
        self.unposted.push(&mut cx.shared.steps, index);
        cx.mark_pending();
    }

    #[inline(never)]
    fn post_stripe<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32) -> Result<Post> {
        let (step, route, id) = (
            &mut cx.shared.steps[index],
            cx.conn.route(),
            StepId::new(index),
        );
        let (mut rail, len) = (route.writable_for(step.rail.into()) % MAX_RAILS, step.len);
        if step.action == Action::Get && step.read_back != ReadBack::Needless {
            rail = route.nearest(
                rail,
                route.unwritable() | cx.transport.loopback().peer().disabled(),
            );
        }
        // A read-back must go through the NIC that carried the data, so without that NIC the data goes again.
        if step.read_back == ReadBack::Due && rail != step.rail.into() {
            step.read_back = ReadBack::AfterData;
        }
        let (remote, is_data) = (step.remote.at(rail, 0), step.read_back != ReadBack::Due);
        let op = |kind, len| Op::new(kind, cx.conn.id(), len);
        let (transport, offset) = (&mut *cx.transport, 0);
        let post = match (&step.span, step.action) {
            _ if step.next_segment.is_some() => {
                let immediate = step.number.map(|it| self.window.immediate(it));
                gather::post(&mut cx.reborrow(), index, rail, immediate)
            }
            (Some(span), Action::Put) if is_data => {
                let opcode = Opcode::Write(remote, step.number.map(|it| self.window.immediate(it)));
                let payload = Payload::User { span, offset, len };
                transport.transmit(rail, route, op(OpKind::Put(id), len), opcode, payload)
            }
            (Some(span), Action::Get) if is_data => {
                let (op, payload) = (
                    op(OpKind::Get(id), len),
                    Payload::User { span, offset, len },
                );
                transport.transmit(rail, route, op, Opcode::Read(remote), payload)
            }
            (Some(span), Action::Get) => {
                let op = op(OpKind::ReadBack(id), 0);
                transport.read_own(rail, op, span, 0, len.min(FLUSH_BYTES))
            }
            _ if is_data => {
                let bytes = cx.shared.completions.bytes(step.request);
                let (op, mut copy) = (op(OpKind::Put(id), len), transport.packet_with(bytes));
                let (opcode, payload) = (Opcode::Write(remote, None), Payload::message(&mut copy));
                let post = transport.transmit(rail, route, op, opcode, payload);
                transport.recycle(copy);
                post
            }
            _ => transport.with_scratch(len.min(FLUSH_BYTES), |transport, payload| {
                let op = op(OpKind::ReadBack(id), 0);
                transport.transmit(rail, route, op, Opcode::Read(remote), payload)
            }),
        }?;
        if post == Post::Accepted {
            let (step, epoch) = (&mut cx.shared.steps[index], cx.conn.route().epoch(rail));
            (step.stage, step.rail, step.epoch) = (Stage::Posted, rail as u8, epoch);
            self.posted[rail] += 1;
            if is_data {
                cx.transport.on_stripe_posted(rail, len);
                record_if_large(cx, Step::PieceStarted, index);
            }
        }
        Ok(post)
    }
}

/// Makes a step of the first `len` bytes of the segment at `index`.
fn split_front<P: Platform>(cx: &mut Cx<'_, P>, index: u32, len: u32) -> Result<u32> {
    let (steps, lock) = (&mut cx.shared.steps, cx.transport.lock_token());
    let (front, rest) = (steps.take()?, &mut steps[index]);
    let span = rest.span.as_mut().map(|it| it.split_front(len, lock));
    let (request, action, read_back) = (rest.request, rest.action, rest.read_back);
    let (remote, region) = (rest.remote, rest.region);
    (rest.remote, rest.len) = (remote.plus(len.into()), rest.len - len);
    let step = &mut steps[front];
    (step.request, step.action, step.read_back, step.number) = (request, action, read_back, None);
    (step.span, step.len, step.remote, step.region) = (span, len, remote, region);
    cx.shared.completions.requests[request].steps += 1;
    Ok(front)
}

/// Adds the stripe at `index` to the journal. A transfer's stripes have no numbers of their own.
pub(super) fn record<P: Platform>(cx: &mut Cx<'_, P>, what: Step, index: u32) {
    let step = &cx.shared.steps[index];
    let number = cx.shared.completions.requests[step.request].started.number;
    cx.record_stripe(what, number, step.len, step.rail, step.rail.into());
}

#[inline(always)]
pub(super) fn record_if_large<P: Platform>(cx: &mut Cx<'_, P>, what: Step, index: u32) {
    if cx.shared.steps[index].len > UNRECORDED_BYTES || cx.transport.stats().is_tracing() {
        record(&mut cx.reborrow(), what, index);
    }
}
