//! One receive, from its posting until all its buffers are filled.

use arrayvec::ArrayVec;
use derive_where::derive_where;
use zerocopy::FromZeros;

use crate::base::{Error, MAX_GROUP, RequestId, Result, rarely};
use crate::conn::role::Context;
use crate::mr::{MrState, Span};
use crate::platform::Platform;
use crate::protocol::write::slots::{Grant, Slots};
use crate::stats::{StallReason, Started};
use crate::wire::{BufferDesc, Filled, Immediate, Receipt};

type Cx<'a, P> = Context<'a, P, Slots>;

/// In place of a buffer's stripes: the NIC is copying an eager message into it.
const RESERVED: u8 = 0x80;

pub(super) struct Buffer<P: Platform> {
    tag: i32,
    capacity: u32,
    /// Both are given up once the buffer is filled. An empty buffer never has either.
    span: Option<Span<P>>,
    grant: Option<Grant>,
    /// A bit for each stripe that has arrived, or [`RESERVED`], or [`Receipt::ALL`] once it is filled.
    arrived: u8,
    last_stripe: u8,
    size: u32,
}

impl<P: Platform> Buffer<P> {
    pub(super) fn capacity(&self) -> u32 {
        self.capacity
    }

    pub(super) fn span(&self) -> Option<&Span<P>> {
        self.span.as_ref()
    }

    /// Its entry in a [`Receipt`].
    pub(super) fn arrived(&self) -> u8 {
        self.arrived
    }

    /// Whether it is filled or reserved, so that the peer has no more say in it.
    pub(super) fn is_taken(&self) -> bool {
        self.arrived >= RESERVED
    }

    /// Why it is not filled, if it is not.
    pub(super) fn stall_reason(&self) -> Option<StallReason> {
        match self.arrived {
            Receipt::ALL => None,
            0 => Some(StallReason::NotSent),
            RESERVED => Some(StallReason::OwnNic),
            arrived => Some(StallReason::Incomplete {
                stripe: arrived.trailing_ones() as u8,
                stripes: self.last_stripe + 1,
            }),
        }
    }

    #[inline(always)]
    pub(super) fn describe(&self, desc: &mut BufferDesc) {
        if let (Some(span), Some(grant)) = (&self.span, &self.grant) {
            (desc.location, desc.slot) = (span.location(), grant.slot.0.into());
            (desc.stripes, desc.in_host_memory) = (grant.stripes, span.is_host().into());
            desc.reserved = 0;
        } else {
            rarely(&mut *desc).zero();
        }
        (desc.tag, desc.capacity) = (self.tag.into(), self.capacity.into());
    }

    /// Copies in as much of a message as fits and returns how much, unless the CPU may not.
    pub(super) fn copy_in(&self, payload: &[u8]) -> Option<u32> {
        match &self.span {
            Some(span) if !payload.is_empty() => span.fill(payload),
            _ => Some(0),
        }
    }

    fn release(&mut self, cx: &mut Cx<'_, P>) {
        cx.transport.release(self.span.take());
        if let Some(grant) = self.grant.take() {
            cx.shared.release(grant);
        }
    }
}

#[derive_where(Default)]
pub(in crate::protocol::write) struct ReceiveRequest<P: Platform> {
    pub(super) id: RequestId,
    pub(super) started: Started,
    buffers: ArrayVec<Buffer<P>, MAX_GROUP>,
    unfilled: usize,
}

impl<P: Platform> ReceiveRequest<P> {
    /// Becomes request `id`, to which so many `buffers` must be added.
    pub(super) fn start(&mut self, id: RequestId, buffers: usize) {
        (self.id, self.unfilled) = (id, buffers);
        self.buffers.clear();
    }

    pub(super) fn add_buffer(&mut self, tag: i32, span: Option<Span<P>>, grant: Option<Grant>) {
        let capacity = span.as_ref().map_or(0, Span::len);
        self.buffers.push(Buffer {
            tag,
            capacity,
            span,
            grant,
            arrived: 0,
            last_stripe: 0,
            size: 0,
        });
    }

    pub(super) fn buffers(&self) -> &[Buffer<P>] {
        &self.buffers
    }

    /// The sizes of its first buffer and of the others.
    pub(super) fn sizes(&self) -> (u32, impl Iterator<Item = u32>) {
        let (first, others) = self.buffers.split_first().expect("a group is not empty");
        (first.size, others.iter().map(|buffer| buffer.size))
    }

    pub(super) fn is_filled(&self) -> bool {
        self.unfilled == 0
    }

    /// The buffer that an eager message with `tag` would fill.
    pub(super) fn first_free(&self, tag: i32) -> Option<usize> {
        let is_free = |buffer: &Buffer<P>| buffer.tag == tag && buffer.arrived == 0;
        self.buffers.iter().position(is_free)
    }

    /// Keeps buffer `index` for an eager message that the NIC will copy there.
    pub(super) fn reserve(&mut self, slots: &mut Slots, index: usize) {
        self.buffers[index].arrived = RESERVED;
        if let Some(grant) = self.buffers[index].grant.take() {
            slots.release(grant);
        }
    }

    /// Notes a stripe of `len` bytes in buffer `index`, unless it is a repeat. The buffer is filled
    /// once it has the whole set of its stripes.
    #[inline(always)]
    pub(super) fn add_stripe(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: usize,
        immediate: Immediate,
        len: u32,
    ) -> Result {
        let buffer = &mut self.buffers[index];
        let (stripe, last_stripe) = (immediate.stripe, immediate.last_stripe);
        let granted = buffer.grant.as_ref().map_or(0, |it| it.stripes);
        if stripe > last_stripe
            || last_stripe >= granted
            || (buffer.arrived != 0 && last_stripe != buffer.last_stripe)
        {
            return rarely(Err(Error::Protocol(
                "it wrote a piece that it was not granted",
            )));
        }
        if buffer.arrived >> stripe & 1 == 0 {
            buffer.size = buffer.size.saturating_add(len);
            (buffer.arrived, buffer.last_stripe) = (buffer.arrived | 1 << stripe, last_stripe);
        }
        match (buffer.arrived == (2 << last_stripe) - 1, buffer.size) {
            (true, size) => self.fill(cx, index, size),
            (false, _) => Ok(()),
        }
    }

    /// Notes that buffer `index` now holds `size` bytes.
    #[inline(always)]
    pub(super) fn fill(&mut self, cx: &mut Cx<'_, P>, index: usize, size: u32) -> Result {
        let buffer = &mut self.buffers[index];
        debug_assert!(buffer.arrived != Receipt::ALL, "a buffer is filled once");
        if size > buffer.capacity {
            return rarely(Err(Error::Protocol("it sent more than the buffer holds")));
        }
        (buffer.arrived, buffer.size) = (Receipt::ALL, size);
        buffer.release(cx);
        self.unfilled -= 1;
        Ok(())
    }

    /// Notes that buffer `index` was recalled, and gets no message.
    #[cold]
    pub(super) fn return_buffer(&mut self, cx: &mut Cx<'_, P>, index: usize) -> Result {
        self.fill(cx, index, 0)?;
        self.buffers[index].size = Filled::RETURNED;
        Ok(())
    }

    pub(super) fn is_writable(&self) -> bool {
        self.buffers.iter().any(|buffer| buffer.grant.is_some())
    }

    pub(super) fn uses(&self, mr: &MrState<P>) -> bool {
        let mut spans = self.buffers.iter().filter_map(Buffer::span);
        spans.any(|span| span.is_in(mr))
    }

    /// Gives up the buffers, in which nothing can land any more.
    pub(super) fn release(&mut self, cx: &mut Cx<'_, P>) {
        self.buffers.iter_mut().for_each(|it| it.release(cx));
    }
}
