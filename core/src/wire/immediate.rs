//! The immediate data of a write. A send's is `0:1 | slot:15 | generation:12 | stripe:2 | last_stripe:2`,
//! and a put's is `1:1 | slot:13 | number:18`.

use static_assertions::const_assert;

use crate::rail::MAX_RAILS;

const_assert!(MAX_RAILS <= 4);

/// Names a buffer that the receiver has advertised. It is immediate data whose stripes are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId(pub(crate) u32);

impl SlotId {
    /// The buffer's writes carry no immediate data, and a `Filled` follows them.
    pub(crate) const NONE: Self = Self::first(u16::MAX);

    /// How many slots the immediate data has room for.
    pub(crate) const COUNT: usize = 1 << 15;

    /// The first generation of the slot at `index`.
    pub(crate) const fn first(index: u16) -> Self {
        Self((index as u32) << 16)
    }

    pub(crate) fn index(self) -> usize {
        (self.0 >> 16) as usize
    }

    /// The same slot's next generation.
    pub(crate) fn next(self) -> Self {
        Self(self.0 & !0xffff | u32::from((self.0 as u16).wrapping_add(0x10)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Immediate {
    pub(crate) slot: SlotId,
    pub(crate) stripe: u8,
    pub(crate) last_stripe: u8,
}

impl Immediate {
    pub(crate) fn to_bits(self) -> u32 {
        self.slot.0 | u32::from(self.stripe << 2 | self.last_stripe)
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        Self {
            slot: SlotId(bits & !0xf),
            stripe: bits as u8 >> 2 & 3,
            last_stripe: bits as u8 & 3,
        }
    }
}

/// Names a numbered write on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PutImmediate(u32);

impl PutImmediate {
    /// How many links of one engine can have a slot.
    pub(crate) const SLOTS: usize = 1 << 13;
    const NUMBERS: u32 = 1 << 18;
    const MARK: u32 = 1 << 31;

    pub(crate) fn new(slot: u16, number: u64) -> Self {
        Self(
            Self::MARK | u32::from(slot) << Self::NUMBERS.ilog2() | (number as u32 % Self::NUMBERS),
        )
    }

    pub(crate) fn from_bits(bits: u32) -> Option<Self> {
        (bits & Self::MARK != 0).then_some(Self(bits))
    }

    pub(crate) fn to_bits(self) -> u32 {
        self.0
    }

    pub(crate) fn slot(self) -> usize {
        (self.0 / Self::NUMBERS) as usize % Self::SLOTS
    }

    /// The first number from `base` on that it can stand for.
    pub(crate) fn number_from(self, base: u64) -> u64 {
        base + u64::from(self.0.wrapping_sub(base as u32) % Self::NUMBERS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn immediate_data_has_the_documented_layout() {
        let generation = |count| (0..count).fold(SlotId::first(0x1234), |slot, _| slot.next());
        let immediate = Immediate {
            slot: generation(0x567),
            stripe: 2,
            last_stripe: 3,
        };
        assert_eq!(immediate.to_bits(), 0x1234_567b);
        assert_eq!(Immediate::from_bits(0x1234_567b), immediate);
        assert_eq!(generation(0x1000), generation(0));
        assert_eq!(PutImmediate::from_bits(0x1234_567b), None);
    }

    #[test]
    fn a_puts_number_is_found_again_across_a_wrap() {
        let immediate = PutImmediate::new(0x1234, 0x7_0004_0005);
        assert_eq!(immediate.to_bits(), 0xc8d0_0005);
        assert_eq!(immediate.slot(), 0x1234);
        assert_eq!(immediate.number_from(0x7_0003_fff0), 0x7_0004_0005);
    }
}
