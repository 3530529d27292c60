//! The tasks, threads and callbacks that wait on one engine, and that the upkeep thread serves.
//!
//! NICs are polled, so nothing tells a request that it is done. The upkeep thread polls for all of them,
//! and wakes them when the engine has shown [activity](Engine::activity).
//!
//! # Evidence
//!
//! The tests in `tests/safe/idle.rs`.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, mem};

use multirail_core::rdma::Engine;

use crate::lock::lock;
use crate::system::System;

/// Requests are woken a second time this long after activity, as the first may have found the engine's
/// lock taken.
const SECOND_WAKE_AFTER: Duration = Duration::from_millis(4);

/// Requests are woken at least this often, so that a change that no activity shows is late and not lost.
pub(crate) const WAKE_PERIOD_MAX: Duration = Duration::from_secs(2);

/// The upkeep thread calls it for as long as it returns true.
pub(crate) type Callback = Box<dyn FnMut() -> bool + Send>;

/// One request's waker. While a waker is in here, the slot is among the [`Waiters`].
pub(crate) type WakerSlot = Arc<Mutex<Option<Waker>>>;

pub(crate) struct Waiters {
    pub(crate) engine: Engine<System>,
    /// Counts the changes to requests that the engine knows nothing of.
    changes: AtomicU32,
    state: Mutex<State>,
}

struct State {
    sleepers: Vec<WakerSlot>,
    /// They are called before each upkeep of the engine.
    callbacks: Vec<Callback>,
    /// The [`epoch`](Waiters::epoch) at the last upkeep.
    epoch: u32,
    /// When the sleepers are woken if that stays the same.
    wake_at: Instant,
}

impl Waiters {
    pub(crate) fn new(engine: Engine<System>) -> Self {
        let state = State {
            sleepers: Vec::new(),
            callbacks: Vec::new(),
            epoch: engine.activity(),
            wake_at: Instant::now(),
        };
        Self {
            engine,
            changes: AtomicU32::new(0),
            state: Mutex::new(state),
        }
    }

    /// A number that changes whenever a request may have finished.
    pub(crate) fn epoch(&self) -> u32 {
        (self.engine.activity()).wrapping_add(self.changes.load(Ordering::Acquire))
    }

    /// Has the sleepers woken at the next upkeep.
    pub(crate) fn note_change(&self) {
        self.changes.fetch_add(1, Ordering::Release);
    }

    /// Has `waker` woken once the epoch changes. It replaces any that is in `slot`.
    pub(crate) fn add_sleeper(&self, slot: &WakerSlot, waker: &Waker) {
        let earlier = lock(slot).replace(waker.clone());
        if earlier.is_none() {
            lock(&self.state).sleepers.push(Arc::clone(slot));
        }
    }

    pub(crate) fn add_callbacks(&self, callbacks: impl IntoIterator<Item = Callback>) {
        lock(&self.state).callbacks.extend(callbacks);
    }

    pub(crate) fn take_callbacks(&self) -> Vec<Callback> {
        mem::take(&mut lock(&self.state).callbacks)
    }

    pub(crate) fn is_empty(&self) -> bool {
        let state = lock(&self.state);
        state.sleepers.is_empty() && state.callbacks.is_empty()
    }

    /// Moves to `wakers` those that are due, and returns whether the epoch has changed since the last call.
    pub(crate) fn take_due(&self, now: Instant, wakers: &mut Vec<Waker>) -> bool {
        let (state, epoch) = (&mut *lock(&self.state), self.epoch());
        let has_changed = mem::replace(&mut state.epoch, epoch) != epoch;
        if has_changed || now >= state.wake_at {
            state.wake_at = match has_changed {
                true => now + SECOND_WAKE_AFTER,
                false => now + WAKE_PERIOD_MAX,
            };
            let sleepers = state.sleepers.drain(..);
            wakers.extend(sleepers.filter_map(|slot| lock(&slot).take()));
        }
        has_changed
    }
}

impl fmt::Debug for Waiters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Waiters").finish_non_exhaustive()
    }
}
