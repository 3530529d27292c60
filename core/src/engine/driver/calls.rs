//! The calls that a connection's owner makes, once it has the engine's lock.

use super::Driver;
use crate::base::{ConnectionId, Error, RequestId, Result, rarely};
use crate::engine::connection::AnyRole;
use crate::mr::Slice;
use crate::platform::Platform;
use crate::protocol::write::{NewSend, Operation};
use crate::wire::{Location, RemoteBuffer};

impl<P: Platform> Driver<P> {
    /// Returns whether connection `id` has taken `send`.
    #[inline(always)]
    pub(crate) fn send(&mut self, id: ConnectionId, home: usize, send: &NewSend<'_, P>) -> bool {
        if self.offer_send(id, send, false) {
            return true;
        }
        // Poll before going eagerly or giving up, since the caller may do nothing but call this again.
        self.progress(home);
        self.offer_send(id, send, true)
    }

    #[inline(always)]
    fn offer_send(&mut self, id: ConnectionId, send: &NewSend<'_, P>, has_polled: bool) -> bool {
        let is_taken = self.conns.with(
            id,
            #[inline(always)]
            |role, cx| {
                let is_taken = match role {
                    _ if cx.conn.has_ended() => return rarely(Ok(false)),
                    AnyRole::WriteSender(it) => it.send(cx, send, has_polled)?,
                    AnyRole::TaggedSender(it) => it.send(cx, send.request, &send.data)?,
                    _ => return rarely(Ok(false)),
                };
                if has_polled && !is_taken {
                    let bytes = send.data.len() as u32;
                    cx.conn.sends.refuse(bytes, send.tag, cx.transport.clock());
                }
                Ok(is_taken)
            },
        );
        is_taken == Some(true)
    }

    /// Returns whether connection `id` has taken the receive of `group` as `request`.
    #[inline(always)]
    pub(crate) fn receive(
        &mut self,
        id: ConnectionId,
        request: RequestId,
        group: &[(Slice<'_, P>, i32)],
        is_one_of_many: bool,
    ) -> bool {
        let is_taken = self.conns.with(
            id,
            #[inline(always)]
            |role, cx| match role {
                _ if cx.conn.has_ended() => rarely(Ok(false)),
                AnyRole::WriteReceiver(it) => it.receive(cx, request, group, is_one_of_many),
                AnyRole::TaggedReceiver(it) => it.receive(cx, request, &group[0].0),
                _ => rarely(Ok(false)),
            },
        );
        is_taken == Some(true)
    }

    /// Checks that the receiver of connection `id` exported `remote`.
    pub(crate) fn admit(&mut self, id: ConnectionId, remote: &RemoteBuffer) -> Result {
        match self
            .conns
            .with_write_sender(id, |it, _| Ok(it.admit(remote)))
        {
            Some(false) => Err(Error::ForeignRemoteBuffer),
            _ => Ok(()),
        }
    }

    /// Starts a write or a read on connection `id`, and returns whether it was taken. `remote` is its
    /// location at the peer and whether that is host memory, or `None` if it has no bytes. `operation`
    /// makes its local side.
    pub(crate) fn start_one_sided(
        &mut self,
        id: ConnectionId,
        request: RequestId,
        remote: Option<(Location, bool)>,
        operation: Operation<'_, P>,
    ) -> bool {
        let is_taken = self.conns.with_write_sender(id, |sender, cx| {
            let Some((location, is_host)) = remote else {
                cx.conn
                    .status()
                    .finish(request.index(), 0, core::iter::empty());
                return Ok(true);
            };
            sender.start_one_sided(cx, request, location, is_host, operation)
        });
        is_taken == Some(true)
    }

    pub(crate) fn recall(&mut self, id: ConnectionId) {
        self.conns.with_write_receiver(id, |it, cx| it.recall(cx));
    }

    pub(crate) fn export(
        &mut self,
        id: ConnectionId,
        buffer: Slice<'_, P>,
    ) -> Option<RemoteBuffer> {
        self.conns
            .with_write_receiver(id, |receiver, cx| Ok(receiver.export(cx, buffer)))
    }

    /// Posts what connection `id` owes, such as the flushes that its owner has queued.
    pub(crate) fn post_now(&mut self, id: ConnectionId) {
        self.conns.with_any(id, |role, cx| cx.post_pending(role));
    }
}
