//! Tells the sender of receives, and where to write: at first, and after each fence.

use super::Receiver;
use super::request::ReceiveRequest;
use crate::base::timeouts::FENCE_RUN_GAP;
use crate::base::{Error, MAX_GROUP, Result, rarely};
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::transport::OpKind;
use crate::wire::{ADVERT_RUN, Advert, Fence, Receipt};

/// Writes that fail this often in a run, with no receive completed in between, would fail on any rail.
const FUTILE_FENCES_MAX: u8 = 16;

impl<P: Platform> Receiver<P> {
    /// As [`advertise`](Self::advertise), when a receive has just been opened. Returns whether nothing
    /// is left for later.
    pub(super) fn advertise_newest(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            rarely(Ok(false))
        } else if self.is_routed(cx) && self.advertised + 1 == self.next {
            self.advertise_run(cx, 1)
        } else {
            rarely(self).advertise(cx)
        }
    }

    /// Sends the `Routing` and the advertisements that are due, and returns whether none is left.
    #[inline(never)]
    pub(super) fn advertise(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        // A connection with nothing open is not told of a fence until it has.
        if self.follows_fences() && !self.is_routed(cx) && !self.send_routing(cx)? {
            return Ok(false);
        }
        while self.advertised < self.next {
            let due = (self.advertised..self.next).take(MAX_GROUP);
            let singles = due.take_while(|&it| self.unadvertised(it).buffers().len() == 1);
            if !self.advertise_run(cx, singles.count().max(1) as u64)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Advertises the next `count` receives in one message, and returns whether the rail took it.
    #[inline(always)]
    fn advertise_run(&mut self, cx: &mut Cx<'_, P>, count: u64) -> Result<bool> {
        let first = self.advertised;
        let numbers = (0..count).map(|nth| first + nth);
        let advert = Advert {
            number: first.into(),
            credit: self.eager_credit(cx).into(),
            fences: cx.transport.fences().into(),
        };
        let is_sent = cx.send(
            cx.op(OpKind::Advert, 0),
            &advert,
            #[inline(always)]
            |encoder| {
                if count > 1 {
                    encoder.set_kind(ADVERT_RUN);
                }
                for number in numbers.clone() {
                    for buffer in self.unadvertised(number).buffers() {
                        buffer.describe(encoder.push());
                    }
                }
            },
        )?;
        if !is_sent {
            return rarely(Ok(false));
        }
        (self.advertised, self.is_streaming) = (first + count, count > 1);
        for number in numbers {
            self.finish_if_filled(cx, number);
        }
        Ok(true)
    }

    fn unadvertised(&self, number: u64) -> &ReceiveRequest<P> {
        self.open_request(number)
            .expect("a receive stays open until it is advertised")
    }

    #[cold]
    fn send_routing(&mut self, cx: &mut Cx<'_, P>) -> Result<bool> {
        let credit = self.eager_credit(cx);
        let is_sent = cx.send_routing(|routing| {
            (routing.credit, routing.secret) = (credit.into(), self.secret.into());
            self.write_receipt(&mut routing.receipt);
        })?;
        if is_sent {
            (self.routed_at, self.owes_routing) = (Some(cx.transport.fences()), false);
        }
        Ok(is_sent)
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

    /// The sender cannot write. If a fence of ours explains that, it must be told of the fence.
    /// If none does, one is needed: then this returns true.
    pub(crate) fn on_fence_request(&mut self, cx: &mut Cx<'_, P>, fence: Fence) -> Result<bool> {
        let (rail, now) = (usize::from(fence.rail), cx.transport.clock());
        if rail >= cx.conn.route().rails() {
            return Err(Error::Protocol("it named a rail that does not exist"));
        }
        let is_needed = fence.epoch.get() >= cx.transport.queue(rail).epoch();
        if is_needed && fence.has_failed != 0 {
            let run = &mut self.fence_run;
            if run.oldest_receive != self.oldest || now.since(run.last_at) > FENCE_RUN_GAP {
                run.count = 0;
            }
            (run.count, run.oldest_receive, run.last_at) = (run.count + 1, self.oldest, now);
            if !cx.conn.route().peer().fails_over() || run.count > FUTILE_FENCES_MAX {
                return Err(Error::PeerWriteFailed(rail));
            }
        }
        self.owes_routing |= is_needed || !self.is_routed(cx);
        Ok(is_needed)
    }

    /// Whether the sender knows of all the present RMA targets.
    fn is_routed(&self, cx: &Cx<'_, P>) -> bool {
        self.routed_at == Some(cx.transport.fences())
    }

    /// Whether the sender must hear of the next fence.
    pub(crate) fn follows_fences(&self) -> bool {
        self.owes_routing || self.has_open_receives() || !self.exports.is_empty()
    }
}
