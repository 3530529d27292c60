//! What NCCL tells its tuner.

use super::names::Collective;

/// The size of a communicator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    /// Its hosts. An NVLink domain that spans hosts counts as one.
    pub nodes: u32,
    /// Its ranks on all of them.
    pub ranks: u32,
}

/// One collective that is about to be launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    /// Its kind.
    pub collective: Collective,
    /// Its size. For all-gather and reduce-scatter that is the whole buffer, over all ranks.
    pub bytes: u64,
    /// How many like it NCCL has grouped.
    pub pipe_ops: u32,
    /// Whether its buffers are registered.
    pub registered: bool,
}

impl Question {
    /// For a collective that is launched alone, on buffers that are not registered.
    pub fn new(collective: Collective, bytes: u64) -> Self {
        Self {
            collective,
            bytes,
            pipe_ops: 1,
            registered: false,
        }
    }
}
