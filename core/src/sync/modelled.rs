//! The primitives that loom explores.

use loom::sync::atomic;

pub(crate) use loom::cell::UnsafeCell;
pub(crate) use loom::sync::atomic::Ordering;
pub(crate) use loom::sync::{Arc, Arc as FallibleArc};

pub(crate) type AtomicBool = Atomic<atomic::AtomicBool>;
pub(crate) type AtomicPtr<T> = Atomic<atomic::AtomicPtr<T>>;
pub(crate) type AtomicU16 = Atomic<atomic::AtomicU16>;
pub(crate) type AtomicU32 = Atomic<atomic::AtomicU32>;
pub(crate) type AtomicU64 = Atomic<atomic::AtomicU64>;
pub(crate) type AtomicUsize = Atomic<atomic::AtomicUsize>;

/// One of loom's atomics, whose accesses loom tries in every order.
///
/// Loom reorders a write only with the latest access to the same atomic. In a compare-and-swap
/// loop that is the writer's own load, which hides every other thread's load from it. A relaxed
/// write to `shadow` before each load makes loads conflict too, and synchronizes nothing.
#[derive(Debug, Default, derive_more::Deref)]
pub(crate) struct Atomic<A> {
    shadow: atomic::AtomicU8,
    #[deref]
    real: A,
}

macro_rules! new_and_load {
    ($($atomic:ident$(<$target:ident>)?($value:ty)),*) => {$(
        impl$(<$target>)? $atomic$(<$target>)? {
            pub(crate) fn new(value: $value) -> Self {
                Self { shadow: atomic::AtomicU8::new(0), real: atomic::$atomic::new(value) }
            }

            pub(crate) fn load(&self, order: Ordering) -> $value {
                self.shadow.fetch_add(0, Ordering::Relaxed);
                self.real.load(order)
            }
        }
    )*};
}

new_and_load! { AtomicBool(bool), AtomicPtr<T>(*mut T), AtomicU16(u16), AtomicU32(u32), AtomicU64(u64), AtomicUsize(usize) }

pub(crate) fn try_share<T>(value: T) -> Option<FallibleArc<T>> {
    Some(FallibleArc::new(value))
}

/// Does nothing: a yield would tell loom that the retry needs another thread to move first.
pub(crate) struct Backoff;

impl Backoff {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn spin(&self) {}
}

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().expect("a thread of the model panicked")
    }

    pub(crate) fn try_lock(&self) -> Option<loom::sync::MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}
