//! Data for models to hand from thread to thread.
#![allow(unsafe_code)]

use loom::cell::UnsafeCell;

/// A number in plain memory. Loom fails the model if two accesses to it race.
#[derive(Debug)]
pub struct Payload(UnsafeCell<usize>);

// SAFETY: loom runs all its threads on one real thread, and panics before a racing access.
unsafe impl Sync for Payload {}

impl Payload {
    /// Counts as a write.
    pub fn new(value: usize) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// Reads the number.
    pub fn get(&self) -> usize {
        // SAFETY: see the `Sync` impl.
        self.0.with(|value| unsafe { *value })
    }

    /// Replaces the number.
    pub fn set(&self, new: usize) {
        // SAFETY: see the `Sync` impl.
        self.0.with_mut(|value| unsafe { *value = new });
    }

    /// Adds one to the number.
    pub fn bump(&self) {
        // SAFETY: see the `Sync` impl.
        self.0.with_mut(|value| unsafe { *value += 1 });
    }
}
