//! The results, as a table that grows row by row or as JSON at the end.

use std::time::Duration;

use anyhow::{Result, ensure};
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::plugin::Identity;
use crate::terminal::{HEADING, escape, paint, print};
use crate::units::format_bytes;

const HEADINGS: [&str; 5] = ["size", "median µs", "p99 µs", "messages/s", "GB/s"];
const REVERSE_HEADING: &str = "GB/s back";
const FOOTNOTE: &str = "\
Latency is one way. Rate and bandwidth are of a one-way stream.
Every byte arrived intact; filling and checking were not timed.";

/// Scripts rely on the field names here and in [`Row`]: add, but never rename.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    identity: Identity,
    results: Vec<Row>,
    /// What the plugins said of each rail that died.
    rails_down: Vec<String>,
    #[serde(skip)]
    json: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Row {
    pub(super) size_bytes: usize,
    round_trips: u64,
    pub(super) latency_median_us: f64,
    latency_p99_us: f64,
    window: usize,
    streamed_messages: usize,
    pub(super) messages_per_second: f64,
    pub(super) bytes_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reverse_messages_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reverse_bytes_per_second: Option<f64>,
}

impl Row {
    pub(super) fn new(
        size_bytes: usize,
        round_trips_ns: &Histogram<u64>,
        window: usize,
        streamed_messages: usize,
        stream_time: Duration,
    ) -> Self {
        let one_way_us = |quantile| round_trips_ns.value_at_quantile(quantile) as f64 / 2e3;
        let messages_per_second = streamed_messages as f64 / stream_time.as_secs_f64();
        Self {
            size_bytes,
            round_trips: round_trips_ns.len(),
            latency_median_us: one_way_us(0.5),
            latency_p99_us: one_way_us(0.99),
            window,
            streamed_messages,
            messages_per_second,
            bytes_per_second: messages_per_second * size_bytes as f64,
            reverse_messages_per_second: None,
            reverse_bytes_per_second: None,
        }
    }

    /// Adds the stream from the follower to the leader.
    pub(super) fn set_reverse(&mut self, messages: usize, time: Duration) {
        let rate = messages as f64 / time.as_secs_f64();
        self.reverse_messages_per_second = Some(rate);
        self.reverse_bytes_per_second = Some(rate * self.size_bytes as f64);
    }

    fn cells(&self) -> [String; 5] {
        [
            format_bytes(self.size_bytes),
            format!("{:.2}", self.latency_median_us),
            format!("{:.2}", self.latency_p99_us),
            format!("{:.0}", self.messages_per_second),
            format!("{:.3}", self.bytes_per_second / 1e9),
        ]
    }
}

impl Report {
    pub(super) fn new(identity: Identity, json: bool) -> Self {
        Self {
            identity,
            results: Vec::new(),
            rails_down: Vec::new(),
            json,
        }
    }

    pub(super) fn add(&mut self, row: Row) -> Result<()> {
        if !self.json {
            let reverse = row.reverse_bytes_per_second;
            if self.results.is_empty() {
                let Identity {
                    plugin,
                    abi_version,
                    device,
                    device_name,
                } = &self.identity;
                print(format_args!(
                    "Plugin {plugin}, ABI v{abi_version}, device {device} ({device_name})\n"
                ))?;
                let last = reverse.map(|_| REVERSE_HEADING.into());
                print(paint(HEADING, align(HEADINGS.map(String::from), last)))?;
            }
            let last = reverse.map(|rate| format!("{:.3}", rate / 1e9));
            print(align(row.cells(), last))?;
        }
        self.results.push(row);
        Ok(())
    }

    pub(super) fn set_rails_down(&mut self, ours: &[String], theirs: &[String]) {
        let theirs = theirs.iter().map(|line| format!("peer: {}", escape(line)));
        self.rails_down = ours.iter().map(|line| escape(line)).chain(theirs).collect();
    }

    /// The rows of a report that another process printed as JSON.
    pub(super) fn read_rows(json: &str) -> Result<Vec<Row>> {
        let report: serde_json::Value = serde_json::from_str(json)?;
        Ok(Vec::deserialize(&report["results"])?)
    }

    /// Ends the report, and is an error if a rail died.
    pub(super) fn finish(self) -> Result<()> {
        if self.json {
            print(serde_json::to_string_pretty(&self)?)?;
        } else {
            print(format_args!("\n{FOOTNOTE}"))?;
        }
        ensure!(
            self.rails_down.is_empty(),
            "the run went on without a dead rail, which --each-rail will name: {}",
            self.rails_down.join("; ")
        );
        Ok(())
    }
}

fn align(cells: [String; 5], last: Option<String>) -> String {
    let cells = cells.into_iter().chain(last);
    Vec::from_iter(cells.map(|cell| format!("{cell:>12}"))).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_halves_round_trips_and_counts_decimal_gigabytes() {
        let mut round_trips_ns = Histogram::new(3).unwrap();
        round_trips_ns.record_n(1000, 98).unwrap();
        round_trips_ns.record_n(2000, 2).unwrap();
        let row = Row::new(1 << 20, &round_trips_ns, 8, 500, Duration::from_millis(250));
        assert_eq!(row.cells(), ["1 MiB", "0.50", "1.00", "2000", "2.097"]);
    }
}
