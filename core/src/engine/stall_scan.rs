//! Looks over some connections at each tick, to count them and to report their stalls.

use core::mem;
use core::time::Duration;

use super::connections::Connections;
use crate::platform::Platform;
use crate::stats::{ConnectionCounts, Event};

/// Every connection is looked at within this many ticks.
const TICKS_PER_SCAN: usize = 32;
const CONNECTIONS_PER_TICK_MIN: usize = 64;

pub(super) struct StallScan {
    stall_after: Option<Duration>,
    next: usize,
    so_far: ConnectionCounts,
    last_scan: ConnectionCounts,
}

impl StallScan {
    pub(super) fn new(stall_after: Option<Duration>) -> Self {
        Self {
            stall_after,
            next: 0,
            so_far: ConnectionCounts::default(),
            last_scan: ConnectionCounts::default(),
        }
    }

    /// Publishes the engine's figures, with the counts of the last whole scan.
    pub(super) fn publish<P: Platform>(&self, conns: &mut Connections<P>) -> bool {
        conns.publish_snapshot(self.last_scan)
    }

    /// Looks at the next connections, and returns whether any is waiting.
    pub(super) fn tick<P: Platform>(&mut self, conns: &mut Connections<P>) -> bool {
        let share = conns
            .len()
            .div_ceil(TICKS_PER_SCAN)
            .max(CONNECTIONS_PER_TICK_MIN);
        let (end, mut is_any_waiting) = (conns.len().min(self.next + share), false);
        for index in mem::replace(&mut self.next, end)..end {
            let stall = conns.at(index as u16, |role, cx| {
                if cx.conn.has_ended() {
                    return None;
                }
                let stall = self
                    .stall_after
                    .and_then(|limit| cx.check_stall(role.as_dyn(), limit));
                is_any_waiting |= cx.conn.is_stalled().is_some();
                self.so_far.open += 1;
                self.so_far.stalled += u64::from(cx.conn.is_stalled() == Some(true));
                stall
            });
            if let Some(stall) = stall.flatten() {
                // First, as whoever hears of the stall may want the journal.
                self.publish(conns);
                conns.report(Event::Stall(stall));
            }
        }
        if end == conns.len() {
            (self.next, self.last_scan) = (0, mem::take(&mut self.so_far));
        }
        is_any_waiting
    }
}
