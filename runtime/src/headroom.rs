//! Checks that there is memory to spare before work that cannot fail cleanly without it.
//!
//! A Rust allocation that fails aborts the process, and libfabric's `tcp` returns `FI_EAGAIN` for
//! ever.

use memmap2::MmapOptions;
use multirail_core::rdma::Error as TransferError;

const MIB: usize = 1 << 20;

/// The bytes needed to find the devices, and for the upkeep thread's stack.
pub(crate) const TO_START: usize = 8 * MIB;

/// The bytes needed to open an engine. `tcp` takes 17 MiB for each rail, and our own tables 5 MiB
/// plus 1 MiB for each rail. The rest is for the connections that follow.
pub(crate) const fn to_open(rails: usize) -> usize {
    (10 + 20 * rails) * MIB
}

/// The bytes needed for a report on that many engines, and for its text.
pub(crate) const fn to_report(engines: usize) -> usize {
    MIB + engines * MIB / 2
}

/// Maps `bytes` and unmaps them untouched. That fails on the same limits as an allocation would.
pub(crate) fn check(bytes: usize) -> Result<(), TransferError> {
    let mapping = MmapOptions::new().len(bytes).map_anon();
    mapping.map(drop).map_err(|_| TransferError::OutOfMemory)
}

/// What to add to an error that is about memory.
pub(crate) const ADVICE: &str = "check `ulimit -v` and `ulimit -d`";
