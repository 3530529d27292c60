//! The key by which a range is listed.

use super::tree::{Point, Space};
use crate::memory::{Memory, MemoryKind};

/// A non-empty range in one of several address spaces.
#[derive(Clone, Copy)]
pub(super) struct Span {
    space: Space,
    pub(super) first: u64,
    pub(super) last: u64,
}

impl Span {
    pub(super) fn of(memory: &Memory) -> Self {
        let device = match memory.kind {
            MemoryKind::Host => 0,
            MemoryKind::Cuda(ordinal) => u64::from(ordinal) + 1,
        };
        let access_path = device << 1 | u64::from(memory.dmabuf.is_some());
        Self {
            space: (memory.allocation, access_path),
            first: memory.start as u64,
            last: (memory.start + (memory.len - 1)) as u64,
        }
    }

    /// With spaces laid end to end, ranges in different ones cannot cover each other.
    pub(super) fn bounds(self) -> (Point, Point) {
        ((self.space, self.first), (self.space, self.last))
    }

    /// Its level in the index. Using every other level halves the cells that a miss looks at.
    pub(super) fn level(self) -> u32 {
        let bits = u64::BITS - (self.last - self.first).leading_zeros();
        bits.next_multiple_of(2).min(u64::BITS - 1)
    }
}
