//! The calls that a connection's owner makes, once it has the engine's lock.

use core::iter;

use super::Driver;
use crate::base::{ConnectionId, RequestId, Result};
use crate::engine::connection::AnyRole;
use crate::mr::Slice;
use crate::platform::Platform;
use crate::protocol::write::{NewSend, Operation};
use crate::wire::{Location, RemoteBuffer};

impl<P: Platform> Driver<P> {
    /// Returns whether connection `id` has taken `send`.
    #[inline(always)]
    pub(crate) fn send(&mut self, id: ConnectionId, home: usize, send: &NewSend<'_, P>) -> bool {
        // Poll before going eagerly or giving up, since the caller may do nothing but call this again.
        self.offer_send(id, send, false) == Some(true) || {
            self.progress(home);
            self.offer_send(id, send, true) == Some(true)
        }
    }

    #[inline(always)]
    fn offer_send(
        &mut self,
        id: ConnectionId,
        send: &NewSend<'_, P>,
        has_polled: bool,
    ) -> Option<bool> {
        let (role, mut cx) = self.conns.live(id)?;
        let outcome = match role {
            AnyRole::WriteSender(it) => it.send(&mut cx, send, has_polled),
            AnyRole::TaggedSender(it) => it.send(&mut cx, send.request, &send.data),
            _ => Ok(false),
        };
        if has_polled && matches!(outcome, Ok(false)) {
            let bytes = send.data.len() as u32;
            cx.conn.sends.refuse(bytes, send.tag, cx.transport.clock());
        }
        outcome.map_err(|error| self.conns.fail(id, |_| error)).ok()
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
            AnyRole::WriteReceiver(it) => it.receive(&mut cx, request, group, is_one_of_many),
            AnyRole::TaggedReceiver(it) => it.receive(&mut cx, request, &group[0].0),
            _ => Ok(false),
        };
        outcome.map_err(|error| self.conns.fail(id, |_| error)).ok()
    }

    /// Starts a write or a read at `at` in `remote`, which has no bytes if that is `None`. Returns
    /// whether connection `id` has taken it.
    pub(crate) fn start_one_sided(
        &mut self,
        id: ConnectionId,
        request: RequestId,
        (remote, at): (&RemoteBuffer, Option<Location>),
        operation: Operation<'_, P>,
    ) -> Result<bool> {
        let Some((sender, mut cx)) = self.conns.write_sender(id) else {
            return Ok(false);
        };
        sender.admit(remote)?;
        let Some(at) = at else {
            cx.conn.status().finish(request.index(), 0, iter::empty());
            return Ok(true);
        };
        let outcome = sender.start_one_sided(&mut cx, request, at, remote.is_host(), operation);
        Ok(cx.check(sender, outcome) == Some(true))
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
