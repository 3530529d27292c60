//! Matches eager messages with their receives.
//!
//! Each goes to the first free buffer with its tag, in the receives whose advertisements its sender had
//! not yet seen. Messages may come in any order, and are matched in the order in which they were sent,
//! as the sender does it. Until then each waits in the message buffer, and its receive claims it there.
//!
//! The CPU copies a message into host memory. Into device memory the NIC does, by a write to itself.

use super::Receiver;
use crate::base::{BufferId, MAX_RECEIVES, Result, rarely};
use crate::conn::role::Context;
use crate::mr::{Packet, contents};
use crate::msgbuff::Seq;
use crate::platform::Platform;
use crate::protocol::write::shared::{Cx, EAGER_WINDOW};
use crate::rail::Post;
use crate::transport::{Op, OpKind, Opcode, Payload};
use crate::wire::{self, EAGER_HEADER_BYTES, Eager};

fn parts<P: Platform>(packet: &Packet<P>) -> (&Eager, &[u8]) {
    wire::eager_parts(contents::<P>(packet))
}

fn seq(number: u64) -> Seq {
    Seq(number as u16)
}

impl<P: Platform> Receiver<P> {
    /// The sender's credit: the message buffer has room for every eager message numbered below this.
    pub(super) fn eager_credit(&self, cx: &Cx<'_, P>) -> u64 {
        match cx.transport.limits().eager_below {
            0 => 0,
            _ => self.eager_oldest + EAGER_WINDOW as u64,
        }
    }

    /// Takes the `eager` message out of `packet`, unless it is a repeat or has no credit.
    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        cx: &mut Cx<'_, P>,
        eager: &Eager,
        packet: &mut Option<Packet<P>>,
    ) -> Result {
        let number = eager.number.get();
        self.ring_window.note_read_before(eager.first_receive.get());
        let is_expected = (self.eager_next..self.eager_credit(cx)).contains(&number);
        let Some(message) = packet.take_if(|_| is_expected) else {
            return rarely(Ok(()));
        };
        if let Err(repeat) = self.eager.exclusive(seq(number)).publish(message) {
            *packet = rarely(Some(repeat.value));
        }
        let mut is_in_order = number == self.eager_next;
        while is_in_order {
            self.eager_next += 1;
            if self.has_open_receives() {
                self.match_eager(cx, self.eager_next - 1)?;
            }
            is_in_order = self.eager.exclusive(seq(self.eager_next)).peek().is_some();
        }
        Ok(())
    }

    /// Offers the newest receive to the messages that were waiting for one.
    #[inline(never)]
    pub(super) fn match_waiting_eager(&mut self, cx: &mut Cx<'_, P>) -> Result {
        for number in self.eager_oldest..self.eager_next {
            let newest = self.open_request(self.next - 1);
            if newest.is_none_or(|it| it.is_filled()) {
                break;
            }
            self.match_eager(cx, number)?;
        }
        Ok(())
    }

    /// Moves eager message `number` to its buffer, if it is still waiting and that buffer is open.
    #[inline(always)]
    fn match_eager(&mut self, cx: &mut Cx<'_, P>, number: u64) -> Result {
        let mut slot = self.eager.exclusive(seq(number));
        let Some(packet) = slot.peek() else {
            return Ok(());
        };
        let (eager, _) = parts::<P>(packet);
        for receive in eager.first_receive.get().max(self.oldest)..self.next {
            let Some(request) = &mut self.requests[receive as usize % MAX_RECEIVES] else {
                continue;
            };
            let Some(index) = request.first_free(eager.tag.get()) else {
                continue;
            };
            let packet = slot.claim().expect("it is waiting");
            let Some(size) = request.buffers()[index].copy_in(parts::<P>(&packet).1) else {
                request.reserve(&mut cx.shared.slots, index);
                self.unposted_copies
                    .push((packet, BufferId::new(receive, index)));
                return self.post_copies(cx).map(drop);
            };
            slot.complete().expect("it has been claimed");
            cx.transport.recycle(packet);
            request.fill(&mut cx.slots(), index, size)?;
            self.update_credit();
            self.finish_if_filled(cx, receive);
            break;
        }
        Ok(())
    }

    /// An eager message has left, which may give the sender more credit.
    #[inline(always)]
    fn update_credit(&mut self) {
        self.eager_oldest += match self.eager_next - self.eager_oldest {
            1 => 1,
            _ => self.eager.tail().since(seq(self.eager_oldest)).into(),
        };
    }

    /// Has the NIC copy messages into their reserved buffers, oldest first. Returns whether none is left.
    #[inline(never)]
    pub(super) fn post_copies(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        while let Some((packet, buffer)) = self.unposted_copies.pop_at(0) {
            let (eager, payload) = parts::<P>(&packet);
            let number = seq(eager.number.get());
            let op = cx.op(OpKind::EagerCopy(buffer), payload.len() as u32);
            let mut packet = Some(packet);
            let post = self.post_copy(cx, op, buffer, &mut packet);
            if let Some(refused) = packet {
                self.unposted_copies.insert(0, (refused, buffer));
                cx.mark_pending();
                return post.map(|_| false);
            }
            let completed = self.eager.exclusive(number).complete();
            completed.expect("it has been claimed");
            self.update_credit();
        }
        Ok(true)
    }

    /// Posts `op`, the copy of as much of `packet` as fits into the reserved `buffer`.
    pub(crate) fn post_copy(
        &self,
        cx: &mut Cx<'_, P>,
        mut op: Op,
        buffer: BufferId,
        packet: &mut Option<Packet<P>>,
    ) -> Result<Post> {
        let request = self.open_request(buffer.receive.into());
        let span = request.and_then(|it| it.buffers()[usize::from(buffer.index)].span());
        let span = span.expect("a reserved buffer stays open until it is filled");
        op.len = op.len.min(span.len());
        // All the connection's rails may be disabled while others work. A copy then keeps its tries
        // until a probe has settled that.
        let (rail, own) = (rail_for_copies(cx), cx.transport.loopback().peer());
        if own.disabled().contains(rail) && !own.health(|health| health.is_dead(rail)) {
            return Ok(Post::Refused);
        }
        let payload = Payload::Packet {
            packet,
            offset: EAGER_HEADER_BYTES,
            len: op.len as usize,
        };
        cx.transport
            .transmit_to_self(rail, op, Opcode::WriteOwn(span), payload)
    }
}

/// One of the connection's own rails, since a flush reads on no other.
pub(super) fn rail_for_copies<P: Platform, S>(cx: &Context<'_, P, S>) -> usize {
    let (route, own) = (cx.conn.route(), cx.transport.loopback().peer());
    route.nearest(route.preferred_home(), own.disabled())
}
