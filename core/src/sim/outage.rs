//! Paths that are dead for a while.

use alloc::vec::Vec;
use core::time::Duration;

use super::faults::Loss;
use super::world::{Event, Operation, World};
use super::{Kind, NicId};
use crate::rail::{Liveness, RailError};

const TIMED_OUT: RailError = RailError::new("transmit", 103, "the peer stopped answering");

/// In place of a send's key: it succeeds whether or not it arrives, as on a socket.
pub(super) const UNCONFIRMED: u64 = 1;

/// How a path is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outage {
    /// What becomes of an operation's bytes.
    pub loss: Loss,
    /// How long until it fails. With `None` it hangs for as long as the path is dead.
    pub fails_after: Option<Duration>,
}

impl World {
    fn path_of(&self, operation: &Operation) -> Option<(NicId, NicId)> {
        let to = self.ports[self.endpoints[operation.to].port].domain;
        Some((self.ports[operation.port].domain, to)).filter(|path| self.outages.contains_key(path))
    }

    /// Returns `event`, unless it meets a dead path.
    pub(super) fn pass(&mut self, event: Event) -> Option<Event> {
        let (Event::Move(operation, _) | Event::End(operation, _)) = event else {
            return Some(event);
        };
        let Some(path) = self.path_of(&operation) else {
            return Some(event);
        };
        let (Outage { loss, fails_after }, is_move) =
            (self.outages[&path], matches!(event, Event::Move(..)));
        match fails_after {
            _ if is_move && loss == Loss::Replies => return Some(event),
            _ if (operation.kind, operation.remote.key) == (Kind::Send, UNCONFIRMED) => {
                let straggler = self
                    .straggler(operation)
                    .filter(|_| is_move && loss == Loss::Late);
                self.stalled
                    .extend(straggler.map(|straggler| (path, straggler)));
                return Some(Event::End(operation, Ok(())));
            }
            None => self.stalled.push((path, event)),
            Some(time) => {
                if is_move
                    && loss == Loss::Late
                    && let Some(straggler) = self.straggler(operation)
                {
                    self.stalled.push((path, straggler));
                }
                self.schedule_in(time.as_nanos() as u64, Event::Fail(operation, TIMED_OUT));
            }
        }
        None
    }

    pub(super) fn mend(&mut self, from: NicId, to: NicId) {
        self.outages.remove(&(from, to));
        let freed: Vec<_> = self
            .stalled
            .extract_if(.., |(path, _)| *path == (from, to))
            .collect();
        for (_, event) in freed {
            match event {
                Event::Move(operation, _) | Event::End(operation, _)
                    if self.random.u8(..3) == 0 =>
                {
                    self.schedule(Event::Fail(operation, TIMED_OUT));
                }
                event => self.schedule(event),
            }
        }
    }

    /// Fails all that `port` has on its way to `endpoint`, as shutting their socket would.
    pub(super) fn abort_path(&mut self, port: usize, endpoint: usize) {
        if self.conditions.offloaded {
            return;
        }
        let victims = self.withdraw(|it| (it.port, it.to) == (port, endpoint));
        for operation in victims.iter().filter_map(Event::operation) {
            self.schedule(Event::Fail(operation, TIMED_OUT));
        }
    }

    pub(super) fn probe_host(&self, port: usize, endpoint: usize) -> Liveness {
        let endpoint = &self.endpoints[endpoint];
        if self.conditions.offloaded {
            Liveness::Unknown
        } else if self
            .outages
            .contains_key(&(self.ports[port].domain, self.ports[endpoint.port].domain))
        {
            Liveness::Silent
        } else if endpoint.is_open {
            Liveness::Answers
        } else {
            Liveness::Gone
        }
    }
}
