//! Notices that an engine has nothing to do, so that its ticks cost the same with any number of connections.

/// Long enough for every connection to be scanned and counted after the last change, and for a
/// rail that is out of use to be probed again.
const TICKS_UNTIL_CALM: u8 = 64;

#[derive(Default)]
pub(super) struct Calm {
    /// The counts of data-path rounds and of journal records, at the last tick.
    mark: (usize, usize),
    ticks: u8,
}

impl Calm {
    /// Something has changed, or is waited for.
    pub(super) fn disturb(&mut self) {
        self.ticks = 0;
    }

    /// Counts a tick, and returns whether looking at the connections could find nothing.
    pub(super) fn holds(&mut self, mark: (usize, usize)) -> bool {
        if core::mem::replace(&mut self.mark, mark) != mark {
            self.disturb();
        }
        self.ticks = self.ticks.saturating_add(1);
        self.ticks > TICKS_UNTIL_CALM
    }
}
