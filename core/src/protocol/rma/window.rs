//! The numbers of a link's writes and notices, as its initiator sees them.
//!
//! At most [`WINDOW`] numbers are open, so a set of them is a `u128` whose bit 0 is some base.

use crate::base::{Error, Result};
use crate::wire::{PutImmediate, Settled, Window};

pub(super) const WINDOW: u64 = u128::BITS as u64;

/// By position, the set of that number alone. A look-up costs far less than a shift of 128 bits.
static ONLY: [u128; WINDOW as usize] = {
    let (mut sets, mut position) = ([0; WINDOW as usize], 0);
    while position < sets.len() {
        (sets[position], position) = (1 << position, position + 1);
    }
    sets
};

/// `set`, once its base has moved on by `distance`.
pub(super) fn rebased(set: u128, distance: u64) -> u128 {
    if distance < WINDOW {
        set >> distance
    } else {
        0
    }
}

/// The first `count` numbers.
pub(super) fn first(count: u64) -> u128 {
    if count < WINDOW {
        (1 << count) - 1
    } else {
        u128::MAX
    }
}

#[derive(Default)]
pub(super) struct SendWindow {
    /// The target has said that all before this have arrived. The sets start here.
    base: u64,
    next: u64,
    /// Writes may be numbered below this.
    limit: u64,
    slot: u16,
    /// What else the target has said has arrived.
    arrived: u128,
    /// The writes that have succeeded, and the numbers of transfers that have been given up.
    settled: u128,
    /// The numbers that the target must be told of once they are settled, as no immediate may come.
    unconfirmed: u128,
}

impl SendWindow {
    /// The target's first word, which says where the numbers start.
    pub(super) fn open(&mut self, window: &Window) -> Result {
        let base = window.base.get();
        if base > u64::MAX / 2 || usize::from(window.slot.get()) >= PutImmediate::SLOTS {
            return Err(Error::Protocol("it opened an impossible window"));
        }
        (self.base, self.next, self.slot) = (base, base, window.slot.get());
        self.update(window)
    }

    /// Takes in the target's word, which may be late or a repeat.
    pub(super) fn update(&mut self, window: &Window) -> Result {
        let base = window.base.get();
        if base > self.next {
            return Err(Error::Protocol("it acknowledged what was never sent"));
        }
        let distance = base.saturating_sub(self.base);
        for set in [&mut self.arrived, &mut self.settled, &mut self.unconfirmed] {
            *set = rebased(*set, distance);
        }
        self.base += distance;
        self.arrived |= rebased(window.arrived.get(), self.base - base) & self.open_numbers();
        self.limit = self.limit.max(window.limit.get().min(base + WINDOW));
        Ok(())
    }

    pub(super) fn base(&self) -> u64 {
        self.base
    }

    pub(super) fn next(&self) -> u64 {
        self.next
    }

    fn open_numbers(&self) -> u128 {
        first(self.next - self.base)
    }

    /// The set that holds only `number`, or nothing if that is before the base.
    pub(super) fn only(&self, number: u64) -> u128 {
        ONLY.get(number.wrapping_sub(self.base) as usize)
            .copied()
            .unwrap_or(0)
    }

    /// Whether a notice can have a number.
    pub(super) fn has_room(&self) -> bool {
        self.next - self.base < WINDOW
    }

    /// Whether a write can.
    pub(super) fn has_credit(&self) -> bool {
        self.next < self.limit
    }

    pub(super) fn take_number(&mut self) -> u64 {
        debug_assert!(self.has_room());
        self.next += 1;
        self.next - 1
    }

    pub(super) fn immediate(&self, number: u64) -> u32 {
        PutImmediate::new(self.slot, number).to_bits()
    }

    pub(super) fn has_arrived(&self, number: u64) -> bool {
        number < self.base || self.arrived & self.only(number) != 0
    }

    /// Write `number` has succeeded.
    pub(super) fn settle(&mut self, number: u64) {
        self.settled |= self.only(number);
    }

    /// The target is not to wait for `number`, nor to apply it.
    pub(super) fn give_up(&mut self, number: u64) {
        self.settled |= self.only(number);
        self.unconfirmed |= self.only(number);
    }

    /// A fence may have lost the immediate of any write that has not arrived.
    pub(super) fn on_fence(&mut self) {
        self.unconfirmed |= self.open_numbers();
    }

    /// Whether the target must be sent [`settled`](Self::settled).
    pub(super) fn owes_settled(&self) -> bool {
        self.unconfirmed != 0 && self.unconfirmed & self.settled & !self.arrived != 0
    }

    pub(super) fn note_settled_sent(&mut self) {
        self.unconfirmed &= !self.settled;
    }

    pub(super) fn settled(&self) -> Settled {
        Settled {
            base: self.base.into(),
            numbers: self.settled.into(),
        }
    }
}
