//! Small sends that travel together in one message, which costs less than a write for each where
//! posts are slow.
//!
//! Each has met its buffer and names it, so a bundle needs no credit and no order, and may come twice.

use core::iter;

use super::request::Target;
use super::{NewSend, Sender};
use crate::base::{RequestId, Result};
use crate::mr::Packet;
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::rail::Post;
use crate::transport::OpKind;
use crate::wire::{BUNDLE, Encoder, Filled};

/// In a stream of small sends the next advertisements are on their way, and to wait this many polls
/// for them costs less than an eager message for each send.
const EAGER_HOLDOFF: u8 = 64;

impl<P: Platform> Sender<P> {
    /// Starts `send`, which has met `buffer` and whose `payload` fits that. Returns whether it could.
    #[inline(never)]
    pub(super) fn add_to_bundle(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
        buffer: usize,
        payload: &[u8],
    ) -> Result<bool> {
        let used = self.bundle.as_ref().map_or(0, |(packet, _)| **packet);
        let fits = used + size_of::<Filled>() + payload.len() <= cx.transport.limits().packet_bytes;
        if !fits && !self.post_bundle(cx)? {
            return Ok(false);
        }
        let Some(mut request) = cx.shared.sends.take() else {
            return Ok(false);
        };
        let (receive, size) = (self.matched, payload.len() as u32);
        let (packet, before) = self.bundle.take().unzip();
        let Some(packet) = pack(cx, packet, &Filled::new(receive, buffer, size), payload) else {
            cx.shared.sends.put(request);
            return Ok(false);
        };
        self.bundle = Some((packet, send.request));
        request.start_in_message(size, send.tag, Some(Target { receive, buffer }));
        request.bundled_after = before;
        let expects_more = self.in_flight > 0 || self.eager_holdoff > 0;
        self.keep(cx, send.request, request);
        self.eager_holdoff = if before.is_some() { EAGER_HOLDOFF } else { 0 };
        if expects_more || !self.post_bundle(cx)? {
            cx.mark_pending();
        }
        self.use_buffer(cx, buffer);
        Ok(true)
    }

    /// Returns whether no bundle is left.
    pub(super) fn post_bundle(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let Some((packet, newest)) = self.bundle.take() else {
            return Ok(true);
        };
        let mut packet = Some(packet);
        let op = cx.op(OpKind::Data(newest), 0);
        let post = cx.transport.send(cx.conn.route(), op, &mut packet);
        self.bundle = packet.map(|packet| (packet, newest));
        Ok(post? == Post::Accepted)
    }

    /// Whether the send with this number is in a bundle that has not been posted.
    pub(super) fn is_in_unposted_bundle(&self, number: u64) -> bool {
        let request = |id: RequestId| self.requests[id.index()].as_ref();
        let newest = self.bundle.as_ref().and_then(|(_, id)| request(*id));
        iter::successors(newest, |it| request(it.bundled_after?))
            .any(|it| it.started.number == number)
    }
}

/// Adds a send to the `bundle`, or else to a new one.
fn pack<P: Platform>(
    cx: &mut Cx<'_, P>,
    bundle: Option<Packet<P>>,
    filled: &Filled,
    payload: &[u8],
) -> Option<Packet<P>> {
    let Some(mut packet) = bundle else {
        return cx.transport.encode(cx.conn.to(), filled, |encoder| {
            encoder.set_kind(BUNDLE);
            encoder.extend(payload.len()).copy_from_slice(payload);
        });
    };
    let used = *packet;
    let mut encoder = Encoder::after(packet.bytes_mut(), used);
    *encoder.push() = *filled;
    encoder.extend(payload.len()).copy_from_slice(payload);
    *packet = encoder.len();
    Some(packet)
}
