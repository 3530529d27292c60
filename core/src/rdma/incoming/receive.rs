//! One receive, from its posting until all its buffers are filled.

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::memory::{Slice, Span};
use crate::rdma::observer::Stub;
use crate::rdma::pinned::Pinned;
use crate::rdma::remote_buffer::Location;
use crate::rdma::slots::{Grant, Slots};
use crate::rdma::wire::{Encoder, Immediate, Offer, Receipt, Ticket};
use crate::rdma::{Error, MAX_GROUP, RequestId, StallReason, rarely};

/// In place of a buffer's pieces: an eager message is on its way into it.
const RESERVED: u8 = 0x80;

pub(super) struct Buffer<P: Platform> {
    pub(super) tag: i32,
    pub(super) capacity: u32,
    /// Both are given up once the buffer is filled. An empty buffer never has either.
    pub(super) span: Option<Span<P>>,
    pub(super) grant: Option<Grant>,
    /// The set of pieces that have arrived, or [`RESERVED`], or [`Receipt::ALL`] once it is filled.
    pub(super) arrived: u8,
    last_piece: u8,
    pub(super) size: u32,
}

impl<P: Platform> Buffer<P> {
    #[inline(always)]
    fn new(tag: i32, span: Option<Span<P>>, grant: Option<Grant>) -> Self {
        let capacity = span.as_ref().map_or(0, Span::len);
        Self {
            tag,
            capacity,
            span,
            grant,
            arrived: 0,
            last_piece: 0,
            size: 0,
        }
    }

    /// Whether it is filled or reserved, so that the peer has no more say in it.
    #[inline]
    pub(super) fn is_taken(&self) -> bool {
        self.arrived >= RESERVED
    }

    /// Why it is not filled, though it has been advertised.
    pub(super) fn holdup(&self) -> StallReason {
        match self.arrived {
            0 => StallReason::NotSent,
            RESERVED => StallReason::OwnNic,
            arrived => StallReason::Incomplete {
                piece: arrived.trailing_ones() as u8,
                pieces: self.last_piece + 1,
            },
        }
    }

    pub(super) fn reserve(&mut self, slots: &mut Slots) {
        self.arrived = RESERVED;
        if let Some(grant) = self.grant.take() {
            slots.release(grant);
        }
    }

    #[inline(always)]
    fn describe(&self, offer: &mut Offer) {
        if let (Some(span), Some(grant)) = (&self.span, &self.grant) {
            offer.location = Location::of(span.regions(), span.start());
            let Ticket { slot, generation } = grant.ticket();
            (offer.slot, offer.generation) = (slot.into(), generation);
            (offer.pieces, offer.in_host_memory) = (grant.pieces(), span.is_host().into());
        } else {
            rarely(&mut *offer).zero();
        }
        (offer.tag, offer.capacity) = (self.tag.into(), self.capacity.into());
    }

    /// Notes a piece of `len` bytes, unless it is a repeat. Returns the size once all are here.
    #[inline(always)]
    pub(super) fn add_piece(
        &mut self,
        immediate: Immediate,
        len: u32,
    ) -> Result<Option<u32>, Error> {
        let Immediate {
            piece, last_piece, ..
        } = immediate;
        let granted = self.grant.as_ref().map_or(0, Grant::pieces);
        if piece > last_piece
            || last_piece >= granted
            || (self.arrived != 0 && last_piece != self.last_piece)
        {
            return rarely(Err(Error::Protocol(
                "it wrote a piece that it was not granted",
            )));
        }
        if self.arrived >> piece & 1 == 0 {
            self.size = self.size.saturating_add(len);
            (self.arrived, self.last_piece) = (self.arrived | 1 << piece, last_piece);
        }
        Ok((self.arrived == (2 << last_piece) - 1).then_some(self.size))
    }

    /// Copies in as much of a message as fits and returns how much, unless the CPU may not.
    #[inline]
    pub(super) fn copy_in(&self, payload: &[u8]) -> Option<u32> {
        match &self.span {
            Some(span) if !payload.is_empty() => span.fill(payload),
            _ => Some(0),
        }
    }

    #[inline(always)]
    fn release(&mut self, io: &mut Io<P>) {
        Span::release(self.span.take(), &mut io.custody);
        if let Some(grant) = self.grant.take() {
            io.slots.release(grant);
        }
    }
}

pub(in crate::rdma) struct Receive<P: Platform> {
    pub(super) request: RequestId,
    pub(super) stub: Stub,
    pub(super) buffers: ArrayVec<Buffer<P>, MAX_GROUP>,
    pub(super) unfilled: usize,
}

impl<P: Platform> Default for Receive<P> {
    fn default() -> Self {
        Self {
            request: RequestId(0),
            stub: Stub::default(),
            buffers: ArrayVec::new(),
            unfilled: 0,
        }
    }
}

impl<P: Platform> Receive<P> {
    /// Becomes `request`, a receive of one message into each buffer of `group`. `grant` is given the
    /// index and the length of each that is not empty.
    #[inline(always)]
    pub(super) fn start(
        &mut self,
        request: RequestId,
        group: &[(Slice<'_, P>, i32)],
        io: &mut Io<P>,
        mut grant: impl FnMut(&mut Io<P>, usize, u32) -> Option<Grant>,
    ) {
        (self.request, self.unfilled) = (request, group.len());
        self.buffers.clear();
        for (index, (slice, tag)) in group.iter().enumerate() {
            let span = slice.pin(io.bounds.message_bytes_max, &mut io.custody);
            let grant = span.as_ref().and_then(|span| grant(io, index, span.len()));
            self.buffers.push(Buffer::new(*tag, span, grant));
        }
    }

    /// Adds an offer for each buffer.
    #[inline(always)]
    pub(super) fn describe(&self, encoder: &mut Encoder<'_>) {
        for buffer in &self.buffers {
            buffer.describe(encoder.push());
        }
    }

    /// The buffer that an eager message with `tag` would fill.
    #[inline]
    pub(super) fn first_free(&self, tag: i32) -> Option<usize> {
        self.buffers
            .iter()
            .position(|buffer| buffer.tag == tag && buffer.arrived == 0)
    }

    /// Notes that a buffer which was not yet filled now holds `size` bytes.
    #[inline(always)]
    pub(super) fn fill(&mut self, io: &mut Io<P>, index: usize, size: u32) -> Result<(), Error> {
        let buffer = &mut self.buffers[index];
        if size > buffer.capacity {
            return rarely(Err(Error::Protocol("it sent more than the buffer holds")));
        }
        (buffer.arrived, buffer.size) = (Receipt::ALL, size);
        buffer.release(io);
        self.unfilled -= 1;
        Ok(())
    }

    pub(super) fn is_writable(&self) -> bool {
        self.buffers.iter().any(|buffer| buffer.grant.is_some())
    }

    pub(super) fn uses(&self, pinned: &Pinned<P>) -> bool {
        self.buffers
            .iter()
            .filter_map(|buffer| buffer.span.as_ref())
            .any(|span| span.is_in(pinned))
    }

    /// Gives up the buffers, on which nothing can land any more.
    pub(super) fn release(&mut self, io: &mut Io<P>) {
        self.buffers
            .iter_mut()
            .for_each(|buffer| buffer.release(io));
    }
}
