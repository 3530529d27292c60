//! A slot's state word, as its state machine sees it: shared with other threads, or owned.

use core::cell::Cell;

use crate::sync::{AtomicU64, Ordering, try_replace};

pub(super) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, new: u64, order: Ordering);
    fn fetch_add(&self, addend: u64, order: Ordering) -> u64;
    /// A compare-and-swap. Returns whether it stored `new`; a failure orders nothing.
    fn replace(&self, current: u64, new: u64, order: Ordering) -> bool;

    /// As [`replace`](Self::replace), but it may fail spuriously.
    #[inline(always)]
    fn try_replace(&self, current: u64, new: u64, order: Ordering) -> bool {
        self.replace(current, new, order)
    }
}

impl Word for &AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        (**self).load(order)
    }

    #[inline]
    fn store(&self, new: u64, order: Ordering) {
        (**self).store(new, order);
    }

    #[inline]
    fn fetch_add(&self, addend: u64, order: Ordering) -> u64 {
        (**self).fetch_add(addend, order)
    }

    #[inline]
    fn replace(&self, current: u64, new: u64, order: Ordering) -> bool {
        self.compare_exchange(current, new, order, Ordering::Relaxed)
            .is_ok()
    }

    #[inline]
    fn try_replace(&self, current: u64, new: u64, order: Ordering) -> bool {
        try_replace(self, current, new, order)
    }
}

/// A word that no other thread can reach. Loads come from a copy, so that the compiler can fold
/// several transitions into one. Its `replace` never fails, which is right only while that holds.
pub(super) struct Owned<'a> {
    copy: Cell<u64>,
    word: &'a AtomicU64,
}

impl<'a> Owned<'a> {
    #[inline]
    pub(super) fn new(word: &'a AtomicU64) -> Self {
        let copy = Cell::new(word.load(Ordering::Relaxed));
        Self { copy, word }
    }
}

impl Word for Owned<'_> {
    #[inline]
    fn load(&self, _: Ordering) -> u64 {
        self.copy.get()
    }

    #[inline]
    fn store(&self, new: u64, _: Ordering) {
        self.copy.set(new);
        self.word.store(new, Ordering::Relaxed);
    }

    #[inline]
    fn fetch_add(&self, addend: u64, order: Ordering) -> u64 {
        let before = self.copy.get();
        self.store(before + addend, order);
        before
    }

    #[inline]
    fn replace(&self, current: u64, new: u64, order: Ordering) -> bool {
        debug_assert_eq!(self.copy.get(), current, "nobody else changes it");
        self.store(new, order);
        true
    }
}
