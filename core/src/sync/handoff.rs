//! A bounded queue between an engine and other threads, in which the engine never waits.
//!
//! The engine only tries its spin lock, and other threads wait for it. Nothing is allocated or dropped
//! under that lock. A thread that is preempted with it delays the queue until it runs again.
//!
//! # Evidence
//!
//! The models in `loom-tests/tests/handoff.rs`.
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use alloc::collections::VecDeque;

use crate::sync::{AtomicBool, Mutex, Ordering};

/// First in, first out.
#[derive(Debug)]
pub struct Handoff<T> {
    values: Mutex<VecDeque<T>>,
    capacity: usize,
    /// Written under the lock, and read without it, so that an empty queue is never locked. It orders nothing.
    is_ready: AtomicBool,
}

impl<T> Handoff<T> {
    /// An empty queue with room for `capacity` values.
    pub fn new(capacity: usize) -> Self {
        Self {
            values: Mutex::new(VecDeque::with_capacity(capacity)),
            capacity,
            is_ready: AtomicBool::new(false),
        }
    }

    /// Whether it had a value a moment ago. One load.
    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// Gives `value` back if the queue is full.
    pub fn push(&self, value: T) -> Result<(), T> {
        self.push_onto(&mut self.values.lock(), value)
    }

    /// For the engine: also gives `value` back while another thread has the lock.
    pub fn try_push(&self, value: T) -> Result<(), T> {
        match self.values.try_lock() {
            Some(mut values) => self.push_onto(&mut values, value),
            None => Err(value),
        }
    }

    /// Takes the oldest value.
    pub fn pop(&self) -> Option<T> {
        self.pop_from(&mut *self.is_ready().then(|| self.values.lock())?)
    }

    /// For the engine: also finds nothing while another thread has the lock.
    pub fn try_pop(&self) -> Option<T> {
        self.pop_from(&mut *self.is_ready().then(|| self.values.try_lock())??)
    }

    fn push_onto(&self, values: &mut VecDeque<T>, value: T) -> Result<(), T> {
        if values.len() == self.capacity {
            return Err(value);
        }
        values.push_back(value);
        self.is_ready.store(true, Ordering::Relaxed);
        Ok(())
    }

    fn pop_from(&self, values: &mut VecDeque<T>) -> Option<T> {
        self.is_ready.store(values.len() > 1, Ordering::Relaxed);
        values.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use core::iter::from_fn;

    use super::*;

    #[test]
    fn it_keeps_order_and_refuses_when_full() {
        let queue = Handoff::new(100);
        for _lap in 0..3 {
            assert_eq!((0..).try_for_each(|value| queue.push(value)), Err(100));
            assert!(from_fn(|| queue.try_pop()).eq(0..100));
            assert!(!queue.is_ready());
        }
    }

    #[test]
    fn the_engine_does_not_wait_for_a_thread_that_has_the_lock() {
        let queue = Handoff::new(2);
        queue.push(1).unwrap();
        let preempted = queue.values.lock();
        assert_eq!((queue.try_pop(), queue.try_push(2)), (None, Err(2)));
        drop(preempted);
        assert_eq!((queue.try_pop(), queue.try_push(2)), (Some(1), Ok(())));
    }
}
