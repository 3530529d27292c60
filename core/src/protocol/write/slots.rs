//! The table that turns a write's immediate data into the buffer it filled.

use alloc::vec::Vec;

use crate::base::{BufferId, MAX_GROUP, rarely};
use crate::wire::SlotId;

/// Slots are granted round robin, from a table of `2 * stripes in use + SPARE_SLOTS`. So a free one is soon
/// found, and an id comes back only after 256 slots have each had 4,096 generations.
const SPARE_SLOTS: usize = 256;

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

#[derive(Clone, Copy)]
struct Slot {
    id: SlotId,
    owner: SlotOwner,
    is_granted: bool,
}

/// Every stripe that a peer may write puts an entry in a completion queue, and overrun is fatal.
/// So stripes are granted from a budget that any one queue can hold. The test
/// `receives_wait_rather_than_risk_overrunning_the_completion_queue` checks that.
pub(super) struct Slots {
    /// It has all its capacity from the start.
    slots: Vec<Slot>,
    /// Where the search for a free slot starts.
    next: usize,
    budget: usize,
    stripes_left: usize,
    any_rail_grants: usize,
}

impl Slots {
    pub(super) fn new(stripes: usize) -> Self {
        let budget = stripes.min((SlotId::COUNT - SPARE_SLOTS) / 2);
        Self {
            slots: Vec::with_capacity(2 * budget + SPARE_SLOTS),
            next: 0,
            budget,
            stripes_left: budget,
            any_rail_grants: 0,
        }
    }

    /// Gives up half of what is left of the budget, for good.
    pub(super) fn give_up_half(&mut self) -> usize {
        let half = self.stripes_left / 2;
        (self.budget, self.stripes_left) = (self.budget - half, self.stripes_left - half);
        half
    }

    /// Whether a receive that is not its connection's oldest may take that many grants. The last
    /// quarter of the budget is for the oldest.
    pub(super) fn has_room_to_run_ahead(&self, buffers: usize) -> bool {
        self.stripes_left >= buffers + self.budget / 4
    }

    /// Whether writes are expected on every rail.
    pub(super) fn expects_any_rail(&self) -> bool {
        self.any_rail_grants > 0
    }

    /// Grants up to `stripes`: fewer when the budget runs low, so that more receives can be open.
    /// Once it is spent, the grant is for a write without an immediate.
    #[inline(always)]
    pub(super) fn grant(&mut self, owner: SlotOwner, stripes: u8, any_rail: bool) -> Grant {
        let is_plenty = || self.stripes_left > self.budget / 2 + MAX_GROUP * usize::from(stripes);
        let may_stripe = stripes > 1 && is_plenty();
        let stripes = if may_stripe { stripes } else { 1 };
        self.any_rail_grants += usize::from(any_rail);
        let mut slot = SlotId::NONE;
        if let Some(stripes_left) = self.stripes_left.checked_sub(stripes.into()) {
            self.stripes_left = stripes_left;
            slot = self.take_free(owner);
        }
        Grant {
            slot,
            stripes,
            any_rail,
        }
    }

    #[inline(always)]
    fn take_free(&mut self, owner: SlotOwner) -> SlotId {
        loop {
            let Some(slot) = self.slots.get_mut(self.next) else {
                self.grow_or_wrap();
                continue;
            };
            self.next += 1;
            if !slot.is_granted {
                (slot.id, slot.owner, slot.is_granted) = (slot.id.next(), owner, true);
                return slot.id;
            }
        }
    }

    #[cold]
    fn grow_or_wrap(&mut self) {
        if self.slots.len() >= 2 * (self.budget - self.stripes_left) + SPARE_SLOTS {
            self.next = 0;
            return;
        }
        self.slots.push(Slot {
            id: SlotId::first(self.slots.len() as u16),
            owner: SlotOwner::default(),
            is_granted: false,
        });
    }

    /// Takes back a grant on which nothing more can be written.
    #[inline(always)]
    pub(super) fn release(&mut self, grant: Grant) {
        self.any_rail_grants -= usize::from(grant.any_rail);
        let Some(granted) = self.slots.get_mut(grant.slot.index()) else {
            return rarely(());
        };
        granted.is_granted = false;
        self.stripes_left += usize::from(grant.stripes);
    }

    pub(super) fn find(&self, id: SlotId) -> Option<SlotOwner> {
        let slot = self.slots.get(id.index())?;
        (slot.is_granted && slot.id == id).then_some(slot.owner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grants_shrink_and_then_stop_within_the_budget() {
        let mut slots = Slots::new(200);
        let grants: Vec<_> =
            core::iter::repeat_with(|| slots.grant(SlotOwner::default(), 4, false))
                .take_while(|grant| grant.slot != SlotId::NONE)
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
        let second = loop {
            match slots.grant(owner, 1, false) {
                other if other.slot.index() != stale.index() => slots.release(other),
                second => break second,
            }
        };
        assert_eq!(
            (slots.find(stale), slots.find(second.slot)),
            (None, Some(owner))
        );
    }
}
