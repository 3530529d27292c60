//! One rail's queue length and speed.

use crate::base::rarely;
use crate::rail::MAX_RAILS;
use crate::time::Instant;

/// Until a rail is measured it counts as 100 Gb/s.
const ASSUMED_NS_PER_BYTE: f32 = 0.08;

/// How much busy time that assumption is worth against measurements.
const ASSUMED_BUSY_NS: f32 = 10_000.0;

/// Roughly how much of its latest busy time a rail is judged by.
const MEMORY_NS: f32 = 2_000_000.0;

/// Measures bytes over the time in which any were queued, so an idle rail does not look slow.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RateEstimator {
    queued_bytes: u64,
    /// The most that were queued since the rail's last turn.
    peak_bytes: u64,
    /// By rail, this one's longest wait for a completion since that rail's last turn, among those that
    /// outlasted [`MEMORY_NS`]. The burst of completions that ends one, as when the peer gets a CPU
    /// again, inflates the rate.
    long_waits_ns: [f32; MAX_RAILS],
    /// Busy time up to here is in `busy_ns`.
    counted_until: Instant,
    busy_ns: f32,
    carried_bytes: f32,
    ns_per_byte: f32,
}

impl RateEstimator {
    pub(super) fn new() -> Self {
        Self {
            busy_ns: ASSUMED_BUSY_NS,
            carried_bytes: ASSUMED_BUSY_NS / ASSUMED_NS_PER_BYTE,
            ns_per_byte: ASSUMED_NS_PER_BYTE,
            ..Self::default()
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queued_bytes == 0
    }

    pub(super) fn queued_bytes(&self) -> f32 {
        self.queued_bytes as i64 as f32
    }

    pub(super) fn ns_per_byte(&self) -> f32 {
        self.ns_per_byte
    }

    pub(super) fn started(&mut self, len: u32, now: impl FnOnce() -> Instant) {
        if self.is_idle() {
            self.counted_until = now();
        }
        self.queued_bytes += u64::from(len);
        self.peak_bytes = self.peak_bytes.max(self.queued_bytes);
    }

    pub(super) fn finished(&mut self, len: u32, now: Instant) {
        self.dequeue(len);
        if self.busy_ns > MEMORY_NS {
            let kept = MEMORY_NS / 2.0 / self.busy_ns;
            self.busy_ns *= kept;
            self.carried_bytes *= kept;
        }
        // At least 1, so that a coarse clock cannot drive the estimate to zero.
        let wait_ns = now.0.saturating_sub(self.counted_until.0).max(1) as i64 as f32;
        if wait_ns > MEMORY_NS {
            self.long_waits_ns = rarely(self.long_waits_ns).map(|it| it.max(wait_ns));
        }
        self.busy_ns += wait_ns;
        self.carried_bytes += len.max(1) as f32;
        self.counted_until = now;
        self.ns_per_byte = self.busy_ns / self.carried_bytes;
    }

    /// How long a write took when the queue was longest, by Little's law.
    pub(super) fn peak_latency_ns(&self) -> f32 {
        self.peak_bytes as f32 * self.ns_per_byte
    }

    /// Its long wait since the last turn of `rail`, or 0.
    pub(super) fn take_long_wait_ns(&mut self, rail: usize) -> f32 {
        core::mem::take(&mut self.long_waits_ns[rail])
    }

    pub(super) fn reset_peak(&mut self) {
        self.peak_bytes = self.queued_bytes;
    }

    /// When a write last ended, or began on the idle rail.
    pub(super) fn last_read_clock(&self) -> Instant {
        self.counted_until
    }

    /// Discounts the old measurements, so that the next write decides the estimate.
    pub(super) fn forget(&mut self) {
        let kept = (ASSUMED_BUSY_NS / self.busy_ns).min(1.0);
        self.busy_ns *= kept;
        self.carried_bytes *= kept;
    }

    pub(super) fn dequeue(&mut self, len: u32) {
        self.queued_bytes = self.queued_bytes.saturating_sub(len.into());
    }
}
