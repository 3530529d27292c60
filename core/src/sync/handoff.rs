//! Queues between an engine and service threads, in which the engine never waits.
//!
//! In crossbeam's queues a thread that is preempted halfway through a slot makes whoever needs
//! that slot next spin. A [`Gate`] keeps the engine away from any slot that might be in that state.
//!
//! "The engine" is one thread at a time, ordered by the engine's lock. Breaking that rule costs
//! the progress guarantee, never memory safety.
//!
//! Both queues are bounded, so neither touches the heap. A service thread that is preempted inside
//! one delays later values until it runs again.
//!
//! # Evidence
//!
//! The engine's calls are wait-free: see the models `the_engine_never_waits_for_a_push`,
//! `the_engine_never_waits_for_a_pop` and `one_threads_pushes_come_out_in_order`.
#![cfg_attr(
    not(loom),
    allow(unreachable_pub, reason = "the loom models use these")
)]

use crate::sync::{ArrayQueue, AtomicU32, AtomicU64, Ordering};

/// Counts the slots that service threads have prepared for the engine: filled, or vacated.
///
/// They begin on slots in queue order but may finish in any. So prepared slots are known to be the
/// *next* ones only at a moment when no service thread is in the queue.
#[derive(Debug)]
struct Gate {
    /// Prepared slots in the high half; service threads in the queue in the low half.
    state: AtomicU64,
    /// How many of the prepared slots are known to be next. Only the engine touches it.
    settled: AtomicU32,
}

impl Gate {
    const VISITOR: u64 = 1;
    const PREPARED: u64 = 1 << 32;

    fn new(prepared: u32) -> Self {
        Self {
            state: AtomicU64::new(u64::from(prepared) * Self::PREPARED),
            settled: AtomicU32::new(prepared),
        }
    }

    /// Runs a service thread's queue operation, which prepares a slot if it returns `Some`.
    fn visit<T>(&self, operation: impl FnOnce() -> Option<T>) -> Option<T> {
        // Acquire, from the Release below: our slot comes after those of all who have left.
        // Beyond loom: see SAFETY.md.
        self.state.fetch_add(Self::VISITOR, Ordering::Acquire);
        let outcome = operation();
        let prepared = if outcome.is_some() { Self::PREPARED } else { 0 };
        self.state
            .fetch_add(prepared.wrapping_sub(Self::VISITOR), Ordering::Release);
        outcome
    }

    /// Whether the engine may use its next slot, which it then must.
    #[inline]
    fn admit(&self) -> bool {
        // Acquire, from the Release in `visit`: the queue shows the slots as prepared.
        let state = self.state.load(Ordering::Acquire);
        let (prepared, visitors) = ((state / Self::PREPARED) as u32, state as u32);
        let settled = match (prepared, visitors) {
            (0, _) | (_, 0) => prepared,
            _ => self.settled.load(Ordering::Relaxed),
        };
        if settled == 0 {
            return false;
        }
        self.settled.store(settled - 1, Ordering::Relaxed);
        self.state.fetch_sub(Self::PREPARED, Ordering::Relaxed);
        true
    }
}

/// A bounded queue from service threads to the engine.
#[derive(Debug)]
pub struct Inbound<T> {
    filled: Gate,
    queue: ArrayQueue<T>,
}

impl<T> Inbound<T> {
    /// An empty queue with room for `capacity` values.
    ///
    /// # Panics
    ///
    /// If `capacity` is zero.
    pub fn new(capacity: usize) -> Self {
        Self {
            filled: Gate::new(0),
            queue: ArrayQueue::new(capacity),
        }
    }

    /// For any service thread. Gives `value` back if the queue is full. May wait for a pop that is
    /// under way.
    pub fn push(&self, value: T) -> Result<(), T> {
        let mut outcome = Ok(());
        self.filled.visit(|| {
            outcome = self.queue.push(value);
            outcome.is_ok().then_some(())
        });
        outcome
    }

    /// Whether a push has finished whose value has not been popped. One load.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.filled.state.load(Ordering::Relaxed) >= Gate::PREPARED
    }

    /// For the engine. Wait-free: it may return `None` while any push is under way.
    #[inline]
    pub fn pop(&self) -> Option<T> {
        if self.filled.admit() {
            self.queue.pop()
        } else {
            None
        }
    }
}

/// A bounded queue from the engine to service threads.
#[derive(Debug)]
pub struct Outbound<T> {
    vacated: Gate,
    queue: ArrayQueue<T>,
}

impl<T> Outbound<T> {
    /// An empty queue with room for `capacity` values.
    ///
    /// # Panics
    ///
    /// If `capacity` is zero or does not fit 32 bits.
    pub fn new(capacity: usize) -> Self {
        Self {
            vacated: Gate::new(u32::try_from(capacity).expect("capacity fits 32 bits")),
            queue: ArrayQueue::new(capacity),
        }
    }

    /// For the engine. Wait-free: gives `value` back if the queue is full, or if a pop that is
    /// under way might hold the next slot.
    #[inline]
    pub fn push(&self, value: T) -> Result<(), T> {
        if self.vacated.admit() {
            self.queue.push(value)
        } else {
            Err(value)
        }
    }

    /// For any service thread. May wait for a push that is under way.
    pub fn pop(&self) -> Option<T> {
        // Polling an empty queue must not keep the gate from settling.
        if self.is_empty() {
            return None;
        }
        self.vacated.visit(|| self.queue.pop())
    }

    /// Whether the queue was empty a moment ago.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use core::iter::from_fn;

    use super::*;

    #[test]
    fn inbound_keeps_order_and_refuses_only_when_full() {
        let queue = Inbound::new(100);
        assert_eq!((0..).try_for_each(|value| queue.push(value)), Err(100));
        assert!(from_fn(|| queue.pop()).eq(0..100));
    }

    #[test]
    fn outbound_refuses_only_when_full() {
        let queue = Outbound::new(2);
        for _lap in 0..3 {
            assert!(queue.is_empty());
            assert_eq!([1, 2, 3].map(|v| queue.push(v)), [Ok(()), Ok(()), Err(3)]);
            assert!(from_fn(|| queue.pop()).eq([1, 2]));
        }
    }

    #[test]
    fn a_stalled_visitor_withholds_only_what_had_not_settled() {
        let gate = Gate::new(1);
        gate.visit(|| {
            gate.visit(|| Some(()));
            assert_eq!([gate.admit(), gate.admit()], [true, false]);
            Some(())
        });
        assert_eq!([(); 3].map(|()| gate.admit()), [true, true, false]);
    }
}
