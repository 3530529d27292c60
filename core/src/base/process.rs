//! What a process calls itself.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// Tells the processes of one host apart, in their peers' reports. The default names none.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct ProcessName {
    id: U32,
    /// One more than the rank, or 0.
    rank: U32,
}

impl ProcessName {
    /// The process with that id, which has that `rank` in its whole job.
    pub fn new(id: u32, rank: Option<u32>) -> Self {
        Self {
            id: id.into(),
            rank: rank.map_or(0, |rank| rank.wrapping_add(1)).into(),
        }
    }

    /// Its id on its host.
    pub fn id(self) -> Option<u32> {
        Some(self.id.get()).filter(|&id| id != 0)
    }

    /// Its rank in its job, which need not be that in any communicator.
    pub fn rank(self) -> Option<u32> {
        self.rank.get().checked_sub(1)
    }
}
