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

/// A copy of a word that no other thread can reach, stored back on drop. The compiler can then
/// fold several transitions into one.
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

impl Drop for Owned<'_> {
    #[inline]
    fn drop(&mut self) {
        self.word.store(self.copy.get(), Ordering::Relaxed);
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
    }

    #[inline]
    fn fetch_add(&self, addend: u64, _: Ordering) -> u64 {
        self.copy.replace(self.copy.get() + addend)
    }

    #[inline]
    fn replace(&self, current: u64, new: u64, _: Ordering) -> bool {
        debug_assert_eq!(self.copy.get(), current, "nobody else changes it");
        self.copy.set(new);
        true
    }
}
