//! Sends the `Close`s of a communicator's abort in batches. NCCL frees GPU memory between two
//! connections, so each `Close` would otherwise wake upkeep and the NIC for itself.

use core::time::Duration;

use arrayvec::ArrayVec;

use super::Driver;
use crate::platform::Platform;
use crate::time::Instant;

const BATCH_MAX: usize = 64;
const BATCH_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct HeldCloses {
    /// Closed connections that are not queued for a visit.
    indices: ArrayVec<u16, BATCH_MAX>,
    due_at: Instant,
}

impl<P: Platform> Driver<P> {
    /// Holds back the `Close` of the connection that was queued last, if that is the one at `index`,
    /// and another has only just left. Returns whether it is held.
    pub(super) fn hold_close(&mut self, index: u16) -> bool {
        let now = self.io.platform.now();
        if now >= self.held_closes.due_at || self.held_closes.indices.is_full() {
            self.held_closes.due_at = now.plus(BATCH_EVERY);
            self.release_closes();
            return false;
        }
        let (Some(_), Some(connection)) = (
            self.to_visit.pop_back_if(|last| *last == index),
            &mut self.connections[usize::from(index)],
        ) else {
            return false;
        };
        (connection.queued, connection.link.needs_visit) = (false, false);
        self.held_closes.indices.push(index);
        true
    }

    pub(super) fn release_closes_if_due(&mut self, now: Instant) {
        if now >= self.held_closes.due_at {
            self.release_closes();
        }
    }

    pub(super) fn release_closes(&mut self) {
        for index in self.held_closes.indices.take() {
            self.at(index, |connection, _| connection.link.needs_visit = true);
        }
    }
}
