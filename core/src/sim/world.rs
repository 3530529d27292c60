//! The simulated network's state, and the timing of an operation in it.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;
use core::{iter, ptr, slice};

use super::faults::{Loss, Tearing};
use super::mailroom::Mailroom;
use super::{Conditions, Fate, Kind, NicId, Outage, Posting, Usage};
use crate::memory::Memory;
use crate::rail::{Access, Address, Completion, Failure, Post, RailError, Remote, Token};

pub(super) const GONE: RailError = RailError::new("transmit", 107, "the peer's endpoint is gone");
const SCRIPTED: RailError = RailError::new("transmit", 113, "failed by the script");
const CANCELLED: RailError = RailError::new("transmit", 125, "cancelled");
const LATE_NANOSECONDS: u64 = 1_000_000;

/// A name that can be checked, as a real one from a peer can be garbage.
pub(super) fn address_of(endpoint: usize) -> Address {
    Address::new(&(0x5151 << 32 | endpoint as u64).to_le_bytes()).expect("8 bytes make a name")
}

pub(super) struct Region {
    pub(super) domain: NicId,
    pub(super) memory: Memory,
    pub(super) access: Access,
}

/// Registered bytes on the poster's side.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) key: u64,
}

pub(super) struct Port {
    pub(super) domain: NicId,
    pub(super) nic: usize,
    pub(super) stable: usize,
    pub(super) landing: usize,
    pub(super) open: bool,
    pub(super) queue: VecDeque<Result<Completion, Failure>>,
    pub(super) receives: VecDeque<(Bytes, Token)>,
    pub(super) mailroom: Mailroom,
    pub(super) tokens_in_use: Vec<bool>,
    /// How many times each endpoint is in this port's directory.
    pub(super) known: BTreeMap<usize, usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) kind: Kind,
    pub(super) port: usize,
    pub(super) to: usize,
    pub(super) local: Bytes,
    pub(super) remote: Remote,
    pub(super) immediate: Option<u32>,
    pub(super) token: Token,
}

pub(super) struct Endpoint {
    pub(super) port: usize,
    pub(super) is_open: bool,
}

pub(super) enum Event {
    Launch(Operation),
    /// Moves the first range of bytes. The operation has arrived when none is left.
    Move(Operation, Vec<Range<usize>>),
    /// The outcome reaches the poster.
    End(Operation, Result<(), RailError>),
    /// The poster's own NIC gives it up.
    Fail(Operation, RailError),
    Stray(usize, Vec<u8>),
    /// The bytes of an operation that has already failed reach its target.
    Straggle(Operation, Vec<u8>),
}

impl Event {
    /// The operation that it moves on, if its poster still waits for that.
    pub(super) fn operation(&self) -> Option<Operation> {
        match *self {
            Self::Launch(operation)
            | Self::Move(operation, _)
            | Self::End(operation, _)
            | Self::Fail(operation, _) => Some(operation),
            Self::Stray(..) | Self::Straggle(..) => None,
        }
    }
}

type Script = Box<dyn FnMut(&Posting<'_>) -> Fate + Send>;

pub(super) struct World {
    pub(super) conditions: Conditions,
    pub(super) now: u64,
    pub(super) random: fastrand::Rng,
    pub(super) script: Script,
    pub(super) refusals_due: usize,
    pub(super) failure_in: Option<usize>,
    pub(super) usage: Usage,
    pub(super) blocking_calls: u64,
    pub(super) ports: Vec<Port>,
    /// All that there have ever been.
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) outages: BTreeMap<(NicId, NicId), Outage>,
    /// What waits for each dead path to come back.
    pub(super) stalled: Vec<((NicId, NicId), Event)>,
    /// The end of each guarded range, by its start.
    pub(super) guards: BTreeMap<usize, usize>,
    pub(super) regions: BTreeMap<u64, Region>,
    pub(super) events: BTreeMap<(u64, u64), Event>,
    held: Vec<Operation>,
    /// The ports and tokens of the operations whose replies are lost.
    unheard: BTreeSet<(usize, u16)>,
    /// By port, the messages that found no receive posted.
    pub(super) not_ready: BTreeMap<usize, Vec<Event>>,
    serial: u64,
}

impl World {
    pub(super) fn new(seed: u64, conditions: Conditions) -> Self {
        Self {
            conditions,
            now: 0,
            random: fastrand::Rng::with_seed(seed),
            script: Box::new(|_| Fate::Deliver),
            refusals_due: 0,
            failure_in: None,
            usage: Usage::default(),
            blocking_calls: 0,
            ports: Vec::new(),
            endpoints: Vec::new(),
            outages: BTreeMap::new(),
            stalled: Vec::new(),
            guards: BTreeMap::new(),
            regions: BTreeMap::new(),
            events: BTreeMap::new(),
            held: Vec::new(),
            unheard: BTreeSet::new(),
            not_ready: BTreeMap::new(),
            serial: 0,
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Fails if this is the request for a resource that was set up to.
    pub(super) fn provide(&mut self, call: &'static str) -> Result<(), RailError> {
        self.blocking_calls += 1;
        let fails = self.failure_in == Some(0);
        self.failure_in = self.failure_in.and_then(|count| count.checked_sub(1));
        if fails {
            Err(RailError::new(call, 12, "out of resources"))
        } else {
            Ok(())
        }
    }

    pub(super) fn endpoint_at(&self, address: &Address) -> Option<usize> {
        let endpoint = u32::from_le_bytes(*address.as_bytes().first_chunk()?) as usize;
        (endpoint < self.endpoints.len() && address_of(endpoint) == *address).then_some(endpoint)
    }

    pub(super) fn refuses(&mut self) -> bool {
        self.random.f32() < self.conditions.refusals
    }

    /// Checks a post's token and bytes, and marks the token as in use.
    pub(super) fn admit(&mut self, port: usize, local: Bytes, token: Token) {
        self.assert_registered(port, local);
        let in_use = &mut self.ports[port].tokens_in_use[usize::from(token.0)];
        assert!(
            !core::mem::replace(in_use, true),
            "{token:?} is already in flight"
        );
    }

    pub(super) fn is_registered(&self, port: usize, local: Bytes) -> bool {
        self.regions.get(&local.key).is_some_and(|region| {
            region.domain == self.ports[port].domain
                && region.memory.contains(local.address, local.len)
        })
    }

    pub(super) fn assert_registered(&self, port: usize, local: Bytes) {
        assert!(
            self.is_registered(port, local),
            "an operation's bytes are not registered with its NIC"
        );
    }

    pub(super) fn transmit(&mut self, operation: Operation) -> Result<Post, RailError> {
        if self.refusals_due > 0 || self.refuses() {
            self.refusals_due = self.refusals_due.saturating_sub(1);
            return Ok(Post::Refused);
        }
        let Operation {
            kind,
            port,
            to,
            local,
            remote,
            token,
            ..
        } = operation;
        self.admit(port, local, token);
        let Conditions { limits, tagged, .. } = self.conditions;
        let lens = match kind {
            Kind::Send => 1..=limits.message_bytes,
            Kind::TaggedSend => 0..=tagged.message_bytes,
            Kind::Write if self.conditions.offloaded => 0..=limits.write_bytes,
            Kind::Write | Kind::Read => 1..=limits.write_bytes,
        };
        assert!(
            lens.contains(&local.len),
            "an operation of {} bytes",
            local.len
        );
        let message = match kind {
            // SAFETY: the poster keeps its bytes mapped and unchanged until the operation ends.
            Kind::Send => unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(local.address), local.len)
            },
            _ => &[],
        };
        let nic = self.ports[port].nic;
        match (self.script)(&Posting {
            kind,
            nic,
            to: address_of(to),
            remote_address: remote.address,
            len: local.len,
            message,
        }) {
            Fate::Deliver => self.launch(operation),
            Fate::Delay(time) => self.schedule_in(time.as_nanos() as u64, Event::Launch(operation)),
            Fate::Hold => self.held.push(operation),
            Fate::Fail => self.lose(operation, Loss::Requests),
            Fate::Lose(loss) => self.lose(operation, loss),
            Fate::Reject => {
                self.ports[port].tokens_in_use[usize::from(token.0)] = false;
                return Err(SCRIPTED);
            }
        }
        Ok(Post::Accepted)
    }

    fn lose(&mut self, operation: Operation, loss: Loss) {
        if loss == Loss::Replies {
            self.unheard.insert((operation.port, operation.token.0));
            return self.launch(operation);
        }
        if loss == Loss::Late
            && let Some(straggler) = self.straggler(operation)
        {
            self.schedule_in(LATE_NANOSECONDS, straggler);
        }
        self.schedule(Event::End(operation, Err(SCRIPTED)));
    }

    pub(super) fn open_endpoint(&mut self, port: usize) -> usize {
        self.usage.endpoints += 1;
        self.endpoints.push(Endpoint {
            port,
            is_open: true,
        });
        self.endpoints.len() - 1
    }

    pub(super) fn close_endpoint(&mut self, endpoint: usize) {
        self.usage.endpoints -= usize::from(core::mem::take(&mut self.endpoints[endpoint].is_open));
    }

    pub(super) fn close(&mut self, index: usize) {
        let port = &mut self.ports[index];
        port.open = false;
        port.queue.clear();
        port.receives.clear();
        self.usage.unexpected -= core::mem::take(&mut port.mailroom).kept();
        for endpoint in 0..self.endpoints.len() {
            if self.endpoints[endpoint].port == index {
                self.close_endpoint(endpoint);
            }
        }
        self.retry_messages_for(index);
    }

    /// Takes the operations that are `wanted` off the network.
    pub(super) fn withdraw(&mut self, wanted: impl Fn(&Operation) -> bool) -> Vec<Event> {
        let is_wanted = |event: &Event| event.operation().as_ref().is_some_and(&wanted);
        let moving = self.events.extract_if(.., |_, event| is_wanted(event));
        let stalled = self.stalled.extract_if(.., |(_, event)| is_wanted(event));
        (moving.map(|(_, event)| event))
            .chain(stalled.map(|(_, event)| event))
            .collect()
    }

    /// Ends the writes and reads of `port`. Some are reported, and some writes still land.
    pub(super) fn cancel_rma(&mut self, port: usize) {
        let is_its =
            |it: &Operation| it.port == port && matches!(it.kind, Kind::Write | Kind::Read);
        let mut events = self.withdraw(is_its);
        events.extend(self.held.extract_if(.., |it| is_its(it)).map(Event::Launch));
        for event in events {
            let operation = event.operation().expect("it was chosen by that");
            if matches!(event, Event::Move(..))
                && self.random.bool()
                && let Some(straggler) = self.straggler(operation)
            {
                self.schedule_in(LATE_NANOSECONDS, straggler);
            }
            self.unheard.remove(&(port, operation.token.0));
            if self.random.bool() {
                self.report(port, Err(Failure::Operation(operation.token, CANCELLED)));
            } else {
                self.ports[port].tokens_in_use[usize::from(operation.token.0)] = false;
            }
        }
    }

    pub(super) fn port_of(&self, endpoint: usize) -> Option<usize> {
        let Endpoint { port, is_open } = self.endpoints[endpoint];
        is_open.then_some(port)
    }

    pub(super) fn release(&mut self) -> usize {
        core::mem::take(&mut self.held)
            .into_iter()
            .map(|operation| self.launch(operation))
            .count()
    }

    pub(super) fn inject(&mut self, to: &Address, message: &[u8]) {
        let endpoint = self.endpoint_at(to).expect("no such endpoint");
        self.schedule(Event::Stray(endpoint, message.to_vec()));
    }

    /// Has the messages that wait for `port` try again.
    pub(super) fn retry_messages_for(&mut self, port: usize) {
        for event in self.not_ready.remove(&port).unwrap_or_default() {
            self.schedule(event);
        }
    }

    fn launch(&mut self, operation: Operation) {
        let len = operation.local.len;
        let parts = if operation.kind == Kind::Write && !self.conditions.jitter.is_zero() {
            let tearing = Tearing {
                part_bytes_max: len,
                whole_blocks_at: None,
                repeats: self.random.u8(..8) == 0,
            };
            tearing.parts(len, &mut self.random)
        } else {
            iter::once(0..len).collect()
        };
        self.schedule(Event::Move(operation, parts));
    }

    pub(super) fn schedule(&mut self, event: Event) {
        let spread = if self.random.u8(..16) == 0 { 40 } else { 1 };
        let jitter = self
            .random
            .u64(..=self.conditions.jitter.as_nanos() as u64 * spread);
        self.schedule_in(
            (self.conditions.delay.as_nanos() as u64).max(1) + jitter,
            event,
        );
    }

    pub(super) fn schedule_in(&mut self, nanoseconds: u64, event: Event) {
        let serial = self.next_serial();
        self.events.insert((self.now + nanoseconds, serial), event);
    }

    pub(super) fn advance(&mut self, nanoseconds: u64) {
        let until = self.now + nanoseconds;
        while let Some(next) = self
            .events
            .first_entry()
            .filter(|next| next.key().0 <= until)
        {
            let ((at, _), event) = next.remove_entry();
            self.now = at;
            let Some(event) = self.pass(event) else {
                continue;
            };
            match event {
                Event::Move(operation, _)
                | Event::End(operation, _)
                | Event::Fail(operation, _)
                    if !self.ports[operation.port].open => {}
                Event::Launch(operation) => self.launch(operation),
                Event::Move(operation, parts) => self.step(operation, parts),
                Event::End(operation, result) => self.end(operation, result),
                Event::Fail(operation, cause) => self.end(operation, Err(cause)),
                Event::Straggle(operation, bytes) => self.land_straggler(&operation, &bytes),
                Event::Stray(endpoint, message) => {
                    if let Some(port) = self
                        .port_of(endpoint)
                        .filter(|&port| !self.deliver(port, &message))
                    {
                        self.not_ready
                            .entry(port)
                            .or_default()
                            .push(Event::Stray(endpoint, message));
                    }
                }
            }
        }
        self.now = until;
    }

    fn end(&mut self, operation: Operation, mut result: Result<(), RailError>) {
        // A write can land and yet fail, if its target closes before it is acknowledged.
        if operation.kind == Kind::Write
            && self.port_of(operation.to).is_none()
            && self.random.bool()
        {
            result = Err(GONE);
        }
        let token = operation.token;
        if self.unheard.remove(&(operation.port, token.0)) {
            result = Err(SCRIPTED);
        }
        let outcome = result
            .map(|()| Completion::Done { token, len: 0 })
            .map_err(|cause| Failure::Operation(token, cause));
        self.report(operation.port, outcome);
    }

    pub(super) fn report(&mut self, port: usize, outcome: Result<Completion, Failure>) {
        let (queue, limits) = (&mut self.ports[port].queue, self.conditions.limits);
        queue.push_back(outcome);
        assert!(
            queue.len() <= limits.transmits + limits.receives + limits.immediates,
            "completion queue overrun"
        );
    }
}
