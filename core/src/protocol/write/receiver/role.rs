//! What RDMA's receiver does as its connection opens, waits and ends.

use core::borrow::BorrowMut;
use core::mem;

use zerocopy::FromBytes;

use super::Receiver;
use super::eager::rail_for_copies;
use crate::base::{BufferId, Error, Result};
use crate::conn::Conn;
use crate::conn::role::{Context, Exposure, Role};
use crate::mr::MrState;
use crate::msgbuff::Parked;
use crate::platform::Platform;
use crate::protocol::write::shared::{Cx, Shared};
use crate::rail::RailError;
use crate::stats::{StallReason, Wait, Work};
use crate::wire::{Fence, Filled, Message, Recall};

impl<P: Platform> Receiver<P> {
    /// Returns whether the sender has been told of the last recall.
    fn send_recall(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let before = self.recalled.into();
        self.owes_recall = self.owes_recall && !cx.notify(&Recall { before })?;
        Ok(!self.owes_recall)
    }

    /// Does what a sender that has closed no longer can: returns the free buffers of the recalled
    /// group that it had begun. Failing that group would lose the messages in the others.
    fn take_back_recalled(&mut self, cx: &mut Cx<'_, P>, number: u64) -> Result {
        if number == self.oldest && number < self.recalled.min(self.advertised) {
            for buffer in 0..self.open_request(number).map_or(0, |it| it.buffers().len()) {
                self.on_filled_message(cx, Filled::new(number, buffer, Filled::RETURNED), &[])?;
            }
        }
        Ok(())
    }
}

impl<P: Platform, S: BorrowMut<Shared<P>>> Role<P, S> for Receiver<P> {
    fn is_idle(&self) -> bool {
        !self.has_open_receives()
    }

    fn receives_done(&self, _: &Conn<P>) -> u64 {
        self.oldest
    }

    fn uses(&self, _: &Context<'_, P, S>, mr: &MrState<P>) -> bool {
        self.exports.iter().any(|span| span.is_in(mr))
            || self.requests.iter().flatten().any(|it| it.uses(mr))
    }

    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait> {
        let mut buffers = self.open_request(self.oldest)?.buffers().iter();
        let unfilled = buffers.find_map(|it| Some((it.capacity(), it.stall_reason()?)));
        let (bytes, reason) = unfilled.unzip();
        let reason = reason.filter(|_| self.oldest < self.advertised);
        let reason = reason.unwrap_or(StallReason::NoRoom(cx.conn.route().home()));
        Some(Work::Receive.waits(self.oldest, bytes.unwrap_or(0), reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let cx = &mut cx.part();
        if let Some(matched) = cx.conn.remote_receives() {
            self.take_back_recalled(cx, matched)?;
            if self.oldest >= matched && self.has_open_receives() {
                return Err(Error::PeerClosed);
            }
        }
        // The recall goes first, so that no send is cut short by an advertisement that was held back.
        let is_sent =
            cx.conn.is_remote_closed() || (self.send_recall(cx)? && self.advertise(cx)?);
        Ok(is_sent & self.post_copies(cx)?)
    }

    fn on_scan(&mut self, cx: &mut Context<'_, P, S>) {
        const RESET: RailError =
            RailError::new("receive", 104, "a reset of the socket has lost a message");
        let due = mem::replace(&mut self.messages.due, self.messages.sent);
        if self.messages.arrived + self.eager_next < due {
            cx.fail(
                self,
                cx.conn.peer_lost(Some(cx.conn.route().home()), Some(RESET)),
            );
        }
    }

    fn discard(&mut self, cx: &mut Context<'_, P, S>) {
        for (packet, _) in self.unposted_copies.drain(..) {
            cx.transport.recycle(packet);
        }
        for (_, parked) in self.eager.drain() {
            if let Parked::Message(packet) = parked {
                cx.transport.recycle(packet);
            }
        }
    }

    fn on_remote_closed(&mut self, cx: &mut Context<'_, P, S>, trailer: &[u8]) -> Result {
        let cx = &mut cx.part();
        let filled = <[Filled]>::ref_from_bytes(trailer);
        let mut filled = filled
            .map_err(|_| Error::Protocol("its Close is cut short"))?
            .iter();
        filled.try_for_each(|&filled| self.on_filled_message(cx, filled, &[]))
    }

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        let cx = &mut cx.part();
        match message {
            Message::Filled(&filled) => {
                // Any other size tells of a write.
                self.messages.arrived += u64::from(filled.size == 0);
                self.on_filled_message(cx, filled, &[]).map(|()| true)
            }
            Message::Barrier(barrier) => {
                self.messages.sent = self.messages.sent.max(barrier.sends.get());
                Ok(true)
            }
            Message::Ring(ring) if cx.transport.limits().has_rings => {
                self.ring.get_or_insert(ring.location);
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn rail_of_refused_copy(&self, cx: &Context<'_, P, S>) -> Option<usize> {
        (!self.unposted_copies.is_empty()).then(|| rail_for_copies(cx))
    }

    /// The operation was the NIC's copy of an eager message.
    fn on_buffer_done(
        &mut self,
        cx: &mut Context<'_, P, S>,
        buffer: BufferId,
        size: Option<u32>,
    ) -> Result {
        let cx = &mut cx.part();
        // Even after a failure the buffer is free, and needs no abort.
        if let Some(request) = self.request(buffer.receive.into()) {
            request.fill(&mut cx.slots(), buffer.index.into(), size.unwrap_or(0))?;
        }
        if size.is_some() && !cx.conn.has_ended() {
            self.finish_if_filled(cx, self.number_of(buffer));
        }
        Ok(())
    }

    fn on_fence_request(
        &mut self,
        cx: &mut Context<'_, P, S>,
        fence: Fence,
    ) -> Result<Option<bool>> {
        self.fences.on_request(cx, fence, self.oldest).map(Some)
    }

    fn follows_fences(&self) -> bool {
        self.expects_writes()
    }

    fn exposure(&self, conn: &Conn<P>) -> Exposure {
        let mut advertised = (self.oldest..self.advertised).filter_map(|it| self.open_request(it));
        let is_writable = !self.exports.is_empty() || advertised.any(|it| it.is_writable());
        // A sender that has closed in good order has nothing in flight.
        match is_writable && conn.remote_receives().is_none() {
            true => Exposure::Writes {
                routed_at: self.fences.routed_at(),
            },
            false => Exposure::None,
        }
    }

    fn release_buffers(&mut self, cx: &mut Context<'_, P, S>) {
        let cx = &mut cx.part();
        for mut request in self.requests.iter_mut().filter_map(Option::take) {
            request.release(&mut cx.slots());
            cx.shared.receives.put(request);
        }
        (self.oldest, self.advertised) = (self.next, self.next);
        cx.shared.exporters -= usize::from(!self.exports.is_empty());
        for span in self.exports.drain(..) {
            cx.transport.release(span);
        }
    }
}
