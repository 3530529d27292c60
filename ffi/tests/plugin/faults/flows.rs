//! All of a rank's checked streams, which go on for as long as a scenario needs them.

use std::time::{Duration, Instant};
use std::{mem, thread};

use multirail_nccl_abi::client::{Comm, Context, Receiving, RecvComm, Result, SendComm, Sending};

use super::{BYSTANDER, figures};
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::traffic::{Direction, KIB, Plan, Stream};

/// Empty, eager, single-write and striped messages, which cost little to check.
const EVERY_KIND: &[usize] = &[0, 64, 8 * KIB, 20_000, 160 * KIB + 3];

/// Between steps, so that jobs can share a core.
const PAUSE: Duration = Duration::from_millis(5);

/// Between polls in a long wait.
pub(super) const NAP: Duration = Duration::from_millis(50);

/// A sender and its receiver.
pub(super) type Edge = (usize, usize);

/// One rank's ends of some edges.
pub(super) struct Ends {
    senders: Vec<(Edge, SendComm)>,
    receivers: Vec<(Edge, RecvComm)>,
}

impl Ends {
    /// Edges to ranks that the job lacks are left out.
    pub(super) fn connect(rank: &Rank, context: &Context, edges: &[Edge]) -> Result<Self> {
        let edges = edges.iter().filter(|(from, to)| *from.max(to) < rank.count);
        let out = edges.clone().copied().filter(|edge| edge.0 == rank.number);
        let into = edges.copied().filter(|edge| edge.1 == rank.number);
        let to = Vec::from_iter(out.clone().map(|edge| edge.1));
        let from = Vec::from_iter(into.clone().map(|edge| edge.0));
        let (senders, receivers) = rank.link(context, &to, &from)?;
        Ok(Self {
            senders: out.zip(senders).collect(),
            receivers: into.zip(receivers).collect(),
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    pub(super) sizes: &'static [usize],
    /// With fewer receives than sends posted, small messages go eagerly.
    pub(super) receives: usize,
}

impl Load {
    pub(super) const MIXED: Self = Self {
        sizes: EVERY_KIND,
        receives: 8,
    };
    pub(super) const EAGER: Self = Self {
        sizes: &[1, 129, 8 * KIB],
        receives: 1,
    };
}

struct Flow<'a, D> {
    edge: Edge,
    stream: Stream<'a, D>,
    moved_at: Instant,
    longest_gap: Duration,
}

impl<'a, D: Direction> Flow<'a, D> {
    fn on_each(ends: &'a [(Edge, Comm<D>)], plan: Plan) -> Result<Vec<Self>> {
        let flow = |(edge, comm): &'a (Edge, Comm<D>)| {
            let seed = 1000 * edge.0 + 10_000 * edge.1;
            Ok(Self {
                edge: *edge,
                stream: Stream::new(comm, Plan { seed, ..plan })?,
                moved_at: Instant::now(),
                longest_gap: Duration::ZERO,
            })
        };
        ends.iter().map(flow).collect()
    }

    fn step(&mut self) -> Result<bool> {
        let before = self.stream.finished;
        let is_complete = self.stream.step()?;
        if self.stream.finished > before {
            let earlier = mem::replace(&mut self.moved_at, Instant::now());
            self.longest_gap = self.longest_gap.max(self.moved_at - earlier);
        }
        Ok(is_complete)
    }
}

pub(super) struct Flows<'a> {
    rank: &'a Rank,
    /// Keeps its notes apart from those of the rank's other flows.
    name: &'static str,
    out: Vec<Flow<'a, Sending>>,
    into: Vec<Flow<'a, Receiving>>,
}

impl<'a> Flows<'a> {
    pub(super) fn start(
        rank: &'a Rank,
        name: &'static str,
        ends: &'a Ends,
        load: Load,
    ) -> Result<Self> {
        let plan = Plan::endless(load.sizes);
        Ok(Self {
            rank,
            name,
            out: Flow::on_each(&ends.senders, plan)?,
            into: Flow::on_each(
                &ends.receivers,
                Plan {
                    window: load.receives,
                    ..plan
                },
            )?,
        })
    }

    /// Returns whether all have come to their ends.
    pub(super) fn step(&mut self) -> Result<bool> {
        thread::sleep(if figures::are_wanted() {
            PAUSE / 10
        } else {
            PAUSE
        });
        let out = self.out.iter_mut().map(Flow::step);
        (out.chain(self.into.iter_mut().map(Flow::step))).try_fold(true, |all, it| Ok(all & it?))
    }

    pub(super) fn until(&mut self, mut condition: impl FnMut(&Self) -> bool) -> Result<()> {
        while !condition(self) {
            self.step()?;
        }
        Ok(())
    }

    pub(super) fn idle_until(&mut self, condition: impl Fn() -> bool) -> Result<()> {
        self.until(|_| {
            thread::sleep(NAP);
            condition()
        })
    }

    fn finished(&self) -> Vec<usize> {
        let out = self.out.iter().map(|flow| flow.stream.finished);
        out.chain(self.into.iter().map(|flow| flow.stream.finished))
            .collect()
    }

    /// Goes on until each stream has finished more messages than were in flight.
    pub(super) fn advance(&mut self) -> Result<()> {
        let before = self.finished();
        self.until(|flows| {
            (flows.finished().iter().zip(&before)).all(|(now, then)| now - then >= 20)
        })
    }

    /// Advances, and goes on until every rank has.
    pub(super) fn meet(&mut self, place: &str) -> Result<()> {
        self.advance()?;
        let rank = self.rank;
        eprintln!("At {place}, with {:?} messages finished", self.finished());
        rank.tell(&format!("{place}-{}", rank.number), &[]);
        self.until(|_| (0..rank.count).all(|other| rank.has_heard(&format!("{place}-{other}"))))
    }

    /// The longest that a stream went without a completion, since the last call.
    pub(super) fn take_longest_gap(&mut self) -> Duration {
        let out = self.out.iter_mut().map(|flow| &mut flow.longest_gap);
        let gaps = out.chain(self.into.iter_mut().map(|flow| &mut flow.longest_gap));
        gaps.map(mem::take).max().unwrap_or_default()
    }

    /// Agrees with each peer on a last message, gets there, and deregisters the buffers.
    pub(super) fn finish(mut self) -> Result<()> {
        /// More than a receiver can have posted beyond what its sender has finished.
        const MARGIN: usize = 24;
        let (rank, name) = (self.rank, self.name);
        let topic = |(from, to): Edge| format!("end-of-{name}-{from}-{to}");
        for flow in &mut self.out {
            let count = flow.stream.finished + MARGIN;
            flow.stream.end_at(count);
            rank.tell(&topic(flow.edge), &count.to_ne_bytes());
        }
        for flow in &mut self.into {
            let count = rank.hear(&topic(flow.edge)).try_into().unwrap();
            flow.stream.end_at(usize::from_ne_bytes(count));
        }
        while !self.step()? {}
        self.deregister()
    }

    pub(super) fn deregister(self) -> Result<()> {
        let out = self
            .out
            .into_iter()
            .flat_map(|flow| flow.stream.into_buffers());
        let into = self
            .into
            .into_iter()
            .flat_map(|flow| flow.stream.into_buffers());
        out.chain(into).try_for_each(|buffer| buffer.deregister())
    }
}

/// Gives the [`BYSTANDER`] the part of `victim` towards the other end, so that
/// the two share that end's rails.
pub(super) fn bystanders_edge(victim: usize) -> Edge {
    match victim {
        SENDER => (BYSTANDER, RECEIVER),
        _ => (SENDER, BYSTANDER),
    }
}
