//! The heap as handshakes use it: running out is an error, and never an abort.

use alloc::collections::VecDeque;
use core::mem;

pub(super) use allocator_api2::boxed::Box;

use super::Error;
use crate::sync::{FallibleArc, Mutex, try_share};

pub(super) fn boxed<T>(value: T) -> Result<Box<T>, Error> {
    Box::try_new(value).map_err(|_| Error::OutOfMemory)
}

pub(super) fn share<T>(value: T) -> Result<FallibleArc<T>, Error> {
    try_share(value).ok_or(Error::OutOfMemory)
}

pub(super) fn deque<T>(capacity: usize) -> Result<VecDeque<T>, Error> {
    let mut deque = VecDeque::new();
    deque
        .try_reserve_exact(capacity)
        .map_err(|_| Error::OutOfMemory)?;
    Ok(deque)
}

/// A list that service threads share. It grows outside its spin lock.
pub(super) struct List<T>(Mutex<VecDeque<T>>);

impl<T> List<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::new(VecDeque::new()))
    }

    pub(super) fn push(&self, value: T) -> Result<(), Error> {
        // Declared first, so that it is freed after the lock is released.
        let mut spare = VecDeque::new();
        loop {
            let mut list = self.0.lock();
            if spare.capacity() > list.capacity() {
                spare.append(&mut list);
                mem::swap(&mut *list, &mut spare);
            }
            if list.len() < list.capacity() {
                list.push_back(value);
                return Ok(());
            }
            let wanted = 2 * list.len() + 1;
            drop(list);
            spare = deque(wanted)?;
        }
    }

    /// Runs `action` under the lock. It must add nothing, and return whatever it removes.
    pub(super) fn with<U>(&self, action: impl FnOnce(&mut VecDeque<T>) -> U) -> U {
        action(&mut self.0.lock())
    }
}
