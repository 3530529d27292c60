//! The primitives that ship.

pub(crate) use alloc::sync::Arc;
pub(crate) use core::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, Ordering,
};

pub(crate) use crossbeam_utils::Backoff;
pub(crate) use spin::mutex::SpinMutex as Mutex;
pub(crate) use triomphe::Arc as FallibleArc;

/// Shares `value`, or drops it and returns `None` if the heap is exhausted.
pub(crate) fn try_share<T>(value: T) -> Option<FallibleArc<T>> {
    FallibleArc::try_new(value).ok()
}

/// A cell that is reached through closures, which is how loom learns of each access.
#[derive(Debug, Default)]
pub(crate) struct UnsafeCell<T>(core::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub(crate) const fn new(value: T) -> Self {
        Self(core::cell::UnsafeCell::new(value))
    }

    pub(crate) fn with<U>(&self, read: impl FnOnce(*const T) -> U) -> U {
        read(self.0.get())
    }

    pub(crate) fn with_mut<U>(&self, write: impl FnOnce(*mut T) -> U) -> U {
        write(self.0.get())
    }
}
