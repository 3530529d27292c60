//! Looks over some connections at each tick, to count them and to report their stalls.
//!
//! It also notices that an engine has nothing to do, so that its ticks then cost the same with any
//! number of connections.

use core::mem;
use core::time::Duration;

use super::connections::Connections;
use crate::platform::Platform;
use crate::stats::ConnectionCounts;

/// Every connection is looked at within this many ticks.
const TICKS_PER_SCAN: usize = 32;
pub(super) const CONNECTIONS_PER_TICK_MIN: usize = 64;

/// Long enough for every connection to be scanned and counted after the last change, and for a
/// disabled rail to be probed again.
const TICKS_UNTIL_IDLE: u8 = 64;

#[derive(Default)]
pub(super) struct Scan {
    next: usize,
    so_far: ConnectionCounts,
    last_scan: ConnectionCounts,
    /// The counts of polls and of journal records at the last tick, and for how many ticks those have stood still.
    activity: (usize, usize),
    idle_ticks: u8,
}

impl Scan {
    /// Something has changed, or is waited for.
    pub(super) fn wake(&mut self) {
        self.idle_ticks = 0;
    }

    /// Counts a tick, and returns whether scanning the connections could find nothing.
    pub(super) fn tick(&mut self, polls: usize, records: usize) -> bool {
        if mem::replace(&mut self.activity, (polls, records)) != (polls, records) {
            self.wake();
        }
        self.idle_ticks = self.idle_ticks.saturating_add(1);
        self.idle_ticks > TICKS_UNTIL_IDLE
    }

    /// The counts of the last whole scan.
    pub(super) fn counts(&self) -> ConnectionCounts {
        self.last_scan
    }

    /// Looks at the next connections, and reports waits that have lasted for `limit`.
    pub(super) fn advance<P: Platform>(
        &mut self,
        conns: &mut Connections<P>,
        limit: Option<Duration>,
    ) {
        let share = CONNECTIONS_PER_TICK_MIN.max(conns.len().div_ceil(TICKS_PER_SCAN));
        let end = conns.len().min(self.next + share);
        for index in mem::replace(&mut self.next, end)..end {
            let event = conns.at(index as u16, |role, cx| {
                if cx.conn.has_ended() {
                    return None;
                }
                cx.catch_up(role);
                role.on_scan(cx);
                let event = limit.and_then(|limit| cx.check_stall(role, limit));
                if let Some(is_stalled) = cx.conn.is_stalled() {
                    self.wake();
                    self.so_far.stalled += u64::from(is_stalled);
                }
                self.so_far.open += 1;
                event
            });
            if let Some(event) = event.flatten() {
                // First, as whoever hears of the stall may want the journal.
                conns.publish_snapshot(self.last_scan);
                conns.report(event);
            }
        }
        if end == conns.len() {
            (self.next, self.last_scan) = (0, mem::take(&mut self.so_far));
        }
    }
}
