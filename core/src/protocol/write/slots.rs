//! The table that turns a write's immediate data into the buffer it filled.

use alloc::boxed::Box;
use alloc::collections::VecDeque;

use crate::base::{BufferId, MAX_GROUP, rarely};
use crate::wire::SlotId;

/// The advertised buffer that a slot stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotOwner {
    /// The connection's index.
    pub(crate) connection: u16,
    pub(crate) buffer: BufferId,
}

/// A peer's permission to write one buffer. Aligned, so that it moves as one word.
#[derive(Debug)]
#[repr(align(8))]
pub(super) struct Grant {
    pub(super) slot: SlotId,
    pub(super) stripes: u8,
    /// Whether its stripes may come on any rail, rather than on the connection's home rail.
    any_rail: bool,
}

#[derive(Clone, Copy, Default)]
#[repr(align(8))]
struct Slot {
    owner: SlotOwner,
    generation: u8,
    is_granted: bool,
}

/// Every stripe that a peer may write puts an entry in a completion queue, and overrun is fatal.
/// So stripes are granted from a budget that any one queue can hold. The test
/// `receives_wait_rather_than_risk_overrunning_the_completion_queue` checks that.
pub(super) struct Slots {
    slots: Box<[Slot]>,
    /// The free slots' next ids. Oldest first, so that a repeated immediate meets a later generation
    /// for as long as possible.
    free: VecDeque<SlotId>,
    stripes_left: usize,
    any_rail_grants: usize,
}

impl Slots {
    pub(super) fn new(stripes: usize) -> Self {
        let count = stripes.min(SlotId::NO_INDEX.into());
        Self {
            slots: alloc::vec![Slot::default(); count].into(),
            free: (0..count as u16).map(SlotId::first).collect(),
            stripes_left: count,
            any_rail_grants: 0,
        }
    }

    /// Whether a receive that is not its connection's oldest may take that many grants. The last
    /// quarter of the budget is for the oldest.
    pub(super) fn has_room_to_run_ahead(&self, buffers: usize) -> bool {
        self.stripes_left >= buffers + self.slots.len() / 4
    }

    /// Whether writes are expected on every rail.
    pub(super) fn expects_any_rail(&self) -> bool {
        self.any_rail_grants > 0
    }

    /// Grants up to `stripes`: fewer when the budget runs low, so that more receives can be open.
    /// Once it is spent, the grant is for a write without an immediate.
    #[inline(always)]
    pub(super) fn grant(&mut self, owner: SlotOwner, stripes: u8, any_rail: bool) -> Grant {
        let is_plenty =
            || self.stripes_left > self.slots.len() / 2 + MAX_GROUP * usize::from(stripes);
        let may_stripe = stripes > 1 && is_plenty();
        let stripes = if may_stripe { stripes } else { 1 };
        self.any_rail_grants += usize::from(any_rail);
        let mut slot = SlotId::first(SlotId::NO_INDEX);
        if let Some(stripes_left) = self.stripes_left.checked_sub(stripes.into()) {
            self.stripes_left = stripes_left;
            // Each slot in use holds a stripe of the budget.
            slot = self.free.pop_front().expect("a slot is free");
            self.slots[usize::from(slot.index)] = Slot {
                owner,
                generation: slot.generation,
                is_granted: true,
            };
        }
        Grant {
            slot,
            stripes,
            any_rail,
        }
    }

    /// Takes back a grant on which nothing more can be written.
    #[inline(always)]
    pub(super) fn release(&mut self, grant: Grant) {
        let SlotId { index, generation } = grant.slot;
        self.any_rail_grants -= usize::from(grant.any_rail);
        let Some(granted) = self.slots.get_mut(usize::from(index)) else {
            return rarely(());
        };
        granted.is_granted = false;
        let generation = generation.wrapping_add(1);
        self.free.push_back(SlotId { index, generation });
        self.stripes_left += usize::from(grant.stripes);
    }

    pub(super) fn find(&self, id: SlotId) -> Option<SlotOwner> {
        let slot = self.slots.get(usize::from(id.index))?;
        (slot.is_granted && slot.generation == id.generation).then_some(slot.owner)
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
            core::iter::repeat_with(|| slots.grant(SlotOwner::default(), 4, false))
                .take_while(|grant| grant.slot.index != SlotId::NO_INDEX)
                .collect();
        assert_eq!(
            (grants[0].stripes, grants[grants.len() - 1].stripes),
            (4, 1)
        );
        assert_eq!(
            grants
                .iter()
                .map(|grant| usize::from(grant.stripes))
                .sum::<usize>(),
            200
        );
        grants.into_iter().for_each(|grant| slots.release(grant));
        assert!(slots.has_room_to_run_ahead(150) && !slots.has_room_to_run_ahead(151));
    }

    #[test]
    fn a_released_id_does_not_find_the_next_user_of_its_slot() {
        let mut slots = Slots::new(1);
        let first = slots.grant(SlotOwner::default(), 1, false);
        let stale = first.slot;
        slots.release(first);
        let owner = SlotOwner {
            connection: 9,
            buffer: BufferId {
                receive: 1,
                index: 2,
            },
        };
        let second = slots.grant(owner, 1, false);
        assert_eq!(second.slot.index, stale.index);
        assert_eq!(
            (slots.find(stale), slots.find(second.slot)),
            (None, Some(owner))
        );
    }
}
