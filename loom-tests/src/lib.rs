//! What the loom models share. `make loom` runs them.
#![cfg(loom)]

mod outcomes;
mod payload;
mod rail;
mod rig;

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

pub use outcomes::Outcomes;
pub use payload::Payload;
pub use rail::Model;
pub use rig::{Buffer, Rig, explore_engine};

/// Loom's default stack is too small for an engine.
const STACK_WORDS: usize = 1 << 14;

/// How much of a model's behaviour to explore.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    /// Everything that loom can tell apart.
    Exhaustive,
    /// Schedules with at most this many preemptions. `LOOM_MAX_PREEMPTIONS` overrides the number.
    Preemptions(usize),
}

/// Runs `model` under every interleaving within `bound`, and prints how many there were.
///
/// # Panics
///
/// If the model does, or if it had only one interleaving and so proved nothing.
pub fn explore(bound: Bound, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = match bound {
        Bound::Exhaustive => None,
        Bound::Preemptions(limit) => builder.preemption_bound.or(Some(limit)),
    };
    // Loom's environment variables could otherwise end the search early, and silently.
    (builder.max_duration, builder.max_permutations) = (None, None);
    // Room to set an engine up. A model that takes more steps than this is hanging.
    builder.max_branches = 10_000;
    let executions = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&executions);
    builder.check(move || {
        counter.fetch_add(1, Ordering::Relaxed);
        multirail_core::internals::fail_weak_swaps(0);
        model();
    });

    let executions = executions.load(Ordering::Relaxed);
    assert!(executions > 1, "the model's threads never race");
    let bound = match builder.preemption_bound {
        Some(limit) => format!("at most {limit} preemptions"),
        None => "exhaustive".to_owned(),
    };
    let thread = std::thread::current();
    let name = thread.name().unwrap_or("model");
    // Not `println!`, whose output the test harness would swallow.
    let line = format!("{name}: {executions} interleavings, {bound}\n");
    std::io::stdout()
        .write_all(line.as_bytes())
        .expect("stdout is open");
}

/// State that a model's threads share. Its `Arc` is not loom's, so it orders nothing for them.
#[derive(Debug)]
pub struct Shared<S>(Arc<S>);

impl<S: Send + Sync + 'static> Shared<S> {
    /// Shares `state`.
    pub fn new(state: S) -> Self {
        Self(Arc::new(state))
    }

    /// Runs `work` on a new loom thread.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&S) -> T + Send + 'static,
    ) -> Thread<T> {
        let state = Arc::clone(&self.0);
        spawn(move || work(&state))
    }
}

impl<S> std::ops::Deref for Shared<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

/// Runs `work` on a new loom thread.
pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Thread<T> {
    let thread = loom::thread::Builder::new().stack_size(STACK_WORDS);
    Thread(thread.spawn(work).expect("loom always spawns"))
}

/// A thread of a model.
#[derive(Debug)]
#[must_use]
pub struct Thread<T>(loom::thread::JoinHandle<T>);

impl<T> Thread<T> {
    /// Waits for the thread's result.
    pub fn join(self) -> T {
        self.0.join().expect("the thread did not panic")
    }
}
