//! Pairs sends with advertised buffers, one receive after another.
//!
//! Advertisements that are messages may come in any order, and wait in the message buffer under their
//! receive's number. The oldest receive's, from there or from the ring, becomes current. Eager sends meet
//! its buffers first, and then new sends do.

use super::advert::{ADVERT_WINDOW, Advertised};
use super::request::Target;
use super::{NewSend, Sender};
use crate::base::{Result, rarely};
use crate::mr::Packet;
use crate::platform::Platform;
use crate::protocol::write::shared::Cx;
use crate::stats::Step;
use crate::wire::{Advert, Filled};

impl<P: Platform> Sender<P> {
    /// Takes the advertisement out of `packet`. Returns `None` if it is a repeat, or too far ahead.
    pub(crate) fn on_advert(
        &mut self,
        cx: &mut Cx<'_, P>,
        advert: Advert,
        packet: &mut Option<Packet<P>>,
    ) -> Option<()> {
        // The message buffer sees only the low bits of the number.
        let number = advert.number.get();
        let taken = packet.take_if(|_| number.wrapping_sub(self.matched) < ADVERT_WINDOW as u64)?;
        self.note_advert(advert);
        self.ring.note_message(cx, number, *taken);
        *packet = self.adverts.publish(number, taken);
        if self.current.is_none() && self.open_from_message(cx) {
            self.match_eager_sends(cx);
        }
        packet.is_none().then_some(())
    }

    /// Takes the oldest receive's advertisement from the ring if it is there, and so on while eager sends use them up.
    #[inline(always)]
    pub(crate) fn read_ring(&mut self, cx: &mut Cx<'_, P>) {
        if self.open_from_ring(cx) && !self.unmatched.is_empty() {
            rarely(self).match_eager_sends_in_ring(&mut cx.reborrow());
        }
    }

    #[inline(never)]
    fn match_eager_sends_in_ring(&mut self, cx: &mut Cx<'_, P>) {
        self.match_eager_sends(cx);
        while self.open_from_ring(cx) && !self.unmatched.is_empty() {
            self.match_eager_sends(cx);
        }
    }

    /// Returns whether it has made an advertisement from the ring current.
    #[inline(always)]
    fn open_from_ring(&mut self, cx: &mut Cx<'_, P>) -> bool {
        if self.current.is_none()
            && let Some(advert) = self.ring.read(cx, self.matched)
        {
            self.note_advert(advert);
            self.adverts.bypass(self.matched);
            self.open(cx, Advertised::IN_RING);
            return true;
        }
        false
    }

    fn note_advert(&mut self, advert: Advert) {
        self.credit = self.credit.max(advert.credit.get());
        self.fences.note_count(advert.fences.get());
    }

    /// Returns whether the oldest receive's advertisement was in the message buffer.
    fn open_from_message(&mut self, cx: &mut Cx<'_, P>) -> bool {
        let packet = self.adverts.claim(self.matched);
        packet
            .map(|it| self.open(cx, Advertised::new(it)))
            .is_some()
    }

    /// Whether an eager send waits for its advertisement.
    pub(crate) fn has_unmatched(&self) -> bool {
        !self.unmatched.is_empty()
    }

    #[inline(always)]
    fn open(&mut self, cx: &mut Cx<'_, P>, advert: Advertised<P>) {
        debug_assert!(self.current.is_none());
        cx.trace(Step::AdvertArrived, self.matched);
        self.history.open(self.matched);
        self.current = Some(advert);
        if self.is_recalled() {
            cx.mark_pending();
        }
    }

    /// Eager sends have first call on a receive's buffers, in the order in which they were sent,
    /// because the receiver matches them by the same rule.
    #[inline(never)]
    fn match_eager_sends(&mut self, cx: &mut Cx<'_, P>) {
        let mut position = 0;
        while position < self.unmatched.len() {
            position += usize::from(!self.match_eager_send(cx, position));
            if self.current.as_ref().is_some_and(Advertised::is_used_up) {
                if !self.advance(cx) {
                    return;
                }
                position = 0;
            }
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
        let Some((buffer, desc)) = current.find(request.tag(), &self.ring) else {
            return false;
        };
        let receive = self.matched;
        request.meet(Target { receive, buffer }, desc.capacity.get());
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
        let current = self.current.as_mut().expect("a send has met it");
        current.take(buffer);
        if current.is_used_up() && self.advance(cx) && !self.unmatched.is_empty() {
            rarely(self).match_eager_sends(&mut cx.reborrow());
        }
    }

    /// Moves on from a receive that has no free buffer, and returns whether the next one's advertisement
    /// has come.
    #[inline(always)]
    fn advance(&mut self, cx: &mut Cx<'_, P>) -> bool {
        cx.trace(Step::AdvertUsed, self.matched);
        self.matched += 1;
        let used = self.current.take().expect("it is used up");
        match used.into_next() {
            Ok(next) => self.open_from_run(&mut cx.reborrow(), next),
            Err(packet) => {
                cx.transport.recycle(packet);
                !self.adverts.is_empty() && self.open_from_message(&mut cx.reborrow())
            }
        }
    }

    #[inline(never)]
    fn open_from_run(&mut self, cx: &mut Cx<'_, P>, next: Advertised<P>) -> bool {
        // Only a faulty peer advertises a receive both in a run and by itself.
        match self.adverts.claim(self.matched) {
            Some(repeat) => cx.transport.recycle(repeat),
            None => self.adverts.bypass(self.matched),
        }
        self.open(cx, next);
        true
    }

    /// Whether the oldest receive is one that its owner has [recalled](crate::rdma::Receiver::recall).
    pub(super) fn is_recalled(&self) -> bool {
        self.matched < self.recalled
    }

    /// Returns the recalled receives that would cut `send` short or hold it up, and those that a send
    /// has already met or passed. Gives false if the rail has refused a `Filled`.
    ///
    /// The others stay. If they went back at once, an owner who keeps posting and recalling might never
    /// meet a send.
    #[cold]
    pub(super) fn return_recalled(
        &mut self,
        cx: &mut Cx<'_, P>,
        send: Option<&NewSend<'_, P>>,
    ) -> Result<bool> {
        // If the send takes one buffer of a recalled group, the others are returned later.
        if send.is_some() {
            cx.mark_pending();
        }
        while self.is_recalled()
            && let Some(current) = &self.current
        {
            let fits = |send: &NewSend<'_, P>| {
                let found = current.find(send.tag, &self.ring);
                found.is_some_and(|(_, desc)| !send.overflows(desc))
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
            self.read_ring(cx);
        }
        Ok(true)
    }
}
