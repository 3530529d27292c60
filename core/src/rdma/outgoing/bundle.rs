//! Small sends that travel together in one message, which costs less than a write for each.
//!
//! Each has met its buffer and names it, so a bundle needs no credit and no order, and may come twice.

use core::iter;

use super::send::Target;
use super::{Offered, Outgoing};
use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::packet::Packet;
use crate::rdma::wire::{BUNDLE, Encoder, Landed};
use crate::rdma::{Error, RequestId};

/// In a stream of small sends the next advertisements are on their way, and to wait some polls
/// for them costs less than an eager message for each send.
const PATIENCE: u8 = 64;

/// A bundle that has not been posted.
pub(super) struct Bundle<P: Platform> {
    pub(super) packet: Packet<P>,
    /// Each send in it leads to the one before.
    newest: RequestId,
}

impl<P: Platform> Outgoing<P> {
    #[inline(always)]
    pub(super) fn prefers_bundle(&self, io: &Io<P>, offered: &Offered<'_, P>) -> bool {
        (offered.one_of_many || self.patience > 0 || io.bounds.bundles_lone_sends)
            && Some(offered.data.len()) <= io.bounds.bundle_bytes_max
    }

    /// As [`send_to_buffer`](Self::send_to_buffer), in a bundle if it can go that way.
    #[inline(never)]
    pub(super) fn send_in_bundle(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        offered: &Offered<'_, P>,
        has_polled: bool,
    ) -> Result<bool, Error> {
        if self.add_to_bundle(link, io, request, offered, has_polled)? {
            return Ok(true);
        }
        self.send_to_buffer(link, io, request, offered, has_polled)
    }

    #[inline(always)]
    fn add_to_bundle(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        offered: &Offered<'_, P>,
        has_polled: bool,
    ) -> Result<bool, Error> {
        let found = self.current.as_ref().and_then(|it| it.find(offered.tag));
        let (Some((buffer, offer)), Some(bytes)) = (
            found.filter(|(_, offer)| offer.in_host_memory != 0),
            offered.data.host_bytes(),
        ) else {
            return Ok(false);
        };
        if offered.overflows(offer) && !has_polled {
            return Ok(false);
        }
        let payload = &bytes[..bytes.len().min(offer.capacity.get() as usize)];
        if !self.make_room(link, io, payload.len())? {
            return Ok(false);
        }
        let Some(mut send) = io.sends.take() else {
            return Ok(false);
        };
        let (receive, size) = (self.matched, payload.len() as u32);
        let label = Landed {
            number: receive.into(),
            buffer: buffer as u8,
            size: size.into(),
        };
        let before = self.bundle.as_ref().map(|bundle| bundle.newest);
        let Some(packet) = self.pack(link, io, &label, payload) else {
            io.sends.put(send);
            return Ok(false);
        };
        self.bundle = Some(Bundle {
            packet,
            newest: request,
        });
        send.start_bundled(size, Target { receive, buffer }, before, link.route.home());
        let expects_more = !self.is_idle() || self.patience > 0;
        self.keep(link, io, request, send);
        self.patience = if before.is_some() { PATIENCE } else { 0 };
        link.needs_visit |= expects_more || !self.post_bundle(link, io)?;
        self.use_up(link, io, buffer);
        Ok(true)
    }

    /// Posts the bundle if a send of `len` bytes would not fit. Returns whether one now does.
    fn make_room(&mut self, link: &Link<P>, io: &mut Io<P>, len: usize) -> Result<bool, Error> {
        let used = self.bundle.as_ref().map_or(0, |bundle| *bundle.packet);
        Ok(used + size_of::<Landed>() + len <= io.bounds.packet_bytes
            || self.post_bundle(link, io)?)
    }

    /// Takes the bundle's packet, or else a new one, and adds a send to it.
    fn pack(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        label: &Landed,
        payload: &[u8],
    ) -> Option<Packet<P>> {
        let Some(Bundle { mut packet, .. }) = self.bundle.take() else {
            return io.encode(link.to(), label, |encoder| {
                encoder.set_kind(BUNDLE);
                encoder.extend(payload.len()).copy_from_slice(payload);
            });
        };
        let used = *packet;
        let mut encoder = Encoder::after(packet.bytes_mut(), used);
        *encoder.push() = *label;
        encoder.extend(payload.len()).copy_from_slice(payload);
        *packet = encoder.len();
        Some(packet)
    }

    /// Returns whether no bundle is left.
    pub(super) fn post_bundle(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let Some(Bundle { packet, newest }) = self.bundle.take() else {
            return Ok(true);
        };
        let mut packet = Some(packet);
        let purpose = Purpose::of(Kind::Bundle, link.id, newest);
        let post = io.post(&link.route, &mut packet, purpose);
        self.bundle = packet.map(|packet| Bundle { packet, newest });
        Ok(post? == Post::Accepted)
    }

    /// Whether the send with this number is in a bundle that has not been posted.
    pub(super) fn is_in_unposted_bundle(&self, number: u64) -> bool {
        let send_of = |request: RequestId| self.sends[request.index()].as_ref();
        let newest = self.bundle.as_ref().and_then(|it| send_of(it.newest));
        iter::successors(newest, |send| send_of(send.bundled_after?))
            .any(|send| send.stub.number == number)
    }

    /// The message that carried `newest`, and any sends that were bundled with it, has arrived.
    pub(in crate::rdma) fn on_carried(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        rail: usize,
        newest: RequestId,
    ) {
        let mut next = Some(newest);
        while let Some(request) = next
            && let Some(send) = &mut self.sends[request.index()]
        {
            io.observer.rails[rail].sent.count(send.size);
            next = send.bundled_after.take();
            self.on_placed(link, io, request, 0);
        }
    }
}
