//! Paths that are dead for a while.

use alloc::vec::Vec;

use super::conditions::Outage;
use super::faults::Loss;
use super::operation::{Action, Event};
use super::world::{Path, World};

impl World {
    /// The path from `rail` to `endpoint`, and its outage, if it is dead.
    pub(super) fn outage(&self, rail: usize, endpoint: usize) -> Option<(Path, Outage)> {
        let target = self.endpoints[endpoint].rail;
        let path = (self.rails[rail].nic, self.rails[target].nic);
        Some((path, *self.outages.get(&path)?))
    }

    /// Returns what is to happen now in place of `event`, which is itself unless its path is dead.
    pub(super) fn apply_outage(&mut self, event: Event) -> Option<Event> {
        let (Event::Move(operation, _) | Event::End(operation, _)) = event else {
            return Some(event);
        };
        let is_move = matches!(event, Event::Move(..));
        let (path, outage) = match self.outage(operation.rail, operation.to) {
            Some((path, outage)) if !is_move || outage.loss != Loss::Replies => (path, outage),
            _ => return Some(event),
        };
        let ending = match outage.fails_after {
            _ if operation.action == Action::UnconfirmedSend => Some(Event::End(operation, Ok(()))),
            Some(time) => {
                self.schedule_in(time, Event::TimeOut(operation));
                None
            }
            None => {
                self.stalled.push((path, event));
                return None;
            }
        };
        if is_move && outage.loss == Loss::Late {
            let copy = self.late_copy(operation);
            self.stalled.extend(copy.map(|copy| (path, copy)));
        }
        ending
    }

    /// Ends the outage of `path`. One in three of the operations that were stalled on it fails.
    pub(super) fn restore(&mut self, path: Path) {
        self.outages.remove(&path);
        let stalled: Vec<_> = self.stalled.extract_if(.., |(it, _)| *it == path).collect();
        for (_, event) in stalled {
            let failed = event.operation().filter(|_| self.random.u8(..3) == 0);
            self.schedule(failed.map_or(event, Event::TimeOut));
        }
    }
}
