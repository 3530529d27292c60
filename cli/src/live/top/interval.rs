//! What changed in a process between two of its reports.

use std::time::Duration;

use anstyle::Style;
use multirail_telemetry::{DeviceReport, Latencies, Metrics, RailMetrics};

use crate::live::{Process, STALE_AFTER};
use crate::terminal::{BAD, DOUBTFUL, GOOD};

/// One process at two moments.
pub(super) struct Interval {
    pub(super) before: Option<Process>,
    pub(super) now: Process,
}

/// One device at the same two moments.
pub(super) struct Change<'a> {
    /// The earlier metrics, and the seconds between them and `now`.
    before: Option<(Metrics, f64)>,
    pub(super) now: &'a Metrics,
}

impl Interval {
    pub(super) fn change_of<'a>(&self, device: &'a DeviceReport) -> Change<'a> {
        let is_live = self.now.age() < STALE_AFTER;
        let before = self.before.as_ref().filter(|_| is_live).and_then(|before| {
            let time = self.now.confirmed_at.duration_since(before.confirmed_at);
            let same = before
                .report
                .devices
                .iter()
                .find(|it| it.number == device.number);
            let metrics = same.map(|it| it.metrics.clone()).unwrap_or_default();
            Some((metrics, time.ok()?.as_secs_f64()))
        });
        Change {
            before,
            now: &device.metrics,
        }
    }
}

impl Change<'_> {
    /// How fast `count` has grown, per second.
    pub(super) fn rate(&self, count: impl Fn(&Metrics) -> u64) -> Option<f64> {
        let (before, seconds) = self.before.as_ref()?;
        Some(count(self.now).saturating_sub(count(before)) as f64 / seconds)
    }

    pub(super) fn rate_on(&self, rail: usize, bytes: fn(&RailMetrics) -> u64) -> Option<f64> {
        self.rate(|metrics| metrics.rails.get(rail).map_or(0, bytes))
    }

    pub(super) fn rate_on_all(&self, bytes: fn(&RailMetrics) -> u64) -> Option<f64> {
        self.rate(|metrics| metrics.rails.iter().map(bytes).fold(0, u64::saturating_add))
    }

    pub(super) fn message_rate(&self) -> Option<f64> {
        self.rate(|it| it.counts.sends.saturating_add(it.counts.receives))
    }

    /// The time within which that share of the sampled sends was done. The last bucket has none.
    pub(super) fn send_time(&self, share: f64) -> Option<Option<Duration>> {
        let (before, _) = self.before.as_ref()?;
        quantile(
            &before.counts.send_latencies,
            &self.now.counts.send_latencies,
            share,
        )
    }

    pub(super) fn state_of(&self, rail: &RailMetrics) -> (&'static str, Style) {
        match rail.peers_down {
            0 => ("up", GOOD),
            down if down < self.now.peers => ("partly", DOUBTFUL),
            _ => ("down", BAD),
        }
    }
}

/// The limit of the bucket that holds that share of the samples since `before`, if there are any.
fn quantile(before: &Latencies, now: &Latencies, share: f64) -> Option<Option<Duration>> {
    let fresh = || {
        let pairs = now.buckets().zip(before.buckets());
        pairs.map(|((limit, now), (_, before))| (limit, now.saturating_sub(before) as f64))
    };
    let mut wanted = share * fresh().map(|(_, count)| count).sum::<f64>();
    let mut filled = fresh().filter(|&(_, count)| count > 0.0);
    let found = filled.find(|(_, count)| {
        wanted -= count;
        wanted <= 0.0
    });
    found.map(|(limit, _)| limit)
}
