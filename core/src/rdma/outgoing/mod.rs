//! The sending end of a connection: matches sends with advertisements, and sees them through.

mod greeting;
mod ledger;
mod one_sided;
mod recovery;
mod send;
mod tagged;

use alloc::collections::VecDeque;

use arrayvec::ArrayVec;

pub(super) use self::greeting::Greeting;
use self::ledger::Ledger;
pub(super) use self::one_sided::OneSided;
use self::recovery::Recovery;
pub(super) use self::send::Send;
use self::send::Target;
use super::heap;
use super::io::Io;
use super::lane::{Kind, Purpose};
use super::link::Link;
use super::memory::{Pinned, Slice};
use super::packet::Packet;
use super::wire::{self, Advert, Eager, Offer};
use super::{EAGER_WINDOW, Error, MAX_GROUP, MAX_RECEIVES, MAX_SENDS, RequestId, bits, rarely};
use crate::freelist::Entry;
use crate::msgbuff::{MsgBuff, Seq};
use crate::platform::Platform;
use crate::rail::Post;

/// Eager messages let the receiver finish receives whose advertisements have not been read yet,
/// and so run that much further ahead.
const ADVERT_WINDOW: usize = (MAX_RECEIVES + EAGER_WINDOW).next_power_of_two();

/// The oldest advertisement that still has free buffers.
struct Current<P: Platform> {
    packet: Packet<P>,
    free: u8,
}

impl<P: Platform> Current<P> {
    #[inline(always)]
    fn new(packet: Packet<P>) -> Self {
        let free = u8::MAX >> (MAX_GROUP - wire::offer_count(*packet));
        Self { packet, free }
    }

    /// The first free buffer with `tag`.
    #[inline(always)]
    fn find(&self, tag: i32) -> Option<(usize, &Offer)> {
        let offers = wire::offers(self.packet.bytes());
        bits(self.free)
            .map(|buffer| (buffer, &offers[buffer % MAX_GROUP]))
            .find(|(_, offer)| offer.tag == tag)
    }
}

pub(super) struct Outgoing<P: Platform> {
    /// The listener's token and what we have to say to it, until the rail takes that.
    greeting: Option<(u64, Greeting)>,
    /// Advertisements wait here for a send, or eager sends for an advertisement.
    adverts: MsgBuff<Packet<P>, ()>,
    current: Option<Current<P>>,
    /// Receives before this one are fully matched. `current`, if any, is this one.
    matched: u64,
    sends: [Option<Entry<Send<P>, ()>>; MAX_SENDS],
    live_sends: usize,
    /// Sends with pieces that a rail refused, oldest first.
    refused: VecDeque<RequestId>,
    /// Eager sends that have not met their receive, oldest first.
    unmatched: ArrayVec<RequestId, EAGER_WINDOW>,
    eager_sent: u64,
    /// Eager messages, or under SENDRECV all, may be sent while their number is below this.
    credit: u64,
    /// How many fences the route is up to date with, and the most that an advertisement spoke of.
    fences_routed: u32,
    fences_heard_of: u32,
    ledger: Ledger,
    recovery: Recovery,
}

impl<P: Platform> Outgoing<P> {
    pub(super) fn new(token: u64, greeting: Greeting) -> Result<Self, Error> {
        Ok(Self {
            greeting: Some((token, greeting)),
            adverts: MsgBuff::try_new(ADVERT_WINDOW, Seq(0)).map_err(|_| Error::OutOfMemory)?,
            current: None,
            matched: 0,
            sends: [const { None }; MAX_SENDS],
            live_sends: 0,
            refused: heap::deque(MAX_SENDS)?,
            unmatched: ArrayVec::new(),
            eager_sent: 0,
            credit: 0,
            fences_routed: 0,
            fences_heard_of: 0,
            ledger: Ledger::default(),
            recovery: Recovery::default(),
        })
    }

    /// Whether there is an advertisement for the next send to look at.
    #[inline(always)]
    fn has_advert(&mut self, link: &mut Link<P>, io: &mut Io<P>) -> bool {
        if self.current.is_none()
            && let Some(packet) = self.adverts.claim(Seq(self.matched as u16))
        {
            self.open(link, io, packet);
        }
        self.current.is_some()
    }

    /// Starts a send as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(super) fn send(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        data: Slice<'_, P>,
        tag: i32,
        may_go_eagerly: bool,
    ) -> Result<bool, Error> {
        link.is_wanted = true;
        if !self.has_advert(link, io) {
            return Ok(may_go_eagerly && self.send_eagerly(link, io, request, data, tag)?);
        }
        let Some((buffer, offer)) = self.current.as_ref().and_then(|current| current.find(tag))
        else {
            return if link.peer_finished.is_some() {
                Err(Error::PeerClosed)
            } else {
                Ok(false)
            };
        };
        if offer.pieces == 0 && offer.capacity != 0 {
            return rarely(Err(Error::Protocol(
                "it advertised a buffer that cannot be written",
            )));
        }
        let Some(mut send) = io.sends.take() else {
            return rarely(Ok(false));
        };
        send.start_matched(
            link,
            io,
            data,
            Target {
                receive: self.matched,
                buffer,
            },
            offer,
        );
        self.launch(link, io, request, send)?;
        self.take_buffer(buffer);
        self.advance(link, io);
        Ok(true)
    }

    /// Posts a new send's pieces, or queues them.
    #[inline(always)]
    fn launch(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        send: Entry<Send<P>, ()>,
    ) -> Result<(), Error> {
        // Behind a refused send it waits its turn, so that the oldest is never starved.
        let may_post = self.refused.is_empty() && self.has_current_route();
        let send = self.keep(request, send);
        if !(may_post && send.post(link, io, request)?) {
            rarely(&mut self.refused).push_back(request);
            link.needs_visit = true;
        }
        Ok(())
    }

    #[inline(never)]
    fn send_eagerly(
        &mut self,
        link: &mut Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        data: Slice<'_, P>,
        tag: i32,
    ) -> Result<bool, Error> {
        if link.peer_finished.is_some() {
            return rarely(Err(Error::PeerClosed));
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
            Purpose::of(Kind::Carry, link.id, request),
        );
        if !matches!(post, Ok(Post::Accepted)) {
            io.sends.put(send);
            return post.map(|_| false);
        }
        send.start_eager(payload.len() as u32, tag);
        self.keep(request, send);
        self.eager_sent += 1;
        self.unmatched.push(request);
        if self.unmatched.len() == 1 {
            self.advance(link, io);
        }
        Ok(true)
    }

    #[inline(always)]
    fn keep(&mut self, request: RequestId, send: Entry<Send<P>, ()>) -> &mut Send<P> {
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
        match self.adverts.publish(Seq(number as u16), packet) {
            Ok(None) => {}
            Ok(Some((packet, ()))) => {
                self.open(link, io, packet);
                self.advance(link, io);
            }
            Err(refused) => return Some(refused.value),
        }
        None
    }

    /// Makes an advertisement current.
    #[inline(always)]
    fn open(&mut self, link: &mut Link<P>, io: &mut Io<P>, packet: Packet<P>) {
        self.ledger.open(self.matched);
        let mut current = Current::new(packet);
        if !self.unmatched.is_empty() {
            self.match_eager_sends(link, io, &mut current);
        }
        self.current = Some(current);
    }

    /// Eager sends have first call on an advertisement's buffers, in the order in which they were
    /// sent, because the receiver matches them by the same rule.
    fn match_eager_sends(&mut self, link: &mut Link<P>, io: &mut Io<P>, current: &mut Current<P>) {
        let mut next = 0;
        while current.free != 0
            && let Some(&request) = self.unmatched.get(next)
        {
            let send = self.sends[request.index()]
                .as_mut()
                .expect("an unmatched send is live");
            let Some((buffer, offer)) = current.find(send.tag) else {
                next += 1;
                continue;
            };
            send.size = send.size.min(offer.capacity.get());
            send.target = Some(Target {
                receive: self.matched,
                buffer,
            });
            current.free &= !(1 << buffer);
            self.unmatched.remove(next);
            self.finish_if_placed(link, io, request);
        }
    }

    #[inline(always)]
    fn take_buffer(&mut self, buffer: usize) {
        if let Some(current) = &mut self.current {
            current.free &= !(1 << buffer);
        }
    }

    /// Moves past used-up advertisements, and has any unmatched eager sends wait for the next.
    #[inline(always)]
    fn advance(&mut self, link: &mut Link<P>, io: &mut Io<P>) {
        loop {
            if let Some(used) = self.current.take_if(|current| current.free == 0) {
                io.packets.put(used.packet);
                let completed = self.adverts.complete(Seq(self.matched as u16));
                debug_assert!(completed.is_ok(), "the current advertisement was claimed");
                self.matched += 1;
            }
            if self.current.is_some() || self.unmatched.is_empty() {
                return;
            }
            let Ok(Some((packet, ()))) = self.adverts.wait(Seq(self.matched as u16), ()) else {
                return;
            };
            self.open(link, io, packet);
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
            send.unplaced &= !(1 << piece);
            self.finish_if_placed(link, io, request);
        }
    }

    #[inline(always)]
    fn finish_if_placed(&mut self, link: &mut Link<P>, io: &mut Io<P>, request: RequestId) {
        let Some(mut send) = self.sends[request.index()].take_if(|send| send.is_finished()) else {
            return;
        };
        // Before the owner hears of it, so that deregistering at once is no abort.
        if let Some(target) = send.release(io) {
            link.needs_visit |= self.ledger.record(target, send.size);
        }
        link.board
            .finish(request.index(), send.size, core::iter::empty());
        io.sends.put(send);
        self.live_sends -= 1;
    }

    /// Posts what is owed to the peer, and returns whether nothing is left.
    pub(super) fn pump(&mut self, link: &mut Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        if let Some((token, greeting)) = &self.greeting {
            if greeting.post(link, io, *token)? == Post::Refused {
                return Ok(false);
            }
            self.greeting = None;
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
        let notified = self.notify(link, io)?;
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
        for mut send in self.sends.iter_mut().filter_map(Option::take) {
            send.release(io);
            io.sends.put(send);
        }
        self.live_sends = 0;
        self.refused.clear();
        self.unmatched.clear();
        self.recovery = Recovery::default();
        io.recycle(self.current.take().map(|current| current.packet));
        io.recycle_window(&mut self.adverts);
    }
}
