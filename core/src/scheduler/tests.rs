use std::collections::VecDeque;
use std::vec::Vec;

use proptest::prelude::*;

use super::*;

const MESSAGE: u32 = 512 << 10;

fn transfer(len: u32) -> Transfer {
    Transfer {
        len,
        destination: 0,
        rails: 4,
        stripes_max: 4,
    }
}

/// A window of 8 messages over rails with 10 us from last byte to completion, in virtual time.
struct Stream {
    scheduler: Scheduler,
    now: u64,
    free_at: [u64; 4],
    writes: Vec<(u64, Stripe)>,
    window: VecDeque<u64>,
}

impl Stream {
    fn new() -> Self {
        Self {
            scheduler: Scheduler::new(128 << 10),
            now: 0,
            free_at: [0; 4],
            writes: Vec::new(),
            window: VecDeque::new(),
        }
    }

    /// Returns the share of the summed bandwidth reached, and the writes made per message.
    fn run(&mut self, gbps: [u64; 4], messages: u64) -> (f64, f64) {
        let (start, mut writes) = (self.now, 0);
        for _ in 0..messages {
            if self.window.len() == 8 {
                self.now = self.now.max(self.window.pop_front().unwrap());
            }
            self.writes.sort_by_key(|&(at, _)| at);
            let ended = self.writes.partition_point(|&(at, _)| at <= self.now);
            for (at, stripe) in self.writes.drain(..ended) {
                self.scheduler
                    .finished(stripe.rail, stripe.len, Instant(at));
            }
            let mut done_at = 0;
            for &stripe in self.scheduler.plan(transfer(MESSAGE)).iter() {
                self.scheduler
                    .started(stripe.rail, stripe.len, || Instant(self.now));
                let free_at = &mut self.free_at[stripe.rail];
                *free_at = self.now.max(*free_at) + u64::from(stripe.len) * 8 / gbps[stripe.rail];
                self.writes.push((*free_at + 10_000, stripe));
                done_at = done_at.max(*free_at + 10_000);
                writes += 1;
            }
            self.window.push_back(done_at);
        }
        let capacity_bits = (self.now - start) * gbps.iter().sum::<u64>();
        let sent_bits = messages * u64::from(MESSAGE) * 8;
        (
            sent_bits as f64 / capacity_bits as f64,
            f64::from(writes) / messages as f64,
        )
    }
}

#[test]
fn a_message_below_the_threshold_is_never_striped() {
    let mut scheduler = Scheduler::new(128 << 10);
    assert_eq!(scheduler.plan(transfer((128 << 10) - 1)).len(), 1);
    assert_eq!(scheduler.plan(transfer(128 << 10)).len(), 4);
}

#[test]
fn a_busy_rail_is_passed_over() {
    let mut scheduler = Scheduler::new(128 << 10);
    scheduler.started(2, 8 << 20, || Instant(0));
    let plan = scheduler.plan(transfer(1 << 20));
    assert_eq!(plan.len(), 3);
    assert!(plan.iter().all(|stripe| stripe.rail != 2));
}

#[test]
fn a_deep_window_fills_equal_rails_with_few_writes() {
    let mut stream = Stream::new();
    stream.run([100; 4], 1000);
    let (share, writes) = stream.run([100; 4], 10_000);
    assert!(share > 0.98, "{share}");
    assert!(writes < 1.5, "{writes}");
}

#[test]
fn a_slow_rail_carries_its_share_and_no_more() {
    let mut stream = Stream::new();
    stream.run([100, 25, 100, 100], 1000);
    let (share, _) = stream.run([100, 25, 100, 100], 10_000);
    // The fast rails alone would give 92%.
    assert!(share > 0.94, "{share}");
}

#[test]
fn a_very_slow_rail_costs_little_and_is_reported_once() {
    for ratio in [4, 10, 20, 40, 100, 400] {
        let (mut stream, gbps) = (Stream::new(), [400, 400 / ratio, 400, 400]);
        stream.run(gbps, 300);
        let (share, _) = stream.run(gbps, 600_000);
        let of_the_good_rails = share * gbps.iter().sum::<u64>() as f64 / 1200.0;
        assert!(of_the_good_rails > 0.95, "{ratio}: {of_the_good_rails}");
        let slow = stream.scheduler.take_slow_rails().to_bits();
        assert_eq!(slow, u8::from(ratio > 4) << 1, "{ratio}");
        stream.run(gbps, 600_000);
        assert_eq!(stream.scheduler.take_slow_rails().to_bits(), 0);
    }
}

#[test]
fn one_long_delay_is_soon_forgotten_and_never_reported() {
    for delay_ns in [1_000_000, 10_000_000_000] {
        let mut stream = Stream::new();
        (stream.scheduler).started(2, MESSAGE, || Instant(0));
        (stream.scheduler).finished(2, MESSAGE, Instant(delay_ns));
        stream.now = delay_ns;
        stream.run([100; 4], 1000);
        let (share, _) = stream.run([100; 4], 200_000);
        assert!(share > 0.98, "{share}");
        assert_eq!(stream.scheduler.take_slow_rails().to_bits(), 0);
    }
}

/// A lone sample takes a whole round trip, which the busy rail spreads over its deep queue. A stall is
/// a time in which the peer gets no CPU.
#[test]
fn a_rail_that_is_only_passed_over_is_not_reported() {
    for share_stalled in [0.0, 0.05, 0.2, 0.5, 1.0] {
        for seed in 0..8 {
            let slow = slow_rails_with_stalls(share_stalled, seed);
            assert_eq!(slow, 0, "{share_stalled} of the bursts, seed {seed}");
        }
    }
}

fn slow_rails_with_stalls(share_stalled: f32, seed: u64) -> u8 {
    const LEN: u32 = 20_000;
    const ROUND_TRIP_NS: u64 = 500_000;
    const STALL_NS: u64 = 30_000_000;
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut scheduler, mut now) = (Scheduler::new(128 << 10), 0);
    // The others were late once, so rail 0 takes over.
    for rail in 1..4 {
        scheduler.started(rail, LEN, || Instant(0));
        scheduler.finished(rail, LEN, Instant(100 * ROUND_TRIP_NS));
    }
    now += 100 * ROUND_TRIP_NS;
    for _ in 0..3000 {
        let burst = [(); 32].map(|()| {
            let rail = scheduler.plan(transfer(LEN))[0].rail;
            scheduler.started(rail, LEN, || Instant(now));
            rail
        });
        now += match random.f32() < share_stalled {
            true => STALL_NS,
            false => ROUND_TRIP_NS,
        };
        for rail in burst {
            scheduler.finished(rail, LEN, Instant(now));
        }
    }
    scheduler.take_slow_rails().to_bits()
}

#[test]
fn a_rail_that_recovers_is_used_again() {
    let mut stream = Stream::new();
    stream.run([100, 1, 100, 100], 5000);
    stream.run([100; 4], 50_000);
    let (share, _) = stream.run([100; 4], 5000);
    assert!(share > 0.98, "{share}");
}

proptest! {
    #[test]
    fn a_plan_covers_its_message_and_cuts_only_between_blocks(
        len in prop_oneof![1..1u32 << 22, 1..=u32::MAX],
        destination: u32,
        rails in 1..=MAX_RAILS,
        stripes_max in 1..=MAX_RAILS,
        history in prop::collection::vec((0..MAX_RAILS, 1..1u32 << 22, 0..1u64 << 20), 0..12),
    ) {
        let mut scheduler = Scheduler::new(0);
        for (rail, len, took_ns) in history {
            scheduler.started(rail, len, || Instant(0));
            if took_ns % 2 == 0 {
                scheduler.finished(rail, len, Instant(took_ns));
            }
        }
        let plan = scheduler.plan(Transfer { len, destination, rails, stripes_max });
        prop_assert!(plan.len() <= stripes_max);
        let (mut covered, mut used) = (0, [false; MAX_RAILS]);
        for stripe in plan.iter() {
            prop_assert!(stripe.len > 0 && stripe.offset == covered);
            prop_assert!(covered == 0 || destination.wrapping_add(covered) % CUT_ALIGNMENT == 0);
            prop_assert!(stripe.rail < rails && !core::mem::replace(&mut used[stripe.rail], true));
            covered += stripe.len;
        }
        prop_assert_eq!(covered, len);
    }
}
