//! Shows that a model's race really goes each way.

use std::collections::BTreeSet;
use std::sync::Mutex;

/// The ways in which a model has ended, over all its interleavings.
#[derive(Debug, Default)]
pub struct Outcomes(Mutex<BTreeSet<&'static str>>);

impl Outcomes {
    /// None yet.
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeSet::new()))
    }

    /// Notes how this interleaving ended.
    pub fn note(&self, outcome: &'static str) {
        self.0.lock().unwrap().insert(outcome);
    }

    /// Panics unless exactly these were noted.
    #[track_caller]
    pub fn assert_were<const N: usize>(&self, expected: [&'static str; N]) {
        assert_eq!(*self.0.lock().unwrap(), BTreeSet::from(expected));
    }
}
