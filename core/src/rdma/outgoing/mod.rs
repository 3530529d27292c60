//! The sending end of a connection: matches sends with advertisements, and sees them through.

mod bundle;
mod current;
mod greeting;
mod ledger;
mod one_sided;
mod recall;
mod recovery;
mod send;
mod tagged;
mod waiting;

use alloc::collections::VecDeque;

use arrayvec::ArrayVec;

use self::bundle::Bundle;
use self::current::Current;
use self::greeting::Confirmation;
pub(super) use self::greeting::Greeting;
use self::ledger::Ledger;
pub(super) use self::one_sided::OneSided;
use self::recovery::Recovery;
pub(super) use self::send::Send;
use self::send::Target;
use self::waiting::PutOff;
use super::heap;
use super::io::Io;
use super::lane::Purpose;
use super::link::Link;
use super::memory::Slice;
use super::packet::Packet;
use super::pinned::Pinned;
use super::wire::{Advert, Eager, Offer, Ticket};
use super::{EAGER_WINDOW, Error, MAX_RECEIVES, MAX_SENDS, RequestId, Step, rarely, remove};
use crate::freelist::Entry;
use crate::msgbuff::{MsgBuff, Seq};
use crate::platform::Platform;
use crate::rail::Post;

/// Eager messages let the receiver finish receives whose advertisements have not been read yet,
/// and so run that much further ahead.
const ADVERT_WINDOW: usize = (MAX_RECEIVES + EAGER_WINDOW).next_power_of_two();

/// A send, as its owner offers it.
pub(super) struct Offered<'a, P: Platform> {
    pub(super) data: Slice<'a, P>,
    pub(super) tag: i32,
    /// Whether nothing has been tested since the last send was started.
    pub(super) one_of_many: bool,
}

impl<P: Platform> Offered<'_, P> {
    #[inline(always)]
    fn overflows(&self, offer: &Offer) -> bool {
        self.data.len() > offer.capacity.get() as usize
    }
}

pub(super) struct Outgoing<P: Platform> {
    /// The listener's token and what we have to say to it, until the rail takes that.
    greeting: Option<(u64, Greeting)>,
    confirmation: Confirmation,
    /// The advertisements after `current`.
    adverts: MsgBuff<Packet<P>, ()>,
    current: Option<Current<P>>,
    /// Receives before this one are fully matched. `current` is this one, once it has come.
    matched: u64,
    /// Receives before this one have been recalled.
    recalled: u64,
    sends: [Option<Entry<Send<P>, ()>>; MAX_SENDS],
    live_sends: usize,
    sends_started: u64,
    put_off: Option<PutOff>,
    /// Sends with pieces that a rail refused, oldest first.
    refused: VecDeque<RequestId>,
    bundle: Option<Bundle<P>>,
    /// How many more times a send will wait for its advertisement rather than go eagerly.
    patience: u8,
    /// Eager sends that have not met their receive, oldest first.
    unmatched: ArrayVec<RequestId, EAGER_WINDOW>,
    eager_sent: u64,
    /// Eager messages, or under SENDRECV all, may be sent while their number is below this.
    credit: u64,
    /// Under SENDRECV, a receive that waits for its message to be announced.
    deferred: Option<u64>,
    /// How many fences the route is up to date with, and the most that an advertisement spoke of.
    fences_routed: u32,
    fences_heard_of: u32,
    /// The key with which the receiver signs its exports, once it has accepted.
    secret: Option<u64>,
    ledger: Ledger,
    recovery: Recovery,
}

impl<P: Platform> Outgoing<P> {
    pub(super) fn new(token: u64, greeting: Greeting) -> Result<heap::Box<Self>, Error> {
        heap::boxed(Self {
            confirmation: greeting.confirmation(),
            greeting: Some((token, greeting)),
            adverts: MsgBuff::try_new(ADVERT_WINDOW, Seq(0)).map_err(|_| Error::OutOfMemory)?,
            current: None,
            matched: 0,
            recalled: 0,
            sends: [const { None }; MAX_SENDS],
            live_sends: 0,
            sends_started: 0,
            put_off: None,
            refused: heap::deque(MAX_SENDS)?,
            bundle: None,
            patience: 0,
            unmatched: ArrayVec::new(),
            eager_sent: 0,
            credit: 0,
            deferred: None,
            fences_routed: 0,
            fences_heard_of: 0,
            secret: None,
            ledger: Ledger::default(),
            recovery: Recovery::default(),
        })
    }

    /// Starts a send as `request`, or returns false if it must be offered again later.
    ///
    /// Until the caller `has_polled`, it neither goes eagerly nor is cut: an advertisement or a
    /// recall may be waiting to be read.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        offered: &Offered<'_, P>,
        has_polled: bool,
    ) -> Result<bool, Error> {
        if self.is_recalled() {
            link.needs_visit = true;
            if !self.return_recalled(link, io, Some(offered))? {
                return Ok(false);
            }
        }
        match self.current {
            Some(_) if self.prefers_bundle(io, offered) => {
                self.send_in_bundle(link, io, request, offered, has_polled)
            }
            Some(_) => self.send_to_buffer(link, io, request, offered, has_polled),
            None if has_polled => self.send_eagerly(link, io, request, offered),
            None => Ok(false),
        }
    }

    #[inline(never)]
    fn send_to_buffer(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        offered: &Offered<'_, P>,
        has_polled: bool,
    ) -> Result<bool, Error> {
        let Offered { data, tag, .. } = *offered;
        let Some((buffer, offer)) = self.current.as_ref().and_then(|current| current.find(tag))
        else {
            return match rarely(link.peer_finished) {
                Some(_) => Err(Error::PeerClosed),
                None => Ok(false),
            };
        };
        if offered.overflows(offer) && !has_polled {
            return rarely(Ok(false));
        }
        if offer.pieces == 0 && offer.capacity != 0 {
            return rarely(Err(Error::Protocol(
                "it advertised a buffer that cannot be written",
            )));
        }
        let Some(mut send) = io.sends.take() else {
            return rarely(Ok(false));
        };
        let receive = self.matched;
        let target = Target { receive, buffer };
        send.start_matched(link, io, data, target, offer);
        if offer.slot == Ticket::NO_SLOT {
            rarely(&mut self.ledger).doubt_one(target);
        }
        self.launch(link, io, request, send);
        self.use_up(link, io, buffer);
        Ok(true)
    }

    #[inline(always)]
    fn use_up(&mut self, link: &mut Link<P>, io: &mut Io<P>, buffer: usize) {
        if let Some(current) = &mut self.current {
            current.take(buffer);
        }
        self.advance(link, io);
    }

    /// Posts a new send's pieces, or queues them. An error is left to the next visit, as the owner
    /// must get a request for any piece that is in flight.
    #[inline(always)]
    fn launch(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        send: Entry<Send<P>, ()>,
    ) {
        // Behind a refused send it waits its turn, so that the oldest is never starved.
        let may_post = self.refused.is_empty() && self.has_current_route();
        let send = self.keep(link, io, request, send);
        if !(may_post && matches!(send.post_new(link, io, request), Ok(true))) {
            rarely(&mut self.refused).push_back(request);
            link.needs_visit = true;
        }
    }

    #[inline(never)]
    fn send_eagerly(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        &Offered { data, tag, .. }: &Offered<'_, P>,
    ) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            return rarely(Err(Error::PeerClosed));
        }
        if self.patience > 0 {
            self.patience -= 1;
            return rarely(Ok(false));
        }
        let small = io
            .bounds
            .eager_bytes_max
            .is_some_and(|max| data.len() <= max);
        let on_credit = self.eager_sent < self.credit && !self.unmatched.is_full();
        let Some(payload) = data.host_bytes().filter(|_| small && on_credit) else {
            return rarely(Ok(false));
        };
        let Some(mut send) = io.sends.take() else {
            return rarely(Ok(false));
        };
        let eager = Eager {
            number: self.eager_sent.into(),
            first_receive: self.matched.into(),
            tag: tag.into(),
            reserved: [0; 3],
        };
        let post = io.send(
            &link.route,
            link.to(),
            &eager,
            |encoder| encoder.extend(payload.len()).copy_from_slice(payload),
            Purpose::carrying(link.id, request, payload.len() as u32),
        );
        if !matches!(post, Ok(Post::Accepted)) {
            io.sends.put(rarely(send));
            return post.map(|_| false);
        }
        send.start_eager(payload.len() as u32, tag, link.route.home());
        self.keep(link, io, request, send);
        self.eager_sent += 1;
        self.unmatched.push(request);
        Ok(true)
    }

    #[inline(always)]
    fn keep(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        mut send: Entry<Send<P>, ()>,
    ) -> &mut Send<P> {
        send.stub = (io.observer).send_started(link, self.sends_started, send.size);
        self.sends_started += 1;
        self.live_sends += 1;
        self.sends[request.index()].insert(send)
    }

    /// Takes in an advertisement. Returns its packet if it is a repeat, or too far ahead.
    #[inline(always)]
    pub(super) fn on_advert(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        advert: Advert,
        packet: Packet<P>,
    ) -> Option<Packet<P>> {
        let number = advert.number.get();
        if number.wrapping_sub(self.matched) >= ADVERT_WINDOW as u64 {
            return rarely(Some(packet));
        }
        self.credit = self.credit.max(advert.credit.get());
        self.fences_heard_of = self.fences_heard_of.max(advert.fences.get());
        if number == self.matched && self.current.is_none() {
            io.recycle(self.adverts.pass_tail());
            self.current = Some(Current::new(packet));
            self.open(link, io);
            self.advance(link, io);
            return None;
        }
        let published = self.adverts.publish(Seq(number as u16), packet);
        published.err().map(|refused| refused.value)
    }

    /// Starts on a receive that has just become current.
    #[inline(always)]
    fn open(&mut self, link: &mut Link<P>, io: &mut Io<P>) {
        (io.observer).note_for_tracer(link, Step::AdvertArrived, self.matched);
        self.ledger.open(self.matched);
        link.needs_visit |= self.is_recalled();
        self.match_eager_sends(link, io);
    }

    /// Eager sends have first call on an advertisement's buffers, in the order in which they were
    /// sent, because the receiver matches them by the same rule.
    #[inline(always)]
    fn match_eager_sends(&mut self, link: &mut Link<P>, io: &mut Io<P>) {
        let mut next = 0;
        while next < self.unmatched.len()
            && self.current.as_ref().is_some_and(|it| !it.is_used_up())
        {
            next += usize::from(!self.match_eager_send(link, io, next));
        }
    }

    /// Returns whether the send at `position` in `unmatched` has met a buffer, and so has left it.
    #[inline(never)]
    fn match_eager_send(&mut self, link: &mut Link<P>, io: &mut Io<P>, position: usize) -> bool {
        let request = self.unmatched[position];
        let send = self.sends[request.index()]
            .as_mut()
            .expect("an unmatched send is live");
        let Some(current) = &mut self.current else {
            return false;
        };
        let Some((buffer, offer)) = current.find(send.tag) else {
            return rarely(false);
        };
        send.size = send.size.min(offer.capacity.get());
        send.target = Some(Target {
            receive: self.matched,
            buffer,
        });
        current.take(buffer);
        remove(&mut self.unmatched, position);
        self.finish_if_placed(link, io, request);
        true
    }

    /// Moves past used-up receives.
    #[inline(always)]
    fn advance(&mut self, link: &mut Link<P>, io: &mut Io<P>) {
        while let Some(current) = self.current.as_mut().filter(|it| it.is_used_up()) {
            (io.observer).note_for_tracer(link, Step::AdvertUsed, self.matched);
            self.matched += 1;
            if current.move_on() {
                io.recycle(self.adverts.pass_tail());
            } else {
                io.recycle(self.current.take().map(|used| used.packet));
                let Some(next) = self.adverts.take_tail() else {
                    return;
                };
                self.current = Some(Current::new(next));
            }
            self.open(link, io);
        }
    }

    /// A piece's write, or the message that carried a send, has succeeded.
    #[inline(always)]
    pub(super) fn on_placed(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        piece: u8,
    ) {
        if let Some(send) = &mut self.sends[request.index()] {
            if send.unflushed != 0 && rarely(&mut **send).start_readback(piece) {
                link.needs_visit = true;
                return self.requeue(request);
            }
            send.unplaced &= !(1 << piece);
            if io.observer.follows_piece_of(send.size) && send.has_pieces() {
                (io.observer).note_part(link, Step::PieceDone, send.part(piece));
            }
            self.finish_if_placed(link, io, request);
        }
    }

    #[inline(always)]
    fn finish_if_placed(&mut self, link: &mut Link<P>, io: &mut Io<P>, request: RequestId) {
        let Some(mut send) = self.sends[request.index()].take_if(|send| send.is_finished()) else {
            return;
        };
        if let Some(target) = send.release(io)
            && self.ledger.record(target, send.size)
        {
            // Now, as the owner may make no more calls. After a refusal or an error, a visit tries again.
            let notified = rarely(&mut self.ledger).notify(|landed| link.notify(io, landed));
            link.needs_visit |= notified != Ok(true);
        }
        io.observer.send_done(link, send.stub, send.size);
        link.board
            .finish(request.index(), send.size, core::iter::empty());
        io.sends.put(send);
        self.live_sends -= 1;
    }

    /// Posts what is owed to the peer, and returns whether nothing is left.
    pub(super) fn pump(&mut self, link: &mut Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        if !self.greet(link, io)? {
            return Ok(false);
        }
        if let Some(receives) = link.peer_finished {
            if (self.matched >= receives && !self.unmatched.is_empty())
                || self.has_stalled_one_sided()
                || self.has_sent_in_vain(link, io)
            {
                return Err(Error::PeerClosed);
            }
            return Ok(true);
        }
        // Until a probe gets through, each write would only fail, and cost the receiver a fence.
        if !link.route.is_open() {
            return Ok(false);
        }
        let notified = (!self.is_recalled() || self.return_recalled(link, io, None)?)
            & self.notify(link, io)?
            & self.post_bundle(link, io)?
            & self.announce(link, io)?;
        if !self.has_current_route() {
            return Ok(notified && self.refused.is_empty());
        }
        while let Some(&request) = self.refused.front() {
            if let Some(send) = &mut self.sends[request.index()]
                && !send.post(link, io, request)?
            {
                return Ok(false);
            }
            self.refused.pop_front();
        }
        Ok(notified)
    }

    /// An advertisement can overtake the news of a fence, and the old endpoints are closed.
    #[inline(always)]
    fn has_current_route(&self) -> bool {
        self.fences_heard_of <= self.fences_routed
    }

    pub(super) fn is_idle(&self) -> bool {
        self.live_sends == 0
    }

    pub(super) fn receives_matched(&self) -> u64 {
        self.matched
    }

    pub(super) fn uses(&self, pinned: &Pinned<P>) -> bool {
        !self.is_idle()
            && self
                .sends
                .iter()
                .flatten()
                .filter_map(|send| send.span())
                .any(|span| span.is_in(pinned))
    }

    /// Drops all work. Writes in flight keep their own hold on the user's memory.
    pub(super) fn discard(&mut self, io: &mut Io<P>) {
        let live = self.sends.iter_mut().filter_map(Option::take);
        for mut send in live.take(self.live_sends) {
            send.bundled_after = None;
            send.release(io);
            io.sends.put(send);
        }
        self.live_sends = 0;
        self.refused.clear();
        self.unmatched.clear();
        self.recovery = Recovery::default();
        io.recycle(self.bundle.take().map(|bundle| bundle.packet));
        io.recycle(self.current.take().map(|current| current.packet));
        io.recycle_window(&mut self.adverts);
    }
}
