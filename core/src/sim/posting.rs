//! An operation as its poster sees it: it is posted, runs as time passes, and ends or is cancelled.
//! While its path is dead, it stalls or fails.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::iter;
use core::time::Duration;

use super::arrival::GONE;
use super::conditions::{Conditions, Fate, Kind, Outage, Posting};
use super::faults::{Loss, Tearing};
use super::world::{Action, Buffer, Event, Operation, Path, Receive, World, address_of};
use crate::rail::{Completion, Failure, Post, RailError, TAG_BITS, Token};

const SCRIPTED: RailError = RailError::new("transmit", 113, "failed by the script");
const CANCELLED: RailError = RailError::new("transmit", 125, "cancelled");
const TIMED_OUT: RailError = RailError::new("transmit", 103, "the peer stopped answering");
/// How long after its operation has ended a late copy lands.
const LATE: Duration = Duration::from_millis(1);

pub(super) type Posted = Result<Post, RailError>;

impl World {
    pub(super) fn receive(&mut self, rail: usize, receive: Receive, tag: Option<u64>) -> Posted {
        self.check_open(rail)?;
        if !self.admit(rail, receive.buffer, receive.token) {
            return Ok(Post::Refused);
        }
        let queues = &mut self.rails[rail].queues;
        match tag {
            None => queues.receives.push_back(receive),
            Some(tag) => {
                assert!(tag >> TAG_BITS == 0, "a tag of too many bits");
                if let Some(message) = queues.unexpected.remove(&tag) {
                    self.complete_receive(rail, receive, &message);
                } else {
                    let duplicate = queues.tagged_receives.insert(tag, receive);
                    assert!(duplicate.is_none(), "two receives have one tag");
                }
            }
        }
        self.retry_messages_for(rail);
        Ok(Post::Accepted)
    }

    pub(super) fn transmit(&mut self, mut operation: Operation) -> Posted {
        self.check_open(operation.rail)?;
        if self.refusals_due > 0 || !self.admit(operation.rail, operation.local, operation.token) {
            self.refusals_due = self.refusals_due.saturating_sub(1);
            return Ok(Post::Refused);
        }
        match self.run_script(&operation) {
            Fate::Deliver => self.launch(operation),
            Fate::Delay(time) => self.schedule_in(time, Event::Launch(operation)),
            Fate::Hold => self.held.push(operation),
            Fate::Fail | Fate::Lose(Loss::Requests) => {
                self.schedule(Event::End(operation, Err(SCRIPTED)));
            }
            Fate::Lose(Loss::Replies) => {
                operation.loses_reply = true;
                self.launch(operation);
            }
            Fate::Lose(Loss::Late) => {
                self.schedule_late_copy(operation);
                self.schedule(Event::End(operation, Err(SCRIPTED)));
            }
            Fate::Reject => {
                self.free_token(operation.rail, operation.token);
                return Err(SCRIPTED);
            }
        }
        Ok(Post::Accepted)
    }

    /// Returns false to refuse a post at random. Otherwise checks it, and marks its token as in use.
    fn admit(&mut self, rail: usize, local: Buffer, token: Token) -> bool {
        if self.random.f32() < self.conditions.refusals {
            return false;
        }
        self.assert_registered(rail, local);
        let in_use = &mut self.rails[rail].tokens_in_use[usize::from(token.0)];
        assert!(!*in_use, "{token:?} is already in flight");
        *in_use = true;
        true
    }

    pub(super) fn free_token(&mut self, rail: usize, token: Token) {
        self.rails[rail].tokens_in_use[usize::from(token.0)] = false;
    }

    /// Checks the length of `operation`, and asks the script what is to become of it.
    fn run_script(&mut self, operation: &Operation) -> Fate {
        let Conditions { limits, tagged, .. } = self.conditions;
        let write_lens = usize::from(!self.conditions.offloaded)..=limits.write_bytes;
        let (kind, remote_address, lens) = match operation.action {
            Action::Send | Action::UnconfirmedSend => (Kind::Send, 0, 1..=limits.message_bytes),
            Action::TaggedSend(tag) => (Kind::TaggedSend, tag, 0..=tagged.message_bytes),
            Action::Write(target, _) => (Kind::Write, target.address, write_lens),
            Action::ControlWrite(target) => (Kind::ControlWrite, target.address, write_lens),
            Action::Read(source) => (Kind::Read, source.address, 1..=limits.write_bytes),
        };
        let len = operation.len();
        assert!(lens.contains(&len), "an operation of {len} bytes");
        (self.script)(&Posting {
            kind,
            nic: self.rails[operation.rail].nic.index,
            to: address_of(operation.to),
            remote_address,
            is_confirmed: operation.action != Action::UnconfirmedSend,
            len,
            message: match kind {
                // SAFETY: the poster keeps its bytes mapped and unchanged until the operation ends.
                Kind::Send | Kind::ControlWrite => unsafe { operation.local.bytes() },
                _ => &[],
            },
        })
    }

    /// Puts `operation` on the wire. Where there is jitter, a write is torn into parts.
    pub(super) fn launch(&mut self, operation: Operation) {
        let len = operation.len();
        let parts = match operation.action.target() {
            Some(_) if !self.conditions.jitter.is_zero() => {
                let tearing = Tearing {
                    part_bytes_max: len,
                    whole_blocks_at: None,
                    repeats: self.random.u8(..8) == 0,
                };
                tearing.parts(len, &mut self.random)
            }
            _ => iter::once(0..len).collect(),
        };
        self.schedule(Event::Move(operation, parts));
    }

    fn schedule_late_copy(&mut self, operation: Operation) {
        if let Some(copy) = self.late_copy(operation) {
            self.schedule_in(LATE, copy);
        }
    }

    /// Ends the writes and reads of `rail`. Some are reported, and some writes still land.
    pub(super) fn cancel_rma(&mut self, rail: usize) {
        let is_cancelled = |it: &Operation| {
            it.rail == rail && matches!(it.action, Action::Write(..) | Action::Read(_))
        };
        let mut events = self.withdraw(is_cancelled);
        let held = self.held.extract_if(.., |it| is_cancelled(it));
        events.extend(held.map(Event::Launch));
        for event in events {
            let operation = event.operation().expect("only operations are withdrawn");
            if matches!(event, Event::Move(..)) && self.random.bool() {
                self.schedule_late_copy(operation);
            }
            match self.random.bool() {
                true => self.report(rail, Err(Failure::Operation(operation.token, CANCELLED))),
                false => self.free_token(rail, operation.token),
            }
        }
    }

    /// Runs the events of the next `time`.
    pub(super) fn advance(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(next) = self.events.first_entry()
            && next.key().0 <= until
        {
            self.now = next.key().0;
            let event = next.remove();
            if let Some(event) = self.apply_outage(event) {
                self.run(event);
            }
        }
        self.now = until;
    }

    fn run(&mut self, event: Event) {
        match event {
            Event::Move(operation, _) | Event::End(operation, _) | Event::TimeOut(operation)
                if self.check_open(operation.rail).is_err() => {}
            Event::Launch(operation) => self.launch(operation),
            Event::Move(operation, parts) => self.step(operation, parts),
            Event::End(operation, result) => self.end(operation, result),
            Event::TimeOut(operation) => self.end(operation, Err(TIMED_OUT)),
            Event::Late(operation, bytes) => self.land_late(&operation, &bytes),
            Event::Injected(endpoint, ref message) => {
                if let Some(rail) = self.rail_of(endpoint)
                    && !self.deliver(rail, Action::Send, message)
                {
                    self.rails[rail].not_ready.push(event);
                }
            }
        }
    }

    fn end(&mut self, operation: Operation, result: Result<(), RailError>) {
        // A write can land and yet fail, if its target closes before it is acknowledged.
        let is_unacknowledged = operation.action.target().is_some()
            && self.rail_of(operation.to).is_none()
            && self.random.bool();
        let token = operation.token;
        let outcome = match result {
            _ if operation.loses_reply => Err(Failure::Operation(token, SCRIPTED)),
            _ if is_unacknowledged => Err(Failure::Operation(token, GONE)),
            Err(cause) => Err(Failure::Operation(token, cause)),
            Ok(()) => Ok(Completion::Done { token, len: 0 }),
        };
        self.report(operation.rail, outcome);
    }

    /// The path from `rail` to `endpoint`, and its outage, if it is dead.
    pub(super) fn outage(&self, rail: usize, endpoint: usize) -> Option<(Path, Outage)> {
        let target = self.endpoints[endpoint].rail;
        let path = (self.rails[rail].nic, self.rails[target].nic);
        Some((path, *self.outages.get(&path)?))
    }

    /// Returns what is to happen now in place of `event`, which is itself unless its path is dead.
    fn apply_outage(&mut self, event: Event) -> Option<Event> {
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
