//! Hands each completion to the connection that it concerns.

use super::Driver;
use crate::base::{ConnectionId, Error};
use crate::conn::role::Role;
use crate::engine::connection::AnyRole;
use crate::engine::mailbox::Job;
use crate::mr::{Packet, decode};
use crate::platform::Platform;
use crate::rail::Token;
use crate::transport::{Op, OpKind, Polled};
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
        while let Some(polled) = self.conns.transport.next(rail) {
            match polled {
                Polled::Landed { immediate, len } => self.on_landed(rail, immediate, len),
                Polled::Message(packet) => self.on_packet(rail, packet),
                Polled::Done(op, token) => self.on_done(rail, op, token),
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
    fn on_landed(&mut self, rail: usize, bits: u32, len: u32) {
        self.conns.transport.count_received(rail, len);
        let immediate = Immediate::from_bits(bits);
        let Some(owner) = self.conns.write.owner_of(immediate.slot) else {
            return self.conns.mailbox.count_dropped();
        };
        if let Some((AnyRole::WriteReceiver(receiver), mut cx)) =
            self.conns.context(owner.connection)
            && !cx.conn.has_ended()
        {
            let outcome = receiver.on_stripe(&mut cx, owner.buffer, immediate, len);
            cx.check(&mut **receiver, outcome);
        }
    }

    /// The operation that had `token` has succeeded.
    fn on_done(&mut self, rail: usize, op: Op, token: Token) {
        let (conns, id) = (&mut self.conns, op.connection);
        match op.kind {
            OpKind::Advert | OpKind::Control | OpKind::Abandoned { .. } => {}
            OpKind::Write(stripe) | OpKind::Read(stripe) | OpKind::ReadBack(stripe) => {
                conns.write.on_stripe_done(&mut conns.transport, rail, op);
                if let Some((sender, mut cx)) = conns.write_sender(id) {
                    sender.on_stripe_done(&mut cx, stripe);
                }
            }
            OpKind::Data(request) if let Some((sender, mut cx)) = conns.write_sender(id) => {
                sender.on_delivered(&mut cx, rail, request)
            }
            OpKind::Data(request) | OpKind::TaggedSend(request) => {
                conns.with(id, |it, cx| it.on_delivered(cx, rail, request));
            }
            OpKind::TaggedRecv(buffer) | OpKind::EagerCopy(buffer) => {
                if !op.kind.is_rma() {
                    conns.transport.count_received(rail, op.len);
                }
                let size = Some(op.len);
                conns.try_with(id, |it, cx| it.on_buffer_done(cx, buffer, size));
            }
            OpKind::Flush(flush) => _ = conns.with(id, |_, cx| cx.conn.on_flush_read(flush)),
            OpKind::Probe { .. } => self
                .failover
                .prober
                .on_answered(&conns.transport, rail, token),
            OpKind::Connect => _ = conns.with(id, |_, cx| cx.conn.note_reached()),
            OpKind::Reject => conns.fail(id, |_| Error::Refused),
            OpKind::Free | OpKind::Recv => conns.mailbox.count_dropped(),
        }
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
    fn deliver(&mut self, rail: usize, packet: &mut Option<Packet<P>>) -> Option<()> {
        let (to, message) = decode::<P>(packet.as_ref()?)?;
        let (id, conns) = (ConnectionId(to), &mut self.conns);
        match message {
            Message::Advert(&advert) => {
                let (sender, mut cx) = conns.write_sender(id)?;
                sender.on_advert(&mut cx, advert, packet)
            }
            Message::Eager(eager, payload) => {
                let (number, len) = (eager.number.get(), payload.len() as u32);
                conns.transport.count_received(rail, len);
                let (receiver, mut cx) = conns.write_receiver(id)?;
                let outcome = receiver.on_eager(&mut cx, number, packet);
                cx.check(receiver, outcome).filter(|()| packet.is_none())
            }
            Message::Bundle(sends) => {
                let (receiver, mut cx) = conns.write_receiver(id)?;
                let outcome = receiver.on_bundle(&mut cx, rail, sends);
                cx.check(receiver, outcome)
            }
            Message::Routing(_) | Message::Connect(_) | Message::Reject(_) => {
                conns.hand_over(Job::Resolve(packet.take()?));
                Some(())
            }
            Message::Ready(_) => conns.with(id, |_, cx| cx.conn.on_ready()),
            Message::Close(&close, filled) => {
                conns.try_with(id, |role, cx| cx.on_close(role, close, filled))
            }
            Message::Probe(_) => Some(()),
            Message::RailDown(&down) => self.failover.on_rail_down(conns, id, down),
            Message::Fence(&fence) => self.on_fence_request(id, fence),
            message => conns.try_with(id, |role, cx| match cx.conn.has_ended() {
                true => Ok(None),
                false => Ok(role.on_message(cx, message)?.then_some(())),
            })?,
        }
    }

    #[cold]
    fn on_fence_request(&mut self, id: ConnectionId, fence: Fence) -> Option<()> {
        let (receiver, mut cx) = self.conns.write_receiver(id)?;
        let is_needed = receiver.on_fence_request(&mut cx, fence);
        if cx.check(receiver, is_needed)? {
            self.failover.on_fence_request(&mut self.conns, id, fence);
        } else if self.aborts.reroute_at().is_none() {
            cx.mark_pending();
        }
        Some(())
    }
}
