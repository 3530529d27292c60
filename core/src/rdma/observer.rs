//! Keeps an engine's counts and journal, for a few stores a message.

use core::num::NonZeroU64;

use super::journal::{ConnectionName, Record, Ring, Step, Tracer};
use super::link::Link;
use super::metrics::{Counts, RailCounts};
use super::{SMALL_WRITE_BYTES, rarely};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::time::Instant;

/// One request in this many is timed. A prime, to keep out of step with the traffic.
const REQUESTS_PER_SAMPLE: u8 = 251;

/// What is remembered of a request, to be told again when it is done.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Stub {
    pub(super) number: u64,
    /// The clock's nanoseconds, if it is being timed. Half the size of an `Option<Instant>`.
    started_at: Option<NonZeroU64>,
}

/// A piece of message `number`.
#[derive(Clone, Copy, Default)]
pub(super) struct Part {
    pub(super) number: u64,
    pub(super) bytes: u32,
    pub(super) piece: u8,
    pub(super) rail: usize,
}

#[derive(Clone, Copy)]
enum Direction {
    Send,
    Receive,
}

/// The two moments of a large write whose times the scheduler wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Edge {
    Start,
    End,
}

pub(super) struct Observer<P> {
    pub(super) counts: Counts,
    pub(super) rails: [RailCounts; MAX_RAILS],
    pub(super) ring: Ring,
    platform: P,
    tracer: Option<Tracer>,
    /// The shortest piece that is recorded.
    piece_bytes_min: u32,
    /// The last reading of the clock.
    now: Instant,
    /// The edges that it stands for, until the next round of polls.
    shared_by: Option<Edge>,
    shares_readings: bool,
    /// By [`Direction`], how many requests go untimed before the next that is.
    untimed: [u8; 2],
}

impl<P: Platform> Observer<P> {
    pub(super) fn new(platform: P, tracer: Option<Tracer>, shares_readings: bool) -> Self {
        Self {
            counts: Counts::default(),
            rails: Default::default(),
            ring: Ring::new(),
            now: platform.now(),
            shared_by: None,
            shares_readings,
            platform,
            tracer,
            piece_bytes_min: tracer.map_or(SMALL_WRITE_BYTES + 1, |_| 0),
            untimed: [0; 2],
        }
    }

    /// Reads the clock, and dates the next records by it.
    #[inline]
    pub(super) fn read_clock(&mut self) -> Instant {
        self.now = self.platform.now();
        self.now
    }

    /// Where readings are shared, one serves the writes that end in a round of polls, and one those
    /// that start before the next. So a caller's pause between two starts is charged to both rails.
    #[inline(always)]
    pub(super) fn time_of(&mut self, edge: Edge) -> Instant {
        if self.shared_by != Some(edge) {
            self.shared_by = self.shares_readings.then_some(edge);
            self.read_clock();
        }
        self.now
    }

    #[inline(always)]
    pub(super) fn begin_polls(&mut self) {
        self.shared_by = None;
    }

    /// Has the next requests timed, so that sparse traffic is sampled too.
    pub(super) fn time_next_requests(&mut self) {
        self.untimed = [0; 2];
    }

    #[inline(always)]
    pub(super) fn send_started(&mut self, link: &Link<P>, number: u64, bytes: u32) -> Stub {
        let started_at = self.start_timing(Direction::Send);
        self.note(link, Step::SendStarted, number, bytes);
        Stub { number, started_at }
    }

    #[inline(always)]
    pub(super) fn send_done(&mut self, link: &Link<P>, stub: Stub, bytes: u32) {
        self.counts.sends += 1;
        if let Some(started_at) = stub.started_at {
            self.end_timing(Direction::Send, started_at);
        }
        self.note(link, Step::SendDone, stub.number, bytes);
    }

    #[inline(always)]
    pub(super) fn receive_started(&mut self, link: &Link<P>, number: u64, bytes: u32) -> Stub {
        let started_at = self.start_timing(Direction::Receive);
        self.note(link, Step::ReceiveStarted, number, bytes);
        Stub { number, started_at }
    }

    #[inline(always)]
    pub(super) fn receive_done(&mut self, link: &Link<P>, stub: Stub, bytes: u32) {
        self.counts.receives += 1;
        if let Some(started_at) = stub.started_at {
            self.end_timing(Direction::Receive, started_at);
        }
        self.note(link, Step::ReceiveDone, stub.number, bytes);
    }

    #[inline(always)]
    fn start_timing(&mut self, direction: Direction) -> Option<NonZeroU64> {
        let untimed = &mut self.untimed[direction as usize];
        if let Some(fewer) = untimed.checked_sub(1) {
            *untimed = fewer;
            return None;
        }
        *untimed = REQUESTS_PER_SAMPLE - 1;
        NonZeroU64::new(rarely(self).read_clock().0)
    }

    #[cold]
    #[inline(never)]
    fn end_timing(&mut self, direction: Direction, started_at: NonZeroU64) {
        let time = self.read_clock().since(Instant(started_at.get()));
        match direction {
            Direction::Send => self.counts.send_latencies.add(time),
            Direction::Receive => self.counts.receive_latencies.add(time),
        }
    }

    #[inline(always)]
    pub(super) fn note(&mut self, link: &Link<P>, step: Step, number: u64, bytes: u32) {
        let whole = Part {
            number,
            bytes,
            ..Part::default()
        };
        self.note_part(link, step, whole);
    }

    /// Notes a step that only a tracer has a use for.
    #[inline(always)]
    pub(super) fn note_for_tracer(&mut self, link: &Link<P>, step: Step, number: u64) {
        if self.tracer.is_some() {
            rarely(self).note(link, step, number, 0);
        }
    }

    /// Whether the steps of such a piece are worth noting.
    #[inline(always)]
    pub(super) fn follows_piece_of(&self, bytes: u32) -> bool {
        bytes >= self.piece_bytes_min
    }

    #[inline(always)]
    pub(super) fn note_part(&mut self, link: &Link<P>, step: Step, part: Part) {
        let record = self.ring.push(Record {
            at: self.now,
            connection: ConnectionName::of(link.id),
            number: part.number as u32,
            bytes: part.bytes,
            step,
            piece: part.piece,
            rail: part.rail as u8,
        });
        if let Some(tracer) = self.tracer {
            trace(tracer, &self.platform, link, record);
        }
    }
}

#[cold]
fn trace<P: Platform>(tracer: Tracer, platform: &P, link: &Link<P>, record: &mut Record) {
    record.at = platform.now();
    tracer(record, link.route.host);
}
