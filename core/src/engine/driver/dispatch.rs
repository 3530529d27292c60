//! Hands each completion to the connection that it concerns.

use super::{BATCH, Driver};
use crate::base::{ConnectionId, Error, StepId};
use crate::conn::role::Role;
use crate::engine::connection::AnyRole;
use crate::engine::mailbox::Job;
use crate::engine::protocols::{Cx, DynRole};
use crate::mr::{Packet, decode};
use crate::platform::Platform;
use crate::rail::{Completion, Token};
use crate::transport::{Op, OpKind};
use crate::wire::{Fence, Immediate, Message, PutImmediate};

impl<P: Platform> Driver<P> {
    /// Reads one batch of completions from `rail`, and returns how many there were. An error counts as
    /// a full batch, since more may wait behind it.
    #[inline(always)]
    pub(super) fn poll(&mut self, rail: usize) -> usize {
        let queue = self.conns.queue(rail);
        match queue.poll(&mut self.batch) {
            Ok(count) => {
                if count | queue.receives_wanted() != 0 {
                    self.dispatch(rail, count);
                }
                count
            }
            Err(error) => {
                if let Err(fatal) = self.failover.on_cq_error(&mut self.conns, rail, error) {
                    self.close_rails(fatal);
                }
                self.conns.mailbox.note_activity();
                BATCH
            }
        }
    }

    #[inline(always)]
    fn dispatch(&mut self, rail: usize, count: usize) {
        for index in 0..count.min(BATCH) {
            match self.batch[index] {
                Completion::Landed { immediate, len } => match PutImmediate::from_bits(immediate) {
                    None => self.on_landed(rail, immediate, len),
                    Some(immediate) => self.on_put_landed(immediate),
                },
                Completion::Done { token, len } => self.on_done(rail, token, len),
            }
        }
        self.conns.transport.end_batch(rail);
        if count > 0 {
            self.conns.mailbox.note_activity();
        }
        if self.conns.queue(rail).receives_wanted() > 0 {
            self.post_receives(rail);
        }
    }

    #[inline(never)]
    fn post_receives(&mut self, rail: usize) {
        if !self.conns.holds_packet()
            && let Err(error) = self.conns.transport.post_receives(rail)
            // A NIC that has died may take receives again later.
            && !self.conns.transport.loopback().peer().fails_over()
        {
            self.close_rails(error);
        }
    }

    /// A peer's write is in place.
    #[inline(never)]
    fn on_landed(&mut self, rail: usize, bits: u32, len: u32) {
        let immediate = Immediate::from_bits(bits);
        let Some(owner) = self.conns.protocols.write.owner_of(immediate.slot) else {
            return self.conns.mailbox.count_dropped();
        };
        self.conns.transport.count_received(rail, len);
        if let Some((AnyRole::WriteReceiver(receiver), mut cx)) =
            self.conns.context(owner.connection)
            && !cx.conn.has_ended()
        {
            let outcome = receiver.on_stripe(&mut cx.part(), owner.buffer, immediate, len);
            cx.check(receiver, outcome);
        }
    }

    /// A peer's put is in place. Its initiator reports the bytes.
    #[inline(never)]
    fn on_put_landed(&mut self, immediate: PutImmediate) {
        if let Some(index) = self.conns.protocols.rma.immediates.link_of(immediate)
            && let Some((AnyRole::Target(target), mut cx)) = self.conns.context(index)
            && let Some(outcome) = target.on_landed(&mut cx.part(), immediate)
        {
            cx.check(target, outcome);
        } else {
            self.conns.mailbox.count_dropped();
        }
    }

    /// The operation with `token` has succeeded. If it is a receive, its message has `len` bytes.
    #[inline(never)]
    fn on_done(&mut self, rail: usize, token: Token, len: u32) {
        let (op, packet) = self.conns.queue(rail).end(token);
        if let Some(mut packet) = packet {
            if op.kind == OpKind::Recv {
                *packet = len as usize;
                return self.on_packet(rail, packet);
            }
            self.conns.transport.recycle(packet);
        }
        let (conns, id) = (&mut self.conns, op.connection);
        match op.kind {
            OpKind::RingAdvert(entry) => {
                if let Some((receiver, _)) = conns.write_receiver(id) {
                    receiver.on_ring_write_done(entry);
                }
            }
            OpKind::Write(stripe) => {
                conns.transport.on_stripe_done(rail, op);
                if let Some((sender, mut cx)) = conns.write_sender(id) {
                    sender.on_stripe_done(&mut cx, stripe);
                }
            }
            OpKind::Put(step)
            | OpKind::Get(step)
            | OpKind::ReadBack(step)
            | OpKind::Notice(step) => self.on_step_done(rail, op, step),
            OpKind::TaggedSend(request) => {
                if let Some((AnyRole::TaggedSender(sender), mut cx)) = conns.live(id) {
                    sender.on_delivered(&mut cx, rail, request);
                }
            }
            OpKind::TaggedRecv(buffer)
                if let Some((AnyRole::TaggedReceiver(it), mut cx)) = conns.live(id) =>
            {
                cx.transport.count_received(rail, len);
                let outcome = it.on_buffer_done(&mut cx, buffer, Some(len));
                cx.check(it, outcome);
            }
            OpKind::Advert | OpKind::Barrier | OpKind::Control | OpKind::Abandoned { .. } => {}
            _ => self.on_other_done(rail, op, token, len),
        }
    }

    #[inline(always)]
    fn on_step_done(&mut self, rail: usize, op: Op, step: StepId) {
        self.conns.transport.on_stripe_done(rail, op);
        if let Some((initiator, mut cx)) = self.conns.initiator(op.connection) {
            initiator.on_done(&mut cx, step);
        }
    }

    #[inline(never)]
    fn on_other_done(&mut self, rail: usize, op: Op, token: Token, len: u32) {
        let (conns, id) = (&mut self.conns, op.connection);
        match op.kind {
            OpKind::Data(request) => {
                _ = conns.with(id, |it, cx| it.on_delivered(cx, rail, request))
            }
            OpKind::TaggedRecv(buffer) => {
                _ = conns.try_with(id, |it, cx| it.on_buffer_done(cx, buffer, Some(len)))
            }
            OpKind::EagerCopy(buffer) => {
                _ = conns.try_with(id, |it, cx| it.on_buffer_done(cx, buffer, Some(op.len)))
            }
            OpKind::Flush(flush) => _ = conns.with(id, |_, cx| cx.conn.on_flush_read(flush)),
            OpKind::Probe { .. } => self
                .failover
                .prober
                .on_answered(&conns.transport, rail, token),
            OpKind::Connect => _ = conns.with(id, |_, cx| cx.conn.note_reached()),
            OpKind::Reject => conns.fail(id, |_| Error::Refused),
            _ => conns.mailbox.count_dropped(),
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
                let (eager, len) = (*eager, payload.len() as u32);
                conns.transport.count_received(rail, len);
                let (receiver, mut cx) = conns.write_receiver(id)?;
                let outcome = receiver.on_eager(&mut cx, &eager, packet);
                cx.check(receiver, outcome).filter(|()| packet.is_none())
            }
            Message::Bundle(sends) => {
                let (receiver, mut cx) = conns.write_receiver(id)?;
                let outcome = receiver.on_bundle(&mut cx, rail, sends);
                cx.check(receiver, outcome)
            }
            Message::Notice(..) => {
                let (AnyRole::Target(target), mut cx) = conns.live(id)? else {
                    return None;
                };
                let outcome = target.on_notice(&mut cx.part(), packet);
                cx.check(target, outcome)
            }
            Message::Traffic(traffic) => {
                conns.transport.count_reported(traffic);
                Some(())
            }
            Message::Routing(..) | Message::Connect(_) | Message::Reject(_) => {
                conns.hand_over(Job::Resolve(packet.take()?));
                Some(())
            }
            Message::Ready(_) => conns.with(id, |_, cx| cx.conn.on_ready()),
            Message::Close(&close, trailer) => {
                conns.try_with(id, |role, cx| cx.on_close(role, close, trailer))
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
        self.conns.live(id)?;
        let request = |role: &mut DynRole<P>, cx: &mut Cx<'_, P>| role.on_fence_request(cx, fence);
        if self.conns.try_with(id, request)?? {
            self.failover.on_fence_request(&mut self.conns, id, fence);
        } else if self.aborts.reroute_at().is_none() {
            self.conns.mark_pending(id.index());
        }
        Some(())
    }
}
