//! The table that turns a write's immediate data into the buffer it filled.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use super::wire::Ticket;

/// Where an advertised buffer is kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    pub(super) connection: u16,
    /// The receive's number, modulo the most that can be open.
    pub(super) receive: u8,
    pub(super) buffer: u8,
}

/// Leave for a peer to write one buffer.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) ticket: Ticket,
    pub(super) pieces: u8,
    /// Whether its pieces may come on any rail, rather than on the connection's home rail.
    wide: bool,
}

#[derive(Clone, Copy, Default)]
struct Slot {
    place: Option<Place>,
    generation: u8,
}

/// Every piece that a peer may write puts an entry in a completion queue, and overrun is fatal.
/// So pieces are granted from a budget that any one queue can hold.
pub(super) struct Slots {
    slots: Box<[Slot]>,
    /// Oldest first, so that a repeated notice meets a later generation for as long as possible.
    free: VecDeque<u16>,
    pieces_left: usize,
    wide_grants: usize,
}

impl Slots {
    pub(super) fn new(pieces: usize) -> Self {
        let count = pieces.min(u16::MAX.into());
        Self {
            slots: alloc::vec![Slot::default(); count].into(),
            free: (0..count as u16).collect(),
            pieces_left: count,
            wide_grants: 0,
        }
    }

    /// Whether a receive may take that many grants. The last quarter of the budget is for each
    /// connection's `first` open receive, so that those that run ahead cannot shut out the rest.
    #[inline]
    pub(super) fn has_room_for(&self, buffers: usize, first: bool) -> bool {
        self.pieces_left >= buffers + if first { 0 } else { self.slots.len() / 4 }
    }

    /// Whether writes are expected on every rail.
    #[inline]
    pub(super) fn has_wide_grants(&self) -> bool {
        self.wide_grants > 0
    }

    /// Grants up to `pieces`: fewer when the budget runs low, so that more receives can be open.
    #[inline(always)]
    pub(super) fn grant(&mut self, place: Place, pieces: u8, wide: bool) -> Option<Grant> {
        let plenty =
            self.pieces_left > self.slots.len() / 2 + super::MAX_GROUP * usize::from(pieces);
        let pieces = if plenty { pieces } else { 1 };
        self.pieces_left = self.pieces_left.checked_sub(pieces.into())?;
        let index = self
            .free
            .pop_front()
            .expect("each slot in use holds a piece of the budget");
        let slot = &mut self.slots[usize::from(index)];
        slot.place = Some(place);
        self.wide_grants += usize::from(wide);
        Some(Grant {
            ticket: Ticket {
                slot: index,
                generation: slot.generation,
            },
            pieces,
            wide,
        })
    }

    /// Takes back a grant on which nothing more can be written.
    #[inline(always)]
    pub(super) fn release(&mut self, grant: Grant) {
        let slot = &mut self.slots[usize::from(grant.ticket.slot)];
        *slot = Slot {
            place: None,
            generation: slot.generation.wrapping_add(1),
        };
        self.free.push_back(grant.ticket.slot);
        self.pieces_left += usize::from(grant.pieces);
        self.wide_grants -= usize::from(grant.wide);
    }

    #[inline(always)]
    pub(super) fn find(&self, ticket: Ticket) -> Option<Place> {
        self.slots
            .get(usize::from(ticket.slot))
            .filter(|slot| slot.generation == ticket.generation)?
            .place
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    #[test]
    fn grants_shrink_and_then_stop_within_the_budget() {
        let mut slots = Slots::new(200);
        let grants: Vec<_> =
            core::iter::from_fn(|| slots.grant(Place::default(), 4, true)).collect();
        assert_eq!((grants[0].pieces, grants[grants.len() - 1].pieces), (4, 1));
        assert_eq!(
            grants
                .iter()
                .map(|grant| usize::from(grant.pieces))
                .sum::<usize>(),
            200
        );
        grants.into_iter().for_each(|grant| slots.release(grant));
        assert!(slots.has_room_for(200, true) && !slots.has_wide_grants());
    }

    #[test]
    fn a_released_ticket_does_not_find_the_next_user_of_its_slot() {
        let mut slots = Slots::new(1);
        let first = slots.grant(Place::default(), 1, false).unwrap();
        let stale = first.ticket;
        slots.release(first);
        let place = Place {
            connection: 9,
            receive: 1,
            buffer: 2,
        };
        let second = slots.grant(place, 1, false).unwrap();
        assert_eq!(second.ticket.slot, stale.slot);
        assert_eq!(
            (slots.find(stale), slots.find(second.ticket)),
            (None, Some(place))
        );
    }
}
