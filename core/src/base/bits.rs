//! Small sets, held as bit masks.

use core::ops::Sub;

use derive_more::{BitAnd, BitOr};

/// The positions of the set bits of `mask`, lowest first.
pub(crate) fn bits(mask: impl Into<u64>) -> impl Iterator<Item = usize> {
    let mut mask = mask.into();
    core::iter::from_fn(move || {
        let lowest = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(lowest)
    })
}

/// A set of rails, by index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BitAnd, BitOr)]
pub(crate) struct RailSet(u8);

impl RailSet {
    pub(crate) const NONE: Self = Self(0);

    /// The first `count` rails.
    pub(crate) fn first(count: usize) -> Self {
        Self((1 << count) - 1)
    }

    pub(crate) fn only(rail: usize) -> Self {
        Self(1 << rail)
    }

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    pub(crate) fn to_bits(self) -> u8 {
        self.0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(crate) fn contains(self, rail: usize) -> bool {
        self.0 >> rail & 1 == 1
    }

    pub(crate) fn insert(&mut self, rail: usize) {
        self.0 |= 1 << rail;
    }

    pub(crate) fn remove(&mut self, rail: usize) {
        self.0 &= !(1 << rail);
    }

    /// Takes out the first.
    pub(crate) fn pop(&mut self) -> Option<usize> {
        let first = core::num::NonZeroU8::new(self.0)?.trailing_zeros();
        self.0 &= self.0 - 1;
        Some(first as usize)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        bits(self.0)
    }

    /// Those of these rails that pass `test`.
    pub(crate) fn filter(self, test: impl Fn(usize) -> bool) -> Self {
        let add = |set, rail| set | u8::from(test(rail)) << rail;
        Self(self.iter().fold(0, add))
    }
}

impl Sub for RailSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}
