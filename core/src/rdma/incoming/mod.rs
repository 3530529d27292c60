//! The receiving end of a connection: advertises receives, and learns that they are filled.

mod advertising;
mod early;
mod flush;
mod recall;
mod receive;
mod routing;
mod tagged;
mod waiting;

use alloc::vec::Vec;
use core::slice;

use arrayvec::ArrayVec;

use self::early::Held;
use self::flush::Flushes;
pub(super) use self::flush::{Flush, FlushQueue};
pub(super) use self::receive::Receive;
pub(super) use self::routing::Acceptance;
use self::routing::FenceRun;
use self::tagged::Deferral;
use super::io::Io;
use super::link::Link;
use super::memory::{Slice, Span};
use super::observer::Part;
use super::packet::Packet;
use super::pinned::Pinned;
use super::remote_buffer::{Location, RemoteBuffer};
use super::slots::Place;
use super::wire::{Immediate, Landed};
use super::{
    EAGER_WINDOW, Error, MAX_GROUP, MAX_RECEIVES, Protocol, RequestId, SMALL_WRITE_BYTES, Sizes,
    Step, heap, rarely,
};
use crate::freelist::Entry;
use crate::msgbuff::{MsgBuff, Seq};
use crate::platform::Platform;
use crate::sync::FallibleArc;

pub(super) struct Incoming<P: Platform> {
    /// The open receives, by number. One leaves when it is both filled and advertised: a sender
    /// needs the advertisement even of a receive that its eager message filled.
    receives: [Option<Entry<Receive<P>, ()>>; MAX_RECEIVES],
    /// `oldest <= advertised <= posted <= oldest + MAX_RECEIVES`.
    oldest: u64,
    advertised: u64,
    posted: u64,
    /// Receives before this one have been recalled.
    recalled: u64,
    owes_recall: bool,
    /// Whether the last advertisement was of several receives. Then the next waits for others too.
    is_streaming: bool,
    /// Eager messages that overtook an earlier one.
    early: MsgBuff<Packet<P>, ()>,
    /// How many eager messages have been taken from there, in order.
    eager_taken: u64,
    /// Those of them that have not left for their buffer.
    held: ArrayVec<Held<P>, EAGER_WINDOW>,
    /// Under SENDRECV, the credit that the sender was last given.
    credited: u64,
    /// Set while the only open receive has not been posted.
    deferral: Option<Deferral>,
    /// The engine's count of fences when the sender was last told where to write.
    routed_at: Option<u32>,
    /// Whether the sender is waiting to be told again.
    asked_for_route: bool,
    fence_run: FenceRun,
    flushes: Flushes<P>,
    /// A hold on each registration that a buffer has been exported from.
    exports: Vec<Span<P>>,
    acceptance: Acceptance,
}

impl<P: Platform> Incoming<P> {
    pub(super) fn new(
        flushes: FallibleArc<FlushQueue<P>>,
        acceptance: Acceptance,
    ) -> Result<heap::Box<Self>, Error> {
        heap::boxed(Self {
            receives: [const { None }; MAX_RECEIVES],
            oldest: 0,
            advertised: 0,
            posted: 0,
            recalled: 0,
            owes_recall: false,
            is_streaming: false,
            early: MsgBuff::try_new(EAGER_WINDOW, Seq(0)).map_err(|_| Error::OutOfMemory)?,
            eager_taken: 0,
            held: ArrayVec::new(),
            credited: 0,
            deferral: None,
            routed_at: None,
            asked_for_route: true,
            fence_run: FenceRun::default(),
            flushes: Flushes::new(flushes),
            exports: Vec::new(),
            acceptance,
        })
    }

    /// Starts a receive as `request`, or returns false if it must be offered again later.
    ///
    /// If it is `one_of_many`, its advertisement waits for the next visit, to go with the others.
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        group: &[(Slice<'_, P>, i32)],
        one_of_many: bool,
    ) -> Result<bool, Error> {
        match group {
            [one] => self.receive_one(link, io, request, one, one_of_many),
            _ => self.start(link, io, request, group, false),
        }
    }

    /// Apart, so that it is compiled without loops.
    #[inline(never)]
    fn receive_one(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        buffer: &(Slice<'_, P>, i32),
        one_of_many: bool,
    ) -> Result<bool, Error> {
        self.start(link, io, request, slice::from_ref(buffer), one_of_many)
    }

    #[inline(always)]
    fn start(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        group: &[(Slice<'_, P>, i32)],
        one_of_many: bool,
    ) -> Result<bool, Error> {
        if self.posted - self.oldest == MAX_RECEIVES as u64
            || !(io.slots.has_room_to_run_ahead(group.len()) || self.is_idle())
        {
            return rarely(Ok(false));
        }
        let Some(mut receive) = io.receives.take() else {
            return rarely(Ok(false));
        };
        let number = self.posted;
        receive.start(
            request,
            group,
            io,
            #[inline(always)]
            |io, index, len| {
                let wide = len > SMALL_WRITE_BYTES;
                let is_striped = wide && len >= io.bounds.stripe_bytes_min;
                let pieces = if is_striped { link.route.rails() } else { 1 };
                Some((io.slots).grant(place(link, number, index), pieces as u8, wide))
            },
        );
        self.open(link, io, receive);
        if !self.held.is_empty() {
            self.deliver_held(link, io)?;
        }
        if one_of_many || self.is_streaming || !self.advertise_newest(link, io)? {
            link.needs_visit = true;
        }
        Ok(true)
    }

    /// Keeps a receive that has started, and returns its number.
    #[inline(always)]
    fn open(&mut self, link: &Link<P>, io: &mut Io<P>, mut receive: Entry<Receive<P>, ()>) -> u64 {
        let (number, room) = (self.posted, receive.buffers[0].capacity);
        receive.stub = io.observer.receive_started(link, number, room);
        self.receives[ring(number)] = Some(receive);
        self.posted += 1;
        number
    }

    /// The number below which the sender may send without an advertisement.
    #[inline(always)]
    fn credit(&self, io: &Io<P>) -> u64 {
        match io.bounds.protocol {
            Protocol::Rdma => self.eager_credit(io),
            Protocol::SendRecv => {
                self.posted - u64::from(self.deferral.is_some()) + io.bounds.unexpected
            }
        }
    }

    /// A piece has landed in the buffer at `place`.
    #[inline(always)]
    pub(super) fn on_piece(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        place: Place,
        immediate: Immediate,
        len: u32,
    ) -> Result<(), Error> {
        let index = usize::from(place.buffer);
        let receive = self.receives[usize::from(place.receive)]
            .as_mut()
            .expect("a granted slot has its receive");
        if io.observer.follows_piece_of(len) {
            let part = Part {
                number: receive.stub.number,
                bytes: len,
                piece: immediate.piece,
                rail: 0,
            };
            rarely(&mut io.observer).note_part(link, Step::PieceLanded, part);
        }
        if let Some(size) = receive.buffers[index].add_piece(immediate, len)? {
            receive.fill(io, index, size)?;
            self.finish_if_filled(link, io, self.number_at(place));
        }
        Ok(())
    }

    /// An operation of ours has put `size` bytes into the buffer at `place`.
    #[inline(always)]
    pub(super) fn on_filled(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        place: Place,
        size: u32,
    ) -> Result<(), Error> {
        self.fill(io, place, size)?;
        self.finish_if_filled(link, io, self.number_at(place));
        Ok(())
    }

    /// Lets go of the buffer at `place`, unless it has been abandoned, without telling its owner.
    #[inline(always)]
    pub(super) fn fill(&mut self, io: &mut Io<P>, place: Place, size: u32) -> Result<(), Error> {
        match &mut self.receives[usize::from(place.receive)] {
            Some(receive) => receive.fill(io, place.buffer.into(), size),
            None => Ok(()),
        }
    }

    #[inline(always)]
    fn number_at(&self, place: Place) -> u64 {
        self.oldest + ring(u64::from(place.receive).wrapping_sub(self.oldest)) as u64
    }

    /// The sender says that a buffer is filled, or that `payload` fills it.
    #[inline(always)]
    pub(super) fn on_landed(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        landed: Landed,
        payload: &[u8],
    ) -> Result<(), Error> {
        let (number, index) = (landed.number.get(), usize::from(landed.buffer));
        if io.bounds.protocol != Protocol::Rdma {
            return Err(Error::Protocol("it reported a write under SENDRECV"));
        }
        if number >= self.advertised {
            return Err(Error::Protocol(
                "it filled a receive that was never advertised",
            ));
        }
        // Notices may repeat, so one for a filled buffer is no fault.
        let Some(receive) = self.receives[ring(number)]
            .as_mut()
            .filter(|_| number >= self.oldest)
        else {
            return Ok(());
        };
        let buffer = receive
            .buffers
            .get(index)
            .ok_or(Error::Protocol("it filled a buffer that does not exist"))?;
        if buffer.is_taken() {
            return Ok(());
        }
        if landed.size == Sizes::RETURNED && number < self.recalled {
            rarely(&mut *receive).fill(io, index, 0)?;
            receive.buffers[index].size = Sizes::RETURNED;
        } else {
            (buffer.copy_in(payload))
                .ok_or(Error::Protocol("it bundled a send to device memory"))?;
            receive.fill(io, index, landed.size.get())?;
        }
        self.finish_if_filled(link, io, number);
        Ok(())
    }

    pub(super) fn on_flush_read(&mut self, link: &Link<P>, request: RequestId) {
        self.flushes.on_read(link, request);
    }

    /// One of a flush's reads will never succeed.
    pub(super) fn on_flush_lost(&mut self, link: &mut Link<P>, io: &Io<P>, request: RequestId) {
        self.flushes.excuse(io, request);
        link.needs_visit = true;
    }

    /// Whether something is waiting for a rail to take an operation to ourselves.
    pub(super) fn awaits_loopback(&self) -> bool {
        self.flushes.is_pending() || !self.held.is_empty()
    }

    #[inline(always)]
    fn finish_if_filled(&mut self, link: &Link<P>, io: &mut Io<P>, number: u64) {
        let advertised = number < self.advertised;
        let Some(receive) =
            self.receives[ring(number)].take_if(|receive| advertised && receive.unfilled == 0)
        else {
            return;
        };
        let mut sizes = receive.buffers.iter().map(|buffer| buffer.size);
        let first = sizes.next().unwrap_or(0);
        (io.observer).receive_done(link, receive.stub, first & !Sizes::RETURNED);
        (link.board).finish(receive.request.index() * MAX_GROUP, first, sizes);
        io.receives.put(receive);
        while self.oldest < self.posted && self.receives[ring(self.oldest)].is_none() {
            self.oldest += 1;
        }
    }

    /// Posts what is owed to the peer, and returns whether nothing is left.
    pub(super) fn pump(&mut self, link: &mut Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        self.take_back_recalled(link, io)?;
        if link
            .peer_finished
            .is_some_and(|receives| self.oldest >= receives)
            && !self.is_idle()
        {
            // No message will come for them, so this spares the engine an abort.
            io.lanes[link.route.home()].cancel_fills(link.id);
            return Err(Error::PeerClosed);
        }
        // The recall goes first, so that no send is cut by an advertisement that was held back.
        let advertised = self.send_recall(link, io)?
            && self.advertise(link, io)?
            && self.post_deferred(link, io)?
            && self.extend_credit(link, io)?;
        Ok(advertised & self.post_copies(link, io)? & self.flushes.pump(link, io)?)
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.oldest == self.posted
    }

    /// Describes `buffer` for the sender, and keeps its registration until the connection is over.
    pub(super) fn export(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        buffer: Slice<'_, P>,
    ) -> RemoteBuffer {
        let mut location = (Location::default(), true);
        if let Some(span) = buffer.pin(1, &mut io.custody) {
            location = (Location::of(span.regions(), span.start()), span.is_host());
            io.exporters += usize::from(self.exports.is_empty());
            if (self.exports.iter()).any(|kept| kept.shares_registration(&span)) {
                Span::release(Some(span), &mut io.custody);
            } else {
                self.exports.push(span);
            }
            link.needs_visit = true;
        }
        RemoteBuffer::new(location, buffer.len(), io.fences, self.acceptance.secret)
    }

    pub(super) fn receives_finished(&self) -> u64 {
        self.oldest
    }

    pub(super) fn uses(&mut self, link: &mut Link<P>, pinned: &Pinned<P>) -> bool {
        let flushing = self.flushes.uses(pinned);
        // Looking took any queued flushes from their owner, who would have started them.
        link.needs_visit |= self.flushes.is_pending();
        flushing
            || self.exports.iter().any(|span| span.is_in(pinned))
            || self
                .receives
                .iter()
                .flatten()
                .any(|receive| receive.uses(pinned))
    }

    /// Whether the peer has been invited to write anywhere.
    pub(super) fn is_writable(&self, link: &Link<P>, io: &Io<P>) -> bool {
        if io.bounds.protocol == Protocol::SendRecv {
            return self.deferral.is_none()
                && (self.receives.iter().flatten()).any(|receive| receive.unfilled > 0);
        }
        // A sender that closes in good order has nothing in flight.
        let sender_is_done = link
            .peer_finished
            .is_some_and(|receives| receives != Link::<P>::UNKNOWN);
        let mut open = (self.oldest..self.advertised).flat_map(|it| &self.receives[ring(it)]);
        !sender_is_done && (!self.exports.is_empty() || open.any(|receive| receive.is_writable()))
    }

    /// Drops all work but the receives and exports, which keep the user's memory until [`Self::abandon`].
    pub(super) fn discard(&mut self, io: &mut Io<P>) {
        self.flushes.discard();
        self.held
            .drain(..)
            .for_each(|held| io.packets.put(held.packet));
        io.recycle_window(&mut self.early);
    }

    /// Drops the receives and exports. They must not be [writable](Self::is_writable), or have been fenced.
    pub(super) fn abandon(&mut self, io: &mut Io<P>) {
        for mut receive in self.receives.iter_mut().filter_map(Option::take) {
            receive.release(io);
            io.receives.put(receive);
        }
        (self.oldest, self.advertised, self.deferral) = (self.posted, self.posted, None);
        io.exporters -= usize::from(!self.exports.is_empty());
        for span in self.exports.drain(..) {
            Span::release(Some(span), &mut io.custody);
        }
    }
}

#[inline]
fn ring(number: u64) -> usize {
    number as usize % MAX_RECEIVES
}

#[inline]
fn place<P: Platform>(link: &Link<P>, number: u64, buffer: usize) -> Place {
    Place {
        connection: link.id.index(),
        receive: ring(number) as u8,
        buffer: buffer as u8,
    }
}
