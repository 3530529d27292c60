//! The numbers that a stranger must not guess: listeners' tokens, and the keys that sign exports.
//!
//! Each is the keyed hash of a count, which spares a connection two system calls.

use siphasher::sip::SipHasher24;

use crate::platform::Platform;
use crate::sync::{AtomicU64, Ordering};

pub(super) struct Secrets {
    hasher: SipHasher24,
    /// It orders nothing.
    drawn: AtomicU64,
}

impl Secrets {
    pub(super) fn new(platform: &impl Platform) -> Self {
        Self {
            hasher: SipHasher24::new_with_keys(platform.random(), platform.random()),
            drawn: AtomicU64::new(0),
        }
    }

    pub(super) fn draw(&self) -> u64 {
        let count = self.drawn.fetch_add(1, Ordering::Relaxed);
        self.hasher.hash(&count.to_le_bytes())
    }
}
