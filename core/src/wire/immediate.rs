//! The immediate data of a write: `slot:16 | generation:12 | stripe:2 | last_stripe:2`.

use static_assertions::const_assert;

use crate::rail::MAX_RAILS;

const_assert!(MAX_RAILS <= 4);

/// Names a buffer that the receiver has advertised. It is immediate data whose stripes are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId(pub(crate) u32);

impl SlotId {
    /// The buffer's writes carry no immediate data, and a `Filled` follows them.
    pub(crate) const NONE: Self = Self::first(u16::MAX);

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
    }
}
