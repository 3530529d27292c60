//! Reads a report that any user, or any release, may have written.
//!
//! Two bytes of JSON can stand for hundreds in memory. So each list is bounded, or lies in a text
//! whose length is checked first.

use std::io;

use arrayvec::{ArrayString, ArrayVec};
use multirail_core::rdma::ConnectionName;
use multirail_core::rdma::{Journal, Metrics};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::fault::Fault;
use crate::quota::Quota;
use crate::report::Report;

// Each limit leaves room above what this release writes.
const DEVICES_MAX: usize = 256;
const ENGINES_MAX: usize = 1024;
const RAILS_MAX: usize = 8;
const NIC_BYTES_MAX: usize = 128;
const METRICS_BYTES_MAX: usize = 32 << 10;
const JOURNAL_BYTES_MAX: usize = 1 << 20;
const IDENTITY_BYTES_MAX: usize = 1024;
const HOSTS_MAX: usize = 512;

/// A longer journal keeps only its latest records.
const RECORDS_MAX: usize = 512;

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawReport<'a> {
    #[serde(borrow)]
    identity: Option<&'a RawValue>,
    lines: ArrayVec<String, { Report::LINES_MAX }>,
    #[serde(borrow)]
    devices: ArrayVec<&'a RawValue, DEVICES_MAX>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawDevice<'a> {
    number: usize,
    nics: ArrayVec<ArrayString<NIC_BYTES_MAX>, RAILS_MAX>,
    #[serde(borrow)]
    metrics: Option<&'a RawValue>,
    faults: ArrayVec<Option<Fault>, RAILS_MAX>,
    #[serde(borrow)]
    journals: ArrayVec<&'a RawValue, ENGINES_MAX>,
}

#[derive(Deserialize)]
struct RawJournal<'a> {
    #[serde(borrow)]
    records: Vec<&'a RawValue>,
    hosts: ArrayVec<(ConnectionName, String), HOSTS_MAX>,
}

/// Adds the report in `json` to `sum`. After an error, `sum` may have a part of it.
pub(crate) fn add_to(sum: &mut Report, json: &[u8], quota: &mut Quota) -> io::Result<()> {
    // The parser's own message may quote any amount of the text.
    let garbled = || io::Error::other("its report is garbled, or has too much of something");
    let report: RawReport<'_> = serde_json::from_slice(json).map_err(|_| garbled())?;
    if let Some(raw) = report.identity {
        sum.identity = Some(within(raw, IDENTITY_BYTES_MAX).ok_or_else(garbled)?);
    }
    sum.lines.extend(report.lines);
    for device in report.devices {
        quota.take_part()?;
        let raw: RawDevice<'_> = within(device, usize::MAX).ok_or_else(garbled)?;
        let nics = Vec::from_iter(raw.nics.iter().map(ToString::to_string));
        let device = sum.device(raw.number, &nics);
        if device.faults.iter().all(Option::is_none) {
            device.faults = raw.faults.to_vec();
        }
        if let Some(raw) = raw.metrics {
            device.metrics += &metrics(raw).ok_or_else(garbled)?;
        }
        for raw in raw.journals {
            quota.take_part()?;
            device.journals.extend(journal(raw));
        }
    }
    Ok(())
}

fn metrics(raw: &RawValue) -> Option<Metrics> {
    within(raw, METRICS_BYTES_MAX).filter(|it: &Metrics| it.rails.len() <= RAILS_MAX)
}

/// Skips a record or a journal that this release cannot parse, so that the rest is still read.
fn journal(raw: &RawValue) -> Option<Journal> {
    let RawJournal { records, hosts } = within(raw, JOURNAL_BYTES_MAX)?;
    let latest = &records[records.len().saturating_sub(RECORDS_MAX)..];
    let mut journal = Journal::default();
    journal.records = (latest.iter())
        .filter_map(|record| within(record, usize::MAX))
        .collect();
    journal.hosts.extend(hosts);
    Some(journal)
}

fn within<'a, T: Deserialize<'a>>(raw: &'a RawValue, bytes_max: usize) -> Option<T> {
    let text = Some(raw.get()).filter(|text| text.len() <= bytes_max)?;
    serde_json::from_str(text).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(devices: Value) -> io::Result<Report> {
        let (mut sum, json) = (Report::default(), json!({ "devices": devices }).to_string());
        add_to(&mut sum, json.as_bytes(), &mut Quota::default()).map(|()| sum)
    }

    fn record(number: usize, step: &str) -> Value {
        json!({"at": 1, "connection": 2, "number": number, "bytes": 4, "step": step, "piece": 5, "rail": 6})
    }

    fn numbers(journal: &Journal) -> Vec<u32> {
        journal.records.iter().map(|it| it.number).collect()
    }

    #[test]
    fn all_that_this_release_writes_is_read() {
        let journal = json!({"records": [record(3, "Stalled")], "hosts": [[2, "a\\x1b"]]});
        let metrics = json!({"peers": 7, "rails": [{"hosts_down": ["b"]}]});
        let device =
            json!({"number": 1, "nics": ["\""], "metrics": metrics, "journals": [journal]});
        let report: Report = serde_json::from_value(json!({ "devices": [device] })).unwrap();
        assert_eq!(parse(json!(report.devices)).unwrap(), report);
    }

    #[test]
    fn each_list_and_name_has_a_limit() {
        let many = |count| Value::from(vec![json!({}); count]);
        let cases: [(usize, &dyn Fn(usize) -> Value); 6] = [
            (DEVICES_MAX, &many),
            (ENGINES_MAX, &|n| json!([{"journals": many(n)}])),
            (RAILS_MAX, &|n| json!([{"metrics": {"rails": many(n)}}])),
            (RAILS_MAX, &|n| json!([{"nics": vec![""; n]}])),
            (NIC_BYTES_MAX, &|n| json!([{"nics": ["a".repeat(n)]}])),
            (
                METRICS_BYTES_MAX - r#"{"":""}"#.len(),
                &|n| json!([{"metrics": {"": "a".repeat(n)}}]),
            ),
        ];
        for (case, (limit, devices)) in cases.into_iter().enumerate() {
            let are_read = [limit, limit + 1].map(|count| parse(devices(count)).is_ok());
            assert_eq!(are_read, [true, false], "case {case}");
        }
    }

    #[test]
    fn devices_and_journals_count_against_the_quota() {
        let with = |journals| json!({"journals": vec![0; journals]});
        assert!(parse(json!([with(1023), with(1023)])).is_ok());
        let error = parse(json!([with(1023), with(1024)])).unwrap_err();
        assert!(error.to_string().contains("more than 2048"), "{error}");
    }

    #[test]
    fn a_step_or_a_journal_of_another_release_costs_only_itself() {
        let records = [
            record(0, "SendStarted"),
            record(1, "New"),
            record(2, "SendDone"),
        ];
        let journals = json!([{"new": []}, {"records": records, "hosts": []}]);
        let report = parse(json!([{"metrics": {"peers": 7}, "journals": journals}])).unwrap();
        let device = &report.devices[0];
        assert_eq!(device.metrics.peers, 7);
        assert_eq!(
            Vec::from_iter(device.journals.iter().map(numbers)),
            [[0, 2]]
        );
    }

    #[test]
    fn a_long_journal_keeps_its_latest_records_and_a_huge_one_is_left_out() {
        let journal = |count| {
            let records = Value::from_iter((0..count).map(|number| record(number, "Closed")));
            json!({"records": records, "hosts": []})
        };
        let report = parse(json!([{"journals": [journal(600), journal(20_000)]}])).unwrap();
        let kept = Vec::from_iter(report.devices[0].journals.iter().map(numbers));
        assert_eq!(kept, [Vec::from_iter(88..600)]);
    }

    #[test]
    fn the_sums_of_a_repeated_device_saturate() {
        fn fill(value: &mut Value) {
            match value {
                Value::Array(items) => items.iter_mut().for_each(fill),
                Value::Object(fields) => fields.values_mut().for_each(fill),
                number => *number = u64::MAX.into(),
            }
        }
        let mut metrics = Metrics::default();
        metrics.rails.push(crate::RailMetrics::default());
        let mut full = json!(metrics);
        fill(&mut full);
        let report = parse(json!([{"metrics": full}, {"metrics": full}])).unwrap();
        assert_eq!(json!(report.devices[0].metrics), full);
    }
}
