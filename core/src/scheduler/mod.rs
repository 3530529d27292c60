//! Chooses the rails that carry a message, by when each would finish it.
//!
//! A rail's finish time is its queued bytes over its measured rate. A message is striped only when
//! that ends it sooner, so with a deep window, where every rail has work, it goes as one write.

mod estimator;
mod finish_times;
mod sampling;
#[cfg(test)]
mod tests;

use arrayvec::ArrayVec;

use self::estimator::RateEstimator;
use self::finish_times::{FinishTimes, PerRail, WRITE_OVERHEAD_NS};
use self::sampling::{SHORT_BYTES, Sample, Sampler, Turn};
use crate::base::RailSet;
use crate::rail::MAX_RAILS;
use crate::time::Instant;

/// Messages are cut only where the destination's address is a multiple of this. NCCL's LL128
/// protocol takes a flag at the end of each such block to mean that the whole block has arrived.
pub const CUT_ALIGNMENT: u32 = 128;

/// Once in this many plans it is one rail's turn to be [sampled](sampling), if it has been passed
/// over since its last turn. A prime, to keep out of step with the traffic.
const PLANS_PER_TURN: u32 = 61;

/// A message to find rails for.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Its length in bytes.
    pub len: u32,
    /// The destination's address, or at least its remainder modulo [`CUT_ALIGNMENT`].
    pub destination: u32,
    /// How many rails, counted from the first, reach the peer.
    pub rails: usize,
    /// The most stripes that the peer accepts.
    pub stripes_max: usize,
}

/// A run of a message's bytes, and the rail that carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stripe {
    /// The rail's index.
    pub rail: usize,
    /// Where in the message the run starts.
    pub offset: u32,
    /// The run's length in bytes.
    pub len: u32,
}

/// Stripes that cover a message in order, each on another rail.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Deref)]
#[deref(forward)]
pub struct Plan(ArrayVec<Stripe, MAX_RAILS>);

impl Plan {
    /// All `len` bytes on one rail.
    pub fn whole(rail: usize, len: u32) -> Self {
        let mut plan = Self(ArrayVec::new());
        plan.push(rail, 0, len);
        plan
    }

    fn push(&mut self, rail: usize, offset: u32, len: u32) {
        self.0.push(Stripe { rail, offset, len });
    }
}

/// The load and speed of one engine's rails.
///
/// ```
/// use multirail_core::scheduler::{Scheduler, Transfer};
///
/// let mut scheduler = Scheduler::new(128 << 10);
/// let plan = scheduler.plan(Transfer { len: 1 << 20, destination: 0, rails: 4, stripes_max: 4 });
/// assert_eq!(plan.iter().map(|stripe| stripe.len).collect::<Vec<_>>(), [1 << 18; 4]);
/// ```
#[derive(Debug)]
pub struct Scheduler {
    estimators: [RateEstimator; MAX_RAILS],
    /// Follows `estimators`.
    times: FinishTimes,
    /// The rails that were chosen since their last turn.
    chosen: RailSet,
    plans: u32,
    samplers: [Sampler; MAX_RAILS],
    /// The rails that have been found slow, until they are asked for.
    slow: RailSet,
    stripe_bytes_min: u32,
}

impl Scheduler {
    /// A scheduler that never stripes a message shorter than `stripe_bytes_min`.
    pub fn new(stripe_bytes_min: u32) -> Self {
        Self {
            estimators: [RateEstimator::new(); MAX_RAILS],
            times: FinishTimes::new(&RateEstimator::new()),
            chosen: RailSet::NONE,
            plans: 0,
            samplers: [Sampler::new(); MAX_RAILS],
            slow: RailSet::NONE,
            stripe_bytes_min,
        }
    }

    /// Chooses rails for `transfer`. Its counts of rails and stripes are held to `1..=MAX_RAILS`.
    pub fn plan(&mut self, transfer: Transfer) -> Plan {
        self.plan_without(transfer, RailSet::NONE)
    }

    /// As [`plan`](Self::plan), without the `disabled` rails unless all are.
    #[inline(always)]
    pub(crate) fn plan_without(&mut self, transfer: Transfer, disabled: RailSet) -> Plan {
        self.plans = self.plans.wrapping_add(1);
        let all = RailSet::first(transfer.rails.clamp(1, MAX_RAILS));
        let rails = Some(all - disabled)
            .filter(|it| !it.is_empty())
            .unwrap_or(all);
        if self.plans.is_multiple_of(PLANS_PER_TURN)
            && let Some(sample) = self.take_turn(transfer, rails)
        {
            return sample;
        }
        let times = &self.times;
        let len = transfer.len as f32;
        let (best, finish_ns) = times.first_to_finish(rails, len);

        // Striping cannot add throughput unless some rail is about to run dry.
        if transfer.len >= self.stripe_bytes_min
            && let whole_ns = len * times.ns_per_byte(best)
            && whole_ns > WRITE_OVERHEAD_NS
            && times.shortest_wait_ns(rails) < whole_ns / 2.0
            && let Some(shares) = times.share(rails, len, transfer.stripes_max, finish_ns)
        {
            return self.cut(transfer, shares);
        }
        self.chosen.insert(best);
        Plan::whole(best, transfer.len)
    }

    /// Notes that a write of `len` bytes was posted on `rail`. Reads `now` only if it was idle.
    pub fn started(&mut self, rail: usize, len: u32, now: impl FnOnce() -> Instant) {
        self.estimators[rail].started(len, now);
        self.times.update(rail, &self.estimators[rail]);
    }

    /// Notes that such a write has succeeded.
    pub fn finished(&mut self, rail: usize, len: u32, now: Instant) {
        self.estimators[rail].finished(len, now);
        self.times.update(rail, &self.estimators[rail]);
    }

    /// Notes that such a write has failed, which says nothing of the rail's speed.
    pub fn failed(&mut self, rail: usize, len: u32) {
        self.estimators[rail].dequeue(len);
        self.times.update(rail, &self.estimators[rail]);
    }

    /// The rails that have stayed far slower than the best. Each is given once, until
    /// it has kept up again.
    pub(crate) fn take_slow_rails(&mut self) -> RailSet {
        core::mem::take(&mut self.slow)
    }

    /// Returns a plan that samples the rail whose turn it is, if that rail needs and can afford one.
    #[cold]
    fn take_turn(&mut self, transfer: Transfer, rails: RailSet) -> Option<Plan> {
        let rail = (self.plans / PLANS_PER_TURN) as usize % MAX_RAILS;
        let was_chosen = self.chosen.contains(rail);
        self.chosen.remove(rail);
        if !rails.contains(rail) {
            return None;
        }
        let own = self.times.ns_per_byte(rail);
        let best = self.times.best_ns_per_byte(rails);
        // All messages since the rail's last turn are taken to be as long as this one.
        let bytes = (PLANS_PER_TURN * MAX_RAILS as u32) as f32 * transfer.len as f32;
        let long_waits_ns = self
            .estimators
            .each_mut()
            .map(|it| it.take_long_wait_ns(rail));
        let is_fastest = |it: &RateEstimator| it.ns_per_byte() == best;
        let fastest = self.estimators.iter().position(is_fastest).unwrap_or(rail);
        let latency_ns = self.estimators[rail].peak_latency_ns();
        let turn = Turn {
            latency_ratio: latency_ns / self.estimators[fastest].peak_latency_ns(),
            wait_ratio: latency_ns / long_waits_ns[fastest],
            busy_ns: bytes / self.times.bytes_per_ns(rails),
            slowdown: own / best,
            has_backlog: self.estimators[rail].queued_bytes() > transfer.len as f32,
            measured_at: self.estimators[rail].last_read_clock(),
            now: (self.estimators.iter().map(RateEstimator::last_read_clock))
                .fold(Instant(0), Instant::max),
        };
        self.estimators[rail].reset_peak();
        let sampler = &mut self.samplers[rail];
        if sampler.account(turn) {
            self.slow.insert(rail);
        }
        if was_chosen || !self.estimators[rail].is_idle() {
            return None;
        }
        let others = rails.filter(|other| other != rail);
        let may_cut = transfer.stripes_max > 1
            && transfer.len >= self.stripe_bytes_min.max(2 * SHORT_BYTES)
            && !others.is_empty();
        let sample = sampler.sample(transfer.len, own - best, may_cut)?;
        self.estimators[rail].forget();
        if sample == Sample::Whole {
            return Some(Plan::whole(rail, transfer.len));
        }
        let (mut shares, rest) = ([0.0; MAX_RAILS], (transfer.len - SHORT_BYTES) as f32);
        shares[self.times.first_to_finish(others, rest).0] = rest;
        shares[rail] = SHORT_BYTES as f32;
        let plan = self.cut(transfer, shares);
        self.chosen.remove(rail);
        Some(plan)
    }

    /// Turns shares into stripes that end on block boundaries. The last takes what is left.
    fn cut(&mut self, transfer: Transfer, shares: PerRail) -> Plan {
        let mut plan = Plan(ArrayVec::new());
        let (mut offset, mut ideal_end) = (0, 0.0);
        for (rail, share) in shares.into_iter().enumerate() {
            ideal_end += share;
            let end = (ideal_end as u32).min(transfer.len);
            let end = end.saturating_sub(transfer.destination.wrapping_add(end) % CUT_ALIGNMENT);
            if end > offset {
                plan.push(rail, offset, end - offset);
                self.chosen.insert(rail);
                offset = end;
            }
        }
        // The shares are only as exact as an `f32`, so nothing rests on them.
        match plan.0.last_mut() {
            Some(last) => last.len = transfer.len - last.offset,
            None => plan.push(0, 0, transfer.len),
        }
        plan
    }
}
