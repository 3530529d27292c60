//! Tells the sender of receives, and where to write: at first, and after each fence.

use zerocopy::FromZeros;

use super::Receiver;
use super::request::ReceiveRequest;
use crate::base::{MAX_GROUP, Result, rarely};
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::rail::{MAX_RAILS, Post};
use crate::transport::{OpKind, Opcode, Payload};
use crate::wire::{ADVERT_RUN, Advert, BufferDesc, RING_STRIDE, Receipt, RingEntry};

impl<P: Platform> Receiver<P> {
    /// As [`advertise`](Self::advertise), when a receive has just been opened. Returns whether nothing
    /// is left for later.
    #[inline(always)]
    pub(super) fn advertise_newest(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            rarely(Ok(false))
        } else if self.fences.is_routed(cx) && self.advertised + 1 == self.next {
            self.advertise_next(cx)
        } else {
            rarely(self).advertise(&mut cx.reborrow())
        }
    }

    /// Sends the `Routing` and the advertisements that are due, and returns whether none is left.
    #[inline(never)]
    pub(super) fn advertise(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        // A connection with nothing open is not told of a fence until it has.
        if self.expects_writes() && !self.fences.is_routed(cx) && !self.send_routing(cx)? {
            return Ok(false);
        }
        while self.advertised < self.next {
            if !self.advertise_next(cx)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Advertises the next receive, by the ring if it can. Returns whether the rail took that.
    #[inline(always)]
    fn advertise_next(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let number = self.advertised;
        let request = self.unadvertised(number);
        let entry = self.ring_window.free_entry(number);
        let (Some(ring), Some(entry), [buffer]) = (&self.ring, entry, request.buffers()) else {
            return self.send_advert(&mut cx.reborrow());
        };
        let (advert, is_filled) = (self.next_advert(cx), request.is_filled());
        let mut desc = BufferDesc::new_zeroed();
        buffer.describe(&mut desc);
        let mut packet = cx.transport.encode(
            cx.conn.to(),
            &advert,
            #[inline(always)]
            |it| it.finish_ring_entry(&advert, desc),
        );
        let (route, op) = (cx.conn.route(), cx.op(OpKind::RingAdvert(entry), 0));
        let rail = route.home() % MAX_RAILS;
        let opcode = Opcode::ControlWrite(ring.at(rail, u32::from(entry) * RING_STRIDE as u32));
        let payload = Payload::packet(&mut packet, size_of::<RingEntry>());
        let post = cx.transport.transmit(rail, route, op, opcode, payload);
        if !matches!(post, Ok(Post::Accepted)) {
            cx.transport.recycle(rarely(packet));
            return post.map(|_| false);
        }
        self.ring_window.on_write_posted(entry);
        self.advertised = number + 1;
        if is_filled {
            self.finish_filled_eagerly(&mut cx.reborrow(), number);
        }
        Ok(true)
    }

    /// Sends the next receive in a message, with as many receives of one buffer as can share that.
    #[inline(never)]
    fn send_advert(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let due = (self.advertised..self.next).take(MAX_GROUP);
        let singles = due.take_while(|&it| self.unadvertised(it).buffers().len() == 1);
        let count = singles.count().max(1) as u64;
        let (numbers, advert) = (
            self.advertised..self.advertised + count,
            self.next_advert(cx),
        );
        let is_sent = cx.send(cx.op(OpKind::Advert, 0), &advert, |encoder| {
            if count > 1 {
                encoder.set_kind(ADVERT_RUN);
            }
            for number in numbers.clone() {
                let buffers = self.unadvertised(number).buffers();
                buffers.iter().for_each(|it| it.describe(encoder.push()));
            }
        })?;
        if is_sent {
            self.advertised = numbers.end;
            self.is_streaming = count > 1 && cx.transport.limits().has_slow_posts;
            numbers.for_each(|number| self.finish_filled_eagerly(cx, number));
        }
        Ok(is_sent)
    }

    #[inline(never)]
    fn finish_filled_eagerly(&mut self, cx: &mut Cx<'_, P>, number: u64) {
        self.finish_if_filled(cx, number);
    }

    fn next_advert(&self, cx: &Cx<'_, P>) -> Advert {
        Advert {
            fences: cx.transport.fences().into(),
            reserved: [0; 3],
            number: self.advertised.into(),
            credit: self.eager_credit(cx).into(),
        }
    }

    fn unadvertised(&self, number: u64) -> &ReceiveRequest<P> {
        self.open_request(number)
            .expect("a receive stays open until it is advertised")
    }

    #[cold]
    fn send_routing(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let mut routing = cx.routing();
        (routing.credit, routing.secret) = (self.eager_credit(cx).into(), self.secret.into());
        self.write_receipt(&mut routing.receipt);
        self.fences.send_routing(cx, &routing, |_| {})
    }

    fn write_receipt(&self, receipt: &mut Receipt) {
        receipt.oldest = self.oldest.into();
        for (row, number) in receipt.stripes.iter_mut().zip(self.oldest..self.next) {
            *row = [Receipt::ALL; MAX_GROUP];
            let buffers = self.open_request(number).map(ReceiveRequest::buffers);
            for (arrived, buffer) in row.iter_mut().zip(buffers.unwrap_or_default()) {
                *arrived = buffer.arrived();
            }
        }
    }

    /// Whether the sender must hear of the next fence.
    pub(super) fn expects_writes(&self) -> bool {
        self.fences.is_awaited() || self.has_open_receives() || !self.exports.is_empty()
    }
}
