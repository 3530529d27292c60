//! What becomes of an operation that failed.

use super::Driver;
use super::failover::Blame;
use crate::platform::Platform;
use crate::rail::RailError;
use crate::rdma::lane::{Casualty, Kind, Purpose, Trouble};
use crate::rdma::{Error, SMALL_WRITE_BYTES};

/// The error for an operation on `rail` that will not succeed, for `cause` or for silence.
pub(super) fn failure_on(rail: usize, cause: Option<RailError>) -> Error {
    const SILENCE: RailError = RailError::new("transmit", 110, "nothing answers");
    let cause = cause.unwrap_or(SILENCE);
    Error::Rail { rail, cause }
}

impl<P: Platform> Driver<P> {
    #[cold]
    pub(super) fn on_trouble(&mut self, rail: usize, trouble: Trouble<P>) {
        match trouble {
            Trouble::Failed(casualty, cause) => self.on_failed(rail, casualty, cause),
            Trouble::Cancelled(casualty) => self.on_cancelled(rail, casualty),
            // Its buffer stays open, so that only closing the rails frees it.
            Trouble::Unfinished(Casualty { purpose, .. }, cause) if purpose.kind == Kind::Fill => {
                self.with(purpose.connection, |connection, _| {
                    Err::<(), _>(connection.link.loss(Some(rail), Some(cause)))
                });
            }
            Trouble::Unfinished(casualty, cause) => self.on_failed(rail, casualty, cause),
            Trouble::Overflowed(Casualty {
                purpose, packet, ..
            }) => {
                self.io.recycle(packet);
                match purpose.kind {
                    Kind::Fill => self.on_filled(purpose, Err(Error::ReceiveTooShort)),
                    _ => self.give_up(rail, purpose, None),
                }
            }
            Trouble::Stray => self.count_dropped(),
            Trouble::Fatal(cause) => self.close_rails(Error::Rail { rail, cause }),
        }
    }

    /// Tries another rail if it can, and otherwise fails the operation's connection.
    pub(super) fn on_failed(&mut self, rail: usize, casualty: Casualty<P>, cause: RailError) {
        let Casualty {
            purpose,
            mut packet,
            route,
        } = casualty;
        let is_ours = !matches!(purpose.kind, Kind::Probe | Kind::None);
        self.io.observer.rails[rail].errors += u64::from(is_ours);
        let spare_rails = route.clone().filter(|route| route.neighbour.fails_over);
        match (purpose.kind, route, spare_rails) {
            (Kind::Probe, Some(route), _) => {
                self.on_probe_failed(rail, &route, purpose.piece == 1, cause)
            }
            (Kind::Piece | Kind::Fetch | Kind::Readback, _, Some(route)) => {
                self.give_up(rail, purpose, Some(cause));
                if !self.is_needless(purpose) {
                    self.shun(&route, purpose.connection, rail, Some(cause), Blame::Nobody);
                }
            }
            (Kind::Flush, _, Some(route)) => {
                self.excuse_flush(purpose);
                self.shun(&route, purpose.connection, rail, Some(cause), Blame::Rail);
            }
            (kind, _, Some(route))
                if (kind.is_message() || kind == Kind::Copy)
                    && !purpose.is_last_try()
                    && self.has_room_for_parcel()
                    && !self.is_needless(purpose) =>
            {
                if let Some(packet) = packet.take() {
                    self.post_again(rail, route.clone(), packet, purpose);
                }
                self.shun(&route, purpose.connection, rail, Some(cause), Blame::Rail);
            }
            (kind, Some(route), _) if kind.is_message() => self.give_up_soon(route, purpose, cause),
            _ => self.give_up(rail, purpose, Some(cause)),
        }
        self.io.recycle(packet);
    }

    /// Has a write or read done again that was stopped through no fault of its own, or of its rail's.
    pub(super) fn on_cancelled(&mut self, rail: usize, casualty: Casualty<P>) {
        let Casualty {
            purpose,
            mut packet,
            route,
        } = casualty;
        match (purpose.kind, route) {
            (Kind::Probe, Some(route)) => route.neighbour.with(|it| it.on_probe_cancelled(rail)),
            (Kind::Piece | Kind::Fetch | Kind::Readback, _) => self.freeze(rail, purpose, None),
            (Kind::Flush, _) => self.excuse_flush(purpose),
            (Kind::Copy, Some(route)) if !purpose.is_last_try() && self.has_room_for_parcel() => {
                if let Some(packet) = packet.take() {
                    self.post_again(rail, route, packet, purpose);
                }
            }
            _ => self.give_up(rail, purpose, None),
        }
        self.io.recycle(packet);
    }

    /// Tells its sender that a piece has not been placed, because of a `fault` or else a cancel.
    fn freeze(&mut self, rail: usize, purpose: Purpose, fault: Option<Error>) {
        if purpose.len > SMALL_WRITE_BYTES {
            self.io.scheduler.failed(rail, purpose.len);
        }
        self.with_sender(purpose.connection, |outgoing, link, io| {
            outgoing.on_write_failed(link, io, (purpose.request, purpose.piece), fault);
            Ok(())
        });
    }

    /// Whether it carries a send that its receiver had when it closed.
    pub(super) fn has_arrived(&mut self, purpose: Purpose) -> bool {
        matches!(purpose.kind, Kind::Piece | Kind::Carry | Kind::Bundle)
            && self.with_sender(purpose.connection, |outgoing, link, _| {
                Ok(outgoing.was_received(link, purpose.request))
            }) == Some(true)
    }

    /// Whether its peer has finished, and so needs no more from us and may well be gone.
    pub(super) fn is_needless(&mut self, purpose: Purpose) -> bool {
        let has_finished = self.with(purpose.connection, |connection, _| {
            Ok(connection.link.peer_finished.is_some())
        });
        purpose.kind != Kind::Copy && has_finished == Some(true)
    }

    pub(super) fn excuse_flush(&mut self, purpose: Purpose) {
        self.with_receiver(purpose.connection, |incoming, link, io| {
            incoming.on_flush_lost(link, io, purpose.request);
            Ok(())
        });
    }

    /// Tells its connection that an operation will not succeed, for `cause` or for silence.
    pub(super) fn give_up(&mut self, rail: usize, purpose: Purpose, cause: Option<RailError>) {
        let Purpose {
            kind,
            connection,
            request,
            ..
        } = purpose;
        let on_rail = failure_on(rail, cause);
        match kind {
            Kind::Piece | Kind::Fetch | Kind::Readback => self.freeze(rail, purpose, Some(on_rail)),
            Kind::Carry | Kind::Bundle => {
                self.with_sender(connection, |outgoing, link, io| {
                    match (
                        outgoing.on_message_failed(link, io, rail, request),
                        link.peer_finished,
                    ) {
                        (true, _) => Ok(()),
                        (false, Some(_)) => Err(Error::PeerClosed),
                        (false, None) => Err(link.loss(Some(rail), cause)),
                    }
                });
            }
            Kind::Advert | Kind::Notice | Kind::Greeting | Kind::Objection => {
                if !self.is_needless(purpose) {
                    self.with(connection, |connection, _| {
                        Err::<(), _>(connection.link.loss(Some(rail), cause))
                    });
                }
            }
            Kind::Flush => _ = self.with(connection, |_, _| Err::<(), _>(on_rail)),
            Kind::Fill => {
                let loss = self.with(connection, |connection, _| {
                    Ok(connection.link.loss(Some(rail), cause))
                });
                self.on_filled(purpose, Err(loss.unwrap_or(on_rail)));
            }
            Kind::Copy => self.on_filled(purpose, Err(on_rail)),
            Kind::Probe | Kind::Abandoned => {}
            // The sender of a message that we failed to receive hears of that too.
            Kind::None | Kind::Listen => self.count_dropped(),
        }
    }
}
