//! Batches: runs of messages that are filled beforehand and checked afterwards.

use std::ops::Range;

use multirail_nccl_abi::MESSAGE_BYTES_MAX;
use serde::{Deserialize, Serialize};

/// Slots start where NCCL's LL128 lines would.
const SLOT_ALIGN: usize = 128;
/// Enough that starting and ending a batch costs about 1% of its time at 400 Gb/s.
const BATCH_BYTES: usize = 64 << 20;
const BATCH_MESSAGES_MAX: usize = 4096;

/// The most memory that one direction may take: the slot of the largest message.
pub(super) const BUFFER_BYTES_MAX: usize = MESSAGE_BYTES_MAX + SLOT_ALIGN;

/// How the messages of a batch move.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Mode {
    /// The follower answers each message with one of the same size.
    PingPong,
    /// The leader keeps a window of messages in flight.
    Stream,
    /// The follower does.
    ReverseStream,
}

/// Messages of one size, each in its own slot of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Batch {
    pub(super) size: usize,
    pub(super) count: usize,
}

impl Batch {
    pub(super) const NOTHING: Self = Self { size: 0, count: 0 };
    /// One empty message, by which a side says that it has reached some point.
    pub(super) const SIGNAL: Self = Self { size: 0, count: 1 };

    /// The longest batch to use for `size`. It fills the window unless that takes too much memory.
    pub(super) fn longest(size: usize, window: usize) -> Self {
        let slot_bytes = Self { size, count: 1 }.slot_bytes();
        let count = (BATCH_BYTES / slot_bytes).clamp(window, BATCH_MESSAGES_MAX);
        Self {
            size,
            count: count.min(BUFFER_BYTES_MAX / slot_bytes),
        }
    }

    /// At least one byte more than a message, to catch overruns.
    pub(super) fn slot_bytes(self) -> usize {
        (self.size + 1).next_multiple_of(SLOT_ALIGN)
    }

    pub(super) fn buffer_bytes(self) -> usize {
        self.count * self.slot_bytes()
    }

    /// Whether the batch fits a buffer, whatever numbers a peer put in it.
    pub(super) fn fits(self, buffer_bytes: usize) -> bool {
        self.size <= MESSAGE_BYTES_MAX
            && self.count <= BATCH_MESSAGES_MAX
            && self.buffer_bytes() <= buffer_bytes
    }

    /// Where a message lies in the buffer.
    pub(super) fn message(self, index: usize) -> Range<usize> {
        let start = index * self.slot_bytes();
        start..start + self.size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_batch_fills_the_window_while_memory_allows() {
        let batches =
            [0, 4 << 20, 256 << 20, MESSAGE_BYTES_MAX].map(|size| Batch::longest(size, 32));
        assert_eq!(batches.map(|batch| batch.count), [4096, 32, 3, 1]);
        assert!(batches.iter().all(|batch| batch.fits(BUFFER_BYTES_MAX)));
    }

    #[test]
    fn absurd_batches_do_not_fit() {
        for (size, count) in [(usize::MAX, 1), (1, usize::MAX), (128, 1), (0, 2)] {
            assert!(!Batch { size, count }.fits(128), "{count} of {size}");
        }
    }
}
