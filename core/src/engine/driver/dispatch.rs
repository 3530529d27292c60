//! Hands each completion to the connection that it concerns.

use super::Driver;
use crate::base::{BufferId, ConnectionId, Error, RequestId, rarely};
use crate::engine::connection::AnyRole;
use crate::engine::mailbox::Job;
use crate::mr::{Packet, decode};
use crate::platform::Platform;
use crate::transport::{Done, Op, OpKind, Polled, StripeId};
use crate::wire::{Fence, Immediate, Message};

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns whether there were any.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize) -> bool {
        let queue = self.conns.queue(rail);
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
        while let Some(polled) = self.conns.queue(rail).next() {
            match polled {
                Polled::Landed { immediate, len } => self.on_landed(rail, immediate, len),
                Polled::Message(packet) => self.on_packet(rail, packet),
                Polled::Done(done) => self.on_done(rail, done),
            }
        }
        self.conns.transport.end_batch(rail);
        if !self.conns.holds_packet()
            && let Err(error) = self.conns.transport.post_receives(rail)
            // A NIC that has died may take receives again later.
            && !self.conns.transport.loopback().peer().fails_over()
        {
            self.close_rails(error);
        }
    }

    /// A peer's write is in place.
    #[inline(always)]
    fn on_landed(&mut self, rail: usize, bits: u32, len: u32) {
        self.conns.transport.count_received(rail, len);
        let immediate = Immediate::from_bits(bits);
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
                self.on_delivered(id, rail, request);
            }
            OpKind::TaggedRecv(buffer) => {
                let (len, id) = (done.len, transport.finish(rail, done).connection);
                transport.count_received(rail, len);
                self.on_buffer_done(id, buffer, len);
            }
            _ => self.on_other_done(rail, done),
        }
    }

    #[inline(never)]
    fn on_other_done(&mut self, rail: usize, done: Done) {
        let (conns, token) = (&mut self.conns, done.token());
        let op = conns.transport.finish(rail, done);
        let id = op.connection;
        match op.kind {
            OpKind::Bundle(newest) => self.on_delivered(id, rail, newest),
            OpKind::EagerCopy(buffer) => self.on_buffer_done(id, buffer, op.len),
            OpKind::Read(stripe) => {
                let transport = &mut conns.transport;
                transport.count_received(rail, op.len);
                conns.write.on_stripe_done(transport, rail, op.len);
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

    fn on_delivered(&mut self, id: ConnectionId, rail: usize, request: RequestId) {
        self.conns
            .with_any(id, |it, cx| it.on_delivered(cx, rail, request));
    }

    fn on_buffer_done(&mut self, id: ConnectionId, buffer: BufferId, len: u32) {
        self.conns.with(id, |it, cx| {
            it.as_dyn().on_buffer_done(cx, buffer, Some(len))
        });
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
        let (to, message) = decode::<P>(packet.as_ref()?)?;
        let id = ConnectionId(to);
        match message {
            Message::Advert(&advert) => self.conns.with_write_sender(
                id,
                #[inline(always)]
                |sender, cx| {
                    if let Some(taken) = packet.take() {
                        *packet = sender.on_advert(cx, advert, taken);
                    }
                    Ok(())
                },
            )?,
            Message::Eager(eager, payload) => {
                let (number, len) = (eager.number.get(), payload.len() as u32);
                self.conns.transport.count_received(rail, len);
                self.conns.with_write_receiver(
                    id,
                    #[inline(always)]
                    |receiver, cx| receiver.on_eager(cx, number, packet),
                )?;
            }
            Message::Bundle(sends) => {
                return self
                    .conns
                    .with_write_receiver(id, |it, cx| it.on_bundle(cx, rail, sends));
            }
            _ => return rarely(self).deliver_control(packet),
        }
        packet.is_none().then_some(())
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
            Message::Ready(_) => conns.with_any(id, |_, cx| cx.conn.on_ready()),
            Message::Close(&close, filled) => {
                conns.with(id, |role, cx| cx.on_close(role.as_dyn(), close, filled))
            }
            Message::Probe(_) => Some(()),
            Message::RailDown(&down) => self.failover.on_rail_down(conns, id, down),
            Message::Fence(&fence) => self.on_fence_request(id, fence),
            message => conns.with(id, |role, cx| match cx.conn.has_ended() {
                true => Ok(None),
                false => Ok(role.as_dyn().on_message(cx, message)?.then_some(())),
            })?,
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
            self.failover.on_fence_request(&mut self.conns, id, fence);
        }
        Some(())
    }
}
