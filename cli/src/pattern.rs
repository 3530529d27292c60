//! The contents of messages, which depend on the message and on the position in it.
//!
//! A message lies at the start of a slot. The receiver first fills the whole slot with the
//! complement of the pattern, so that no byte can be right unless it was delivered, and a write
//! past the message's end shows as well.

use anyhow::{Result, bail};

const WORD_BYTES: usize = size_of::<u64>();

/// An endless run of words that differ from each other and from those of other messages.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    first: u64,
    inverted: u64,
}

impl Pattern {
    // Both steps are odd, so that multiples never repeat, and have mixed bits, so that every byte
    // varies.
    const WORD_STEP: u64 = 0x9E37_79B9_7F4A_7C15;
    const MESSAGE_STEP: u64 = 0xD1B5_4A32_D192_ED03;

    /// The contents of the message with this number.
    pub fn of_message(number: u64) -> Self {
        Self {
            first: number.wrapping_add(1).wrapping_mul(Self::MESSAGE_STEP),
            inverted: 0,
        }
    }

    /// What a receiver's slot holds before the message arrives.
    pub fn complement(self) -> Self {
        Self {
            inverted: !self.inverted,
            ..self
        }
    }

    /// Fills a slot, whose length is a multiple of 8.
    pub fn fill(self, slot: &mut [u8]) {
        for (index, word) in slot.as_chunks_mut().0.iter_mut().enumerate() {
            *word = self.word(index);
        }
    }

    /// Checks that a slot holds `size` bytes of the pattern, and then still its complement.
    pub fn check(self, slot: &[u8], size: usize) -> Result<()> {
        let words = slot[..size].as_chunks().0.iter().enumerate();
        let right_words = words
            .take_while(|&(index, word)| *word == self.word(index))
            .count();
        for (offset, &found) in slot.iter().enumerate().skip(right_words * WORD_BYTES) {
            let sent = self.word(offset / WORD_BYTES)[offset % WORD_BYTES];
            if offset < size && found != sent {
                let hint = if found == !sent {
                    ", as if it never arrived"
                } else {
                    ""
                };
                bail!("byte {offset} is {found:#04x} instead of {sent:#04x}{hint}");
            }
            if offset >= size && found != !sent {
                bail!("byte {offset}, past the end, was overwritten");
            }
        }
        Ok(())
    }

    fn word(self, index: usize) -> [u8; WORD_BYTES] {
        let word = self
            .first
            .wrapping_add(Self::WORD_STEP.wrapping_mul(index as u64));
        (word ^ self.inverted).to_le_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLOT_BYTES: usize = 40;

    fn filled(pattern: Pattern) -> [u8; SLOT_BYTES] {
        let mut slot = [0; SLOT_BYTES];
        pattern.fill(&mut slot);
        slot
    }

    fn received(expected: Pattern, message: &[u8]) -> [u8; SLOT_BYTES] {
        let mut slot = filled(expected.complement());
        slot[..message.len()].copy_from_slice(message);
        slot
    }

    #[test]
    fn any_wrong_byte_of_any_size_is_named() {
        let pattern = Pattern::of_message(7);
        for size in 0..SLOT_BYTES {
            let slot = received(pattern, &filled(pattern)[..size]);
            pattern.check(&slot, size).unwrap();
            for offset in 0..SLOT_BYTES {
                let mut damaged = slot;
                damaged[offset] ^= 0x10;
                let error = pattern.check(&damaged, size).unwrap_err().to_string();
                assert_eq!(error.split([' ', ',']).nth(1), Some(&*offset.to_string()));
            }
        }
    }

    #[test]
    fn a_missing_byte_is_never_right_by_chance() {
        for pattern in (0..1024).map(Pattern::of_message) {
            let error = pattern.check(&received(pattern, &[]), 1).unwrap_err();
            assert!(error.to_string().contains("never arrived"));
        }
    }

    #[test]
    fn other_messages_and_misplaced_pieces_are_refused() {
        let pattern = Pattern::of_message(0);
        for other in (1..1024).map(Pattern::of_message) {
            assert!(
                pattern
                    .check(&received(pattern, &filled(other)[..8]), 8)
                    .is_err()
            );
        }
        assert!(
            pattern
                .check(&received(pattern, &filled(pattern)[8..24]), 16)
                .is_err()
        );
    }
}
