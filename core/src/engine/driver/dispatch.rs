//! Hands each completion to the connection that it concerns.

use super::Driver;
use crate::base::{ConnectionId, Error, rarely};
use crate::engine::connection::AnyRole;
use crate::engine::mailbox::Job;
use crate::mr::{Packet, decode};
use crate::platform::Platform;
use crate::transport::{Done, Op, OpKind, Polled, StripeId};
use crate::wire::{BundledSends, Fence, Immediate, Message};

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns whether there were any.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize) -> bool {
        let queue = self.conns.transport.queue(rail);
        match queue.poll() {
            Ok(any) => {
                if any || queue.wants_receives() {
                    self.dispatch(rail);
                }
                any
            }
            Err(error) => {
                if let Err(fatal) = self.failover.on_cq_error(&mut self.conns, rail, error) {
                    self.close_rails(fatal);
                }
                true
            }
        }
    }

    #[inline(never)]
    fn dispatch(&mut self, rail: usize) {
        while let Some(polled) = self.conns.transport.queue(rail).next() {
            match polled {
                Polled::Landed { immediate, len } => {
                    self.on_landed(rail, Immediate::from_bits(immediate), len)
                }
                Polled::Message(packet) => self.on_packet(rail, packet),
                Polled::Done(done) => self.on_done(rail, done),
            }
        }
        let (has_no_jobs, transport) = (self.conns.unposted_jobs() == 0, &mut self.conns.transport);
        transport.end_batch(rail);
        if has_no_jobs
            && let Err(error) = transport.post_receives(rail)
            // A NIC that has died may take receives again later.
            && !transport.loopback().peer().fails_over()
        {
            self.close_rails(error);
        }
    }

    /// A peer's write is in place.
    #[inline(always)]
    fn on_landed(&mut self, rail: usize, immediate: Immediate, len: u32) {
        self.conns.transport.stats().rail(rail).received.count(len);
        let Some(owner) = self.conns.write.owner_of(immediate.slot) else {
            return self.conns.mailbox.count_dropped();
        };
        self.conns.at(
            owner.connection,
            #[inline(always)]
            |role, cx| {
                if let (false, AnyRole::WriteReceiver(receiver)) = (cx.conn.has_ended(), &mut *role)
                    && let Err(error) = receiver.on_stripe(cx, owner.buffer, immediate, len)
                {
                    cx.fail(role.as_dyn(), error);
                }
            },
        );
    }

    /// An operation of ours has succeeded. The kinds that every message needs are dealt with here.
    #[inline(always)]
    fn on_done(&mut self, rail: usize, done: Done) {
        let transport = &mut self.conns.transport;
        // Each arm finishes it for itself, and so is compiled for its kind alone.
        match done.kind {
            OpKind::Advert => _ = transport.finish(rail, done),
            OpKind::Write(stripe) => {
                let op = transport.finish(rail, done);
                transport.stats().rail(rail).sent.count(op.len);
                self.conns.write.on_stripe_done(transport, rail, op.len);
                self.on_stripe_done(op, stripe);
            }
            OpKind::Data(request) => {
                let op = transport.finish(rail, done);
                transport.stats().rail(rail).sent.count(op.len);
                self.on_stripe_done(op, StripeId { request, index: 0 });
            }
            OpKind::TaggedSend(request) => {
                let id = transport.finish(rail, done).connection;
                self.conns.with_tagged_sender(id, |sender, cx| {
                    sender.on_sent(cx, rail, request);
                    Ok(())
                });
            }
            OpKind::TaggedRecv(buffer) => {
                let (len, id) = (done.len, transport.finish(rail, done).connection);
                transport.stats().rail(rail).received.count(len);
                self.conns.with(id, |role, cx| {
                    role.as_dyn().on_buffer_done(cx, buffer, Some(len))
                });
            }
            _ => self.on_other_done(rail, done),
        }
    }

    #[inline(never)]
    fn on_other_done(&mut self, rail: usize, done: Done) {
        let (conns, token) = (&mut self.conns, done.token());
        let op = conns.transport.finish(rail, done);
        let (id, counts) = (op.connection, conns.transport.stats().rail(rail));
        match op.kind {
            OpKind::Bundle(newest) => {
                conns.with_write_sender(id, |sender, cx| {
                    sender.on_message_done(cx, rail, newest);
                    Ok(())
                });
            }
            OpKind::EagerCopy(buffer) => {
                _ = conns.with(id, |role, cx| {
                    role.as_dyn().on_buffer_done(cx, buffer, Some(op.len))
                })
            }
            OpKind::Read(stripe) => {
                counts.received.count(op.len);
                conns
                    .write
                    .on_stripe_done(&mut conns.transport, rail, op.len);
                self.on_stripe_done(op, stripe);
            }
            OpKind::ReadBack(stripe) => self.on_stripe_done(op, stripe),
            OpKind::Flush(flush) => _ = conns.with_any(id, |_, cx| cx.conn.on_flush_read(flush)),
            OpKind::Probe { .. } => self.failover.on_probe_answered(conns, rail, token),
            OpKind::Connect => _ = conns.with_any(id, |_, cx| cx.conn.note_reached()),
            OpKind::Reject => conns.fail(id, |_| Error::Refused),
            OpKind::Control | OpKind::Abandoned { .. } => {}
            _ => conns.mailbox.count_dropped(),
        }
    }

    #[inline(always)]
    fn on_stripe_done(&mut self, op: Op, stripe: StripeId) {
        self.conns.with_write_sender(
            op.connection,
            #[inline(always)]
            |sender, cx| {
                sender.on_stripe_done(cx, stripe);
                Ok(())
            },
        );
    }

    /// A peer's message has come.
    #[inline(never)]
    fn on_packet(&mut self, rail: usize, packet: Packet<P>) {
        // Whoever keeps the packet takes it from here.
        let mut packet = Some(packet);
        if self.deliver(rail, &mut packet).is_none() {
            self.conns.mailbox.count_dropped();
        }
        self.conns.transport.recycle(packet);
    }

    /// Returns `None` if the message came to nothing.
    #[inline(always)]
    fn deliver(&mut self, rail: usize, packet: &mut Option<Packet<P>>) -> Option<()> {
        match decode::<P>(packet.as_ref()?) {
            Some((to, Message::Advert(&advert))) => self.conns.with_write_sender(
                ConnectionId(to),
                #[inline(always)]
                |sender, cx| {
                    *packet = packet
                        .take()
                        .and_then(|taken| sender.on_advert(cx, advert, taken));
                    Ok(())
                },
            )?,
            Some((to, Message::Eager(eager, payload))) => {
                let number = eager.number.get();
                self.conns
                    .transport
                    .stats()
                    .rail(rail)
                    .received
                    .count(payload.len() as u32);
                self.conns.with_write_receiver(
                    ConnectionId(to),
                    #[inline(always)]
                    |receiver, cx| receiver.on_eager(cx, number, packet),
                )?;
            }
            Some((to, Message::Bundle(sends))) => {
                return self.on_bundle(rail, ConnectionId(to), sends);
            }
            _ => return rarely(self).deliver_control(packet),
        }
        packet.is_none().then_some(())
    }

    #[inline(never)]
    fn on_bundle(
        &mut self,
        rail: usize,
        id: ConnectionId,
        mut sends: BundledSends<'_>,
    ) -> Option<()> {
        self.conns.with_write_receiver(id, |receiver, cx| {
            sends.try_for_each(|(&filled, payload)| {
                cx.transport
                    .stats()
                    .rail(rail)
                    .received
                    .count(filled.size.get());
                receiver.on_filled_message(cx, filled, payload)
            })
        })
    }

    /// As [`deliver`](Self::deliver), for the messages that not every send needs.
    #[inline(never)]
    fn deliver_control(&mut self, packet: &mut Option<Packet<P>>) -> Option<()> {
        let (to, message) = decode::<P>(packet.as_ref()?)?;
        let (id, conns) = (ConnectionId(to), &mut self.conns);
        match message {
            Message::Routing(_) | Message::Connect(_) | Message::Reject(_) => {
                conns.hand_over(Job::Resolve(packet.take()?));
                Some(())
            }
            Message::Ready => conns.with_any(id, |_, cx| cx.conn.on_ready()),
            Message::Close(&close, filled) => {
                conns.with(id, |role, cx| cx.on_close(role.as_dyn(), close, filled))
            }
            Message::Probe => Some(()),
            Message::RailDown(&down) => self.failover.on_rail_down(conns, id, down),
            Message::Fence(&fence) => self.on_fence_request(id, fence),
            Message::Filled(&filled) => conns
                .with_write_receiver(id, |it, cx| it.on_filled_message(cx, filled, &[]))
                .or_else(|| conns.with_tagged_receiver(id, |it, _| it.on_filled_message())),
            Message::Recall(&recall) => conns.with_write_sender(id, |it, cx| {
                it.on_recall(cx, recall);
                Ok(())
            }),
            Message::Credit(&credit) => conns.with_tagged_sender(id, |it, _| {
                it.on_credit(credit);
                Ok(())
            }),
            Message::Deferred(&deferred) => conns.with_tagged_sender(id, |it, cx| {
                it.on_deferred(cx, deferred);
                Ok(())
            }),
            Message::Announce(&announce) => conns.with_tagged_receiver(id, |it, cx| {
                it.on_announce(cx, announce);
                Ok(())
            }),
            Message::Advert(..) | Message::Eager(..) | Message::Bundle(_) => None,
        }
    }

    #[cold]
    fn on_fence_request(&mut self, id: ConnectionId, fence: Fence) -> Option<()> {
        let will_be_rerouted = self.aborts.reroute_at().is_some();
        let is_needed = self.conns.with_write_receiver(id, |receiver, cx| {
            let is_needed = receiver.on_fence_request(cx, fence)?;
            if !is_needed && !will_be_rerouted {
                cx.conn.mark_pending();
            }
            Ok(is_needed)
        })?;
        if is_needed {
            self.failover.on_fence_request(
                &mut self.conns,
                id,
                fence.rail.into(),
                fence.has_failed != 0,
            );
        }
        Some(())
    }
}
