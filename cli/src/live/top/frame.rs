//! One picture of `multirail top`.

use std::time::Duration;

use multirail_telemetry::{DeviceReport, RailMetrics};

use super::interval::{Change, Interval};
use crate::live::{Process, STALE_AFTER};
use crate::terminal::{BAD, HEADING, escape, paint};
use crate::units::counted;

const UNKNOWN: &str = "-";

fn format_rate(rate: Option<f64>, unit: &str) -> String {
    rate.map_or(UNKNOWN.into(), |rate| format_si(rate) + unit)
}

fn format_time(limit: Option<Option<Duration>>) -> String {
    match limit {
        Some(Some(limit)) => format!("{limit:.0?}"),
        Some(None) => "long".into(),
        None => UNKNOWN.into(),
    }
}

pub(super) fn draw(intervals: &[Interval]) -> Vec<String> {
    if intervals.is_empty() {
        return vec!["No process of yours is running multirail. Root sees everyone's.".into()];
    }
    let mut problems = Vec::new();
    let mut devices = vec![paint(HEADING, device_line(DEVICE_HEADS.map(String::from)))];
    let heads = RAIL_HEADS.map(String::from);
    let mut rails = vec![paint(HEADING, rail_line(heads, "STATE".into()))];
    let mut one_sided = vec![paint(
        HEADING,
        one_sided_line(ONE_SIDED_HEADS.map(String::from)),
    )];
    for interval in intervals {
        let process = &interval.now;
        problems.extend(problems_of(process).iter().map(|line| paint(BAD, line)));
        if process.report.devices.is_empty() {
            let mut cells = DEVICE_HEADS.map(|_| UNKNOWN.to_owned());
            (cells[0], cells[1]) = (process.id.to_string(), escape(&process.command));
            devices.push(device_line(cells));
        }
        for device in &process.report.devices {
            let change = interval.change_of(device);
            devices.push(describe_device(process, device.number, &change));
            one_sided.extend(describe_one_sided(process.id, device.number, &change));
            rails.extend(describe_rails(process.id, device, &change));
        }
    }
    let mut sections = vec![problems, devices];
    sections.extend([one_sided, rails].into_iter().filter(|it| it.len() > 1));
    sections.retain(|lines| !lines.is_empty());
    sections.join(&String::new())
}

pub(super) fn problems_of(process: &Process) -> Vec<String> {
    let (id, mut lines) = (process.id, Vec::from_iter(process.read_error()));
    if process.age() >= STALE_AFTER {
        let seconds = process.age().as_secs();
        lines.push(format!(
            "process {id} is stopped or stuck: its figures are {seconds} s old"
        ));
    }
    for device in &process.report.devices {
        let (metrics, place) = (
            &device.metrics,
            format!("process {id}, device {}", device.number),
        );
        if metrics.stalled > 0 {
            let stalled = counted(metrics.stalled as usize, "stalled connection");
            lines.push(format!("{place}: {stalled}. Its log says why"));
        }
        for (index, rail) in metrics
            .rails
            .iter()
            .enumerate()
            .filter(|(_, it)| it.peers_down > 0)
        {
            let (down, peers, hosts) = (rail.peers_down, metrics.peers, rail.hosts_down.join(", "));
            lines.push(format!(
                "{place}: rail {index} is down to {down} of {peers} peers, on {hosts}"
            ));
        }
    }
    lines
}

const DEVICE_HEADS: [&str; 10] = [
    "PID", "COMMAND", "DEV", "CONNS", "SENT/s", "RECV/s", "MSG/s", "P50", "P99", "MR HIT",
];

fn device_line(
    [
        id,
        command,
        device,
        ends,
        sent,
        received,
        messages,
        p50,
        p99,
        hits,
    ]: [String; 10],
) -> String {
    format!(
        "{id:>7} {command:<15.15} {device:>3} {ends:>5} {sent:>7} {received:>7} {messages:>6} {p50:>6} {p99:>6} {hits:>6}"
    )
}

fn describe_device(process: &Process, number: usize, change: &Change<'_>) -> String {
    let counts = &change.now.counts;
    let (hits, misses) = (counts.cache_hits as f64, counts.cache_misses as f64);
    device_line([
        process.id.to_string(),
        escape(&process.command),
        number.to_string(),
        change.now.connections.to_string(),
        format_rate(change.rate_on_all(|rail| rail.counts.sent.bytes), "B"),
        format_rate(change.rate_on_all(|rail| rail.counts.received.bytes), "B"),
        format_rate(change.message_rate(), ""),
        format_time(change.send_time(0.5)),
        format_time(change.send_time(0.99)),
        match hits + misses {
            0.0 => UNKNOWN.into(),
            all => format!("{:.0}%", 100.0 * hits / all),
        },
    ])
}

const ONE_SIDED_HEADS: [&str; 4] = ["PID", "DEV", "ONE-SIDED/s", "SIGNALS/s"];

fn one_sided_line([id, device, transfers, signals]: [String; 4]) -> String {
    format!("{id:>7} {device:>3} {transfers:>11} {signals:>9}")
}

/// Most jobs have no one-sided traffic, and get no line.
fn describe_one_sided(id: u32, number: usize, change: &Change<'_>) -> Option<String> {
    let counts = &change.now.counts;
    (counts.one_sided > 0 || counts.signals > 0).then(|| {
        one_sided_line([
            id.to_string(),
            number.to_string(),
            format_rate(change.rate(|it| it.counts.one_sided), ""),
            format_rate(change.rate(|it| it.counts.signals), ""),
        ])
    })
}

const RAIL_HEADS: [&str; 9] = [
    "PID",
    "DEV",
    "RAIL",
    "NIC",
    "SENT/s",
    "RECV/s",
    "ERRORS",
    "RETRIES",
    "FAILOVERS",
];

fn rail_line(
    [
        id,
        device,
        rail,
        nic,
        sent,
        received,
        errors,
        retries,
        failovers,
    ]: [String; 9],
    state: String,
) -> String {
    format!(
        "{id:>7} {device:>3} {rail:>4} {nic:<14.14} {sent:>7} {received:>7} {errors:>6} {retries:>7} {failovers:>9} {state}"
    )
}

fn describe_rails(id: u32, device: &DeviceReport, change: &Change<'_>) -> Vec<String> {
    let describe = |(index, (rail, nic)): (usize, (&RailMetrics, &String))| {
        let cells = [
            id.to_string(),
            device.number.to_string(),
            index.to_string(),
            escape(nic),
            format_rate(change.rate_on(index, |rail| rail.counts.sent.bytes), "B"),
            format_rate(
                change.rate_on(index, |rail| rail.counts.received.bytes),
                "B",
            ),
            format_si(rail.counts.errors as f64),
            format_si(rail.counts.retries as f64),
            format_si(rail.counts.failovers as f64),
        ];
        let (state, style) = change.state_of(rail);
        rail_line(cells, paint(style, state))
    };
    (change.now.rails.iter().zip(&device.nics))
        .enumerate()
        .map(describe)
        .collect()
}

/// Three digits and a prefix, such as `12.5G`.
fn format_si(number: f64) -> String {
    let mut scales = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter();
    match scales.find(|(scale, _)| number >= 0.9995 * scale) {
        Some((scale, prefix)) => {
            let scaled = number / scale;
            let decimals = usize::from(scaled < 9.995) + usize::from(scaled < 99.95);
            format!("{scaled:.decimals$}{prefix}")
        }
        None => format!("{number:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use serde_json::json;

    use super::*;

    fn process(age: u64, sends: u64, latencies: [u64; 26]) -> Process {
        let rail = json!({"counts": {"sent": {"messages": sends, "bytes": 1000 * sends}}});
        let latencies = json!({"counts": latencies, "sum_ns": 0});
        let counts = json!({"sends": sends, "send_latencies": latencies, "cache_hits": 3, "cache_misses": 1});
        let metrics = json!({"connections": 2, "counts": counts, "rails": [rail, rail]});
        let report = json!({"devices": [{"number": 1, "nics": ["a", "b"], "metrics": metrics}]});
        Process {
            id: 7,
            command: "python".into(),
            confirmed_at: SystemTime::now() - Duration::from_secs(age),
            report: serde_json::from_value(report).unwrap(),
            unreadable: None,
        }
    }

    fn words(before: Process, now: Process, line: usize) -> String {
        let before = Some(before);
        let lines = draw(&[Interval { before, now }]);
        Vec::from_iter(console::strip_ansi_codes(&lines[line]).split_whitespace()).join(" ")
    }

    #[test]
    fn rates_and_times_are_those_of_the_interval_alone() {
        let (mut earlier, mut later) = ([0; 26], [0; 26]);
        (earlier[20], later[20], later[3], later[10]) = (1000, 1000, 98, 2);
        let line = |line| {
            words(
                process(2000, 500, earlier),
                process(0, 5_000_500, later),
                line,
            )
        };
        assert_eq!(line(1), "7 python 1 2 5.00MB 0B 2.50k 8µs 1ms 75%");
        assert_eq!(line(5), "7 1 1 b 2.50MB 0B 0 0 0 up");
    }

    #[test]
    fn a_script_gets_those_rates_as_numbers() {
        let mut later = [0; 26];
        later[3] = 100;
        let (before, now) = (
            Some(process(2000, 500, [0; 26])),
            process(0, 5_000_500, later),
        );
        let picture = super::super::json::describe(&[Interval { before, now }]);
        let device = &picture["processes"][0]["devices"][0];
        let figures = [
            &device["sent_bytes_per_second"],
            &device["rails"][1]["sent_bytes_per_second"],
            &device["messages_per_second"],
            &device["send_p50_seconds"],
        ];
        for (figure, expected) in figures.into_iter().zip([5e6, 2.5e6, 2500.0, 8e-6]) {
            assert!(
                (figure.as_f64().unwrap() / expected - 1.0).abs() < 0.03,
                "{device}"
            );
        }
    }

    #[test]
    fn a_device_with_one_sided_traffic_gets_a_line_for_it() {
        let mut now = process(0, 0, [0; 26]);
        let counts = &mut now.report.devices[0].metrics.counts;
        (counts.one_sided, counts.signals) = (4_000_000, 60_000);
        assert_eq!(words(process(2000, 0, [0; 26]), now, 4), "7 1 2.00k 30");
    }

    #[test]
    fn a_stopped_process_is_called_so_and_shows_no_rates() {
        let line = |line| words(process(11, 0, [0; 26]), process(10, 500, [1; 26]), line);
        assert!(line(0).starts_with("process 7 is stopped or stuck"));
        assert_eq!(line(3), "7 python 1 2 - - - - - 75%");
    }

    #[test]
    fn numbers_keep_to_three_digits() {
        let written = [0.0, 999.0, 999.6, 12_345.0, 99_960.0, 4.5e9].map(format_si);
        assert_eq!(written, ["0", "999", "1.00k", "12.3k", "100k", "4.50G"]);
    }
}
