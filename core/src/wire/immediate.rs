//! The immediate data of a write.

/// Names a buffer that the receiver has advertised, in few enough bits for immediate data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SlotId {
    pub(crate) index: u16,
    pub(crate) generation: u8,
}

impl SlotId {
    /// In place of an index: the buffer's writes carry no immediate data, and a `Filled` follows them.
    pub(crate) const NO_INDEX: u16 = u16::MAX;

    /// The first generation of the slot at `index`.
    pub(crate) fn first(index: u16) -> Self {
        let generation = 0;
        Self { index, generation }
    }
}

/// `slot:16 | generation:8 | stripe:4 | last_stripe:4`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Immediate {
    pub(crate) slot: SlotId,
    pub(crate) stripe: u8,
    pub(crate) last_stripe: u8,
}

impl Immediate {
    pub(crate) fn to_bits(self) -> u32 {
        u32::from(self.slot.index) << 16
            | u32::from(self.slot.generation) << 8
            | u32::from(self.stripe << 4 | self.last_stripe)
    }

    pub(crate) fn from_bits(bits: u32) -> Self {
        let (index, generation) = ((bits >> 16) as u16, (bits >> 8) as u8);
        Self {
            slot: SlotId { index, generation },
            stripe: bits as u8 >> 4,
            last_stripe: bits as u8 & 0xf,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn immediate_data_has_the_documented_layout() {
        let (index, generation) = (0x1234, 0x56);
        let immediate = Immediate {
            slot: SlotId { index, generation },
            stripe: 7,
            last_stripe: 8,
        };
        assert_eq!(immediate.to_bits(), 0x1234_5678);
        assert_eq!(Immediate::from_bits(0x1234_5678), immediate);
    }
}
