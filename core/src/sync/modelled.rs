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

new_and_load! { AtomicBool(bool), AtomicPtr<T>(*mut T), AtomicU32(u32), AtomicU64(u64), AtomicUsize(usize) }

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

/// The slots in use, oldest first. `None` is a slot that is reserved and not yet filled.
#[derive(Debug)]
struct Slots<T> {
    retired: usize,
    live: VecDeque<Option<T>>,
}

/// A push reserves a slot and then fills it; a pop that reaches an unfilled slot waits.
#[derive(Debug)]
pub(crate) struct SegQueue<T> {
    slots: Mutex<Slots<T>>,
    /// Read outside the lock, so that a pop which is not ordered after a push can miss it.
    reserved: AtomicUsize,
}

impl<T> SegQueue<T> {
    pub(crate) fn new() -> Self {
        Self {
            slots: Mutex::new(Slots {
                retired: 0,
                live: VecDeque::new(),
            }),
            reserved: AtomicUsize::new(0),
        }
    }

    pub(crate) fn push(&self, value: T) {
        let mut slots = self.slots.lock();
        slots.live.push_back(None);
        let position = self.reserved.fetch_add(1, Ordering::Relaxed);
        drop(slots);

        let mut slots = self.slots.lock();
        let index = position - slots.retired;
        slots.live[index] = Some(value);
    }

    pub(crate) fn pop(&self) -> Option<T> {
        loop {
            let reserved = self.reserved.load(Ordering::Relaxed);
            let mut slots = self.slots.lock();
            if reserved <= slots.retired {
                return None;
            }
            if slots.live[0].is_some() {
                slots.retired += 1;
                return slots.live.pop_front().flatten();
            }
            drop(slots);
            wait_for_other_thread();
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.slots.lock().live.len()
    }
}

/// A pop claims a slot and then vacates it; a push that reaches an unvacated slot waits.
#[derive(Debug)]
pub(crate) struct ArrayQueue<T>(Mutex<Ring<T>>);

#[derive(Debug)]
struct Ring<T> {
    values: VecDeque<T>,
    popped: usize,
    being_vacated: alloc::vec::Vec<bool>,
}

impl<T> ArrayQueue<T> {
    pub(crate) fn new(capacity: usize) -> Self {
        Self(Mutex::new(Ring {
            values: VecDeque::new(),
            popped: 0,
            being_vacated: alloc::vec![false; capacity],
        }))
    }

    pub(crate) fn push(&self, value: T) -> Result<(), T> {
        loop {
            let mut ring = self.0.lock();
            let capacity = ring.being_vacated.len();
            if ring.values.len() == capacity {
                return Err(value);
            }
            if !ring.being_vacated[(ring.popped + ring.values.len()) % capacity] {
                ring.values.push_back(value);
                return Ok(());
            }
            drop(ring);
            wait_for_other_thread();
        }
    }

    pub(crate) fn pop(&self) -> Option<T> {
        let mut ring = self.0.lock();
        let value = ring.values.pop_front()?;
        let slot = ring.popped % ring.being_vacated.len();
        ring.popped += 1;
        ring.being_vacated[slot] = true;
        drop(ring);
        self.0.lock().being_vacated[slot] = false;
        Some(value)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().values.is_empty()
    }
}
