//! The calls that a connection's owner makes, once it has the engine's lock.

use super::Driver;
use crate::base::{ConnectionId, Error, RequestId, Result};
use crate::engine::connection::AnyRole;
use crate::engine::waiter::Waiter;
use crate::mr::Slice;
use crate::platform::Platform;
use crate::protocol::rma::Operation;
use crate::protocol::write::{NewSend, Offer};
use crate::wire::{Location, RemoteBuffer};

impl<P: Platform> Driver<P> {
    /// Offers `send` to connection `id`. A refusal polls if that is due, since the caller may do nothing
    /// but call again.
    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        id: ConnectionId,
        waiter: &mut Waiter,
        send: &NewSend<'_, P>,
    ) -> Offer {
        match self.offer_send(id, send, false) {
            Offer::NeedsPoll => self.poll_and_offer(id, waiter, send),
            Offer::Refused if waiter.is_poll_due(&self.conns.mailbox.reads) => {
                self.poll_and_offer(id, waiter, send)
            }
            offer => offer,
        }
    }

    #[inline(never)]
    fn poll_and_offer(
        &mut self,
        id: ConnectionId,
        waiter: &mut Waiter,
        send: &NewSend<'_, P>,
    ) -> Offer {
        self.progress(waiter);
        self.offer_send(id, send, true)
    }

    #[inline(always)]
    fn offer_send(&mut self, id: ConnectionId, send: &NewSend<'_, P>, has_polled: bool) -> Offer {
        let Some((role, mut cx)) = self.conns.live(id) else {
            return Offer::Refused;
        };
        let outcome = match role {
            AnyRole::WriteSender(it) => it.sends.send(&mut cx.part(), send, has_polled),
            AnyRole::TaggedSender(it) => it.send(&mut cx, send.request, &send.data).map(Offer::of),
            _ => Ok(Offer::Refused),
        };
        if matches!(outcome, Ok(Offer::Refused)) {
            let bytes = send.data.len() as u32;
            cx.conn.sends.refuse(bytes, send.tag, cx.transport.clock());
        }
        outcome.unwrap_or_else(|error| {
            self.conns.fail(id, |_| error);
            Offer::Refused
        })
    }

    /// Has sender `id` look in its ring, and returns whether an eager send still waits for its advertisement.
    pub(crate) fn match_eager_sends(&mut self, id: ConnectionId) -> bool {
        self.conns.write_sender(id).is_some_and(|(sender, mut cx)| {
            sender.read_ring(&mut cx);
            sender.has_unmatched()
        })
    }

    /// Returns whether connection `id` has taken the receive of `group` as `request`, unless it has ended.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        id: ConnectionId,
        request: RequestId,
        group: &[(Slice<'_, P>, i32)],
        is_one_of_many: bool,
    ) -> Option<bool> {
        let (role, mut cx) = self.conns.live(id)?;
        let outcome = match role {
            AnyRole::WriteReceiver(it) => {
                it.receive(&mut cx.part(), request, group, is_one_of_many)
            }
            AnyRole::TaggedReceiver(it) => it.receive(&mut cx, request, &group[0].0),
            _ => Ok(false),
        };
        outcome.map_err(|error| self.conns.fail(id, |_| error)).ok()
    }

    /// Starts a write or a read at `at` in `remote`. Returns whether connection `id` has taken it.
    pub(crate) fn start_one_sided(
        &mut self,
        id: ConnectionId,
        request: RequestId,
        (remote, at): (&RemoteBuffer, Location),
        operation: Operation<'_, P>,
    ) -> Result<bool> {
        let Some((AnyRole::WriteSender(sender), mut cx)) = self.conns.live(id) else {
            return Ok(false);
        };
        if !sender.sends.was_exported(remote) {
            return Err(Error::ForeignRemoteBuffer);
        }
        let outcome = (sender.one_sided).start(&mut cx.part(), request, (remote, at), operation);
        Ok(cx.check(sender, outcome).is_some())
    }

    pub(crate) fn allow_idle_receives(&mut self, id: ConnectionId) {
        (self.conns).with(id, |_, cx| cx.conn.allows_idle_receives = true);
    }

    pub(crate) fn recall(&mut self, id: ConnectionId) {
        if let Some((receiver, mut cx)) = self.conns.write_receiver(id) {
            receiver.recall();
            cx.post_pending(receiver);
        }
    }

    pub(crate) fn export(&mut self, id: ConnectionId, data: Slice<'_, P>) -> Option<RemoteBuffer> {
        let (receiver, mut cx) = self.conns.write_receiver(id)?;
        Some(receiver.export(&mut cx, data))
    }

    /// Posts what connection `id` owes, such as the flushes that its owner has queued.
    pub(crate) fn post_now(&mut self, id: ConnectionId) {
        self.conns.with(id, |role, cx| cx.post_pending(role));
    }
}
