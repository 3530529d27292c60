//! The primitives that loom explores.
//!
//! The queues wait exactly where crossbeam's do, behind a half-done operation on the slot they
//! need, and count those waits so that a model can forbid them.

use alloc::collections::VecDeque;
use core::cell::Cell;
use core::ops::Deref;

use loom::hint::spin_loop;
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
#[derive(Debug, Default)]
pub(crate) struct Atomic<A> {
    shadow: atomic::AtomicU8,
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

impl<A> Deref for Atomic<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.real
    }
}

std::thread_local! {
    static QUEUE_WAITS: Cell<usize> = const { Cell::new(0) };
}

/// How often a queue has waited for another thread, over all executions of this model.
pub fn queue_waits() -> usize {
    QUEUE_WAITS.get()
}

fn wait_for_other_thread() {
    QUEUE_WAITS.set(QUEUE_WAITS.get() + 1);
    spin_loop();
}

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
}

/// A push reserves a slot and then fills it, and a pop claims one and then vacates it. Either waits
/// if it reaches a slot that the other is halfway through.
#[derive(Debug)]
pub(crate) struct ArrayQueue<T> {
    ring: Mutex<Ring<T>>,
    /// Read outside the lock, so that a pop which is not ordered after a push can miss it.
    reserved: AtomicUsize,
}

#[derive(Debug)]
struct Ring<T> {
    /// The slots in use, oldest first. `None` is one that is reserved and not yet filled.
    live: VecDeque<Option<T>>,
    popped: usize,
    being_vacated: alloc::vec::Vec<bool>,
}

impl<T> ArrayQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        let ring = Ring {
            live: VecDeque::new(),
            popped: 0,
            being_vacated: alloc::vec![false; capacity],
        };
        Self {
            ring: Mutex::new(ring),
            reserved: AtomicUsize::new(0),
        }
    }

    pub(crate) fn push(&self, value: T) -> Result<(), T> {
        let position = loop {
            let mut ring = self.ring.lock();
            let capacity = ring.being_vacated.len();
            if ring.live.len() == capacity {
                return Err(value);
            }
            if !ring.being_vacated[(ring.popped + ring.live.len()) % capacity] {
                ring.live.push_back(None);
                break self.reserved.fetch_add(1, Ordering::Relaxed);
            }
            drop(ring);
            wait_for_other_thread();
        };
        let mut ring = self.ring.lock();
        let index = position - ring.popped;
        ring.live[index] = Some(value);
        Ok(())
    }

    pub(crate) fn pop(&self) -> Option<T> {
        let (value, slot) = loop {
            let reserved = self.reserved.load(Ordering::Relaxed);
            let mut ring = self.ring.lock();
            if reserved <= ring.popped {
                return None;
            }
            if ring.live[0].is_some() {
                let slot = ring.popped % ring.being_vacated.len();
                ring.popped += 1;
                ring.being_vacated[slot] = true;
                break (ring.live.pop_front().flatten(), slot);
            }
            drop(ring);
            wait_for_other_thread();
        };
        self.ring.lock().being_vacated[slot] = false;
        value
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.ring.lock().live.is_empty()
    }
}
