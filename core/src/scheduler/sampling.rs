//! How much to send over a rail that is being passed over, so that its recovery is seen.
//!
//! Messages complete in order, so a sample on a slow rail holds up all that follow it. Samples are
//! therefore paid for out of the time that the other rails have been busy.

use core::time::Duration;

use crate::time::Instant;

/// The share of that time that each kind of sample may take.
const BUDGET: f32 = 0.01;

/// What a rail that has just fallen behind may spend on whole messages. One late poll is enough
/// to make a good rail look slow, and only a whole message shows its speed.
const FIRST_BUDGET_NS: f32 = 20e6;

/// The length of a short sample. It is timed like any write of over 8 KiB.
pub(super) const SHORT_BYTES: u32 = 12 << 10;

/// A rail has kept up if it takes less than this many times as long as the best.
const KEEPING_UP: f32 = 2.0;

/// A rail's writes are late if they take this many times as long as the best rail's.
const LATE: f32 = 1.5;

/// A rail is slow if it takes this many times as long. It is reported once it has been measured
/// again, and has stayed slow for this long. One turn counts for only so much of
/// that, as traffic may have stood still.
const SLOW: f32 = 8.0;
const REPORT_AFTER: Duration = Duration::from_secs(1);
const TURN_MAX: Duration = Duration::from_millis(350);

/// What a rail's turn finds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    /// For how long the rails have been busy since this rail's last turn.
    pub(super) busy_ns: f32,
    /// How many times as slow as the best it is, and when that was measured.
    pub(super) slowdown: f32,
    pub(super) measured_at: Instant,
    pub(super) now: Instant,
    /// How many times as long as the best rail's its writes have taken since its last turn.
    pub(super) latency_ratio: f32,
    /// The same, against the best rail's long wait in that time, if it had one.
    pub(super) wait_ratio: f32,
    /// Whether it has more than a message's worth of bytes queued.
    pub(super) has_backlog: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sample {
    Whole,
    /// [`SHORT_BYTES`] of the message.
    Short,
}

/// One rail's budget for samples, and its record of slowness, since it last kept up.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sampler {
    whole_budget_ns: f32,
    short_budget_ns: f32,
    has_sampled: bool,
    /// These two are of its last turn.
    last_sample: Option<Sample>,
    slowdown: f32,
    /// The first and the last of the turns that have found it slow since it was not.
    slow_turns: Option<[Turn; 2]>,
    slow_for: Duration,
    /// Whether the best rail was held up too, for an eighth of what this one's last writes took or more.
    is_inconclusive: bool,
    is_reported: bool,
}

impl Sampler {
    pub(super) fn new() -> Self {
        Self {
            whole_budget_ns: FIRST_BUDGET_NS,
            slowdown: 1.0,
            ..Self::default()
        }
    }

    /// Returns whether the operator is now to be told that its rail is slow.
    pub(super) fn account(&mut self, turn: Turn) -> bool {
        if turn.slowdown < KEEPING_UP {
            *self = Self::new();
        }
        self.slowdown = turn.slowdown;
        self.whole_budget_ns += BUDGET * turn.busy_ns;
        self.short_budget_ns += BUDGET * turn.busy_ns;
        // A lone write pays a whole round trip, which a busy rail spreads over its queue. So a
        // rail that is merely passed over has a low rate too, but its writes are not late.
        let is_late = turn.latency_ratio >= LATE;
        let is_cleared =
            !is_late && (self.last_sample == Some(Sample::Whole) || self.slow_turns.is_none());
        self.last_sample = None;
        if turn.latency_ratio > 0.0 {
            self.is_inconclusive = turn.wait_ratio < SLOW;
        }
        if turn.slowdown < SLOW || (is_cleared && !turn.has_backlog) {
            (self.slow_turns, self.slow_for) = (None, Duration::ZERO);
            return false;
        }
        // With deep queues and bursts of completions, a rail that does its share can look slow too.
        if turn.has_backlog {
            return false;
        }
        if self.is_inconclusive {
            self.slow_turns
                .iter_mut()
                .for_each(|[_, last]| *last = turn);
            return false;
        }
        let [first, last] = self.slow_turns.get_or_insert([turn; 2]);
        self.slow_for += turn.now.since(last.now).min(TURN_MAX);
        *last = turn;
        turn.measured_at > first.measured_at
            && self.slow_for >= REPORT_AFTER
            && !core::mem::replace(&mut self.is_reported, true)
    }

    /// The sample that it can afford of a message of `len` bytes, each of which takes `extra_ns`
    /// longer on its rail. The first is free, so that one long delay is soon forgotten.
    pub(super) fn sample(&mut self, len: u32, extra_ns: f32, may_cut: bool) -> Option<Sample> {
        let (is_first, may_cut) = (!self.has_sampled, may_cut && self.slowdown >= SLOW);
        let whole_ns = len as f32 * extra_ns;
        let sample = if self.whole_budget_ns >= whole_ns || (is_first && !may_cut) {
            self.whole_budget_ns = (self.whole_budget_ns - whole_ns).clamp(0.0, FIRST_BUDGET_NS);
            Sample::Whole
        } else if may_cut && (is_first || self.short_budget_ns >= SHORT_BYTES as f32 * extra_ns) {
            Sample::Short
        } else {
            return None;
        };
        (self.short_budget_ns, self.has_sampled) = (0.0, true);
        self.last_sample = Some(sample);
        self.last_sample
    }
}
