//! A rank's metrics, as `multirail metrics` reads them.

use multirail_telemetry::{Metrics, read_reports};

use crate::rank::Rank;
use crate::traffic::until;

/// Lets other ranks find this rank's metrics.
pub(crate) fn offer(rank: &Rank) {
    rank.tell_process_id(&format!("process-{}", rank.number));
}

/// The metrics of another rank's one device, once they count `requests` as done. They lag by a
/// second.
pub(crate) fn after(rank: &Rank, other: usize, requests: u64) -> Metrics {
    once(rank, other, |it| {
        it.counts.sends + it.counts.receives == requests
    })
}

/// The metrics of another rank's one device, once `wanted` accepts them.
pub(crate) fn once(rank: &Rank, other: usize, wanted: impl Fn(&Metrics) -> bool) -> Metrics {
    let process = rank.hear_process_id(&format!("process-{other}"));
    let mut metrics = Metrics::default();
    until(|| {
        let sighting = read_reports(|it| it == process).unwrap().pop();
        if let Some(device) = sighting.and_then(|it| it.report.ok()?.devices.pop()) {
            metrics = device.metrics;
        }
        wanted(&metrics)
    });
    metrics
}
