//! Cuts an operation into packets, as awkwardly as the endpoint allows (points 6 and 7).

use std::ops::Range;

use crate::wire::{Header, Kind};

/// Well above EFA's MTU, because every part costs a round trip between threads.
const PART_BYTES_MAX: usize = 64 << 10;
const BLOCK_BYTES: usize = 128;

/// One packet's share of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) kind: Kind,
    pub(super) bytes: Range<usize>,
}

/// How an operation travels.
#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    /// The NICs carry it out alone. The others are `efa`'s.
    Nic,
    Eager,
    Long,
    Emulated {
        awaits_delivery: bool,
    },
}

/// The parts of an operation, last first. There is at least one.
pub(super) fn plan(
    operation: &Header,
    protocol: Protocol,
    chance: &mut fastrand::Rng,
) -> Vec<Part> {
    let whole = |kind| {
        vec![Part {
            kind,
            bytes: 0..operation.len,
        }]
    };
    let marker = |kind, is_needed: bool| is_needed.then_some(Part { kind, bytes: 0..0 });
    let (kind, is_long, awaits_delivery) = match protocol {
        Protocol::Nic if operation.kind == Kind::Send => return whole(Kind::Send),
        Protocol::Eager => return whole(Kind::Eager),
        Protocol::Nic => (operation.kind, false, false),
        Protocol::Long => (Kind::Data, true, false),
        Protocol::Emulated { awaits_delivery } => (operation.kind, false, awaits_delivery),
    };
    let last = [
        marker(Kind::Sync, awaits_delivery),
        marker(Kind::Immediate, operation.has_immediate && !is_long),
        marker(Kind::End, is_long),
    ];
    let payload = cut(operation, chance)
        .into_iter()
        .map(|bytes| Part { kind, bytes });
    (last
        .into_iter()
        .flatten()
        .chain(payload)
        .chain(marker(Kind::Offer, is_long)))
    .collect()
}

fn cut(operation: &Header, chance: &mut fastrand::Rng) -> Vec<Range<usize>> {
    let len = operation.len;
    let mut parts = Vec::new();
    let mut start = 0;
    while start < len || parts.is_empty() {
        let mut end = start + chance.usize(1..=len.clamp(1, PART_BYTES_MAX));
        if operation.block_order {
            end += operation.address.wrapping_add(end).wrapping_neg() % BLOCK_BYTES;
        }
        parts.push(start..end.min(len));
        start = end;
    }
    if !operation.block_order && !operation.emulated {
        parts.push(parts[chance.usize(..parts.len())].clone());
    }
    chance.shuffle(&mut parts);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: usize = 0x1005;
    const LEN: usize = 200_000;

    /// The payload's parts in the order sent, and how often each byte is placed.
    fn write(block_order: bool, seed: u64) -> (Vec<Range<usize>>, Vec<u8>) {
        let header = Header {
            kind: Kind::Write,
            address: ADDRESS,
            len: LEN,
            has_immediate: true,
            block_order,
            ..Header::default()
        };
        let mut parts = plan(&header, Protocol::Nic, &mut fastrand::Rng::with_seed(seed));
        assert_eq!(parts.remove(0).kind, Kind::Immediate, "it goes last");
        let parts: Vec<_> = parts.into_iter().rev().map(|part| part.bytes).collect();
        let mut placements = vec![0; LEN];
        (parts.iter().cloned().flatten()).for_each(|byte| placements[byte] += 1);
        (parts, placements)
    }

    fn starts_a_block(part: &Range<usize>) -> bool {
        part.start == 0 || (ADDRESS + part.start).is_multiple_of(BLOCK_BYTES)
    }

    #[test]
    fn a_write_is_torn_shuffled_and_partly_placed_twice() {
        let (parts, placements) = write(false, 1);
        assert!(!parts.iter().all(starts_a_block));
        assert!(!parts.is_sorted_by_key(|part| part.start));
        assert!(!placements.contains(&0) && placements.contains(&2));
    }

    #[test]
    fn block_order_places_whole_blocks_once() {
        for seed in 0..8 {
            let (parts, placements) = write(true, seed);
            assert!(parts.iter().all(starts_a_block));
            assert!(placements.iter().all(|&count| count == 1));
        }
    }
}
