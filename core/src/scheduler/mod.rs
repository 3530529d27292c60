//! Chooses the rails that carry a message, by when each would finish it.
//!
//! A rail's finish time is its queued bytes over its measured rate. A message is striped only when
//! that ends it sooner, so with a deep window, where every rail has work, it goes as one write.

mod gauge;
#[cfg(test)]
mod tests;

use core::ops::Deref;

use arrayvec::ArrayVec;

use self::gauge::Gauge;
use crate::rail::MAX_RAILS;
use crate::time::Instant;

/// Messages are cut only where the destination's address is a multiple of this. NCCL's LL128
/// protocol takes a flag at the end of each such block to mean that the whole block has arrived.
pub const CUT_ALIGNMENT: u32 = 128;

/// A smaller piece is not worth its write.
const PIECE_BYTES_MIN: u32 = 16 << 10;

/// What one more write and its completions cost the two hosts.
const WRITE_OVERHEAD_NS: f32 = 1000.0;

/// A rail that was passed over this many times is tried again, so that its recovery is seen.
const PLANS_PER_PROBE: u32 = 256;

/// A message to find rails for.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Its length in bytes.
    pub len: u32,
    /// The destination's address, or at least its remainder modulo [`CUT_ALIGNMENT`].
    pub destination: u32,
    /// How many rails, counted from the first, reach the peer.
    pub rails: usize,
    /// The most pieces that the peer accepts.
    pub pieces_max: usize,
}

/// A run of a message's bytes, and the rail that carries it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan(ArrayVec<Stripe, MAX_RAILS>);

impl Plan {
    /// All `len` bytes on one rail.
    #[inline]
    pub fn whole(rail: usize, len: u32) -> Self {
        Self(
            [Stripe {
                rail,
                offset: 0,
                len,
            }]
            .into_iter()
            .collect(),
        )
    }
}

impl Deref for Plan {
    type Target = [Stripe];

    #[inline]
    fn deref(&self) -> &[Stripe] {
        &self.0
    }
}

/// What one rail could do for the message in hand.
#[derive(Clone, Copy, Default)]
struct Bid {
    rail: usize,
    wait_ns: f32,
    ns_per_byte: f32,
}

impl Bid {
    fn finish_ns(&self, len: f32) -> f32 {
        self.wait_ns + len * self.ns_per_byte
    }
}

/// The load and speed of one engine's rails.
///
/// ```
/// use multirail_core::scheduler::{Scheduler, Transfer};
///
/// let mut scheduler = Scheduler::new(128 << 10);
/// let plan = scheduler.plan(Transfer { len: 1 << 20, destination: 0, rails: 4, pieces_max: 4 });
/// assert_eq!(plan.iter().map(|stripe| stripe.len).collect::<Vec<_>>(), [1 << 18; 4]);
/// ```
#[derive(Debug)]
pub struct Scheduler {
    gauges: [Gauge; MAX_RAILS],
    /// The value of `plans` when each rail was last chosen.
    chosen_at: [u32; MAX_RAILS],
    plans: u32,
    stripe_bytes_min: u32,
}

impl Scheduler {
    /// A scheduler that never stripes a message shorter than `stripe_bytes_min`.
    pub fn new(stripe_bytes_min: u32) -> Self {
        Self {
            gauges: [Gauge::new(); MAX_RAILS],
            chosen_at: [0; MAX_RAILS],
            plans: 0,
            stripe_bytes_min,
        }
    }

    /// Chooses rails for `transfer`. Its counts of rails and pieces are held to `1..=MAX_RAILS`.
    #[inline]
    pub fn plan(&mut self, transfer: Transfer) -> Plan {
        self.plans = self.plans.wrapping_add(1);
        let rails = transfer.rails.clamp(1, MAX_RAILS);
        let len = transfer.len as f32;
        let mut bids = [Bid::default(); MAX_RAILS];
        let (mut best, mut shortest_wait_ns) = (0, f32::MAX);
        for rail in 0..rails {
            bids[rail] = self.bid(rail, rails);
            shortest_wait_ns = shortest_wait_ns.min(bids[rail].wait_ns);
            if bids[rail].finish_ns(len) < bids[best].finish_ns(len) {
                best = rail;
            }
        }
        let best = bids[best];

        // Striping cannot add throughput unless some rail is about to run dry.
        let whole_ns = len * best.ns_per_byte;
        let may_gain = transfer.len >= self.stripe_bytes_min
            && whole_ns > WRITE_OVERHEAD_NS
            && shortest_wait_ns < whole_ns / 2.0;
        let plan = may_gain
            .then(|| stripe(&mut bids[..rails], transfer, best.finish_ns(len)))
            .flatten()
            .unwrap_or_else(|| Plan::whole(best.rail, transfer.len));
        for stripe in plan.iter() {
            self.chosen_at[stripe.rail] = self.plans;
        }
        plan
    }

    /// Notes that a write of `len` bytes was posted on `rail`. Reads `now` only if it was idle.
    #[inline]
    pub fn started(&mut self, rail: usize, len: u32, now: impl FnOnce() -> Instant) {
        self.gauges[rail].started(len, now);
    }

    /// Notes that such a write has succeeded.
    #[inline]
    pub fn finished(&mut self, rail: usize, len: u32, now: Instant) {
        self.gauges[rail].finished(len, now);
    }

    /// Notes that such a write has failed, which says nothing of the rail's speed.
    pub fn failed(&mut self, rail: usize, len: u32) {
        self.gauges[rail].dequeue(len);
    }

    #[inline]
    fn bid(&self, rail: usize, rails: usize) -> Bid {
        let gauge = &self.gauges[rail];
        let mut ns_per_byte = gauge.ns_per_byte();
        if self.plans.wrapping_sub(self.chosen_at[rail]) > PLANS_PER_PROBE && gauge.is_idle() {
            let fastest = self.gauges[..rails]
                .iter()
                .map(Gauge::ns_per_byte)
                .fold(f32::MAX, f32::min);
            // A shade better than the fastest, to win the tie.
            ns_per_byte = fastest * 0.99;
        }
        Bid {
            rail,
            wait_ns: gauge.queued_bytes() * ns_per_byte,
            ns_per_byte,
        }
    }
}

/// Shares a message so that its rails finish together, if that beats `whole_finish_ns`.
fn stripe(mut bids: &mut [Bid], transfer: Transfer, whole_finish_ns: f32) -> Option<Plan> {
    while bids.len() > 1 {
        let rate: f32 = bids.iter().map(|bid| 1.0 / bid.ns_per_byte).sum();
        let queued: f32 = bids.iter().map(|bid| bid.wait_ns / bid.ns_per_byte).sum();
        let finish_ns = (transfer.len as f32 + queued) / rate;
        let share = |bid: &Bid| (finish_ns - bid.wait_ns) / bid.ns_per_byte;

        let least = (0..bids.len()).min_by(|&a, &b| share(&bids[a]).total_cmp(&share(&bids[b])))?;
        let overhead_ns = (bids.len() - 1) as f32 * WRITE_OVERHEAD_NS;
        if bids.len() <= transfer.pieces_max
            && share(&bids[least]) >= PIECE_BYTES_MIN as f32
            && finish_ns + overhead_ns < whole_finish_ns
        {
            return Some(cut(
                transfer,
                bids.iter().map(|bid| (bid.rail, share(bid) as u32)),
            ));
        }
        let kept = bids.len() - 1;
        bids.swap(least, kept);
        bids = &mut bids[..kept];
    }
    None
}

/// Turns shares into stripes that end on block boundaries. The last takes what is left.
fn cut(transfer: Transfer, shares: impl ExactSizeIterator<Item = (usize, u32)>) -> Plan {
    let (alignment, len) = (u64::from(CUT_ALIGNMENT), u64::from(transfer.len));
    let phase = u64::from(transfer.destination) % alignment;
    let last = shares.len() - 1;
    let mut plan = Plan(ArrayVec::new());
    let mut offset = 0;
    for (index, (rail, share)) in shares.enumerate() {
        let nearest = (phase + offset + u64::from(share) + alignment / 2) / alignment * alignment;
        let end = if index == last {
            len
        } else {
            (nearest - phase).min(len)
        };
        if end > offset {
            plan.0.push(Stripe {
                rail,
                offset: offset as u32,
                len: (end - offset) as u32,
            });
            offset = end;
        }
    }
    plan
}
