//! Tells other threads when an engine is idle, at no cost to its data calls.
//!
//! The atomics here are only signs of life, and order nothing.

use core::time::Duration;

use crossbeam_utils::CachePadded;

use crate::base::timeouts::{QUIET_MAX, QUIET_MIN};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::time::Instant;

/// The quiet time that other threads wait for grows by this factor, each time that one comes straight
/// back and finds more calls.
const QUIET_FACTOR: u32 = 8;

/// With this many data calls between two looks, an engine is busy.
const BUSY_CALLS: u32 = 512;

#[derive(Default)]
pub(super) struct ActivityMonitor {
    /// Counts data calls, roughly. It has a cache line to itself, as each of them writes it.
    calls: CachePadded<AtomicU32>,
    calls_seen: AtomicU32,
    /// When other threads may drive, unless `calls` has moved on from `calls_seen`.
    idle_from: AtomicU64,
    /// The last quiet time, in nanoseconds.
    last_wait: AtomicU64,
}

impl ActivityMonitor {
    pub(super) fn note_call(&self) {
        let calls = self.calls.load(Ordering::Relaxed);
        self.calls.store(calls.wrapping_add(1), Ordering::Relaxed);
    }

    /// Whether there has been a data call since [`is_idle`](Self::is_idle) last looked.
    pub(super) fn has_new_calls(&self) -> bool {
        self.calls.load(Ordering::Relaxed) != self.calls_seen.load(Ordering::Relaxed)
    }

    /// Runs `calls` without counting them, nor any that other threads make meanwhile.
    pub(super) fn ignore(&self, calls: impl FnOnce()) {
        let had_new_calls = self.has_new_calls();
        calls();
        if !had_new_calls {
            let calls = self.calls.load(Ordering::Relaxed);
            self.calls_seen.store(calls, Ordering::Relaxed);
        }
    }

    /// Whether there has been no data call for a while. It also notes in `is_busy` whether there have been many calls since it last looked.
    pub(super) fn is_idle(&self, now: Instant, is_busy: &AtomicBool) -> bool {
        // A thread that connects asks without pause, and each look at the count slows a data call.
        let idle_from = Instant(self.idle_from.load(Ordering::Relaxed));
        if now < idle_from {
            return false;
        }
        let calls = self.calls.load(Ordering::Relaxed);
        let new_calls = calls.wrapping_sub(self.calls_seen.load(Ordering::Relaxed));
        is_busy.store(new_calls >= BUSY_CALLS, Ordering::Relaxed);
        if new_calls > 0 {
            self.calls_seen.store(calls, Ordering::Relaxed);
            let last_wait = Duration::from_nanos(self.last_wait.load(Ordering::Relaxed));
            let wait = match now.since(idle_from) < last_wait {
                true => (last_wait * QUIET_FACTOR).min(QUIET_MAX),
                false => QUIET_MIN,
            };
            self.last_wait
                .store(wait.as_nanos() as u64, Ordering::Relaxed);
            self.idle_from.store(now.plus(wait).0, Ordering::Relaxed);
        }
        new_calls == 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    /// When an engine is first found idle, in microseconds, with calls for `busy_us` and a
    /// look every microsecond.
    fn idle_at(busy_us: u64) -> Option<u64> {
        let (monitor, is_busy) = (ActivityMonitor::default(), AtomicBool::new(false));
        (1..100_000).find(|&us| {
            if us <= busy_us {
                monitor.note_call();
            }
            monitor.is_idle(Instant(1000 * us), &is_busy)
        })
    }

    #[test]
    fn a_lone_call_keeps_others_away_for_microseconds() {
        assert_eq!(idle_at(1), Some(3));
    }

    #[test]
    fn steady_calls_keep_them_away_until_a_millisecond_or_two_after_the_last() {
        assert!((51_000..=52_000).contains(&idle_at(50_000).unwrap()));
    }
}
