//! An entry of an advertisement ring.
//!
//! A NIC may place an entry's bytes in any order, and again until the write has succeeded, and nothing tells the reader. So an entry
//! validates itself: it is a whole `Advert` message, with its connection and its number, and a checksum.
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use static_assertions::assert_eq_size;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute, transmute_mut};

use super::messages::{Advert, BufferDesc, Header};

/// How many entries a ring has. Receive `n` uses entry `n` modulo that.
pub(crate) const RING_ENTRIES: usize = if cfg!(loom) { 2 } else { 16 };
/// From one entry to the next, so that no two share a cache line.
pub(crate) const RING_STRIDE: usize = 128;
pub(crate) const RING_WORDS: usize = size_of::<RingEntry>() / size_of::<u64>();

/// An advertisement of one buffer, as it stands in a ring.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RingEntry {
    header: Header,
    pub(crate) advert: Advert,
    pub(crate) buffer: BufferDesc,
    checksum: U64,
}

assert_eq_size!(RingEntry, [u8; 96]);

impl RingEntry {
    const NUMBER_WORD: usize = core::mem::offset_of!(Self, advert.number) / size_of::<u64>();

    /// Sets the checksum.
    #[cfg(loom)]
    pub fn seal(&mut self) {
        self.checksum = checksum(&self.advert, &self.buffer);
    }

    /// Becomes a copy of the entry whose words `load` gives, and returns whether all of those are of
    /// receive `number` on connection `to`.
    pub fn read(&mut self, load: impl Fn(usize) -> u64, to: u64, number: u64) -> bool {
        if u64::from_le(load(Self::NUMBER_WORD)) != number {
            return false;
        }
        let words: &mut [[u8; 8]; RING_WORDS] = transmute_mut!(self);
        for (index, word) in words.iter_mut().enumerate() {
            *word = load(index).to_ne_bytes();
        }
        self.checksum == checksum(&self.advert, &self.buffer)
            && self.header.to == to
            && self.advert.number == number
    }
}

/// wyhash's folded multiplication, over pairs of words. A sum or a plain product would miss some
/// mixes of two entries, whose fields differ by powers of two. The header is the same in all of a ring's entries.
#[inline(always)]
pub(super) fn checksum(advert: &Advert, buffer: &BufferDesc) -> U64 {
    const KEY: u64 = 0xe703_7ed1_a0b4_28db;
    let fold = |sum: u64, [one, other]: [U64; 2]| {
        let product = u128::from(one.get() ^ KEY) * u128::from(other.get() ^ sum);
        product as u64 ^ (product >> u64::BITS) as u64
    };
    let [a, b, c, d, e, f, g]: [U64; 7] = transmute!(*buffer);
    let fences = u64::from(advert.fences.get()).into();
    let pairs = [
        [fences, advert.number],
        [advert.credit, a],
        [b, c],
        [d, e],
        [f, g],
    ];
    pairs.into_iter().fold(!KEY, fold).into()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;
    use zerocopy::FromZeros;

    use super::*;
    use crate::wire::{Encoder, PACKET_BYTES};

    /// An entry of receive `number`, whose fields are as regular as those of NCCL's slots.
    fn entry(number: u64, shift: u32) -> [u8; 96] {
        let (mut advert, mut buffer) = (Advert::new_zeroed(), BufferDesc::new_zeroed());
        (advert.number, advert.credit) = (number.into(), (number + 16).into());
        buffer.location.address = ((1 << 46) + (number << shift)).into();
        buffer.capacity = (1 << (number / 16 % 31)).into();
        buffer.slot = (number as u32 * 16).into();
        advert.fences = (number as u32 / 32).into();
        let mut packet = [0; PACKET_BYTES];
        Encoder::new(&mut packet, 7, &advert).finish_ring_entry(&advert, buffer);
        *packet.first_chunk().unwrap()
    }

    fn read(bytes: [u8; 96], to: u64, number: u64) -> Option<[u8; 96]> {
        let (words, mut entry): ([u64; RING_WORDS], _) =
            (transmute!(bytes), RingEntry::new_zeroed());
        entry
            .read(|index| words[index], to, number)
            .then(|| transmute!(entry))
    }

    #[test]
    fn an_entry_is_read_only_under_its_own_name() {
        let bytes = entry(3, 20);
        assert_eq!(read(bytes, 7, 3), Some(bytes));
        assert_eq!([read(bytes, 8, 3), read(bytes, 7, 19)], [None; 2]);
        assert_eq!(read([0; 96], 0, 0), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn no_entry_is_read_while_any_byte_is_still_its_predecessors(
            number in 16..1u64 << 20,
            shift in 0..26u32,
            stale in prop_oneof![any::<u128>(), (0..96u8, 0..96u8).prop_map(|(a, b)| 255u128 << a | 255 << b)],
        ) {
            let (old, new) = (entry(number - 16, shift), entry(number, shift));
            let torn = core::array::from_fn(|at| if stale >> at & 1 == 1 { old[at] } else { new[at] });
            prop_assert_eq!(read(torn, 7, number), (torn == new).then_some(new));
        }
    }
}
