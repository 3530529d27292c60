//! Hands each completion to the connection that it concerns.

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::RailError;
use crate::rdma::connection::Role;
use crate::rdma::lane::{Event, Purpose};
use crate::rdma::packet::{self, Packet};
use crate::rdma::wire::{ConnectionId, Immediate, Message};
use crate::rdma::{Error, SMALL_WRITE_BYTES};
use crate::time::Instant;

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns whether there were any.
    #[inline]
    pub(super) fn poll(&mut self, rail: usize) -> bool {
        if self.closed_by.is_some() {
            return false;
        }
        self.io.lanes[rail].poll(&mut self.batch);
        let any = !self.batch.is_empty();
        if any || self.io.lanes[rail].wants_packets() {
            self.dispatch(rail);
        }
        any
    }

    fn dispatch(&mut self, rail: usize) {
        let mut now = None;
        while let Some(event) = self.io.lanes[rail].next(&mut self.batch) {
            match event {
                Event::Landed { immediate, len } => {
                    self.on_immediate(Immediate::from_bits(immediate), len)
                }
                Event::Ended {
                    purpose: Purpose::Listen,
                    packet: Some(mut packet),
                    result: Ok(len),
                } => {
                    *packet = len as usize;
                    self.on_packet(packet);
                }
                Event::Ended {
                    purpose,
                    packet,
                    result,
                } => {
                    self.io.recycle(packet);
                    self.on_ended(rail, purpose, result.map(drop), &mut now);
                }
                Event::Stray => self.count_dropped(),
                Event::Fatal(cause) => return self.close_rails(Error::Rail { rail, cause }),
            }
        }
        if self.overflow.is_empty()
            && let Err(error) = self.io.replenish(rail)
        {
            self.close_rails(error);
        }
    }

    #[inline]
    fn on_immediate(&mut self, immediate: Immediate, len: u32) {
        let Some(place) = self.io.slots.find(immediate.ticket) else {
            return self.count_dropped();
        };
        self.at(place.connection, |connection, io| {
            if let (false, Role::Receiver(incoming)) =
                (connection.has_ended(), &mut connection.role)
                && let Err(error) = incoming.on_piece(&connection.link, io, place, immediate, len)
            {
                connection.fail(io, error);
            }
        });
    }

    #[inline]
    fn on_ended(
        &mut self,
        rail: usize,
        purpose: Purpose,
        result: Result<(), RailError>,
        now: &mut Option<Instant>,
    ) {
        if let Purpose::Piece { len, .. } = purpose
            && len > SMALL_WRITE_BYTES
        {
            match result {
                Ok(()) => self.io.scheduler.finished(
                    rail,
                    len,
                    *now.get_or_insert_with(|| self.io.platform.now()),
                ),
                Err(_) => self.io.scheduler.failed(rail, len),
            }
        }
        match (purpose, result) {
            (Purpose::Notice(_), Ok(())) => {}
            // Its sender hears of the failure too.
            (Purpose::Listen, _) => self.count_dropped(),
            (Purpose::Carry(id, request), Ok(())) => {
                self.with_sender(id, |outgoing, link, io| {
                    outgoing.on_placed(link, io, request, 0);
                    Ok(())
                });
            }
            (
                Purpose::Piece {
                    connection,
                    request,
                    piece,
                    ..
                },
                result,
            ) => {
                self.with_sender(connection, |outgoing, link, io| {
                    match result {
                        Ok(()) => outgoing.on_placed(link, io, request, piece),
                        Err(cause) => outgoing.on_write_failed(link, io, request, piece, cause),
                    }
                    Ok(())
                });
            }
            (Purpose::Flush(id, request), Ok(())) => {
                self.with_receiver(id, |incoming, link, _| {
                    incoming.on_flush_read(link, request);
                    Ok(())
                });
            }
            (Purpose::Notice(id) | Purpose::Carry(id, _) | Purpose::Flush(id, _), Err(cause)) => {
                self.with(id, |connection, _| {
                    // A peer that has finished needs no more notices, and may well be gone.
                    let needless = matches!(purpose, Purpose::Notice(_))
                        && connection.link.peer_finished.is_some();
                    if needless {
                        Ok(())
                    } else {
                        Err(Error::Rail { rail, cause })
                    }
                });
            }
        }
    }

    #[inline]
    fn on_packet(&mut self, packet: Packet<P>) {
        // Whoever keeps the packet takes it from here.
        let mut unclaimed = Some(packet);
        if self.deliver(&mut unclaimed).is_none() {
            self.count_dropped();
        }
        self.io.recycle(unclaimed);
    }

    /// Returns `None` if the message came to nothing.
    #[inline]
    fn deliver(&mut self, packet: &mut Option<Packet<P>>) -> Option<()> {
        let (to, message) = packet::decode::<P>(packet.as_ref()?)?;
        let id = ConnectionId(to);
        match message {
            Message::Advert(&advert, _) => {
                self.with_sender(id, |outgoing, link, io| {
                    *packet = packet
                        .take()
                        .and_then(|packet| outgoing.on_advert(link, io, advert, packet));
                    Ok(())
                })?;
                packet.is_none().then_some(())
            }
            Message::Eager(&eager, _) => {
                self.with_receiver(id, |incoming, link, io| {
                    if let Some(taken) = packet.take() {
                        *packet = incoming.on_eager(link, io, eager.number.get(), taken)?;
                    }
                    Ok(())
                })?;
                packet.is_none().then_some(())
            }
            Message::Landed(&landed) => self.with_receiver(id, |incoming, link, io| {
                incoming.on_landed(link, io, landed)
            }),
            Message::Fence(&fence) => {
                self.with_receiver(id, |incoming, link, io| incoming.on_fence(link, io, fence))
            }
            Message::Close(&close) => self.with(id, |connection, io| {
                connection.on_close(io, close);
                Ok(())
            }),
            Message::Routing(_) | Message::Connect(_) => {
                packet.take().map(|packet| self.hand_over(packet))
            }
        }
    }

    #[cold]
    fn hand_over(&mut self, packet: Packet<P>) {
        if let Err(job) = self.mailbox.jobs.push(Job::Resolve(packet)) {
            self.overflow.push_back(job);
        }
    }
}
