//! The table that turns a write's immediate data into the buffer it filled.

use alloc::boxed::Box;
use core::num::NonZeroU64;

use crate::base::{BufferId, MAX_GROUP, rarely};
use crate::wire::SlotId;

/// The advertised buffer that a slot stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotOwner {
    /// The connection's index.
    pub(crate) connection: u16,
    pub(crate) buffer: BufferId,
}

/// A peer's permission to write one buffer: `any_rail:1 | stripes:8 | generation:8 | index:16`.
///
/// One word, as a wider load of fields that were just stored one by one would stall.
#[derive(Debug)]
pub(super) struct Grant(NonZeroU64);

impl Grant {
    #[inline(always)]
    fn new(SlotId { index, generation }: SlotId, stripes: u8, any_rail: bool) -> Self {
        let bits = u64::from(any_rail) << 32
            | u64::from(stripes) << 24
            | u64::from(generation) << 16
            | u64::from(index);
        Self(NonZeroU64::new(bits).expect("it is for at least one stripe"))
    }

    #[inline(always)]
    pub(super) fn slot(&self) -> SlotId {
        SlotId {
            index: self.0.get() as u16,
            generation: (self.0.get() >> 16) as u8,
        }
    }

    #[inline(always)]
    pub(super) fn stripes(&self) -> u8 {
        (self.0.get() >> 24) as u8
    }

    /// Whether its stripes may come on any rail, rather than on the connection's home rail.
    #[inline(always)]
    fn uses_any_rail(&self) -> bool {
        self.0.get() >> 32 != 0
    }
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
    /// A ring of the free slots' next ids, whose length is a power of two. Oldest first, so that
    /// a repeated immediate meets a later generation for as long as possible.
    free: Box<[SlotId]>,
    /// How many ids have ever left it, and entered it.
    taken: usize,
    returned: usize,
    stripes_left: usize,
    any_rail_grants: usize,
}

impl Slots {
    pub(super) fn new(stripes: usize) -> Self {
        let count = stripes.min(SlotId::NO_INDEX.into());
        let first_id = |slot| SlotId {
            index: slot as u16,
            generation: 0,
        };
        Self {
            slots: alloc::vec![Slot::default(); count].into(),
            free: (0..count.next_power_of_two()).map(first_id).collect(),
            taken: 0,
            returned: count,
            stripes_left: count,
            any_rail_grants: 0,
        }
    }

    /// Whether a receive that is not its connection's oldest may take that many grants. The last
    /// quarter of the budget is for the oldest.
    #[inline]
    pub(super) fn has_room_to_run_ahead(&self, buffers: usize) -> bool {
        self.stripes_left >= buffers + self.slots.len() / 4
    }

    /// Whether writes are expected on every rail.
    #[inline]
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
        let Some(stripes_left) = self.stripes_left.checked_sub(stripes.into()) else {
            let (index, generation) = (SlotId::NO_INDEX, 0);
            return rarely(Grant::new(SlotId { index, generation }, stripes, any_rail));
        };
        // Each slot in use holds a stripe of the budget, so one is free.
        self.stripes_left = stripes_left;
        let id = self.free[self.taken & (self.free.len() - 1)];
        self.taken = self.taken.wrapping_add(1);
        self.slots[usize::from(id.index)] = Slot {
            owner,
            generation: id.generation,
            is_granted: true,
        };
        Grant::new(id, stripes, any_rail)
    }

    /// Takes back a grant on which nothing more can be written.
    #[inline(always)]
    pub(super) fn release(&mut self, grant: Grant) {
        let SlotId { index, generation } = grant.slot();
        self.any_rail_grants -= usize::from(grant.uses_any_rail());
        let Some(granted) = self.slots.get_mut(usize::from(index)) else {
            return rarely(());
        };
        granted.is_granted = false;
        let generation = generation.wrapping_add(1);
        self.free[self.returned & (self.free.len() - 1)] = SlotId { index, generation };
        self.returned = self.returned.wrapping_add(1);
        self.stripes_left += usize::from(grant.stripes());
    }

    #[inline(always)]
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
                .take_while(|grant| grant.slot().index != SlotId::NO_INDEX)
                .collect();
        assert_eq!(
            (grants[0].stripes(), grants[grants.len() - 1].stripes()),
            (4, 1)
        );
        assert_eq!(
            grants
                .iter()
                .map(|grant| usize::from(grant.stripes()))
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
        let stale = first.slot();
        slots.release(first);
        let owner = SlotOwner {
            connection: 9,
            buffer: BufferId {
                receive: 1,
                index: 2,
            },
        };
        let second = slots.grant(owner, 1, false);
        assert_eq!(second.slot().index, stale.index);
        assert_eq!(
            (slots.find(stale), slots.find(second.slot())),
            (None, Some(owner))
        );
    }
}
