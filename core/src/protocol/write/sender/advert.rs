//! An advertised receive, as its sender sees it.

use crate::base::{MAX_GROUP, bits};
use crate::mr::Packet;
use crate::platform::Platform;
use crate::wire::{self, ADVERT_RUN, BufferDesc};

/// A receive's buffers, in the message that told of them.
pub(super) struct Advertised<P: Platform> {
    pub(super) packet: Packet<P>,
    /// Which of the message's descriptors is its first buffer.
    first: u8,
    /// A bit for each of its buffers that no send has met.
    free: u8,
    /// How many more receives the message tells of.
    following: u8,
}

impl<P: Platform> Advertised<P> {
    /// The first receive in `packet`.
    #[inline(always)]
    pub(super) fn new(packet: Packet<P>) -> Self {
        let count = wire::advert_buffer_count(*packet);
        let (free, following) = match packet.bytes()[0] {
            ADVERT_RUN => (1, count as u8 - 1),
            _ => (u8::MAX >> (MAX_GROUP - count), 0),
        };
        Self {
            packet,
            first: 0,
            free,
            following,
        }
    }

    /// The message's next receive, or else its packet.
    pub(super) fn into_next(self) -> Result<Self, Packet<P>> {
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
    pub(super) fn find(&self, tag: i32) -> Option<(usize, &BufferDesc)> {
        let descs = wire::advert_buffers(self.packet.bytes());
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
        self.packet.bytes()[0] == ADVERT_RUN
            || self.free.count_ones() as usize == wire::advert_buffer_count(*self.packet)
    }

    pub(super) fn take(&mut self, buffer: usize) {
        debug_assert!(self.free >> buffer & 1 == 1, "a buffer meets one send");
        self.free &= !(1 << buffer);
    }

    pub(super) fn is_used_up(&self) -> bool {
        self.free == 0
    }
}
