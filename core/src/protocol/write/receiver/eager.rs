//! Matches eager messages with their receives.
//!
//! Each goes to the first free buffer with its tag, in the receives whose advertisements its sender had
//! not yet seen. Messages may come in any order, and are matched in the order in which they were sent,
//! as the sender does it. Until then each waits in the message buffer, and its receive claims it there.
//!
//! The CPU copies a message into host memory. Into device memory the NIC does, by a write to itself.

use super::Receiver;
use crate::base::{BufferId, Result, rarely};
use crate::mr::Packet;
use crate::msgbuff::Seq;
use crate::platform::Platform;
use crate::protocol::write::shared::{Cx, EAGER_WINDOW};
use crate::rail::Post;
use crate::transport::{Op, OpKind, Payload};
use crate::wire::{self, EAGER_HEADER_BYTES, Eager};

#[inline(always)]
fn parts<P: Platform>(packet: &Packet<P>) -> (&Eager, &[u8]) {
    wire::eager_parts(&packet.bytes()[..**packet])
}

fn seq(number: u64) -> Seq {
    Seq(number as u16)
}

impl<P: Platform> Receiver<P> {
    /// The sender's credit: the message buffer has room for every eager message numbered below this.
    #[inline(always)]
    pub(super) fn eager_credit(&self, cx: &Cx<'_, P>) -> u64 {
        match cx.transport.limits().eager_bytes_max {
            Some(_) => self.eager_oldest + EAGER_WINDOW as u64,
            None => 0,
        }
    }

    /// Takes eager message `number` out of `packet`, unless it is a repeat or has no credit.
    #[inline(always)]
    pub(crate) fn on_eager(
        &mut self,
        cx: &mut Cx<'_, P>,
        number: u64,
        packet: &mut Option<Packet<P>>,
    ) -> Result {
        let is_expected = (self.eager_next..self.eager_credit(cx)).contains(&number);
        let Some(message) = packet.take_if(|_| is_expected) else {
            return rarely(Ok(()));
        };
        if let Err(repeat) = self.eager.exclusive().publish(seq(number), message) {
            *packet = rarely(Some(repeat.value));
        }
        while self.eager.exclusive().peek(seq(self.eager_next)).is_some() {
            self.eager_next += 1;
            if self.has_open_receives() {
                self.match_eager(cx, self.eager_next - 1)?;
            }
        }
        Ok(())
    }

    /// Offers the newest receive to the messages that were waiting for one.
    #[inline(never)]
    pub(super) fn match_waiting_eager(&mut self, cx: &mut Cx<'_, P>) -> Result {
        for number in self.eager_oldest..self.eager_next {
            if self
                .open_request(self.next - 1)
                .is_none_or(|it| it.is_filled())
            {
                break;
            }
            self.match_eager(cx, number)?;
        }
        Ok(())
    }

    /// Moves eager message `number` to its buffer, if it is still waiting and that buffer is open.
    #[inline(always)]
    fn match_eager(&mut self, cx: &mut Cx<'_, P>, number: u64) -> Result {
        let Some(packet) = self.eager.exclusive().peek(seq(number)) else {
            return Ok(());
        };
        let Eager {
            first_receive, tag, ..
        } = *parts::<P>(packet).0;
        let mut receives = first_receive.get().max(self.oldest)..self.next;
        let free = |receive| Some((receive, self.open_request(receive)?.first_free(tag.get())?));
        let Some((receive, index)) = receives.find_map(free) else {
            return Ok(());
        };
        let packet = self
            .eager
            .exclusive()
            .claim(seq(number))
            .expect("it is waiting");
        let request = self.request(receive).as_mut().expect("it is open");
        let Some(size) = request.buffers()[index].copy_in(parts::<P>(&packet).1) else {
            request.reserve(&mut cx.shared.slots, index);
            return self
                .copy_by_nic(cx, packet, BufferId::new(receive, index))
                .map(drop);
        };
        cx.transport.recycle(packet);
        request.fill(&mut cx.narrow(|it| &mut it.slots), index, size)?;
        self.complete_eager(number);
        self.finish_if_filled(cx, receive);
        Ok(())
    }

    /// Eager message `number` has left, which may give the sender more credit.
    #[inline(always)]
    fn complete_eager(&mut self, number: u64) {
        let completed = self.eager.exclusive().complete(seq(number));
        debug_assert!(completed.is_ok(), "its receive has claimed it");
        self.eager_oldest += u64::from(self.eager.tail().since(seq(self.eager_oldest)));
    }

    /// Has the NIC copy a message into the reserved `buffer`, and returns whether the rail took that.
    #[inline(never)]
    fn copy_by_nic(
        &mut self,
        cx: &mut Cx<'_, P>,
        packet: Packet<P>,
        buffer: BufferId,
    ) -> Result<bool> {
        let (eager, payload) = parts::<P>(&packet);
        let (number, op) = (
            eager.number.get(),
            cx.op(OpKind::EagerCopy(buffer), payload.len() as u32),
        );
        let mut packet = Some(packet);
        let post = self.post_copy(cx, op, buffer, &mut packet);
        if let Some(refused) = packet {
            self.refused_copies.push((refused, buffer));
            cx.conn.mark_pending();
            return post.map(|_| false);
        }
        self.complete_eager(number);
        Ok(true)
    }

    /// Posts the copies that the rail refused, and returns whether none is left.
    pub(super) fn post_refused_copies(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        while let Some((packet, buffer)) = self.refused_copies.pop() {
            if !self.copy_by_nic(cx, packet, buffer)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The rail that has refused a copy, if one has.
    pub(crate) fn rail_of_refused_copy(&self, cx: &Cx<'_, P>) -> Option<usize> {
        (!self.refused_copies.is_empty()).then(|| rail_for_copies(cx))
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
        cx.transport.write_own(rail, op, span, payload)
    }
}

/// One of the connection's own rails, since a flush reads on no other.
fn rail_for_copies<P: Platform>(cx: &Cx<'_, P>) -> usize {
    let route = cx.conn.route();
    route.nearest(
        route.preferred_home(),
        cx.transport.loopback().peer().disabled(),
    )
}
