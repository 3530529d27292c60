//! Hands each completion to the connection that it concerns.

use super::{Driver, Job};
use crate::platform::Platform;
use crate::rail::{MAX_RAILS, Token};
use crate::rdma::connection::Role;
use crate::rdma::lane::{Done, Event, Kind, Purpose};
use crate::rdma::observer::Edge;
use crate::rdma::packet::{self, Packet};
use crate::rdma::wire::{Bundled, ConnectionId, Immediate, Message};
use crate::rdma::{Error, Protocol, SMALL_WRITE_BYTES, rarely};

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns whether there were any.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize) -> bool {
        let lane = &mut self.io.lanes[rail];
        let any = match lane.poll() {
            Ok(any) => any,
            Err(trouble) => {
                self.on_trouble(rail, trouble);
                return true;
            }
        };
        if any || lane.wants_packets() {
            self.dispatch(rail);
        }
        any
    }

    #[inline(never)]
    fn dispatch(&mut self, rail: usize) {
        loop {
            match self.io.lanes[rail].next() {
                Some(Event::Landed { immediate, len }) => {
                    self.io.observer.rails[rail % MAX_RAILS].received.count(len);
                    self.on_immediate(Immediate::from_bits(immediate), len)
                }
                Some(Event::Message(packet)) => self.on_packet(rail, packet),
                Some(Event::Done(done)) => self.on_done(rail, done),
                None => break,
            }
        }
        if !self.io.lanes[rail].is_transmitting() {
            self.io.transmitting &= !(1 << rail);
        }
        if self.io.lanes[rail].wants_packets() {
            self.replenish(rail);
        }
    }

    #[inline(always)]
    fn replenish(&mut self, rail: usize) {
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
    fn on_done(&mut self, rail: usize, done: Done) {
        // Each arm finishes it for itself, and so is compiled for its kind alone.
        match done.kind {
            Kind::Advert => _ = self.finish(rail, done),
            Kind::Carry | Kind::Piece => {
                let purpose = self.finish(rail, done);
                let tally = &mut self.io.observer.rails[rail % MAX_RAILS].sent;
                tally.count(purpose.len);
                self.on_placed(rail, purpose);
            }
            Kind::Fill => {
                let (len, purpose) = (done.len, self.finish(rail, done));
                self.io.observer.rails[rail % MAX_RAILS].received.count(len);
                self.on_filled(purpose, Ok(len));
            }
            _ => self.on_other_done(rail, done),
        }
    }

    #[inline(always)]
    fn finish(&mut self, rail: usize, done: Done) -> Purpose {
        let (purpose, packet) = self.io.lanes[rail].finish(done);
        self.io.recycle(packet);
        purpose
    }

    #[inline(never)]
    fn on_other_done(&mut self, rail: usize, done: Done) {
        let purpose = self.finish(rail, done);
        let (connection, len) = (purpose.connection, purpose.len);
        match purpose.kind {
            Kind::Fetch => {
                self.io.observer.rails[rail].received.count(len);
                self.on_placed(rail, purpose);
            }
            Kind::Readback => self.on_placed(rail, purpose),
            Kind::Bundle => {
                self.with_sender(connection, |outgoing, link, io| {
                    outgoing.on_carried(link, io, rail, purpose.request);
                    Ok(())
                });
            }
            Kind::Flush => {
                self.with_receiver(connection, |incoming, link, _| {
                    incoming.on_flush_read(link, purpose.request);
                    Ok(())
                });
            }
            Kind::Copy => self.on_filled(purpose, Ok(len)),
            Kind::Probe => self.on_answer(rail, Token(len as u16)),
            Kind::Greeting => {
                self.with(connection, |connection, _| {
                    connection.link.reached = true;
                    Ok(())
                });
            }
            Kind::Objection => _ = self.with(connection, |_, _| Err::<(), _>(Error::Refused)),
            Kind::Notice | Kind::Abandoned => {}
            _ => self.count_dropped(),
        }
    }

    /// A piece, or the message that carried a send, has succeeded.
    #[inline(always)]
    fn on_placed(&mut self, rail: usize, purpose: Purpose) {
        if purpose.len > SMALL_WRITE_BYTES && purpose.kind != Kind::Carry {
            let now = self.io.observer.time_of(Edge::End);
            self.io.scheduler.finished(rail, purpose.len, now);
        }
        self.with_sender(
            purpose.connection,
            #[inline(always)]
            |outgoing, link, io| {
                outgoing.on_placed(link, io, purpose.request, purpose.piece);
                Ok(())
            },
        );
    }

    /// An operation that held one of a receiver's buffers has ended, having put so much there.
    #[inline(always)]
    pub(super) fn on_filled(&mut self, purpose: Purpose, size: Result<u32, Error>) {
        self.with(
            purpose.connection,
            #[inline(always)]
            |connection, io| {
                let (ended, place) = (connection.has_ended(), purpose.place());
                let Role::Receiver(incoming) = &mut connection.role else {
                    return Ok(());
                };
                match size {
                    Ok(size) if !ended => incoming.on_filled(&connection.link, io, place, size),
                    // Even so the buffer is free, and needs no abort.
                    _ => rarely(incoming).fill(io, place, 0).and(size.map(drop)),
                }
            },
        );
    }

    #[inline(never)]
    fn on_packet(&mut self, rail: usize, packet: Packet<P>) {
        // Whoever keeps the packet takes it from here.
        let mut unclaimed = Some(packet);
        if self.deliver(rail, &mut unclaimed).is_none() {
            self.count_dropped();
        }
        self.io.recycle(unclaimed);
    }

    /// Returns `None` if the message came to nothing.
    #[inline(always)]
    fn deliver(&mut self, rail: usize, packet: &mut Option<Packet<P>>) -> Option<()> {
        let is_rdma = self.io.bounds.protocol == Protocol::Rdma;
        match packet::decode::<P>(packet.as_ref()?) {
            Some((to, Message::Advert(&advert))) if is_rdma => {
                self.with_sender(
                    ConnectionId(to),
                    #[inline(always)]
                    |outgoing, link, io| {
                        if let Some(taken) = packet.take() {
                            *packet = outgoing.on_advert(link, io, advert, taken);
                        }
                        Ok(())
                    },
                )?;
                packet.is_none().then_some(())
            }
            Some((to, Message::Eager(eager, payload))) if is_rdma => {
                let tally = &mut self.io.observer.rails[rail % MAX_RAILS].received;
                tally.count(payload.len() as u32);
                let number = eager.number.get();
                self.with_receiver(
                    ConnectionId(to),
                    #[inline(always)]
                    |incoming, link, io| {
                        if let Some(taken) = packet.take() {
                            *packet = incoming.on_eager(link, io, number, taken)?;
                        }
                        Ok(())
                    },
                )?;
                packet.is_none().then_some(())
            }
            Some((to, Message::Bundle(sends))) => self.on_bundle(rail, ConnectionId(to), sends),
            _ => rarely(self).deliver_control(packet),
        }
    }

    /// Likewise, for the messages that not every send needs.
    #[inline(never)]
    fn deliver_control(&mut self, packet: &mut Option<Packet<P>>) -> Option<()> {
        let (to, message) = packet::decode::<P>(packet.as_ref()?)?;
        let id = ConnectionId(to);
        let is_rdma = self.io.bounds.protocol == Protocol::Rdma;
        match message {
            Message::Landed(&landed) => self.with_receiver(id, |incoming, link, io| {
                incoming.on_landed(link, io, landed, &[])
            }),
            Message::Fence(&fence) if is_rdma => self.on_fence(id, fence),
            Message::Shun(&shun) => self.on_shun(id, shun),
            Message::Probe => Some(()),
            Message::Ready => self.with_receiver(id, |incoming, link, _| {
                incoming.on_ready(link);
                Ok(())
            }),
            Message::Close(&close, landed) => {
                self.with(id, |connection, io| connection.on_close(io, close, landed))
            }
            Message::Credit(&credit) if !is_rdma => self.with_sender(id, |outgoing, _, _| {
                outgoing.on_credit(credit);
                Ok(())
            }),
            Message::Deferred(&deferred) if !is_rdma => {
                self.with_sender(id, |outgoing, link, _| {
                    outgoing.on_deferred(link, deferred);
                    Ok(())
                })
            }
            Message::Announce(&announce) => self.with_receiver(id, |incoming, link, _| {
                incoming.on_announce(link, announce);
                Ok(())
            }),
            Message::Recall(&recall) if is_rdma => self.with_sender(id, |outgoing, link, _| {
                outgoing.on_recall(link, recall);
                Ok(())
            }),
            Message::Routing(_) | Message::Connect(_) | Message::Objection(_) => packet
                .take()
                .map(|packet| self.hand_over(Job::Resolve(packet))),
            Message::Advert(..)
            | Message::Eager(..)
            | Message::Bundle(_)
            | Message::Fence(_)
            | Message::Recall(_)
            | Message::Credit(_)
            | Message::Deferred(_) => None,
        }
    }

    #[inline(never)]
    fn on_bundle(&mut self, rail: usize, id: ConnectionId, sends: Bundled<'_>) -> Option<()> {
        self.with_receiver(id, |incoming, link, io| {
            for (&label, payload) in sends {
                let tally = &mut io.observer.rails[rail % MAX_RAILS].received;
                tally.count(label.size.get());
                incoming.on_landed(link, io, label, payload)?;
            }
            Ok(())
        })
    }
}
