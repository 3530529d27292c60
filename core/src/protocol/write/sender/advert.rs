//! Advertised receives, as their sender sees them.

use super::ring::Ring;
use crate::base::{MAX_GROUP, MAX_RECEIVES, Result, bits, heap};
use crate::mr::Packet;
use crate::msgbuff::{Exclusive, MsgBuff, Parked, Seq};
use crate::platform::Platform;
use crate::protocol::write::shared::EAGER_WINDOW;
use crate::wire::{self, ADVERT_RUN, BufferDesc};

/// Eager messages let the receiver finish receives whose advertisements have not been read yet,
/// and so run that much further ahead.
pub(super) const ADVERT_WINDOW: usize = (MAX_RECEIVES + EAGER_WINDOW).next_power_of_two();

/// The advertisements that have come as messages, in any order, until their turn.
pub(super) struct AdvertWindow<P: Platform> {
    messages: MsgBuff<Packet<P>, ()>,
    waiting: usize,
    /// How many receives have passed while nothing waited. Those take no number in the message buffer.
    bypassed: u64,
}

impl<P: Platform> AdvertWindow<P> {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            messages: MsgBuff::try_new(ADVERT_WINDOW, Seq(0)).map_err(heap::exhausted)?,
            waiting: 0,
            bypassed: 0,
        })
    }

    fn slot(&mut self, receive: u64) -> Exclusive<'_, Packet<P>, ()> {
        self.messages
            .exclusive(Seq(receive.wrapping_sub(self.bypassed) as u16))
    }

    /// Keeps the advertisement of `receive`, or gives it back if it is a repeat.
    pub(super) fn publish(&mut self, receive: u64, packet: Packet<P>) -> Option<Packet<P>> {
        let repeat = self.slot(receive).publish(packet).err();
        self.waiting += usize::from(repeat.is_none());
        repeat.map(|it| it.value)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting == 0
    }

    /// Takes the advertisement of `receive`, which is the oldest, if it has come.
    pub(super) fn claim(&mut self, receive: u64) -> Option<Packet<P>> {
        let mut slot = self.slot(receive);
        let packet = slot.claim()?;
        slot.complete().expect("it has been claimed");
        self.waiting -= 1;
        Some(packet)
    }

    /// Passes over the oldest `receive`, whose advertisement has come by another way and is not here.
    #[inline(always)]
    pub(super) fn bypass(&mut self, receive: u64) {
        if self.is_empty() {
            self.bypassed += 1;
        } else {
            self.skip(receive);
        }
    }

    #[cold]
    fn skip(&mut self, receive: u64) {
        assert!(self.slot(receive).skip(), "it would have been claimed");
    }

    pub(super) fn drain(&mut self) -> impl Iterator<Item = Packet<P>> {
        self.waiting = 0;
        self.messages
            .drain()
            .filter_map(|(_, parked)| match parked {
                Parked::Message(packet) => Some(packet),
                Parked::Request(()) => None,
            })
    }
}

/// A receive's buffers.
pub(super) struct Advertised<P: Platform> {
    /// The message that told of them, unless the one buffer is the last that was read from the ring.
    pub(super) packet: Option<Packet<P>>,
    /// Which of the message's descriptors is its first buffer.
    first: u8,
    /// A bit for each of its buffers, and for each that no send has met.
    all: u8,
    free: u8,
    /// How many more receives the message tells of.
    following: u8,
}

impl<P: Platform> Advertised<P> {
    pub(super) const IN_RING: Self = Self {
        packet: None,
        first: 0,
        all: 1,
        free: 1,
        following: 0,
    };

    /// The first receive in `packet`.
    pub(super) fn new(packet: Packet<P>) -> Self {
        let count = wire::advert_buffer_count(*packet);
        let (all, following) = match packet.bytes()[0] {
            ADVERT_RUN => (1, count as u8 - 1),
            _ => (u8::MAX >> (MAX_GROUP - count), 0),
        };
        Self {
            packet: Some(packet),
            first: 0,
            all,
            free: all,
            following,
        }
    }

    /// The message's next receive, or else its packet.
    pub(super) fn into_next(self) -> Result<Self, Option<Packet<P>>> {
        match self.following.checked_sub(1) {
            Some(following) => Ok(Self {
                first: self.first + 1,
                free: 1,
                following,
                ..self
            }),
            None => Err(self.packet),
        }
    }

    /// The first free buffer with `tag`.
    #[inline(always)]
    pub(super) fn find<'a>(&'a self, tag: i32, ring: &'a Ring) -> Option<(usize, &'a BufferDesc)> {
        let Some(packet) = &self.packet else {
            return Some((0, ring.last_buffer())).filter(|(_, desc)| desc.tag == tag);
        };
        let descs = wire::advert_buffers(packet.bytes());
        let first = usize::from(self.first);
        bits(self.free)
            .map(|buffer| (buffer, &descs[(first + buffer) % MAX_GROUP]))
            .find(|(_, desc)| desc.tag == tag)
    }

    pub(super) fn first_free(&self) -> usize {
        self.free.trailing_zeros() as usize
    }

    /// Whether all its buffers are free.
    pub(super) fn is_untouched(&self) -> bool {
        self.free == self.all
    }

    pub(super) fn take(&mut self, buffer: usize) {
        debug_assert!(self.free >> buffer & 1 == 1, "a buffer meets one send");
        self.free &= !(1 << buffer);
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.free == 0
    }
}
