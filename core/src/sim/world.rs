//! The state of a network: its rails, endpoints, regions and pending events.
//!
//! `arrival` and `posting` add its behaviour, and `posting` builds on `arrival`.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::Range;
use core::time::Duration;

use super::conditions::{Conditions, Fate, Outage, Posting};
use crate::memory::Memory;
use crate::rail::{
    Access, Address, Completion, Failure, MAX_WRITE_SEGMENTS, RailError, Remote, Token,
};

/// An endpoint's name has a marker in it, so that a garbled one can be refused.
pub(super) fn address_of(endpoint: usize) -> Address {
    Address::new(&(0x5151 << 32 | endpoint as u64).to_le_bytes()).expect("8 bytes make a name")
}

/// Names a [`Nic`](super::Nic) after its device has taken it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NicId {
    pub(super) serial: u64,
    /// Its position in its device.
    pub(super) index: usize,
}

/// One direction between two NICs: from the first to the second.
pub(super) type Path = (NicId, NicId);

/// Registered bytes on the poster's side.
#[derive(Clone, Copy)]
pub(super) struct Buffer {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) key: u64,
}

/// A posted receive.
#[derive(Clone, Copy)]
pub(super) struct Receive {
    pub(super) buffer: Buffer,
    pub(super) token: Token,
    pub(super) is_tagged: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Send,
    /// A send that succeeds even on a dead path, as on a socket.
    UnconfirmedSend,
    TaggedSend(u64),
    /// A write to this target, with any immediate.
    Write(Remote, Option<u32>),
    /// A write that no cancel stops.
    ControlWrite(Remote),
    Read(Remote),
}

impl Action {
    /// Where it writes, if it does.
    pub(super) fn target(self) -> Option<Remote> {
        match self {
            Self::Write(target, _) | Self::ControlWrite(target) => Some(target),
            _ => None,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) action: Action,
    /// The rail that it was posted on.
    pub(super) rail: usize,
    /// The endpoint that it goes to.
    pub(super) to: usize,
    pub(super) local: Buffer,
    /// The further segments of a gathered write.
    pub(super) more: [Option<(Buffer, Remote)>; MAX_WRITE_SEGMENTS - 1],
    pub(super) token: Token,
    /// Whether the script has decided that it takes effect and yet fails.
    pub(super) loses_reply: bool,
}

impl Operation {
    /// Each local buffer of a write or a read, with its remote end.
    pub(super) fn segments(&self) -> impl Iterator<Item = (Buffer, Remote)> + use<> {
        let remote = match self.action {
            Action::Read(source) => Some(source),
            other => other.target(),
        };
        let first = remote.map(|it| (self.local, it));
        first.into_iter().chain(self.more.into_iter().flatten())
    }

    pub(super) fn buffers(&self) -> impl Iterator<Item = Buffer> + use<> {
        let more = self.more.into_iter().flatten().map(|it| it.0);
        core::iter::once(self.local).chain(more)
    }

    pub(super) fn len(&self) -> usize {
        self.buffers().map(|it| it.len).sum()
    }
}

pub(super) enum Event {
    /// An operation that the script delayed or held starts.
    Launch(Operation),
    /// The last of these ranges of its bytes moves. The operation has arrived when none is left.
    Move(Operation, Vec<Range<usize>>),
    /// The outcome reaches the poster.
    End(Operation, Result<(), RailError>),
    /// The poster's own NIC fails the operation, so no dead path can delay this.
    TimeOut(Operation),
    /// A copy of the bytes of an operation that has already ended reaches its target.
    Late(Operation, Vec<u8>),
    /// A message that a test made up reaches this endpoint.
    Injected(usize, Vec<u8>),
}

impl Event {
    /// The operation that this event advances, unless that has already ended.
    pub(super) fn operation(&self) -> Option<Operation> {
        match *self {
            Self::Launch(it) | Self::Move(it, _) | Self::End(it, _) | Self::TimeOut(it) => Some(it),
            Self::Late(..) | Self::Injected(..) => None,
        }
    }
}

/// What a rail loses when it closes.
#[derive(Default)]
pub(super) struct Queues {
    pub(super) completions: VecDeque<Result<Completion, Failure>>,
    pub(super) receives: VecDeque<Receive>,
    /// Posted tagged receives, by tag.
    pub(super) tagged_receives: BTreeMap<u64, Receive>,
    /// Tagged messages that came before their receives, by tag.
    pub(super) unexpected: BTreeMap<u64, Vec<u8>>,
}

pub(super) struct RailState {
    pub(super) nic: NicId,
    pub(super) message_endpoint: usize,
    pub(super) rma_target: usize,
    /// On an offloaded rail that fences, its first RMA initiator, until a cancel replaces that.
    pub(super) initiator: Option<usize>,
    pub(super) queues: Queues,
    /// The messages that found no receive posted here, and wait at their senders (RNR).
    pub(super) not_ready: Vec<Event>,
    pub(super) tokens_in_use: Vec<bool>,
    /// How many times this rail has each endpoint resolved.
    pub(super) address_vector: BTreeMap<usize, usize>,
}

pub(super) struct Endpoint {
    pub(super) rail: usize,
    pub(super) is_open: bool,
}

pub(super) struct World {
    pub(super) conditions: Conditions,
    pub(super) now: Duration,
    pub(super) random: fastrand::Rng,
    pub(super) script: Box<dyn FnMut(&Posting<'_>) -> Fate + Send>,
    pub(super) on_pause: Option<Box<dyn FnMut() + Send>>,
    /// How many of the next transmits are refused.
    pub(super) refusals_due: usize,
    /// How many more requests for a resource succeed before one fails.
    pub(super) failure_in: Option<usize>,
    pub(super) mapped_bytes: usize,
    pub(super) blocking_calls: u64,
    pub(super) polls: u64,
    /// Closed rails and endpoints stay listed, so that no index is reused.
    pub(super) rails: Vec<RailState>,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) outages: BTreeMap<Path, Outage>,
    /// The events that wait for a dead path to come back.
    pub(super) stalled: Vec<(Path, Event)>,
    /// The end of each guarded range, by its start.
    pub(super) guards: BTreeMap<usize, usize>,
    /// Registrations, by key.
    pub(super) regions: BTreeMap<u64, (NicId, Memory, Access)>,
    /// Pending events, by time and then by the order in which they were scheduled.
    pub(super) events: BTreeMap<(Duration, u64), Event>,
    /// The operations that the script has held.
    pub(super) held: Vec<Operation>,
    serial: u64,
}

impl World {
    pub(super) fn new(seed: u64, conditions: Conditions) -> Self {
        Self {
            conditions,
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(seed),
            script: Box::new(|_| Fate::Deliver),
            on_pause: None,
            refusals_due: 0,
            failure_in: None,
            mapped_bytes: 0,
            blocking_calls: 0,
            polls: 0,
            rails: Vec::new(),
            endpoints: Vec::new(),
            outages: BTreeMap::new(),
            stalled: Vec::new(),
            guards: BTreeMap::new(),
            regions: BTreeMap::new(),
            events: BTreeMap::new(),
            held: Vec::new(),
            serial: 0,
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// Counts a request for a resource, and fails it if `Network::fail_after` chose this one.
    pub(super) fn request_resource(&mut self, call: &'static str) -> Result<(), RailError> {
        self.blocking_calls += 1;
        let fails = self.failure_in == Some(0);
        self.failure_in = self.failure_in.and_then(|count| count.checked_sub(1));
        match fails {
            true => Err(RailError::new(call, 12, "out of resources")),
            false => Ok(()),
        }
    }

    pub(super) fn open_endpoint(&mut self, rail: usize) -> usize {
        let is_open = true;
        self.endpoints.push(Endpoint { rail, is_open });
        self.endpoints.len() - 1
    }

    pub(super) fn endpoint_at(&self, address: &Address) -> Option<usize> {
        let endpoint = u32::from_le_bytes(*address.as_bytes().first_chunk()?) as usize;
        (endpoint < self.endpoints.len() && address_of(endpoint) == *address).then_some(endpoint)
    }

    /// The rail of `endpoint`, unless that endpoint has closed.
    pub(super) fn rail_of(&self, endpoint: usize) -> Option<usize> {
        let Endpoint { rail, is_open } = self.endpoints[endpoint];
        is_open.then_some(rail)
    }

    pub(super) fn check_open(&self, rail: usize) -> Result<(), RailError> {
        match self.rail_of(self.rails[rail].message_endpoint) {
            Some(_) => Ok(()),
            None => Err(RailError::new("post", 9, "the rail is closed")),
        }
    }

    pub(super) fn close(&mut self, rail: usize) {
        self.rails[rail].queues = Queues::default();
        for endpoint in self.endpoints.iter_mut().filter(|it| it.rail == rail) {
            endpoint.is_open = false;
        }
        self.retry_messages_for(rail);
    }

    /// How `buffer` may be accessed, if it is registered with the NIC of `rail`.
    pub(super) fn access_to(&self, rail: usize, buffer: Buffer) -> Option<Access> {
        let &(nic, memory, access) = self.regions.get(&buffer.key)?;
        let is_covered = memory.contains(buffer.address, buffer.len);
        (nic == self.rails[rail].nic && is_covered).then_some(access)
    }

    pub(super) fn assert_registered(&self, rail: usize, local: Buffer) {
        assert!(
            self.access_to(rail, local).is_some(),
            "an operation's bytes are not registered with its NIC"
        );
    }

    /// Schedules `event` after a one-way delay, with jitter.
    pub(super) fn schedule(&mut self, event: Event) {
        let Conditions { delay, jitter, .. } = self.conditions;
        let spread = if self.random.u8(..16) == 0 { 40 } else { 1 };
        let jitter = Duration::from_nanos(self.random.u64(..=jitter.as_nanos() as u64 * spread));
        self.schedule_in(delay.max(Duration::from_nanos(1)) + jitter, event);
    }

    pub(super) fn schedule_in(&mut self, time: Duration, event: Event) {
        let serial = self.next_serial();
        self.events.insert((self.now + time, serial), event);
    }

    /// Retransmits the messages that found no receive posted on `rail`.
    pub(super) fn retry_messages_for(&mut self, rail: usize) {
        for event in core::mem::take(&mut self.rails[rail].not_ready) {
            self.schedule(event);
        }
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

    /// Adds `outcome` to the completion queue of `rail`.
    pub(super) fn report(&mut self, rail: usize, outcome: Result<Completion, Failure>) {
        let limits = self.conditions.limits;
        let queue = &mut self.rails[rail].queues.completions;
        queue.push_back(outcome);
        let capacity = limits.transmits + limits.receives + limits.immediates;
        assert!(queue.len() <= capacity, "completion queue overrun");
    }
}
