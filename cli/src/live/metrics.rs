//! `multirail metrics`. Its names and labels are promised to users.

use std::collections::BTreeMap;

use anyhow::Result;
use multirail_telemetry::{DeviceReport, Latencies, Metrics, RailMetrics};
use prometheus::TextEncoder;
use prometheus::proto::{
    Bucket, Counter, Gauge, Histogram, LabelPair, Metric, MetricFamily, MetricType,
};

use super::{Process, ProcessFilter};
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  multirail metrics        every process of this host
  multirail metrics 12345  only that one";

/// Print the figures of running processes as Prometheus text
///
/// For node_exporter's textfile collector, write it to a new file and rename that.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: ProcessFilter,
}

/// A name, its help, and how to read it. It is a counter if the name ends in `_total`.
type Row<T> = (&'static str, &'static str, fn(&T) -> u64);

#[rustfmt::skip]
const OF_A_DEVICE: &[Row<Metrics>] = &[
    ("connections", "Connection ends that are open.", |it| it.connections),
    ("stalled_connections", "Connections whose reported stall still lasts.", |it| it.stalled),
    ("peers", "Engines that the connections lead to.", |it| it.peers),
    ("sends_total", "Sends that are done.", |it| it.counts.sends),
    ("receives_total", "Receives that are done.", |it| it.counts.receives),
    ("one_sided_total", "Those of the sends that were one-sided.", |it| it.counts.one_sided),
    ("signals_total", "Peers' signals and notifications that were applied.", |it| it.counts.signals),
    ("connection_failures_total", "Connections that failed or were aborted.", |it| it.counts.failures),
    ("stalls_total", "Stalls that were reported.", |it| it.counts.stalls),
    ("dropped_messages_total", "Messages that were malformed, repeated or stale.", |it| it.counts.dropped),
    ("mr_cache_hits_total", "Registrations found in the cache.", |it| it.counts.cache_hits),
    ("mr_cache_misses_total", "Registrations made anew.", |it| it.counts.cache_misses),
];

#[rustfmt::skip]
const OF_A_RAIL: &[Row<RailMetrics>] = &[
    ("rail_up", "1 if the rail is in use for every peer.", |it| (it.peers_down == 0).into()),
    ("rail_peers_down", "Peers for which the rail is out of use.", |it| it.peers_down),
    ("rail_sent_bytes_total", "Data that was acknowledged.", |it| it.counts.sent.bytes),
    ("rail_sent_messages_total", "Messages and pieces that were acknowledged.", |it| it.counts.sent.messages),
    ("rail_received_bytes_total", "Data that arrived.", |it| it.counts.received.bytes),
    ("rail_received_messages_total", "Messages and pieces that arrived.", |it| it.counts.received.messages),
    ("rail_errors_total", "Operations that the rail failed.", |it| it.counts.errors),
    ("rail_retries_total", "Operations given up on the rail, to be done again.", |it| it.counts.retries),
    ("rail_failovers_total", "Times that the rail went out of use for a peer.", |it| it.counts.failovers),
];

/// Prints them once.
pub fn run(args: &Args) -> Result<()> {
    let (processes, mut page) = (args.filter.find_all()?, Page::default());
    processes
        .iter()
        .filter_map(Process::read_error)
        .for_each(terminal::note);
    page.number(
        "processes",
        "Processes that run multirail.",
        &[],
        processes.len() as f64,
    );
    for process in &processes {
        let labels = process_labels(process);
        let named = with(&labels, [label("command", &process.command)]);
        page.number("process_info", "Always 1.", &named, 1.0);
        let help = "How old the process's figures are. It grows while the process is stopped.";
        page.number(
            "report_age_seconds",
            help,
            &labels,
            process.age().as_secs_f64(),
        );
        for device in &process.report.devices {
            page.device(&labels, device);
        }
    }
    let families: Vec<_> = page.0.into_values().collect();
    terminal::print(TextEncoder::new().encode_to_string(&families)?.trim_end())
}

/// Prometheus keeps the label `job` for itself.
fn process_labels(process: &Process) -> Vec<LabelPair> {
    let identity = process.report.identity.as_ref();
    let rank = identity.and_then(|it| Some(label("rank", it.process.rank?)));
    let job = identity.and_then(|it| Some(label("job_id", it.job.as_ref()?)));
    with(&[label("pid", process.id)], rank.into_iter().chain(job))
}

fn label(name: &str, value: impl ToString) -> LabelPair {
    let mut pair = LabelPair::default();
    pair.set_name(name.into());
    pair.set_value(terminal::escape(&value.to_string()));
    pair
}

fn with(labels: &[LabelPair], more: impl IntoIterator<Item = LabelPair>) -> Vec<LabelPair> {
    labels.iter().cloned().chain(more).collect()
}

#[derive(Default)]
struct Page(BTreeMap<&'static str, MetricFamily>);

impl Page {
    fn device(&mut self, labels: &[LabelPair], device: &DeviceReport) {
        let (labels, metrics) = (
            with(labels, [label("device", device.number)]),
            &device.metrics,
        );
        self.rows(OF_A_DEVICE, &labels, metrics);
        let help = "From posting to done, for a sample of requests.";
        let counts = &metrics.counts;
        self.histogram(
            "send_latency_seconds",
            help,
            &labels,
            &counts.send_latencies,
        );
        self.histogram(
            "receive_latency_seconds",
            help,
            &labels,
            &counts.receive_latencies,
        );
        for (index, (rail, nic)) in metrics.rails.iter().zip(&device.nics).enumerate() {
            let labels = with(&labels, [label("rail", index), label("nic", nic)]);
            self.rows(OF_A_RAIL, &labels, rail);
            if let Some(Some(fault)) = device.faults.get(index) {
                let help = "1 while the rail is down, with whose NIC is at fault.";
                let labels = with(&labels, [label("whose", fault.name())]);
                self.number("rail_fault", help, &labels, 1.0);
            }
            for host in &rail.hosts_down {
                let help = "1 for each of the first 8 hosts to which the rail is out of use.";
                self.number(
                    "path_down",
                    help,
                    &with(&labels, [label("peer", host)]),
                    1.0,
                );
            }
        }
    }

    fn rows<T>(&mut self, rows: &[Row<T>], labels: &[LabelPair], source: &T) {
        for &(name, help, read) in rows {
            self.number(name, help, labels, read(source) as f64);
        }
    }

    fn number(&mut self, name: &'static str, help: &str, labels: &[LabelPair], value: f64) {
        let mut metric = Metric::from_label(labels.to_vec());
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            self.add(name, help, MetricType::COUNTER, metric);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            self.add(name, help, MetricType::GAUGE, metric);
        }
    }

    fn histogram(&mut self, name: &'static str, help: &str, labels: &[LabelPair], of: &Latencies) {
        let (mut buckets, mut so_far) = (Vec::new(), 0_u64);
        for (limit, count) in of.buckets() {
            so_far = so_far.saturating_add(count);
            buckets.extend(limit.map(|limit| {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(limit.as_secs_f64());
                bucket.set_cumulative_count(so_far);
                bucket
            }));
        }
        let (mut histogram, mut metric) =
            (Histogram::default(), Metric::from_label(labels.to_vec()));
        histogram.set_bucket(buckets);
        histogram.set_sample_count(so_far);
        histogram.set_sample_sum(of.sum().as_secs_f64());
        metric.set_histogram(histogram);
        self.add(name, help, MetricType::HISTOGRAM, metric);
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, metric: Metric) {
        let family = self.0.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("multirail_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family
        });
        family.mut_metric().push(metric);
    }
}
