//! When each rail would finish a message.
//!
//! Every step works on all [`MAX_RAILS`] at once, so that it compiles to vector instructions.

use core::array::from_fn;

use super::estimator::RateEstimator;
use crate::base::RailSet;
use crate::rail::MAX_RAILS;

pub(super) type PerRail = [f32; MAX_RAILS];

/// A smaller stripe is not worth its write.
const STRIPE_BYTES_MIN: u32 = 16 << 10;

/// What one more write and its completions cost the two hosts.
pub(super) const WRITE_OVERHEAD_NS: f32 = 1000.0;

/// Added to a rail's time or share, this excludes that rail.
const OUT: f32 = 1e30;

/// By the set of rails that reach the peer, a bit for each: `OUT` for each of the others.
const EXCLUDED: [PerRail; 1 << MAX_RAILS] = {
    let mut table = [[OUT; MAX_RAILS]; 1 << MAX_RAILS];
    let mut cell = 0;
    while cell < MAX_RAILS << MAX_RAILS {
        let (rails, rail) = (cell / MAX_RAILS, cell % MAX_RAILS);
        if rails >> rail & 1 == 1 {
            table[rails][rail] = 0.0;
        }
        cell += 1;
    }
    table
};

#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub(super) struct FinishTimes {
    queued_bytes: PerRail,
    ns_per_byte: PerRail,
}

impl FinishTimes {
    /// For rails that all read as `estimator` does.
    pub(super) fn new(estimator: &RateEstimator) -> Self {
        Self {
            queued_bytes: [estimator.queued_bytes(); MAX_RAILS],
            ns_per_byte: [estimator.ns_per_byte(); MAX_RAILS],
        }
    }

    pub(super) fn update(&mut self, rail: usize, estimator: &RateEstimator) {
        self.queued_bytes[rail] = estimator.queued_bytes();
        self.ns_per_byte[rail] = estimator.ns_per_byte();
    }

    pub(super) fn best_ns_per_byte(&self, rails: RailSet) -> f32 {
        least(add(self.ns_per_byte, excluded(rails)))
    }

    /// The summed rate of `rails`.
    pub(super) fn bytes_per_ns(&self, rails: RailSet) -> f32 {
        sum(add(self.ns_per_byte, excluded(rails)).map(f32::recip))
    }

    pub(super) fn ns_per_byte(&self, rail: usize) -> f32 {
        self.ns_per_byte[rail]
    }

    fn finish_ns(&self, rails: RailSet, len: f32) -> PerRail {
        let bytes = self.queued_bytes.map(|queued| queued + len);
        let times = from_fn(|rail| bytes[rail] * self.ns_per_byte[rail]);
        add(times, excluded(rails))
    }

    /// The rail that would finish `len` bytes first, and when.
    pub(super) fn first_to_finish(&self, rails: RailSet, len: f32) -> (usize, f32) {
        least_and_its_rail(self.finish_ns(rails, len))
    }

    pub(super) fn shortest_wait_ns(&self, rails: RailSet) -> f32 {
        least(self.finish_ns(rails, 0.0))
    }

    /// Shares `len` bytes so that their rails finish together, if that beats `whole_finish_ns`.
    pub(super) fn share(
        &self,
        rails: RailSet,
        len: f32,
        stripes_max: usize,
        whole_finish_ns: f32,
    ) -> Option<PerRail> {
        let mut out = excluded(rails);
        for stripes in (2..rails.to_bits().count_ones() as usize + 1).rev() {
            let those_in = |values: PerRail| -> PerRail {
                from_fn(|rail| if out[rail] == 0.0 { values[rail] } else { 0.0 })
            };
            let rate = those_in(self.ns_per_byte.map(f32::recip));
            let queued = those_in(self.queued_bytes);
            let finish_ns = (len + sum(queued)) / sum(rate);
            let shares = from_fn(|rail| finish_ns * rate[rail] - queued[rail]);
            let (weakest, least_share) = least_and_its_rail(add(shares, out));
            let overhead_ns = (stripes as i32 - 1) as f32 * WRITE_OVERHEAD_NS;
            if stripes <= stripes_max
                && least_share >= STRIPE_BYTES_MIN as f32
                && finish_ns + overhead_ns < whole_finish_ns
            {
                return Some(shares);
            }
            out = from_fn(|rail| if rail == weakest { OUT } else { out[rail] });
        }
        None
    }
}

fn excluded(rails: RailSet) -> PerRail {
    EXCLUDED[usize::from(rails.to_bits()) % EXCLUDED.len()]
}

fn add(a: PerRail, b: PerRail) -> PerRail {
    from_fn(|rail| a[rail] + b[rail])
}

fn sum([a, b, c, d]: PerRail) -> f32 {
    (a + c) + (b + d)
}

fn least([a, b, c, d]: PerRail) -> f32 {
    // `f32::min` would pay for handling NaN.
    let lesser = |x: f32, y: f32| if x < y { x } else { y };
    lesser(lesser(a, c), lesser(b, d))
}

/// Each value carries its rail in its lowest bits, which costs it less than one part in a million.
fn least_and_its_rail(values: PerRail) -> (usize, f32) {
    const RAIL_BITS: u32 = MAX_RAILS as u32 - 1;
    let tagged = from_fn(|rail| f32::from_bits(values[rail].to_bits() & !RAIL_BITS | rail as u32));
    let least = least(tagged);
    ((least.to_bits() & RAIL_BITS) as usize, least)
}
