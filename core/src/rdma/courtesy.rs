//! Tells other threads when an engine has been left alone, at no cost to its data calls.
//!
//! The atomics here are only signs of life, and order nothing.

use core::time::Duration;

use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::time::Instant;

/// How long after a data call other threads leave the engine alone.
const COURTESY: Duration = Duration::from_millis(1);

/// With this many data calls between two looks, an engine is busy.
const BUSY_CALLS: u32 = 512;

/// Counts data calls, roughly. It has a cache line to itself, as each of them writes it.
#[repr(align(64))]
struct Calls(AtomicU32);

pub(super) struct Courtesy {
    calls: Calls,
    calls_seen: AtomicU32,
    /// When other threads may drive, unless `calls` has moved on from `calls_seen`.
    idle_from: AtomicU64,
}

impl Courtesy {
    pub(super) fn new() -> Self {
        Self {
            calls: Calls(AtomicU32::new(0)),
            calls_seen: AtomicU32::new(0),
            idle_from: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    pub(super) fn note_call(&self) {
        let calls = self.calls.0.load(Ordering::Relaxed);
        (self.calls.0).store(calls.wrapping_add(1), Ordering::Relaxed);
    }

    /// About once a millisecond, it also notes in `is_busy` whether there have been many calls.
    pub(super) fn is_left_alone(&self, now: Instant, is_busy: &AtomicBool) -> bool {
        // A thread that connects asks without pause, and each look at the count slows a data call.
        if now.0 < self.idle_from.load(Ordering::Relaxed) {
            return false;
        }
        let calls = self.calls.0.load(Ordering::Relaxed);
        let new_calls = calls.wrapping_sub(self.calls_seen.load(Ordering::Relaxed));
        is_busy.store(new_calls >= BUSY_CALLS, Ordering::Relaxed);
        if new_calls > 0 {
            self.calls_seen.store(calls, Ordering::Relaxed);
            (self.idle_from).store(now.plus(COURTESY).0, Ordering::Relaxed);
        }
        new_calls == 0
    }
}
