//! One send, from its posting to its last completion.

use arrayvec::ArrayVec;

use crate::platform::Platform;
use crate::rail::{MAX_RAILS, Post, Remote};
use crate::rdma::io::Io;
use crate::rdma::lane::Purpose;
use crate::rdma::link::Link;
use crate::rdma::memory::Span;
use crate::rdma::wire::{Immediate, Landed, Offer, Receipt, Ticket};
use crate::rdma::{Error, RequestId, SMALL_WRITE_BYTES};
use crate::scheduler::{Plan, Stripe, Transfer};

/// The buffer that a send was matched with.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub(super) receive: u64,
    pub(super) buffer: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Unposted,
    InFlight,
    /// In flight, but the receiver has said that it arrived: however it ends, it is placed.
    Confirmed,
    /// It failed, and may yet land. Only a fence makes it safe to write again.
    Frozen,
    Placed,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Piece {
    pub(super) stripe: Stripe,
    pub(super) state: State,
    /// The epoch of the landing endpoint that it was last written to.
    pub(super) epoch: u32,
}

/// What a send that is written needs in order to write, or to write again.
struct Writes<P: Platform> {
    source: Span<P>,
    address: u64,
    keys: [u64; MAX_RAILS],
    ticket: Ticket,
}

pub(in crate::rdma) struct Send<P: Platform> {
    /// Until it is matched, its whole length. Then as much as its buffer takes.
    pub(super) size: u32,
    pub(super) tag: i32,
    pub(super) target: Option<Target>,
    /// A send that travels as a message, because it is eager or empty, has one piece.
    pub(super) pieces: ArrayVec<Piece, MAX_RAILS>,
    writes: Option<Writes<P>>,
}

impl<P: Platform> Default for Send<P> {
    fn default() -> Self {
        Self {
            size: 0,
            tag: 0,
            target: None,
            pieces: ArrayVec::new(),
            writes: None,
        }
    }
}

impl<P: Platform> Send<P> {
    /// Becomes a send whose eager message is already in flight.
    #[inline]
    pub(super) fn start_eager(&mut self, link: &Link<P>, size: u32, tag: i32) {
        (self.size, self.tag, self.target) = (size, tag, None);
        self.cut(&Plan::whole(link.route.home(), size), State::InFlight);
    }

    /// Becomes a send of `source`, which fits, into the buffer that `offer` describes.
    #[inline]
    pub(super) fn start_matched(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        source: Option<Span<P>>,
        target: Target,
        offer: &Offer,
    ) {
        (self.size, self.target) = (source.as_ref().map_or(0, Span::len), Some(target));
        let plan = if self.size <= SMALL_WRITE_BYTES {
            Plan::whole(link.route.home(), self.size)
        } else {
            io.scheduler.plan(Transfer {
                len: self.size,
                destination: offer.phase.into(),
                rails: link.route.rails(),
                pieces_max: offer.pieces.into(),
            })
        };
        self.cut(&plan, State::Unposted);
        self.writes = source.map(|source| Writes {
            source,
            address: offer.address.get(),
            keys: offer.keys.map(Into::into),
            ticket: Ticket {
                slot: offer.slot.get(),
                generation: offer.generation,
            },
        });
    }

    #[inline]
    fn cut(&mut self, plan: &Plan, state: State) {
        self.pieces.clear();
        self.pieces.extend(plan.iter().map(|&stripe| Piece {
            stripe,
            state,
            epoch: 0,
        }));
    }

    /// Posts the pieces that are waiting, and returns whether none is left.
    #[inline]
    pub(super) fn post(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
    ) -> Result<bool, Error> {
        let mut all_posted = true;
        for index in 0..self.pieces.len() {
            if self.pieces[index].state != State::Unposted {
                continue;
            }
            if self.post_piece(link, io, request, index)? == Post::Accepted {
                let piece = &mut self.pieces[index];
                (piece.state, piece.epoch) = (State::InFlight, link.route.epoch(piece.stripe.rail));
            } else {
                all_posted = false;
            }
        }
        Ok(all_posted)
    }

    #[inline]
    fn post_piece(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        index: usize,
    ) -> Result<Post, Error> {
        let Some(writes) = &self.writes else {
            // A NIC checks the memory even of an empty write, so a notice stands in for it.
            let target = self.target.expect("an eager send is born in flight");
            let landed = Landed {
                number: target.receive.into(),
                buffer: target.buffer as u8,
                size: 0.into(),
            };
            return io.send(
                &link.route,
                link.to(),
                &landed,
                |_| {},
                Purpose::Carry(link.id, request),
            );
        };
        let Stripe { rail, offset, len } = self.pieces[index].stripe;
        let (piece, last_piece) = (index as u8, self.pieces.len() as u8 - 1);
        let post = io.lanes[rail].write(
            &link.route,
            writes.source.part(offset, len),
            Remote {
                address: writes.address.wrapping_add(offset.into()),
                key: writes.keys[rail],
            },
            Immediate {
                ticket: writes.ticket,
                piece,
                last_piece,
            }
            .to_bits(),
            Purpose::Piece {
                connection: link.id,
                request,
                piece,
                len,
            },
        )?;
        if post == Post::Accepted && len > SMALL_WRITE_BYTES {
            io.scheduler.started(rail, len, || io.platform.now());
        }
        Ok(post)
    }

    /// Applies the receiver's word on the pieces written before its latest fences.
    pub(super) fn review(&mut self, link: &Link<P>, receipt: &Receipt) {
        let (Some(target), Some(_)) = (self.target, &self.writes) else {
            return;
        };
        let arrived = receipt.arrived(target.receive, target.buffer);
        for (index, piece) in self.pieces.iter_mut().enumerate() {
            let fenced = piece.epoch != link.route.epoch(piece.stripe.rail);
            piece.state = match (piece.state, arrived >> index & 1 == 1) {
                (State::InFlight, true) => State::Confirmed,
                (State::Frozen | State::Unposted, true) => State::Placed,
                (State::Frozen, false) if fenced => State::Unposted,
                (state, _) => state,
            };
        }
    }

    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.target.is_some() && self.pieces.iter().all(|piece| piece.state == State::Placed)
    }

    pub(super) fn has(&self, state: State) -> bool {
        self.pieces.iter().any(|piece| piece.state == state)
    }

    pub(super) fn source(&self) -> Option<&Span<P>> {
        self.writes.as_ref().map(|writes| &writes.source)
    }

    /// Lets go of the user's memory, and returns whether it held any.
    #[inline]
    pub(super) fn unpin(&mut self) -> bool {
        self.writes.take().is_some()
    }
}
