//! One picture of `multirail top --json`. Scripts rely on its names: add, but never rename.

use std::time::SystemTime;

use multirail_telemetry::{DeviceReport, RailMetrics};
use serde_json::{Value, json};

use super::frame::problems_of;
use super::interval::{Change, Interval};

pub(super) fn describe(intervals: &[Interval]) -> Value {
    json!({
        "time": humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        "processes": Vec::from_iter(intervals.iter().map(process)),
    })
}

fn process(interval: &Interval) -> Value {
    let process = &interval.now;
    let devices = process.report.devices.iter();
    json!({
        "pid": process.id,
        "command": process.command,
        "report_age_seconds": process.age().as_secs_f64(),
        "problems": problems_of(process),
        "devices": Vec::from_iter(devices.map(|it| device(it, &interval.change_of(it)))),
    })
}

fn device(device: &DeviceReport, change: &Change<'_>) -> Value {
    let (metrics, counts) = (change.now, &change.now.counts);
    let seconds = |share| change.send_time(share).flatten().map(|it| it.as_secs_f64());
    let rails = metrics.rails.iter().zip(&device.nics).enumerate();
    json!({
        "device": device.number,
        "connections": metrics.connections,
        "stalled_connections": metrics.stalled,
        "peers": metrics.peers,
        "sent_bytes_per_second": change.rate_on_all(|rail| rail.counts.sent.bytes),
        "received_bytes_per_second": change.rate_on_all(|rail| rail.counts.received.bytes),
        "messages_per_second": change.message_rate(),
        "one_sided_per_second": change.rate(|it| it.counts.one_sided),
        "signals_per_second": change.rate(|it| it.counts.signals),
        "send_p50_seconds": seconds(0.5),
        "send_p99_seconds": seconds(0.99),
        "mr_cache_hits": counts.cache_hits,
        "mr_cache_misses": counts.cache_misses,
        "rails": Vec::from_iter(rails.map(|(index, (it, nic))| rail(index, it, nic, change))),
    })
}

fn rail(index: usize, rail: &RailMetrics, nic: &str, change: &Change<'_>) -> Value {
    json!({
        "rail": index,
        "nic": nic,
        "state": change.state_of(rail).0,
        "peers_down": rail.peers_down,
        "hosts_down": rail.hosts_down,
        "sent_bytes_per_second": change.rate_on(index, |it| it.counts.sent.bytes),
        "received_bytes_per_second": change.rate_on(index, |it| it.counts.received.bytes),
        "errors": rail.counts.errors,
        "retries": rail.counts.retries,
        "failovers": rail.counts.failovers,
    })
}
