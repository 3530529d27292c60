//! The primitives that loom explores.
//!
//! The queues wait exactly where crossbeam's do, behind a half-done operation on the slot they
//! need, and count those waits so that a model can forbid them.

use alloc::collections::VecDeque;
use core::cell::Cell;

pub(crate) use loom::cell::UnsafeCell;
pub(crate) use loom::hint::spin_loop;
pub(crate) use loom::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Ordering, fence,
};
pub(crate) use loom::sync::{Arc, Arc as FallibleArc};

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

    pub(crate) fn try_lock(&self) -> Option<loom::sync::MutexGuard<'_, T>> {
        self.0.try_lock().ok()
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
pub(crate) struct SegQueue<T>(Mutex<Slots<T>>);

impl<T> SegQueue<T> {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Slots {
            retired: 0,
            live: VecDeque::new(),
        }))
    }

    pub(crate) fn push(&self, value: T) {
        let position = {
            let mut slots = self.0.lock();
            slots.live.push_back(None);
            slots.retired + slots.live.len() - 1
        };
        let mut slots = self.0.lock();
        let index = position - slots.retired;
        slots.live[index] = Some(value);
    }

    pub(crate) fn pop(&self) -> Option<T> {
        loop {
            let mut slots = self.0.lock();
            if slots.live.front()?.is_some() {
                slots.retired += 1;
                return slots.live.pop_front().flatten();
            }
            drop(slots);
            wait_for_other_thread();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.lock().live.is_empty()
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
