//! Cuts an operation into packets, as awkwardly as the endpoint allows (points 6 and 7).

use std::ops::Range;

use multirail_core::sim::faults::Tearing;

use crate::wire::{Header, Kind};

/// Well above EFA's MTU, because every part costs a round trip between threads.
const PART_BYTES_MAX: usize = 64 << 10;

/// One packet's share of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Part {
    pub(super) kind: Kind,
    pub(super) bytes: Range<usize>,
}

/// How an operation travels.
#[derive(Clone, Copy, Debug)]
pub(super) enum Protocol {
    /// The NICs carry it out alone. The other protocols run in the `efa` fabric's software.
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
    whole_bytes: usize,
    random: &mut fastrand::Rng,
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
    let payload = cut(operation, whole_bytes, random)
        .into_iter()
        .map(|bytes| Part { kind, bytes });
    (last
        .into_iter()
        .flatten()
        .chain(payload)
        .chain(marker(Kind::Rts, is_long)))
    .collect()
}

fn cut(operation: &Header, whole_bytes: usize, random: &mut fastrand::Rng) -> Vec<Range<usize>> {
    let repeats = operation.blocks.may_repeat() && !operation.emulated;
    if operation.len <= whole_bytes {
        return vec![0..operation.len; 1 + usize::from(repeats)];
    }
    let tearing = Tearing {
        part_bytes_max: PART_BYTES_MAX,
        whole_blocks_at: operation.blocks.are_ordered().then_some(operation.address),
        repeats,
    };
    tearing.parts(operation.len, random)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Blocks;

    fn kinds_sent(blocks: Blocks, whole_bytes: usize) -> Vec<Kind> {
        let write = Header {
            kind: Kind::Write,
            len: 128,
            has_immediate: true,
            blocks,
            ..Header::default()
        };
        let parts = plan(
            &write,
            Protocol::Nic,
            whole_bytes,
            &mut fastrand::Rng::with_seed(0),
        );
        parts.iter().rev().map(|part| part.kind).collect()
    }

    #[test]
    fn a_block_goes_whole_and_once_only_if_granted_and_its_immediate_last() {
        assert_eq!(
            kinds_sent(Blocks::OrderedAndOnce, 0),
            [Kind::Write, Kind::Immediate]
        );
        let torn = kinds_sent(Blocks::Torn, 127);
        assert!(torn.len() > 3 && torn.last() == Some(&Kind::Immediate));
    }

    #[test]
    fn a_block_that_keeps_its_order_unasked_goes_whole_and_twice() {
        let twice = [Kind::Write, Kind::Write, Kind::Immediate];
        assert_eq!(kinds_sent(Blocks::Ordered, 0), twice);
    }

    #[test]
    fn a_write_that_is_spared_tearing_is_still_placed_twice() {
        assert_eq!(
            kinds_sent(Blocks::Torn, 128),
            [Kind::Write, Kind::Write, Kind::Immediate]
        );
    }
}
