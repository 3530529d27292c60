//! Shares out the completion queues' room for immediates among an engine's targets, and turns an
//! immediate into its link.
//!
//! An overrun is fatal, so a link's credit covers every numbered write that its initiator may send. A link
//! without credit still works, at the price of a round trip for a notice that follows a write.

use alloc::vec::Vec;

use super::window::WINDOW;
use crate::base::heap;
use crate::wire::PutImmediate;

/// What a link starts with. It doubles each time that half has been used.
const CREDIT_MIN: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Free,
    /// It stands for the connection with this index.
    Open(u16),
    /// Its link has ended with writes that may yet land, so it keeps its credit until a fence.
    Unfenced,
}

struct Slot {
    state: State,
    credit: usize,
    /// The next link's numbers start here, so that a late immediate looks like a repeat.
    first_number: u64,
}

#[derive(Default)]
pub(crate) struct Immediates {
    slots: Vec<Slot>,
    open: usize,
    budget: Option<usize>,
    granted: usize,
}

impl Immediates {
    /// The first call sets how many immediates may wait unread in any one completion queue. Half of that `room`
    /// is granted, since a `Settled` returns the credit of writes whose immediates may still be unread.
    pub(crate) fn set_budget(&mut self, room: impl FnOnce() -> usize) {
        self.budget.get_or_insert_with(|| room() / 2);
    }

    /// A slot for the connection at `index`, and its first number, if there is one.
    pub(super) fn open(&mut self, index: u16) -> Option<(u16, u64)> {
        let free = self.slots.iter().position(|it| it.state == State::Free);
        let slot = free.unwrap_or(self.slots.len());
        if free.is_none() {
            let new = Slot {
                state: State::Free,
                credit: 0,
                first_number: 0,
            };
            (slot < PutImmediate::SLOTS).then(|| heap::push(&mut self.slots, new).ok())??;
        }
        (self.slots[slot].state, self.open) = (State::Open(index), self.open + 1);
        Some((slot as u16, self.slots[slot].first_number))
    }

    /// The new credit of `slot`. The `unused` part of the old cannot be taken back.
    pub(super) fn renew(&mut self, slot: u16, unused: u64) -> u64 {
        let (slot, budget) = (&mut self.slots[usize::from(slot)], self.budget.unwrap_or(0));
        self.granted -= slot.credit;
        let wanted = (2 * slot.credit).clamp(CREDIT_MIN, WINDOW as usize);
        let allowed = budget.div_ceil(self.open).min(budget - self.granted);
        slot.credit = wanted.min(allowed).max(unused as usize);
        self.granted += slot.credit;
        slot.credit as u64
    }

    /// The link of `slot` has ended, and has had no number from `end` on. It `may_write` still.
    pub(super) fn close(&mut self, slot: u16, end: u64, may_write: bool) {
        let slot = &mut self.slots[usize::from(slot)];
        (slot.first_number, self.open) = (end, self.open - 1);
        if may_write {
            slot.state = State::Unfenced;
        } else {
            (slot.state, self.granted, slot.credit) = (State::Free, self.granted - slot.credit, 0);
        }
    }

    /// Every rail has been fenced.
    pub(super) fn on_fenced(&mut self) {
        for slot in self
            .slots
            .iter_mut()
            .filter(|it| it.state == State::Unfenced)
        {
            (slot.state, self.granted, slot.credit) = (State::Free, self.granted - slot.credit, 0);
        }
    }

    /// The index of the connection that `immediate` is for, if that is open.
    pub(crate) fn link_of(&self, immediate: PutImmediate) -> Option<u16> {
        match self.slots.get(immediate.slot())?.state {
            State::Open(index) => Some(index),
            _ => None,
        }
    }
}
