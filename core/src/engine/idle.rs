//! Notices that an engine has nothing to do, so that its ticks cost the same with any number of connections.

use core::mem;

/// Long enough for every connection to be scanned and counted after the last change, and for a
/// disabled rail to be probed again.
const TICKS_UNTIL_IDLE: u8 = 64;

#[derive(Default)]
pub(super) struct IdleTicks {
    /// The counts of polls and of journal records, at the last tick.
    activity: (usize, usize),
    ticks: u8,
}

impl IdleTicks {
    /// Something has changed, or is waited for.
    pub(super) fn reset(&mut self) {
        self.ticks = 0;
    }

    /// Counts a tick, and returns whether scanning the connections could find nothing.
    pub(super) fn tick(&mut self, polls: usize, records: usize) -> bool {
        if mem::replace(&mut self.activity, (polls, records)) != (polls, records) {
            self.reset();
        }
        self.ticks = self.ticks.saturating_add(1);
        self.ticks > TICKS_UNTIL_IDLE
    }
}
