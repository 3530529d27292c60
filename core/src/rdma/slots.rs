//! The table that turns a write's immediate data into the buffer it filled.

use alloc::boxed::Box;
use core::num::NonZeroU64;

use super::rarely;
use super::wire::Ticket;

/// Where an advertised buffer is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) connection: u16,
    /// The receive's number, modulo the most that can be open.
    pub(super) receive: u8,
    pub(super) buffer: u8,
}

/// Leave for a peer to write one buffer: `wide:1 | pieces:8 | generation:8 | slot:16`.
///
/// One word, as a wider load of fields that were just stored one by one would stall.
#[derive(Debug)]
pub(super) struct Grant(NonZeroU64);

impl Grant {
    #[inline(always)]
    fn new(Ticket { slot, generation }: Ticket, pieces: u8, wide: bool) -> Self {
        let bits = u64::from(wide) << 32
            | u64::from(pieces) << 24
            | u64::from(generation) << 16
            | u64::from(slot);
        Self(NonZeroU64::new(bits).expect("it is for at least one piece"))
    }

    #[inline(always)]
    pub(super) fn ticket(&self) -> Ticket {
        Ticket {
            slot: self.0.get() as u16,
            generation: (self.0.get() >> 16) as u8,
        }
    }

    #[inline(always)]
    pub(super) fn pieces(&self) -> u8 {
        (self.0.get() >> 24) as u8
    }

    /// Whether its pieces may come on any rail, rather than on the connection's home rail.
    #[inline(always)]
    fn is_wide(&self) -> bool {
        self.0.get() >> 32 != 0
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(8))]
struct Slot {
    place: Place,
    generation: u8,
    is_granted: bool,
}

/// Every piece that a peer may write puts an entry in a completion queue, and overrun is fatal.
/// So pieces are granted from a budget that any one queue can hold.
pub(super) struct Slots {
    slots: Box<[Slot]>,
    /// A ring of the free slots' next tickets, whose length is a power of two. Oldest first, so that
    /// a repeated notice meets a later generation for as long as possible.
    free: Box<[Ticket]>,
    /// How many tickets have ever left it, and entered it.
    taken: usize,
    returned: usize,
    pieces_left: usize,
    wide_grants: usize,
}

impl Slots {
    pub(super) fn new(pieces: usize) -> Self {
        let count = pieces.min(Ticket::NO_SLOT.into());
        let first_ticket = |slot| Ticket {
            slot: slot as u16,
            generation: 0,
        };
        Self {
            slots: alloc::vec![Slot::default(); count].into(),
            free: (0..count.next_power_of_two()).map(first_ticket).collect(),
            taken: 0,
            returned: count,
            pieces_left: count,
            wide_grants: 0,
        }
    }

    /// Whether a receive that is not its connection's oldest may take that many grants. The last
    /// quarter of the budget is for the oldest.
    #[inline]
    pub(super) fn has_room_to_run_ahead(&self, buffers: usize) -> bool {
        self.pieces_left >= buffers + self.slots.len() / 4
    }

    /// Whether writes are expected on every rail.
    #[inline]
    pub(super) fn has_wide_grants(&self) -> bool {
        self.wide_grants > 0
    }

    /// Grants up to `pieces`: fewer when the budget runs low, so that more receives can be open.
    /// Once it is spent, the grant is for a write without an immediate.
    #[inline(always)]
    pub(super) fn grant(&mut self, place: Place, pieces: u8, wide: bool) -> Grant {
        let is_plenty =
            || self.pieces_left > self.slots.len() / 2 + super::MAX_GROUP * usize::from(pieces);
        let pieces = if pieces > 1 && is_plenty() { pieces } else { 1 };
        self.wide_grants += usize::from(wide);
        let Some(pieces_left) = self.pieces_left.checked_sub(pieces.into()) else {
            let (slot, generation) = (Ticket::NO_SLOT, 0);
            return rarely(Grant::new(Ticket { slot, generation }, pieces, wide));
        };
        // Each slot in use holds a piece of the budget, so one is free.
        self.pieces_left = pieces_left;
        let ticket = self.free[self.taken & (self.free.len() - 1)];
        self.taken = self.taken.wrapping_add(1);
        self.slots[usize::from(ticket.slot)] = Slot {
            place,
            generation: ticket.generation,
            is_granted: true,
        };
        Grant::new(ticket, pieces, wide)
    }

    /// Takes back a grant on which nothing more can be written.
    #[inline(always)]
    pub(super) fn release(&mut self, grant: Grant) {
        let Ticket { slot, generation } = grant.ticket();
        self.wide_grants -= usize::from(grant.is_wide());
        let Some(granted) = self.slots.get_mut(usize::from(slot)) else {
            return rarely(());
        };
        granted.is_granted = false;
        self.free[self.returned & (self.free.len() - 1)] = Ticket {
            slot,
            generation: generation.wrapping_add(1),
        };
        self.returned = self.returned.wrapping_add(1);
        self.pieces_left += usize::from(grant.pieces());
    }

    #[inline(always)]
    pub(super) fn find(&self, ticket: Ticket) -> Option<Place> {
        let slot = self.slots.get(usize::from(ticket.slot))?;
        (slot.is_granted && slot.generation == ticket.generation).then_some(slot.place)
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn grants_shrink_and_then_stop_within_the_budget() {
        let mut slots = Slots::new(200);
        let grants: Vec<_> = core::iter::repeat_with(|| slots.grant(Place::default(), 4, false))
            .take_while(|grant| grant.ticket().slot != Ticket::NO_SLOT)
            .collect();
        assert_eq!(
            (grants[0].pieces(), grants[grants.len() - 1].pieces()),
            (4, 1)
        );
        assert_eq!(
            grants
                .iter()
                .map(|grant| usize::from(grant.pieces()))
                .sum::<usize>(),
            200
        );
        grants.into_iter().for_each(|grant| slots.release(grant));
        assert!(slots.has_room_to_run_ahead(150) && !slots.has_room_to_run_ahead(151));
    }

    #[test]
    fn a_released_ticket_does_not_find_the_next_user_of_its_slot() {
        let mut slots = Slots::new(1);
        let first = slots.grant(Place::default(), 1, false);
        let stale = first.ticket();
        slots.release(first);
        let place = Place {
            connection: 9,
            receive: 1,
            buffer: 2,
        };
        let second = slots.grant(place, 1, false);
        assert_eq!(second.ticket().slot, stale.slot);
        assert_eq!(
            (slots.find(stale), slots.find(second.ticket())),
            (None, Some(place))
        );
    }
}
