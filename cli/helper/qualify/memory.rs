//! The host memory that experiments move and watch. NICs reach it at any time, so it is all atomics.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

pub(super) const WORD_BYTES: usize = size_of::<u64>();
const MESSAGE_WORDS: usize = 64 / WORD_BYTES;
pub(super) const SMALL_WORDS: usize = (256 << 10) / WORD_BYTES;
const LARGE_WORDS: usize = (16 << 20) / WORD_BYTES;
/// A large area is watched at one word in this many, so that it is wiped in microseconds. A full packet
/// covers two of them.
const LARGE_STRIDE: usize = 4096 / WORD_BYTES;

/// What every word of one transfer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Stamp(pub(super) u64);

impl Stamp {
    pub(super) const WIPED: Self = Self(0);

    /// The step is odd, so that no stamp comes back, and has mixed bits, so that every byte changes.
    pub(super) fn next(self) -> Self {
        Self(self.0.wrapping_add(0x9E37_79B9_7F4A_7C15))
    }
}

/// The same place in a source and in a target.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Area {
    /// As long as an advertisement.
    Message,
    /// Some tens of packets.
    Small,
    /// For all but the last of a burst of large transfers.
    Large,
    /// For the last, which so shows whether the burst was cut short.
    Last,
}

impl Area {
    fn words(self) -> Range<usize> {
        match self {
            Self::Message => 0..MESSAGE_WORDS,
            Self::Small => 0..SMALL_WORDS,
            Self::Large => 0..LARGE_WORDS,
            Self::Last => LARGE_WORDS..2 * LARGE_WORDS,
        }
    }
}

/// A source and then a target. It is never freed, so a write that comes too late harms nothing.
#[derive(Clone, Copy)]
pub(super) struct Memory(&'static [AtomicU64; Self::WORDS]);

impl Memory {
    pub(super) const WORDS: usize = 4 * LARGE_WORDS;

    pub(super) fn new(words: &'static [AtomicU64]) -> Self {
        Self(words.try_into().expect("it was allocated for this"))
    }

    pub(super) fn whole(self) -> Words {
        Words(self.0)
    }

    pub(super) fn source(self, area: Area) -> Words {
        Words(&self.0[area.words()])
    }

    pub(super) fn target(self, area: Area) -> Words {
        Words(&self.0[Self::WORDS / 2..][area.words()])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Words(pub(super) &'static [AtomicU64]);

impl Words {
    pub(super) fn address(self) -> usize {
        self.0.as_ptr().expose_provenance()
    }

    pub(super) fn bytes(self) -> usize {
        size_of_val(self.0)
    }

    /// Last first, since the end of a transfer is the likeliest to be missing.
    fn watched(self) -> impl ExactSizeIterator<Item = &'static AtomicU64> {
        let is_large = self.0.len() > SMALL_WORDS;
        (self.0.iter())
            .step_by(if is_large { LARGE_STRIDE } else { 1 })
            .rev()
    }

    pub(super) fn fill(self, stamp: Stamp) {
        (self.watched()).for_each(|word| word.store(stamp.0, Ordering::Release));
    }

    pub(super) fn count(self, stamp: Stamp) -> usize {
        (self
            .watched()
            .filter(|word| word.load(Ordering::Acquire) == stamp.0))
        .count()
    }

    pub(super) fn is_all(self, stamp: Stamp) -> bool {
        self.count(stamp) == self.watched().len()
    }

    pub(super) fn has_any(self, stamp: Stamp) -> bool {
        self.count(stamp) > 0
    }
}
