//! What a network may do to an operation. Other simulators share this model.

use alloc::vec::Vec;
use core::ops::Range;

/// The aligned blocks that an ordered transfer keeps whole.
const BLOCK_BYTES: usize = 128;

/// What a dead path does with an operation. In each case its initiator sees it fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It never arrives.
    Requests,
    /// It takes effect, immediate included, but is not acknowledged.
    Replies,
    /// It takes effect after its initiator has given up, and perhaps closed.
    Late,
}

impl Loss {
    /// Every kind.
    pub const ALL: [Self; 3] = [Self::Requests, Self::Replies, Self::Late];
}

/// How a transfer may be torn.
#[derive(Clone, Copy, Debug)]
pub struct Tearing {
    /// The longest part, before it is rounded up to a block.
    pub part_bytes_max: usize,
    /// The destination's address, if its aligned 128-byte blocks must arrive whole.
    pub whole_blocks_at: Option<usize>,
    /// Whether one of the parts is placed twice.
    pub repeats: bool,
}

impl Tearing {
    /// Cuts `len` bytes into parts, in the order that they land. There is at least one.
    pub fn parts(self, len: usize, random: &mut fastrand::Rng) -> Vec<Range<usize>> {
        let mut parts = Vec::new();
        let mut start = 0;
        while start < len || parts.is_empty() {
            let mut end = start + random.usize(1..=len.min(self.part_bytes_max).max(1));
            if let Some(address) = self.whole_blocks_at {
                end += address.wrapping_add(end).wrapping_neg() % BLOCK_BYTES;
            }
            parts.push(start..end.min(len));
            start = end;
        }
        if self.repeats {
            parts.push(parts[random.usize(..parts.len())].clone());
        }
        random.shuffle(&mut parts);
        parts
    }
}

#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use core::time::Duration;

    use super::*;
    use crate::memory::{Memory, MemoryKind};
    use crate::rail::{Access, Completion, Directory, Domain, Local, Rail, Region, Token};
    use crate::sim::{Conditions, Fate, Network};

    const ADDRESS: usize = 0x1005;
    const LEN: usize = 20_000;

    #[repr(align(4096))]
    struct Page([u8; 4096]);

    /// The parts, and how often each byte is placed.
    fn tear(is_ordered: bool, seed: u64) -> (Vec<Range<usize>>, Vec<u8>) {
        let tearing = Tearing {
            part_bytes_max: 4096,
            whole_blocks_at: is_ordered.then_some(ADDRESS),
            repeats: !is_ordered,
        };
        let parts = tearing.parts(LEN, &mut fastrand::Rng::with_seed(seed));
        let mut placements = alloc::vec![0; LEN];
        (parts.iter().cloned().flatten()).for_each(|byte| placements[byte] += 1);
        (parts, placements)
    }

    fn starts_a_block(part: &Range<usize>) -> bool {
        part.start == 0 || (ADDRESS + part.start).is_multiple_of(BLOCK_BYTES)
    }

    #[test]
    fn a_transfer_is_torn_shuffled_and_partly_placed_twice() {
        let (parts, placements) = tear(false, 1);
        assert!(!parts.iter().all(starts_a_block));
        assert!(!parts.is_sorted_by_key(|part| part.start));
        assert!(!placements.contains(&0) && placements.contains(&2));
    }

    #[test]
    fn an_ordered_transfer_places_whole_blocks_once() {
        for seed in 0..8 {
            let (parts, placements) = tear(true, seed);
            assert!(parts.iter().all(starts_a_block));
            assert!(placements.iter().all(|&count| count == 1));
        }
    }

    /// Whether a lost write has landed when its failure is seen, and long after its rail closed.
    fn lose_a_write(loss: Loss) -> [bool; 2] {
        let network = Network::new(0, Conditions::calm());
        network.script(move |_| Fate::Lose(loss));
        let nic = network.nics(1).remove(0);
        let mut page = Page([0; _]);
        page.0[0] = 1;
        let address = page.0.as_mut_ptr().expose_provenance();
        let (mut here, mut there) = (nic.open_rail().unwrap(), nic.open_rail().unwrap());
        let _known = there.directory().resolve(&here.address()).unwrap();
        let to = here.directory().resolve(&there.landing_address()).unwrap();
        // SAFETY: `page` outlives the region, and is not touched until the network is done.
        let _region = unsafe {
            let memory = Memory::new(address, size_of::<Page>(), MemoryKind::Host);
            let region = nic.register(&memory, Access::Remote).unwrap();
            let source = Local {
                address,
                len: 1,
                region: &region,
            };
            let target = region.remote(address + 1);
            _ = here
                .post_write(&to, source, target, Some(7), Token(0))
                .unwrap();
            region
        };
        let mut room = [Completion::Landed {
            immediate: 0,
            len: 0,
        }];
        network.advance(Duration::from_micros(10));
        assert!(here.poll(&mut room).is_err());
        here.close();
        let at_once = there.poll(&mut room).unwrap() == 1;
        network.advance(Duration::from_secs(1));
        let in_the_end = at_once || there.poll(&mut room).unwrap() == 1;
        assert_eq!(page.0[1] == 1, in_the_end);
        [at_once, in_the_end]
    }

    #[test]
    fn a_lost_write_lands_never_at_once_or_late() {
        let expected = [[false, false], [true, true], [false, true]];
        assert_eq!(Loss::ALL.map(lose_a_write), expected);
    }
}
