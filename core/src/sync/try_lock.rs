//! A lock that nobody ever waits for.
//!
//! # Access rules
//!
//! 1. Whoever changes `locked` from false to true owns the value until it stores false.
//! 2. That Release store pairs with the next owner's Acquire compare-and-swap.
//!
//! # Evidence
//!
//! There is one guard at a time, and it sees what the last one wrote: see the models
//! `a_caller_and_upkeep_take_turns` and `one_of_three_gets_in_and_the_lock_ends_open`.
#![allow(unsafe_code)]
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use core::marker::PhantomData;
use core::ops::{Deref, DerefMut};

use crate::sync::{AtomicBool, Ordering, UnsafeCell};

/// Guards a value that one thread at a time may use. Every operation is wait-free.
#[derive(Default)]
#[cfg_attr(loom, expect(missing_debug_implementations))]
pub struct TryLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: by rule 1 the value passes from thread to thread and is never shared by the lock.
unsafe impl<T: Send> Sync for TryLock<T> {}

impl<T> TryLock<T> {
    /// An open lock around `value`.
    pub fn new(value: T) -> Self {
        Self {
            locked: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    /// Takes the lock, unless it is held.
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.locked
            .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed)
            .ok()?;
        Some(Guard {
            lock: self,
            _exclusive: PhantomData,
        })
    }
}

/// Holds a [`TryLock`] until dropped.
#[must_use = "dropping the guard opens the lock"]
#[cfg_attr(loom, expect(missing_debug_implementations))]
pub struct Guard<'a, T> {
    lock: &'a TryLock<T>,
    /// A shared guard hands out `&T`, so it may be `Sync` only if `T` is.
    _exclusive: PhantomData<&'a mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: rule 1.
        self.lock.value.with(|value| unsafe { &*value })
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: rule 1, and the guard is borrowed exclusively.
        self.lock.value.with_mut(|value| unsafe { &mut *value })
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.lock.locked.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use core::cell::Cell;

    use static_assertions::{assert_impl_all, assert_not_impl_any};

    use super::*;

    assert_impl_all!(TryLock<Cell<u8>>: Send, Sync);
    assert_not_impl_any!(TryLock<alloc::rc::Rc<u8>>: Send, Sync);
    assert_not_impl_any!(Guard<'static, Cell<u8>>: Sync);

    #[test]
    fn a_refused_attempt_leaves_the_lock_held() {
        let lock = TryLock::new(1);
        let mut guard = lock.try_lock().unwrap();
        *guard = 2;
        assert!(lock.try_lock().is_none());
        drop(guard);
        assert_eq!(*lock.try_lock().unwrap(), 2);
    }
}
