//! Hands each completion to the connection that it concerns.

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::Token;
use crate::rdma::connection::Role;
use crate::rdma::lane::{Event, Kind, Purpose};
use crate::rdma::packet::{self, Packet};
use crate::rdma::wire::{ConnectionId, Immediate, Message};
use crate::rdma::{Error, Protocol, SMALL_WRITE_BYTES};
use crate::time::Instant;

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns whether there were any.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize) -> bool {
        let lane = &mut self.io.lanes[rail];
        if let Err(trouble) = lane.poll(&mut self.batch) {
            self.on_trouble(rail, trouble);
            return true;
        }
        let any = !self.batch.is_empty();
        if any || lane.wants_packets() {
            self.dispatch(rail);
        }
        any
    }

    #[inline(always)]
    fn dispatch(&mut self, rail: usize) {
        let mut now = None;
        while let Some(event) = self.io.lanes[rail].next(&mut self.batch) {
            match event {
                Event::Landed { immediate, len } => {
                    self.on_immediate(Immediate::from_bits(immediate), len)
                }
                Event::Done {
                    purpose,
                    packet: Some(mut packet),
                    len,
                } if purpose.kind == Kind::Listen => {
                    *packet = len as usize;
                    self.on_packet(packet);
                }
                Event::Done {
                    purpose,
                    packet,
                    len,
                } => {
                    self.io.recycle(packet);
                    self.on_done(rail, purpose, len, &mut now);
                }
            }
        }
        if !self.io.lanes[rail].is_transmitting() {
            self.io.transmitting &= !(1 << rail);
        }
        if self.overflow.is_empty()
            && let Err(error) = self.io.replenish(rail)
            // A NIC that has died may take receives again later.
            && !self.io.loopback.neighbour.fails_over
        {
            self.close_rails(error);
        }
    }

    #[inline(always)]
    fn on_immediate(&mut self, immediate: Immediate, len: u32) {
        let Some(place) = self.io.slots.find(immediate.ticket) else {
            return self.count_dropped();
        };
        self.at(
            place.connection,
            #[inline(always)]
            |connection, io| {
                if let (false, Role::Receiver(incoming)) =
                    (connection.has_ended(), &mut connection.role)
                    && let Err(error) =
                        incoming.on_piece(&connection.link, io, place, immediate, len)
                {
                    connection.fail(io, error);
                }
            },
        );
    }

    #[inline(always)]
    fn on_done(&mut self, rail: usize, purpose: Purpose, received: u32, now: &mut Option<Instant>) {
        let Purpose {
            kind,
            connection,
            request,
            piece,
            len,
            ..
        } = purpose;
        match kind {
            Kind::Advert | Kind::Notice | Kind::Abandoned => {}
            Kind::Carry | Kind::Piece | Kind::Fetch => {
                if len > SMALL_WRITE_BYTES {
                    let now = *now.get_or_insert_with(|| self.io.platform.now());
                    self.io.scheduler.finished(rail, len, now);
                }
                self.with_sender(
                    connection,
                    #[inline(always)]
                    |outgoing, link, io| {
                        outgoing.on_placed(link, io, request, piece);
                        Ok(())
                    },
                );
            }
            Kind::Flush => {
                self.with_receiver(connection, |incoming, link, _| {
                    incoming.on_flush_read(link, request);
                    Ok(())
                });
            }
            Kind::Fill => self.on_filled(purpose, Ok(received)),
            Kind::Copy => self.on_filled(purpose, Ok(len)),
            Kind::Probe => self.on_answer(rail, Token(len as u16)),
            Kind::Greeting => {
                self.with(connection, |connection, _| {
                    connection.link.reached = true;
                    Ok(())
                });
            }
            Kind::Objection => _ = self.with(connection, |_, _| Err::<(), _>(Error::Refused)),
            Kind::None | Kind::Listen => self.count_dropped(),
        }
    }

    /// An operation that held one of a receiver's buffers has ended, having put so much there.
    #[inline(never)]
    pub(super) fn on_filled(&mut self, purpose: Purpose, size: Result<u32, Error>) {
        self.with(purpose.connection, |connection, io| {
            let (ended, place) = (connection.has_ended(), purpose.place());
            let Role::Receiver(incoming) = &mut connection.role else {
                return Ok(());
            };
            match size {
                Ok(size) if !ended => incoming.on_filled(&connection.link, io, place, size),
                // Even so the buffer is free, and needs no abort.
                _ => incoming.fill(io, place, 0).and(size.map(drop)),
            }
        });
    }

    #[inline(always)]
    fn on_packet(&mut self, packet: Packet<P>) {
        // Whoever keeps the packet takes it from here.
        let mut unclaimed = Some(packet);
        if self.deliver(&mut unclaimed).is_none() {
            self.count_dropped();
        }
        self.io.recycle(unclaimed);
    }

    /// Returns `None` if the message came to nothing.
    #[inline(always)]
    fn deliver(&mut self, packet: &mut Option<Packet<P>>) -> Option<()> {
        let (to, message) = packet::decode::<P>(packet.as_ref()?)?;
        let id = ConnectionId(to);
        let is_rdma = self.io.bounds.protocol == Protocol::Rdma;
        match message {
            Message::Advert(&advert, again) if is_rdma => {
                self.with_sender(id, |outgoing, link, io| {
                    *packet = packet
                        .take()
                        .and_then(|packet| outgoing.on_advert(link, io, advert, packet));
                    Ok(())
                })?;
                (again || packet.is_none()).then_some(())
            }
            Message::Eager(&eager, _) if is_rdma => {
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
            Message::Fence(&fence) if is_rdma => self.on_fence(id, fence),
            Message::Shun(&shun) => self.on_shun(id, shun),
            Message::Probe => Some(()),
            Message::Close(&close, landed) => {
                self.with(id, |connection, io| connection.on_close(io, close, landed))
            }
            Message::Credit(&credit) if !is_rdma => self.with_sender(id, |outgoing, _, _| {
                outgoing.on_credit(credit);
                Ok(())
            }),
            Message::Routing(_) | Message::Connect(_) | Message::Objection(_) => packet
                .take()
                .map(|packet| self.hand_over(Job::Resolve(packet))),
            Message::Advert(..) | Message::Eager(..) | Message::Fence(_) | Message::Credit(_) => {
                None
            }
        }
    }
}
