//! What the experiments share: both hosts, waiting, and rounds that may miss their race.

use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use multirail_fabric::Nic;

use super::channel::{Channel, Request};
use super::experiments::Experiment;
use super::host::{Counters, Facts, Host};
use super::memory::{Area, Stamp};
use super::raw::{Card, Op, Port, Tally};

/// How long memory is watched for what should no longer come.
const WATCH_TIME: Duration = Duration::from_millis(100);
/// A look at memory that comes later than this after its cause has missed the race.
pub(super) const PROMPT: Duration = Duration::from_millis(1);
/// Linux caches a NIC's counters for 10 ms and up to one more tick, which is 20 ms at 100 Hz.
const COUNTER_LIFESPAN: Duration = Duration::from_millis(25);

/// What an experiment found, and its evidence or its reason.
pub(super) enum Verdict {
    Held(String),
    Broken(String),
    NotTestable(String),
}

/// How one try at a race went.
pub(super) enum Round {
    Met,
    /// Nothing went wrong, but nothing could have.
    Missed,
    Broke(String),
}

impl Round {
    pub(super) fn met_if(is_met: bool) -> Self {
        if is_met { Self::Met } else { Self::Missed }
    }
}

/// What the thread that reports is told. Counters are ours, and then the peer's.
pub(super) enum Event {
    Counted([Counters; 2]),
    Began(&'static Experiment),
    Progressed,
    /// It has no counters if the peer was lost.
    Ended(&'static Experiment, Result<Verdict>, Option<[Counters; 2]>),
}

pub(super) struct Lab {
    pub(super) host: Host,
    pub(super) peer: Channel,
    pub(super) peer_facts: Facts,
    pub(super) rounds: u16,
    timeout: Duration,
    stamp: Stamp,
    events: SyncSender<Event>,
}

impl Lab {
    pub(super) fn new(
        host: Host,
        peer: Channel,
        peer_facts: Facts,
        rounds: u16,
        timeout: Duration,
        events: SyncSender<Event>,
    ) -> Self {
        let stamp = Stamp::WIPED;
        Self {
            host,
            peer,
            peer_facts,
            rounds,
            timeout,
            stamp,
            events,
        }
    }

    /// Returns once the reporting thread has dealt with the event before this one.
    pub(super) fn announce(&self, event: Event) {
        // The reporting thread leaves only to end the process.
        _ = self.events.send(event);
    }

    /// Shows the reporting thread and the peer that a long experiment is alive.
    pub(super) fn keep_alive(&mut self) -> Result<()> {
        self.announce(Event::Progressed);
        self.peer.ask::<Facts>(&Request::Facts).map(drop)
    }

    pub(super) fn counters(&mut self) -> Result<[Counters; 2]> {
        thread::sleep(COUNTER_LIFESPAN);
        Ok([self.host.counters(), self.peer.ask(&Request::Counters)?])
    }

    /// A stamp that no earlier transfer had.
    pub(super) fn new_stamp(&mut self) -> Stamp {
        self.stamp = self.stamp.next();
        self.stamp
    }

    /// Fills those areas of the peer's source with a new stamp.
    pub(super) fn stamp_peer(&mut self, areas: &[Area]) -> Result<Stamp> {
        let stamp = self.new_stamp();
        for &area in areas {
            self.peer.ask::<()>(&Request::Fill(area, stamp))?;
        }
        Ok(stamp)
    }

    /// Fills those areas of our source with a new stamp.
    pub(super) fn stamp_ours(&mut self, areas: &[Area]) -> Stamp {
        let stamp = self.new_stamp();
        (areas.iter()).for_each(|&area| self.host.memory.source(area).fill(stamp));
        stamp
    }

    /// Opens a port on each host, and has each write to the other. Returns ours, and the peer's card.
    pub(super) fn pair(&mut self) -> Result<(Port, Card)> {
        self.pair_on(&self.host.nic.clone())
    }

    pub(super) fn pair_on(&mut self, nic: &Nic) -> Result<(Port, Card)> {
        let mut port = Port::open(nic, self.host.memory)?;
        let theirs = self.peer.ask(&Request::Open(port.card()?))?;
        port.aim(&theirs)?;
        self.by_peer(&mut port, Op::Write(Area::Message), 1)?;
        self.by_us(&mut port, Op::Write(Area::Message))?;
        Ok((port, theirs))
    }

    /// Polls `port` until `is_done`. It never yields: on a busy host a time slice outlasts [`PROMPT`].
    pub(super) fn wait(
        &mut self,
        port: &mut Port,
        what: &str,
        mut is_done: impl FnMut(&mut Self, &Port) -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            port.poll()?;
            if is_done(self, port)? {
                return Ok(());
            }
            ensure!(
                start.elapsed() < self.timeout,
                "waited {:?} for {what}",
                self.timeout
            );
        }
    }

    /// Polls `port` for long enough that whatever was on its way has come.
    pub(super) fn watch(&self, port: &mut Port) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < WATCH_TIME {
            port.poll()?;
            thread::sleep(Duration::from_millis(1));
        }
        port.poll()
    }

    /// Waits until the peer's operations have ended, however they do.
    pub(super) fn await_peer(&mut self, port: &mut Port) -> Result<Tally> {
        let mut tally = Tally::default();
        self.wait(port, "the peer's operations to end", |lab, _| {
            tally = lab.peer.ask(&Request::Tally)?;
            Ok(tally.pending == 0)
        })?;
        Ok(tally)
    }

    pub(super) fn await_ours(&mut self, port: &mut Port) -> Result<Tally> {
        self.wait(port, "our operations to end", |_, port| {
            Ok(port.tally().pending == 0)
        })?;
        Ok(port.tally())
    }

    /// Waits until the peer's operations have ended, and fails if any on its port has.
    pub(super) fn expect_peer(&mut self, port: &mut Port) -> Result<()> {
        let tally = self.await_peer(port)?;
        ensure!(
            tally.failed == 0,
            "the peer's operation failed: {}",
            tally.error
        );
        Ok(())
    }

    /// Has the peer do `op` that often, which must succeed.
    pub(super) fn by_peer(&mut self, port: &mut Port, op: Op, count: u8) -> Result<()> {
        self.peer.tell(&Request::Post(op, count))?;
        self.expect_peer(port)
    }

    /// Has the peer do `op`, and waits for its immediate. Returns whether that was read as it came.
    pub(super) fn await_immediate(&mut self, port: &mut Port, op: Op) -> Result<bool> {
        let (landed, mut last_empty) = (port.tally().landed, Instant::now());
        self.peer.tell(&Request::Post(op, 1))?;
        self.wait(port, "an immediate", |_, port| {
            let has_come = port.tally().landed > landed;
            if !has_come {
                last_empty = Instant::now();
            }
            Ok(has_come)
        })?;
        Ok(last_empty.elapsed() < PROMPT)
    }

    /// Does `op`, which must succeed.
    pub(super) fn by_us(&mut self, port: &mut Port, op: Op) -> Result<()> {
        port.post(op, 1)?;
        let tally = self.await_ours(port)?;
        ensure!(tally.failed == 0, "our operation failed: {}", tally.error);
        Ok(())
    }

    /// Plays every round. The assumption has held only if some met their `race`.
    pub(super) fn repeat(
        &mut self,
        race: &str,
        mut play: impl FnMut(&mut Self) -> Result<Round>,
    ) -> Result<Verdict> {
        let (mut met, rounds) = (0, self.rounds);
        for round in 1..=rounds {
            self.keep_alive()?;
            match play(self)? {
                Round::Met => met += 1,
                Round::Missed => {}
                Round::Broke(how) => {
                    return Ok(Verdict::Broken(format!("{how}, in round {round}")));
                }
            }
        }
        Ok(match met {
            0 => Verdict::NotTestable(format!(
                "no round of {rounds} met the race, which is that {race}"
            )),
            _ => Verdict::Held(format!("in {met} of {rounds} rounds {race}")),
        })
    }
}
