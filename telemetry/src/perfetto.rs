//! Journals as a trace that Perfetto opens, in Chrome's JSON format.
//!
//! Each connection is a group of tracks. What was still in flight shows as a slice with no end.

use std::collections::HashMap;
use std::fmt;

use multirail_core::rdma::Journal;
use multirail_core::rdma::{ConnectionName, Record, Step};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::report::Report;
use crate::spans::{Edge, Kind, Span, label};

/// A trace that is being put together.
#[derive(Debug, Default)]
pub struct Trace {
    /// The events as JSON text, which takes a tenth of the memory of `Value`s.
    events: Vec<Box<RawValue>>,
    groups: usize,
}

/// A slice's id and name, which its end must repeat.
type Slice = (usize, String);

/// One line of JSON.
impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(r#"{"traceEvents":["#)?;
        for (index, event) in self.events.iter().enumerate() {
            write!(f, "{}{event}", if index == 0 { "" } else { "," })?;
        }
        f.write_str("]}")
    }
}

impl Trace {
    /// Adds the journals of the process with this id.
    pub fn add(&mut self, process: u32, report: &Report) {
        for device in &report.devices {
            let place = format!("process {process}, device {}", device.number);
            for journal in &device.journals {
                self.add_journal(&place, journal);
            }
        }
    }

    /// Whether no journal had anything.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    fn add_journal(&mut self, place: &str, journal: &Journal) {
        let (mut groups, mut open) = (HashMap::new(), HashMap::<Span, Slice>::new());
        let mut nanos = 0_u64;
        for record in &journal.records {
            // Many records have the same timestamp, so they are spread out to show their order.
            nanos = record.at.0.max(nanos.saturating_add(1));
            let group = *(groups.entry(record.connection))
                .or_insert_with(|| self.add_group(place, journal, record.connection));
            let mut add = |phase, (id, name): Slice| {
                self.events
                    .push(event(phase, (group, id), &name, nanos, record));
            };
            let mark = (0, label(record));
            match Edge::of(record) {
                // A journal seldom has the end of an advertisement.
                Edge::Start(span) if span.kind != Kind::Advertisement => {
                    let slice = (self.events.len(), mark.1);
                    self.events
                        .push(event("b", (group, slice.0), &slice.1, nanos, record));
                    open.insert(span, slice);
                }
                Edge::End(span) if let Some(slice) = open.remove(&span) => {
                    add("e", slice);
                    if record.step == Step::PieceFailed {
                        add("i", mark);
                    }
                }
                Edge::EndOfAll => {
                    let ended = open.extract_if(|span, _| span.connection == record.connection);
                    ended.for_each(|(_, slice)| add("e", slice));
                    add("i", mark);
                }
                _ => add("i", mark),
            }
        }
    }

    fn add_group(&mut self, place: &str, journal: &Journal, connection: ConnectionName) -> usize {
        let host = journal.hosts.iter().find(|(own, _)| *own == connection);
        let with = host.map_or(String::new(), |(_, host)| format!(" with {host}"));
        self.groups += 1;
        self.events.push(text(&json!({
            "ph": "M",
            "pid": self.groups,
            "name": "process_name",
            "args": { "name": format!("connection {connection}{with} ({place})") },
        })));
        self.groups
    }
}

fn event(
    phase: &str,
    (group, id): (usize, usize),
    name: &str,
    nanos: u64,
    record: &Record,
) -> Box<RawValue> {
    let mut event = json!({
        "ph": phase,
        "cat": "multirail",
        "name": name,
        "pid": group,
        "tid": group,
        "ts": nanos as f64 / 1000.0,
    });
    if phase != "i" {
        event["id2"] = json!({ "local": id });
    }
    if phase != "e" {
        event["args"] =
            json!({ "number": record.number, "bytes": record.bytes, "piece": record.piece });
    }
    text(&event)
}

fn text(event: &Value) -> Box<RawValue> {
    to_raw_value(event).expect("a `Value` is JSON")
}
