//! The results, as a table that grows row by row or as JSON at the end.

use std::time::Duration;

use anyhow::Result;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

use crate::plugin::Identity;
use crate::terminal::{HEADING, paint, print};
use crate::units::format_bytes;

const HEADINGS: [&str; 5] = ["size", "median µs", "p99 µs", "messages/s", "GB/s"];
const FOOTNOTE: &str = "\
Latency is one way. Rate and bandwidth are of a one-way stream.
Every byte arrived intact; filling and checking were not timed.";

/// Scripts rely on the field names here and in [`Row`]: add, but never rename.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    identity: Identity,
    results: Vec<Row>,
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
        }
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
            json,
        }
    }

    pub(super) fn add(&mut self, row: Row) -> Result<()> {
        if !self.json {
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
                print(paint(HEADING, align(HEADINGS.map(String::from))))?;
            }
            print(align(row.cells()))?;
        }
        self.results.push(row);
        Ok(())
    }

    /// The rows of a report that another process printed as JSON.
    pub(super) fn read_rows(json: &str) -> Result<Vec<Row>> {
        let report: serde_json::Value = serde_json::from_str(json)?;
        Ok(Vec::deserialize(&report["results"])?)
    }

    pub(super) fn finish(self) -> Result<()> {
        if self.json {
            print(serde_json::to_string_pretty(&self)?)
        } else {
            print(format_args!("\n{FOOTNOTE}"))
        }
    }
}

fn align(cells: [String; 5]) -> String {
    cells.map(|cell| format!("{cell:>12}")).join(" ")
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
