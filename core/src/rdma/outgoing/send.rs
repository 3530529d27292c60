//! One send, from its posting to its last completion.

use super::one_sided::OneSided;
use crate::platform::Platform;
use crate::rail::{MAX_RAILS, Post};
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::{Slice, Span};
use crate::rdma::observer::{Edge, Part, Stub};
use crate::rdma::remote_buffer::Location;
use crate::rdma::wire::{Immediate, Landed, Offer, Receipt, Ticket};
use crate::rdma::{Error, FLUSH_BYTES, RequestId, SMALL_WRITE_BYTES, Step, bits, rarely};
use crate::scheduler::{Choice, Stripe, Transfer};

/// The buffer that a send was matched with.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub(super) receive: u64,
    pub(super) buffer: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Piece {
    pub(super) rail: usize,
    offset: u32,
    len: u32,
    /// The epoch of the landing endpoint that it was last written to.
    pub(super) epoch: u32,
}

/// A send that travels as a message, because it is eager, bundled, empty or tagged, has one piece.
///
/// The sets of pieces below have a bit for each. A piece that is `unplaced`, but neither `unposted`
/// nor `frozen`, is in flight.
pub(in crate::rdma) struct Send<P: Platform> {
    /// Until it is matched, its whole length. Then as much as its buffer takes.
    pub(super) size: u32,
    pub(super) tag: i32,
    pub(super) stub: Stub,
    pub(super) target: Option<Target>,
    pub(super) pieces: [Piece; MAX_RAILS],
    last_piece: u8,
    pub(super) unplaced: u8,
    pub(super) unposted: u8,
    /// These failed, and may yet land. Only a fence makes it safe to write them again.
    pub(super) frozen: u8,
    /// The receiver has said that these arrived: however their writes end, they are placed.
    pub(super) confirmed: u8,
    /// Of a one-sided operation into GPU memory: these must be read back once they have landed.
    pub(super) unflushed: u8,
    /// These have landed, and their next post is that read.
    pub(super) reading_back: u8,
    /// The send before it in its bundle, until that has arrived.
    pub(super) bundled_after: Option<RequestId>,
    /// The user's bytes, kept while any is in flight or may have to be written again.
    source: Option<Span<P>>,
    ticket: Ticket,
    /// Set instead of `source` and `target`.
    one_sided: Option<OneSided<P>>,
    remote: Location,
}

impl<P: Platform> Default for Send<P> {
    fn default() -> Self {
        Self {
            size: 0,
            tag: 0,
            stub: Stub::default(),
            target: None,
            pieces: Default::default(),
            last_piece: 0,
            unplaced: 0,
            unposted: 0,
            frozen: 0,
            confirmed: 0,
            unflushed: 0,
            reading_back: 0,
            bundled_after: None,
            source: None,
            ticket: Ticket::default(),
            one_sided: None,
            remote: Location::default(),
        }
    }
}

impl<P: Platform> Send<P> {
    /// Becomes a send whose eager message is already in flight on `rail`.
    #[inline]
    pub(super) fn start_eager(&mut self, size: u32, tag: i32, rail: usize) {
        (self.pieces[0].rail, self.pieces[0].len) = (rail, 0);
        (self.size, self.tag, self.target) = (size, tag, None);
        self.reset(1);
        self.unposted = 0;
    }

    /// Becomes a send whose bytes are in a bundle for `rail`.
    pub(super) fn start_bundled(
        &mut self,
        size: u32,
        target: Target,
        after: Option<RequestId>,
        rail: usize,
    ) {
        self.start_eager(size, 0, rail);
        (self.target, self.bundled_after) = (Some(target), after);
    }

    /// Becomes a send whose tagged message is already in flight.
    #[inline]
    pub(super) fn start_tagged(&mut self, source: Option<Span<P>>, target: Target, rail: usize) {
        self.start_eager(source.as_ref().map_or(0, Span::len), 0, rail);
        (self.source, self.target) = (source, Some(target));
    }

    /// Becomes a send of as much of `data` as fits into the buffer that `offer` describes.
    #[inline(always)]
    pub(super) fn start_matched(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        data: Slice<'_, P>,
        target: Target,
        offer: &Offer,
    ) {
        let len = data.len().min(offer.capacity.get() as usize) as u32;
        self.cut(
            link,
            io,
            len,
            offer.location.phase.into(),
            offer.pieces.into(),
        );
        self.target = Some(target);
        self.ticket = Ticket {
            slot: offer.slot.get(),
            generation: offer.generation,
        };
        self.remote = offer.location;
        self.source = data.pin(len, &mut io.custody);
    }

    pub(super) fn start_one_sided(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        operation: OneSided<P>,
        (remote, is_remote_host): (Location, bool),
    ) {
        let (destination, is_host) = match &operation {
            OneSided::Read(into) => (into.start() as u32, into.is_host()),
            _ => (remote.phase.into(), is_remote_host),
        };
        self.cut(link, io, operation.len(), destination, MAX_RAILS);
        self.unflushed = if is_host { 0 } else { self.unplaced };
        (self.target, self.one_sided, self.remote) = (None, Some(operation), remote);
    }

    #[inline(always)]
    fn cut(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        len: u32,
        destination: u32,
        pieces_max: usize,
    ) {
        self.size = len;
        if len <= SMALL_WRITE_BYTES {
            return self.leave_whole(link.route.first_home());
        }
        self.stripe(link, io, destination, pieces_max);
    }

    #[inline(always)]
    fn leave_whole(&mut self, rail: usize) {
        self.pieces[0] = Piece {
            rail,
            offset: 0,
            len: self.size,
            epoch: 0,
        };
        self.reset(1);
    }

    #[inline(never)]
    fn stripe(&mut self, link: &Link<P>, io: &mut Io<P>, destination: u32, pieces_max: usize) {
        let transfer = Transfer {
            len: self.size,
            destination,
            rails: link.route.rails(),
            pieces_max,
        };
        let plan = match io.scheduler.choose(transfer, link.route.unwritable()) {
            Choice::Whole(rail) => return self.leave_whole(rail),
            Choice::Striped(plan) => plan,
        };
        for (piece, &Stripe { rail, offset, len }) in self.pieces.iter_mut().zip(&*plan) {
            *piece = Piece {
                rail,
                offset,
                len,
                epoch: 0,
            };
        }
        self.reset(plan.len() as u8);
    }

    #[inline(always)]
    fn reset(&mut self, pieces: u8) {
        let all = (1 << pieces) - 1;
        (self.last_piece, self.unplaced, self.unposted) = (pieces - 1, all, all);
        (
            self.frozen,
            self.confirmed,
            self.unflushed,
            self.reading_back,
        ) = (0, 0, 0, 0);
    }

    /// Returns whether `piece`, which has landed, has yet to be read back.
    pub(super) fn start_readback(&mut self, piece: u8) -> bool {
        let bit = self.unflushed & 1 << piece;
        self.unflushed &= !bit;
        self.reading_back |= bit;
        self.unposted |= bit;
        bit != 0
    }

    /// As [`post`](Self::post), for a send that has just started.
    #[inline(always)]
    pub(super) fn post_new(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<bool, Error> {
        // The usual case, without the loop and the other kinds of send.
        if self.unposted == 1 && self.source.is_some() {
            return self.post_piece(link, io, request, 0);
        }
        self.post(link, io, request)
    }

    /// Posts the pieces that are waiting, and returns whether none is left.
    #[inline(never)]
    pub(super) fn post(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<bool, Error> {
        for index in bits(self.unposted) {
            match self.reading_back >> index & 1 {
                0 => _ = self.post_piece(link, io, request, index % MAX_RAILS)?,
                _ => self.post_readback(link, io, request, index % MAX_RAILS)?,
            }
        }
        Ok(self.unposted == 0)
    }

    /// A completion can be seen before its data is visible to a GPU, but a read through the same
    /// NIC cannot pass that data. If that rail is out of use, the piece is done again on another.
    #[cold]
    fn post_readback(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        index: usize,
    ) -> Result<(), Error> {
        let (
            Piece {
                rail, offset, len, ..
            },
            bit,
        ) = (self.pieces[index], 1 << index);
        if link.route.writable_for(rail) != rail {
            self.reading_back &= !bit;
            self.unflushed |= bit;
            return self.post_piece(link, io, request, index).map(drop);
        }
        let purpose = Purpose {
            piece: index as u8,
            ..Purpose::of(Kind::Readback, link.id, request)
        };
        let operation = self.one_sided.as_ref().expect("only those are read back");
        let (part, remote) = ((offset, len.min(FLUSH_BYTES)), self.remote.at(rail, offset));
        if operation.read_back(link, io, rail, part, remote, purpose)? == Post::Accepted {
            self.pieces[index].epoch = link.route.epoch(rail);
            self.unposted &= !bit;
            io.transmitting |= 1 << rail;
        }
        Ok(())
    }

    /// Returns whether a rail took it.
    #[inline(always)]
    fn post_piece(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        index: usize,
    ) -> Result<bool, Error> {
        let Piece {
            rail, offset, len, ..
        } = self.pieces[index];
        let (piece, rail) = (index as u8, link.route.writable_for(rail) % MAX_RAILS);
        // Closures, so that only the rare branch puts them in memory.
        let remote = || self.remote.at(rail, offset);
        let purpose = || Purpose {
            piece,
            len,
            ..Purpose::of(Kind::Piece, link.id, request)
        };
        let post = if let Some(source) = &self.source {
            let immediate = Immediate {
                ticket: self.ticket,
                piece,
                last_piece: self.last_piece,
            };
            io.lanes[rail].write(
                &link.route,
                (source, offset),
                remote(),
                (self.ticket.slot != Ticket::NO_SLOT).then(|| immediate.to_bits()),
                purpose(),
            )?
        } else if let Some(operation) = &self.one_sided {
            rarely(operation).post(link, io, rail, offset, remote(), purpose())?
        } else {
            rarely(&*self).post_empty(link, io, request)?
        };
        if post == Post::Refused {
            return rarely(Ok(false));
        }
        let posted = &mut self.pieces[index];
        (posted.rail, posted.epoch) = (rail, link.route.epoch(rail));
        self.unposted &= !(1 << index);
        io.transmitting |= 1 << rail;
        if len > SMALL_WRITE_BYTES {
            io.scheduler
                .started(rail, len, || io.observer.time_of(Edge::Start));
        }
        if io.observer.follows_piece_of(self.size) && self.has_pieces() {
            (io.observer).note_part(link, Step::PieceStarted, self.part(piece));
        }
        Ok(true)
    }

    /// A NIC checks the memory even of an empty write, so a notice stands in for it.
    #[inline(never)]
    fn post_empty(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<Post, Error> {
        let target = self.target.expect("an eager send is born in flight");
        let landed = Landed {
            number: target.receive.into(),
            buffer: target.buffer as u8,
            size: 0.into(),
        };
        io.send(
            &link.route,
            link.to(),
            &landed,
            |_| {},
            Purpose::carrying(link.id, request, 0),
        )
    }

    /// Applies the receiver's word on the pieces written before its latest fences.
    pub(super) fn review(&mut self, link: &Link<P>, receipt: &Receipt) {
        if let (Some(target), Some(_)) = (self.target, &self.source) {
            self.confirmed |= receipt.arrived(target.receive, target.buffer);
        }
        self.unplaced &= !(self.confirmed & (self.frozen | self.unposted));
        self.frozen &= self.unplaced;
        self.unposted &= self.unplaced;
        for index in bits(self.frozen) {
            let Piece { rail, epoch, .. } = self.pieces[index];
            if epoch != link.route.epoch(rail) {
                self.frozen &= !(1 << index);
                self.unposted |= 1 << index;
            }
        }
    }

    /// Whether it travels as writes or reads, rather than as a message.
    #[inline]
    pub(super) fn has_pieces(&self) -> bool {
        self.pieces[0].len > 0
    }

    #[inline]
    pub(super) fn part(&self, piece: u8) -> Part {
        let Piece { rail, len, .. } = self.pieces[usize::from(piece) % MAX_RAILS];
        Part {
            number: self.stub.number,
            bytes: len,
            piece,
            rail,
        }
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.unplaced == 0 && (self.target.is_some() || self.is_one_sided())
    }

    #[inline]
    pub(super) fn is_one_sided(&self) -> bool {
        self.one_sided.is_some()
    }

    /// Whether its receiver closed with it complete.
    pub(super) fn was_received(&self, link: &Link<P>) -> bool {
        self.target
            .zip(link.peer_finished)
            .is_some_and(|(target, receives)| target.receive < receives)
    }

    pub(super) fn span(&self) -> Option<&Span<P>> {
        self.source
            .as_ref()
            .or_else(|| self.one_sided.as_ref()?.span())
    }

    /// Lets go of its bytes, and returns the receive buffer that they were written to, if any.
    #[inline(always)]
    pub(super) fn release(&mut self, io: &mut Io<P>) -> Option<Target> {
        if self.source.is_some() {
            Span::release(self.source.take(), &mut io.custody);
            return self.target;
        }
        if let Some(operation) = self.one_sided.take() {
            rarely(operation).release(io);
        }
        None
    }
}
