//! Pairs sends with advertised buffers, one receive after another.
//!
//! Advertisements may come in any order, and are published in the message buffer under their receive's
//! number. A new send claims the oldest. An eager send has already left, so it waits there instead.

use super::advert::Advertised;
use super::request::Target;
use super::{ADVERT_WINDOW, NewSend, Sender};
use crate::base::{RequestId, Result, rarely};
use crate::mr::Packet;
use crate::msgbuff::Seq;
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::stats::Step;
use crate::wire::{Advert, Filled, Recall};

impl<P: Platform> Sender<P> {
    fn tail(&self) -> Seq {
        Seq(self.matched as u16)
    }

    /// Takes in an advertisement. Returns its packet if it is a repeat, or too far ahead.
    #[inline(always)]
    pub(crate) fn on_advert(
        &mut self,
        cx: &mut Cx<'_, P>,
        advert: Advert,
        packet: Packet<P>,
    ) -> Option<Packet<P>> {
        // The message buffer sees only the low bits of the number.
        let number = advert.number.get();
        if number.wrapping_sub(self.matched) >= ADVERT_WINDOW as u64 {
            return rarely(Some(packet));
        }
        self.credit = self.credit.max(advert.credit.get());
        self.fences_known = self.fences_known.max(advert.fences.get());
        match self
            .adverts
            .exclusive()
            .publish(Seq(number as u16), Advertised::new(packet))
        {
            Ok(None) => self.claim_for_tracer(cx),
            Ok(Some((advert, _))) => self.match_eager_sends(cx, advert),
            Err(repeat) => return rarely(Some(repeat.value.packet)),
        }
        None
    }

    /// Makes the oldest advertisement current, if none is. Returns whether one now is.
    #[inline(always)]
    pub(super) fn claim_advert(&mut self, cx: &mut Cx<'_, P>) -> bool {
        if self.current.is_none() {
            let tail = self.tail();
            let Some(advert) = self.adverts.exclusive().claim(tail) else {
                return false;
            };
            self.open(cx, advert);
        }
        true
    }

    /// A trace shows when an advertisement came, which may be long before its send.
    #[inline(always)]
    fn claim_for_tracer(&mut self, cx: &mut Cx<'_, P>) {
        if cx.transport.stats().is_tracing() {
            rarely(self).claim_advert(cx);
        }
    }

    #[inline(always)]
    fn open(&mut self, cx: &mut Cx<'_, P>, advert: Advertised<P>) {
        debug_assert!(self.current.is_none() && self.adverts.tail() == self.tail());
        cx.trace(Step::AdvertArrived, self.matched);
        self.history.open(self.matched);
        self.current = Some(advert);
    }

    /// Has the eager send `request` wait for its advertisement, behind any older one.
    #[inline(always)]
    pub(super) fn await_advert(&mut self, request: RequestId) {
        if self.unmatched.is_empty() {
            let tail = self.tail();
            let parked = self.adverts.exclusive().wait(tail, request);
            debug_assert!(
                matches!(parked, Ok(None)),
                "a send goes eagerly only without an advertisement"
            );
        }
        self.unmatched.push(request);
    }

    /// Eager sends have first call on a receive's buffers, in the order in which they were sent,
    /// because the receiver matches them by the same rule.
    #[inline(never)]
    fn match_eager_sends(&mut self, cx: &mut Cx<'_, P>, advert: Advertised<P>) {
        let mut met = Some(advert);
        while let Some(advert) = met {
            self.open(cx, advert);
            let mut position = 0;
            while position < self.unmatched.len() {
                position += usize::from(!self.match_eager_send(cx, position));
            }
            if self.is_recalled() {
                cx.conn.mark_pending();
            }
            met = self.complete_if_used_up(cx);
        }
    }

    /// Returns whether the send at `position` in `unmatched` has met a buffer, and so has left it.
    #[inline(always)]
    fn match_eager_send(&mut self, cx: &mut Cx<'_, P>, position: usize) -> bool {
        let id = self.unmatched[position];
        let request = self.requests[id.index()]
            .as_mut()
            .expect("an unmatched send is in flight");
        let current = self.current.as_mut().expect("it has just been opened");
        let Some((buffer, desc)) = current.find(request.tag()) else {
            return false;
        };
        request.meet(
            Target {
                receive: self.matched,
                buffer,
            },
            desc.capacity.get(),
        );
        current.take(buffer);
        // `remove` is slow even for the only element.
        match self.unmatched.len() - position {
            1 => _ = self.unmatched.pop(),
            _ => _ = self.unmatched.remove(position),
        }
        self.finish_if_done(cx, id);
        true
    }

    /// A send has met `buffer` of the current receive.
    #[inline(always)]
    pub(super) fn use_buffer(&mut self, cx: &mut Cx<'_, P>, buffer: usize) {
        self.current
            .as_mut()
            .expect("a send has met it")
            .take(buffer);
        if let Some(advert) = self.complete_if_used_up(cx) {
            rarely(self).match_eager_sends(cx, advert);
        }
    }

    /// Moves on to the next receive once the current one has no free buffer. Returns the next
    /// advertisement if an eager send has met it.
    #[inline(always)]
    fn complete_if_used_up(&mut self, cx: &mut Cx<'_, P>) -> Option<Advertised<P>> {
        let (used, tail) = (self.current.take_if(|it| it.is_used_up())?, self.tail());
        let completed = self.adverts.exclusive().complete(tail);
        debug_assert!(completed.is_ok(), "the current advertisement has been met");
        cx.trace(Step::AdvertUsed, self.matched);
        self.matched += 1;
        let spent = match used.into_next() {
            Ok(next) => self
                .adverts
                .exclusive()
                .publish(tail.next(), next)
                .err()
                .map(|it| it.value.packet),
            Err(packet) => Some(packet),
        };
        cx.transport.recycle(spent);
        let Some(&oldest) = self.unmatched.first() else {
            self.claim_for_tracer(cx);
            return None;
        };
        let pair = self.adverts.exclusive().wait(tail.next(), oldest);
        pair.expect("no other send waits").map(|(advert, _)| advert)
    }

    pub(crate) fn on_recall(&mut self, cx: &mut Cx<'_, P>, recall: Recall) {
        self.recalled = self.recalled.max(recall.before.get());
        cx.conn.mark_pending();
    }

    /// Whether the oldest receive is one that its owner has [recalled](crate::rdma::Receiver::recall).
    #[inline(always)]
    pub(super) fn is_recalled(&self) -> bool {
        self.matched < self.recalled
    }

    /// Returns the recalled receives that are in the way of `send`. What is left of a group that it
    /// then begins is returned later.
    #[cold]
    pub(super) fn return_recalled_before(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: &NewSend<'_, P>,
    ) -> Result<bool> {
        cx.conn.mark_pending();
        self.return_recalled(cx, Some(send))
    }

    /// Returns the recalled receives that would cut `send` short or hold it up, and those that a send
    /// has already met or passed. Gives false if the rail has refused a `Filled`.
    ///
    /// The others stay. If they went back at once, an owner who keeps posting and recalling might never
    /// meet a send.
    pub(super) fn return_recalled(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: Option<&NewSend<'_, P>>,
    ) -> Result<bool> {
        while self.is_recalled()
            && self.claim_advert(cx)
            && let Some(current) = &self.current
        {
            let fits = |send: &NewSend<'_, P>| {
                current
                    .find(send.tag)
                    .is_some_and(|(_, desc)| !send.overflows(desc))
            };
            if current.is_untouched() && self.unmatched.is_empty() && send.is_none_or(fits) {
                break;
            }
            let buffer = current.first_free();
            if !cx.conn.is_remote_closed()
                && !cx.notify(&Filled::new(self.matched, buffer, Filled::RETURNED))?
            {
                return Ok(false);
            }
            self.use_buffer(cx, buffer);
        }
        Ok(true)
    }
}
