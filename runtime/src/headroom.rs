//! Checks that there is memory to spare, before work that could not report the lack of it.
//!
//! A Rust allocation that fails ends the process, and libfabric's `tcp` answers "try again" for ever.

use memmap2::MmapOptions;

use crate::TransferError;

const MIB: usize = 1 << 20;

/// Finding the devices, and the upkeep thread's stack.
pub(crate) const TO_START: usize = 8 * MIB;

/// Opening an engine. `tcp` takes 17 MiB for each rail, and our own tables 5 MiB and 1 for each rail.
/// The rest is for the connections that follow.
pub(crate) const fn to_open(rails: usize) -> usize {
    (10 + 20 * rails) * MIB
}

/// Making a report of so many engines, and its text.
pub(crate) const fn to_report(engines: usize) -> usize {
    MIB + engines * MIB / 2
}

/// Maps `bytes` and unmaps them untouched, which meets every limit that an allocation would.
pub(crate) fn check(bytes: usize) -> Result<(), TransferError> {
    let mapping = MmapOptions::new().len(bytes).map_anon();
    mapping.map(drop).map_err(|_| TransferError::OutOfMemory)
}

/// What to add to an error that is about memory.
pub(crate) const ADVICE: &str = "check `ulimit -v` and `ulimit -d`";
