//! Keeps an engine's counters and journal, for a few stores a message, and copies them for other threads.

use arrayvec::ArrayVec;
use core::num::NonZeroU64;

use super::journal::{ConnectionName, Record, Ring, Tracer};
use super::metrics::{Counts, RailCounts};
use crate::base::{HostName, RailSet, SMALL_WRITE_BYTES, rarely};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::time::Instant;

/// One request in this many is timed. A prime, to keep out of step with the traffic.
const REQUESTS_PER_SAMPLE: u8 = 251;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Send,
    Receive,
}

/// What a request keeps from its start, to be recorded when it is done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Started {
    pub(crate) number: u64,
    /// The clock's nanoseconds, if the request is timed. Half the size of an `Option<Instant>`.
    at: Option<NonZeroU64>,
}

/// The two moments of a large write that the scheduler times.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteEdge {
    Start,
    End,
}

pub(crate) struct Recorder<P> {
    counts: Counts,
    rails: [RailCounts; MAX_RAILS],
    ring: Ring,
    platform: P,
    tracer: Option<Tracer>,
    /// The shortest stripe that is recorded.
    stripe_bytes_min: u32,
    /// The last reading of the clock.
    now: Instant,
    /// Whether posts and polls are so brief that one reading can time several writes.
    shares_readings: bool,
    /// The edges that `now` stands for, until the next poll.
    shared_by: Option<WriteEdge>,
    /// By [`Direction`], how many requests go untimed before the next sample.
    untimed: [u8; 2],
}

impl<P: Platform> Recorder<P> {
    pub(crate) fn new(platform: P, tracer: Option<Tracer>, shares_readings: bool) -> Self {
        Self {
            counts: Counts::default(),
            rails: Default::default(),
            ring: Ring::default(),
            now: platform.now(),
            platform,
            tracer,
            stripe_bytes_min: tracer.map_or(SMALL_WRITE_BYTES + 1, |_| 0),
            shares_readings,
            shared_by: None,
            untimed: [0; 2],
        }
    }

    pub(crate) fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }

    pub(crate) fn rail(&mut self, rail: usize) -> &mut RailCounts {
        &mut self.rails[rail % MAX_RAILS]
    }

    /// How many records there have ever been.
    pub(crate) fn records(&self) -> usize {
        self.ring.count()
    }

    pub(crate) fn is_tracing(&self) -> bool {
        self.tracer.is_some()
    }

    pub(crate) fn records_stripe_of(&self, bytes: u32) -> bool {
        bytes >= self.stripe_bytes_min
    }

    /// Reads the clock, and dates the next records by it.
    pub(crate) fn read_clock(&mut self) -> Instant {
        self.now = self.platform.now();
        self.now
    }

    /// Where readings are shared, one serves the writes that end in a poll, and one those that start
    /// before the next. So a caller's pause between two starts is charged to both rails.
    pub(crate) fn time_of(&mut self, edge: WriteEdge) -> Instant {
        if self.shared_by != Some(edge) {
            self.shared_by = self.shares_readings.then_some(edge);
            self.read_clock();
        }
        self.now
    }

    pub(crate) fn begin_poll(&mut self) {
        self.shared_by = None;
    }

    /// Has the next send and the next receive timed, so that sparse traffic is sampled too.
    pub(crate) fn time_next_requests(&mut self) {
        self.untimed = [0; 2];
    }

    #[inline(always)]
    pub(crate) fn start(&mut self, direction: Direction, number: u64) -> Started {
        let untimed = &mut self.untimed[direction as usize];
        if let Some(fewer) = untimed.checked_sub(1) {
            *untimed = fewer;
            return Started { number, at: None };
        }
        *untimed = REQUESTS_PER_SAMPLE - 1;
        let at = NonZeroU64::new(rarely(self).read_clock().0);
        Started { number, at }
    }

    #[inline(always)]
    pub(crate) fn finish(&mut self, direction: Direction, started: Started) {
        match direction {
            Direction::Send => self.counts.sends += 1,
            Direction::Receive => self.counts.receives += 1,
        }
        if let Some(at) = started.at {
            self.add_latency(direction, Instant(at.get()));
        }
    }

    #[cold]
    fn add_latency(&mut self, direction: Direction, started_at: Instant) {
        let time = self.read_clock().since(started_at);
        match direction {
            Direction::Send => self.counts.send_latencies.add(time),
            Direction::Receive => self.counts.receive_latencies.add(time),
        }
    }

    /// Dates `record` and adds it to the journal. Only a tracer needs the peer's `host`.
    #[inline(always)]
    pub(crate) fn record(&mut self, record: Record, host: impl FnOnce() -> HostName) {
        let record = self.ring.push(Record {
            at: self.now,
            ..record
        });
        if let Some(tracer) = self.tracer {
            record.at = rarely(&self.platform).now();
            tracer(record, host());
        }
    }

    pub(crate) fn copy_to(
        &self,
        snapshot: &mut Snapshot,
        host_of: impl Fn(ConnectionName) -> Option<HostName>,
    ) {
        (snapshot.counts, snapshot.rails) = (self.counts, self.rails);
        if !snapshot.ring.copy_from(&self.ring) {
            return;
        }
        // The newest connections are named first.
        let hosts = &mut snapshot.hosts;
        hosts.clear();
        for name in self.ring.iter().rev().map(|record| record.connection) {
            if !hosts.is_full() && !hosts.iter().any(|&(known, _)| known == name) {
                hosts.extend(host_of(name).map(|host| (name, host)));
            }
        }
    }
}

/// The most connections of a journal whose peers are named.
const HOSTS_MAX: usize = 64;

#[derive(Clone, Copy, Default)]
pub(crate) struct ConnectionCounts {
    pub(crate) open: u64,
    pub(crate) stalled: u64,
}

/// An engine's figures at its last tick.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub(crate) counts: Counts,
    pub(crate) rails: [RailCounts; MAX_RAILS],
    pub(crate) without_rma_target: RailSet,
    pub(crate) loopbacks_down: RailSet,
    pub(crate) connections: ConnectionCounts,
    pub(crate) ring: Ring,
    pub(crate) hosts: ArrayVec<(ConnectionName, HostName), HOSTS_MAX>,
}
