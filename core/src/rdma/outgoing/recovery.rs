//! How a sender gets over a fence.
//!
//! A receiver replaces its landing endpoints when it aborts a connection, and one of them when a
//! sender's write there has failed, under the writes of all others. Failed pieces freeze until the
//! receiver says what arrived, and where the rest should go. No piece is written twice without that
//! word, since the first may still land.

use super::Outgoing;
use super::send::Piece;
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::route::Route;
use crate::rdma::wire::{ConnectionId, Fence, Landed, Receipt, Routing};
use crate::rdma::{Error, MAX_SENDS, RequestId, Step, bits};
use crate::sync::FallibleArc;

#[derive(Default)]
pub(super) struct Recovery {
    /// The rails with frozen pieces.
    frozen: u8,
    /// Those of them that the receiver has been told of.
    reported: u8,
    /// Those of them where a write has failed, rather than been cancelled.
    failed: u8,
    /// Why the first of those did.
    cause: Option<Error>,
}

impl<P: Platform> Outgoing<P> {
    /// Why pieces are frozen, if any are.
    pub(in crate::rdma) fn frozen_by(&self) -> Option<Error> {
        self.recovery.cause
    }

    /// A piece of a send has not been placed, because of a `fault` or else a cancel.
    pub(in crate::rdma) fn on_write_failed(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        (request, index): (RequestId, u8),
        fault: Option<Error>,
    ) {
        let Some(send) = &mut self.sends[request.index()] else {
            return;
        };
        let received = send.was_received(link);
        let (Piece { rail, epoch, .. }, bit) = (send.pieces[usize::from(index)], 1 << index);
        if received || send.confirmed & bit != 0 {
            return self.on_placed(link, io, request, index);
        }
        send.unflushed |= send.reading_back & bit;
        send.reading_back &= !bit;
        io.observer.rails[rail].retries += 1;
        (io.observer).note_part(link, Step::PieceFailed, send.part(index));
        if epoch == link.route.epoch(rail) {
            send.frozen |= bit;
            self.recovery.frozen |= 1 << rail;
            self.recovery.failed |= u8::from(fault.is_some()) << rail;
            self.recovery.cause = self.recovery.cause.or(fault);
        } else {
            // That endpoint's fence has been reported, and this piece was not among the arrived.
            send.unposted |= bit;
            self.requeue(request);
        }
        link.needs_visit = true;
    }

    /// The message that carried a send has failed. Returns whether it arrived nonetheless, as it
    /// has if only its acknowledgement was lost to the receiver's closing.
    pub(in crate::rdma) fn on_message_failed(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        rail: usize,
        request: RequestId,
    ) -> bool {
        let received = self.was_received(link, request);
        if received {
            self.on_carried(link, io, rail, request);
        }
        received
    }

    /// Whether its receiver closed with that send complete.
    pub(in crate::rdma) fn was_received(&self, link: &Link<P>, request: RequestId) -> bool {
        (self.sends[request.index()].as_ref()).is_some_and(|send| send.was_received(link))
    }

    /// All that a receiver may yet need to hear from a sender that is closing.
    pub(in crate::rdma) fn last_words(&self) -> impl Iterator<Item = Landed> {
        self.ledger.all()
    }

    /// Takes the receiver's acceptance, or its report of a fence.
    pub(in crate::rdma) fn reroute(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        routing: &Routing,
        route: FallibleArc<Route<P>>,
    ) -> Result<(), Error> {
        let from = ConnectionId(routing.from.get());
        if link.peer.is_some() {
            if link.peer != Some(from) || route.rails() != link.route.rails() {
                return Err(Error::Protocol("it changed its identity or its rails"));
            }
            if routing.fences() <= self.fences_routed {
                return Ok(());
            }
        }
        (self.fences_routed, self.secret) = (routing.fences(), Some(routing.secret.get()));
        (link.peer, link.route, link.needs_visit) = (Some(from), route, true);
        link.reached = true;
        (link.board).open(link.route.rails(), routing.private_data.get());
        self.credit = self.credit.max(routing.credit.get());
        self.ledger.doubt(&routing.receipt);
        self.review(link, io, &routing.receipt);
        Ok(())
    }

    /// The receiver closed with `receives` complete, which settles the pieces sent to those.
    pub(in crate::rdma) fn on_peer_finished(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        receives: u64,
    ) {
        self.review(
            link,
            io,
            &Receipt {
                oldest: receives.into(),
                pieces: [[0; _]; _],
            },
        );
    }

    fn review(&mut self, link: &mut Link<P>, io: &mut Io<P>, receipt: &Receipt) {
        let mut frozen = 0;
        let places = if self.is_idle() { 0 } else { MAX_SENDS };
        for request in (0..places).map(|index| RequestId(index as u8)) {
            let Some(send) = &mut self.sends[request.index()] else {
                continue;
            };
            send.review(link, receipt);
            for index in bits(send.frozen) {
                frozen |= 1 << send.pieces[index].rail;
            }
            if send.unposted != 0 {
                self.requeue(request);
            }
            self.finish_if_placed(link, io, request);
        }
        self.refused
            .retain(|request| self.sends[request.index()].is_some());
        self.recovery = Recovery {
            frozen,
            reported: 0,
            failed: self.recovery.failed & frozen,
            cause: self.recovery.cause.filter(|_| frozen != 0),
        };
    }

    pub(super) fn requeue(&mut self, request: RequestId) {
        if !self.refused.contains(&request) {
            self.refused.push_back(request);
        }
    }

    /// Reports failed writes, and writes that landed unseen. Returns whether nothing is left.
    pub(super) fn notify(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let Recovery {
            frozen,
            reported,
            failed,
            ..
        } = self.recovery;
        for rail in bits(frozen & !reported) {
            if !link.notify(
                io,
                &Fence {
                    rail: rail as u8,
                    epoch: link.route.epoch(rail).into(),
                    has_failed: failed >> rail & 1,
                },
            )? {
                return Ok(false);
            }
            self.recovery.reported |= 1 << rail;
        }
        self.ledger.notify(|landed| link.notify(io, landed))
    }
}
