//! The advertisement that the next send looks at.

use crate::platform::Platform;
use crate::rdma::packet::Packet;
use crate::rdma::wire::{self, ADVERT_RUN, Offer};
use crate::rdma::{MAX_GROUP, bits};

/// The oldest receive that still has free buffers, in the message that told of it.
pub(super) struct Current<P: Platform> {
    pub(super) packet: Packet<P>,
    /// Which of the message's offers is its first buffer.
    first: u8,
    free: u8,
    /// How many more receives the message tells of.
    following: u8,
}

impl<P: Platform> Current<P> {
    #[inline(always)]
    pub(super) fn new(packet: Packet<P>) -> Self {
        let offers = wire::offer_count(*packet);
        let (free, following) = match packet.bytes()[0] {
            ADVERT_RUN => (1, offers as u8 - 1),
            _ => (u8::MAX >> (MAX_GROUP - offers), 0),
        };
        Self {
            packet,
            first: 0,
            free,
            following,
        }
    }

    /// The first free buffer with `tag`.
    #[inline(always)]
    pub(super) fn find(&self, tag: i32) -> Option<(usize, &Offer)> {
        let (offers, first) = (wire::offers(self.packet.bytes()), usize::from(self.first));
        bits(self.free)
            .map(|buffer| (buffer, &offers[(first + buffer) % MAX_GROUP]))
            .find(|(_, offer)| offer.tag == tag)
    }

    pub(super) fn first_free(&self) -> usize {
        self.free.trailing_zeros() as usize
    }

    /// Whether all its buffers are free.
    pub(super) fn is_untouched(&self) -> bool {
        self.packet.bytes()[0] == ADVERT_RUN
            || self.free.count_ones() as usize == wire::offer_count(*self.packet)
    }

    #[inline(always)]
    pub(super) fn take(&mut self, buffer: usize) {
        self.free &= !(1 << buffer);
    }

    #[inline(always)]
    pub(super) fn is_used_up(&self) -> bool {
        self.free == 0
    }

    /// Becomes the message's next receive, if it has one.
    #[inline(always)]
    pub(super) fn move_on(&mut self) -> bool {
        let Some(following) = self.following.checked_sub(1) else {
            return false;
        };
        (self.first, self.free, self.following) = (self.first + 1, 1, following);
        true
    }
}
