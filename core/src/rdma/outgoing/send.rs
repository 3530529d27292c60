//! One send, from its posting to its last completion.

use zerocopy::little_endian::U64;

use crate::platform::Platform;
use crate::rail::{MAX_RAILS, Post, Remote};
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::Span;
use crate::rdma::wire::{Immediate, Landed, Offer, Receipt, Ticket};
use crate::rdma::{Error, RequestId, SMALL_WRITE_BYTES, bits};
use crate::scheduler::{Stripe, Transfer};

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

/// What a send that is written needs in order to write, or to write again.
struct Writes<P: Platform> {
    source: Span<P>,
    address: u64,
    keys: [U64; MAX_RAILS],
    ticket: Ticket,
}

/// A send that travels as a message, because it is eager or empty, has one piece.
///
/// The sets of pieces below have a bit for each. A piece that is `unplaced`, but neither `unposted`
/// nor `frozen`, is in flight.
pub(in crate::rdma) struct Send<P: Platform> {
    /// Until it is matched, its whole length. Then as much as its buffer takes.
    pub(super) size: u32,
    pub(super) tag: i32,
    pub(super) target: Option<Target>,
    pub(super) pieces: [Piece; MAX_RAILS],
    last_piece: u8,
    pub(super) unplaced: u8,
    pub(super) unposted: u8,
    /// These failed, and may yet land. Only a fence makes it safe to write them again.
    pub(super) frozen: u8,
    /// The receiver has said that these arrived: however their writes end, they are placed.
    pub(super) confirmed: u8,
    writes: Option<Writes<P>>,
}

impl<P: Platform> Default for Send<P> {
    fn default() -> Self {
        Self {
            size: 0,
            tag: 0,
            target: None,
            pieces: Default::default(),
            last_piece: 0,
            unplaced: 0,
            unposted: 0,
            frozen: 0,
            confirmed: 0,
            writes: None,
        }
    }
}

impl<P: Platform> Send<P> {
    /// Becomes a send whose eager message is already in flight.
    #[inline]
    pub(super) fn start_eager(&mut self, size: u32, tag: i32) {
        (self.size, self.tag, self.target) = (size, tag, None);
        self.reset(1);
        self.unposted = 0;
    }

    /// Becomes a send of `source`, which fits, into the buffer that `offer` describes.
    #[inline(always)]
    pub(super) fn start_matched(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        source: Option<Span<P>>,
        target: Target,
        offer: &Offer,
    ) {
        let len = source.as_ref().map_or(0, Span::len);
        (self.size, self.target) = (len, Some(target));
        if len <= SMALL_WRITE_BYTES {
            self.pieces[0] = Piece {
                rail: link.route.home(),
                offset: 0,
                len,
                epoch: 0,
            };
            self.reset(1);
        } else {
            let (destination, rails, pieces_max) =
                (offer.phase.into(), link.route.rails(), offer.pieces.into());
            let plan = io.scheduler.plan(Transfer {
                len,
                destination,
                rails,
                pieces_max,
            });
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
        if let Some(source) = source {
            let ticket = Ticket {
                slot: offer.slot.get(),
                generation: offer.generation,
            };
            self.writes = Some(Writes {
                source,
                address: offer.address.get(),
                keys: offer.keys,
                ticket,
            });
        }
    }

    #[inline(always)]
    fn reset(&mut self, pieces: u8) {
        let all = (1 << pieces) - 1;
        (self.last_piece, self.unplaced, self.unposted) = (pieces - 1, all, all);
        (self.frozen, self.confirmed) = (0, 0);
    }

    /// Posts the pieces that are waiting, and returns whether none is left.
    #[inline(never)]
    pub(super) fn post(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<bool, Error> {
        let Some(writes) = &self.writes else {
            return self.post_empty(link, io, request);
        };
        for index in bits(self.unposted) {
            let Piece {
                rail,
                offset,
                len,
                epoch,
            } = &mut self.pieces[index];
            let (rail, offset, len, piece) = (*rail, *offset, *len, index as u8);
            let post = io.lanes[rail].write(
                &link.route,
                writes.source.part(offset, len),
                Remote {
                    address: writes.address.wrapping_add(offset.into()),
                    key: writes.keys[rail].get(),
                },
                Immediate {
                    ticket: writes.ticket,
                    piece,
                    last_piece: self.last_piece,
                }
                .to_bits(),
                Purpose {
                    piece,
                    len,
                    ..Purpose::of(Kind::Piece, link.id, request)
                },
            )?;
            if post == Post::Accepted {
                *epoch = link.route.epoch(rail);
                self.unposted &= !(1 << index);
                io.transmitting |= 1 << rail;
                if len > SMALL_WRITE_BYTES {
                    io.scheduler.started(rail, len, || io.platform.now());
                }
            }
        }
        Ok(self.unposted == 0)
    }

    /// A NIC checks the memory even of an empty write, so a notice stands in for it.
    #[inline(never)]
    fn post_empty(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<bool, Error> {
        if let Some(target) = self.target.filter(|_| self.unposted != 0) {
            let landed = Landed {
                number: target.receive.into(),
                buffer: target.buffer as u8,
                size: 0.into(),
            };
            let purpose = Purpose::of(Kind::Carry, link.id, request);
            if io.send(&link.route, link.to(), &landed, |_| {}, purpose)? == Post::Accepted {
                self.unposted = 0;
            }
        }
        Ok(self.unposted == 0)
    }

    /// Applies the receiver's word on the pieces written before its latest fences.
    pub(super) fn review(&mut self, link: &Link<P>, receipt: &Receipt) {
        let (Some(target), Some(_)) = (self.target, &self.writes) else {
            return;
        };
        self.confirmed |= receipt.arrived(target.receive, target.buffer);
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

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.unplaced == 0 && self.target.is_some()
    }

    /// Whether its receiver closed with it complete.
    pub(super) fn was_received(&self, link: &Link<P>) -> bool {
        self.target
            .zip(link.peer_finished)
            .is_some_and(|(target, receives)| target.receive < receives)
    }

    pub(super) fn source(&self) -> Option<&Span<P>> {
        self.writes.as_ref().map(|writes| &writes.source)
    }

    /// Lets go of the user's memory, and returns whether it held any.
    #[inline]
    pub(super) fn unpin(&mut self) -> bool {
        let held = self.writes.is_some();
        self.writes = None;
        held
    }
}
