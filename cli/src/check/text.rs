//! The report for people: a picture of hosts by rails, the findings, and what to replace.

use std::collections::{BTreeMap, BTreeSet};

use anstyle::Style;

use super::inventory::{Finding, Slot};
use super::report::{Figures, HostReport, Rail, Report, Status};
use crate::terminal::{BAD, DOUBTFUL, FAINT, GOOD, HEADING, paint};
use crate::units::counted;

/// How many hosts a finding names before it only counts the rest.
const NAMES_MAX: usize = 6;
const LABEL_WIDTH: usize = 8;
const LEGEND: &str = ". good   S slow   X failed   M missing   ? suspect   - not measured";

pub(super) fn render(report: &Report) -> String {
    let findings = [
        lost(report),
        doctor(report),
        differences(report),
        rails(report),
    ]
    .concat();
    let parts = [picture(report), findings, summary(report)];
    let parts = parts.iter().filter(|lines| !lines.is_empty());
    Vec::from_iter(parts.map(|lines| lines.join("\n"))).join("\n\n")
}

/// With three significant digits.
fn gigabytes(bytes_per_second: f64) -> String {
    let gigabytes = bytes_per_second / 1e9;
    let decimals = (2.0 - gigabytes.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{gigabytes:.decimals$}")
}

fn picture(report: &Report) -> Vec<String> {
    let slots = report.hosts.iter().flat_map(|host| &host.rails);
    // A host that was not measured may have its rails in other places, which need no columns.
    let slots = slots.filter(|rail| rail.status != Status::Unmeasured);
    let mut devices = BTreeMap::<u8, BTreeSet<Slot>>::new();
    for Rail { slot, .. } in slots {
        devices.entry(slot.device).or_default().insert(*slot);
    }
    if devices.is_empty() {
        return Vec::new();
    }
    let names = report.hosts.iter().map(|host| host.name.chars().count());
    let width = names.max().unwrap_or(0).max("device".len());
    let group_width = |slots: &BTreeSet<Slot>| slots.len().max(2);
    let numbers = devices
        .iter()
        .map(|(device, slots)| format!("{device:<0$} ", group_width(slots)));
    let heading = format!(
        "{:width$}  {} slowest GB/s",
        "device",
        String::from_iter(numbers)
    );
    let mut lines = vec![paint(HEADING, heading)];
    for host in &report.hosts {
        let mut line = format!("{:width$}  ", host.name);
        for slots in devices.values() {
            line.extend(slots.iter().map(|&slot| mark(host, slot)));
            line += &" ".repeat(group_width(slots) + 1 - slots.len());
        }
        let figures = host.rails.iter().map(|rail| &rail.figures);
        let rates = figures.flat_map(|it| [it.send_bytes_per_second, it.receive_bytes_per_second]);
        let slowest = rates.flatten().reduce(f64::min);
        lines.push(format!(
            "{line} {:>12}",
            slowest.map_or("-".into(), gigabytes)
        ));
    }
    lines.push(paint(FAINT, LEGEND));
    lines
}

fn mark(host: &HostReport, slot: Slot) -> String {
    let rail = host.rails.iter().find(|rail| rail.slot == slot);
    match rail.map_or(Status::Unmeasured, |rail| rail.status) {
        Status::Ok => paint(GOOD, '.'),
        Status::Slow => paint(BAD, 'S'),
        Status::Failed => paint(BAD, 'X'),
        Status::Missing => paint(BAD, 'M'),
        Status::Suspect => paint(DOUBTFUL, '?'),
        Status::Unmeasured => paint(FAINT, '-'),
    }
}

fn finding(style: Style, label: &str, text: String) -> String {
    format!(
        "{} {text}",
        paint(style, format_args!("{label:LABEL_WIDTH$}"))
    )
}

fn names(report: &Report, ranks: &[usize]) -> String {
    if ranks.len() == report.hosts.len() {
        return "every host".into();
    }
    let names = ranks
        .iter()
        .take(NAMES_MAX)
        .map(|&rank| &*report.hosts[rank].name);
    let names = Vec::from_iter(names).join(", ");
    match ranks.len().saturating_sub(NAMES_MAX) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}

fn lost(report: &Report) -> Vec<String> {
    let line = |host: &HostReport| {
        Some(finding(
            BAD,
            "LOST",
            format!("{}: {}", host.name, host.lost.as_ref()?),
        ))
    };
    report.hosts.iter().filter_map(line).collect()
}

/// Hosts with the same finding share a line.
fn doctor(report: &Report) -> Vec<String> {
    let mut ranks_by_finding = BTreeMap::<&Finding, Vec<usize>>::new();
    for host in &report.hosts {
        for it in BTreeSet::from_iter(&host.doctor) {
            ranks_by_finding.entry(it).or_default().push(host.rank);
        }
    }
    let mut lines = Vec::new();
    for (it, ranks) in ranks_by_finding {
        let (style, label) = if it.is_failure() {
            (BAD, "DOCTOR")
        } else {
            (DOUBTFUL, "warning")
        };
        let text = format!("{}: {}: {}", names(report, &ranks), it.check, it.message);
        lines.push(finding(style, label, text));
        lines.extend(
            it.fix
                .iter()
                .map(|fix| format!("{:LABEL_WIDTH$} Fix: {fix}", "")),
        );
    }
    lines
}

fn differences(report: &Report) -> Vec<String> {
    let shown = |value: &Option<String>| {
        value
            .as_ref()
            .map_or("absent".into(), |it| format!("\"{it}\""))
    };
    let lines = report.differences.iter().map(|it| {
        let (hosts, others) = (
            names(report, &it.ranks),
            counted(it.usual_count, "other host"),
        );
        let (value, usual) = (shown(&it.value), shown(&it.usual));
        finding(
            BAD,
            "DIFFERS",
            format!("{hosts}: {} is {value}, but {usual} on {others}", it.name),
        )
    });
    lines.collect()
}

fn rails(report: &Report) -> Vec<String> {
    let place = |slot: Slot| format!("rail {} of device {}", slot.rail, slot.device);
    let mut lines = Vec::new();
    for host in report.hosts.iter().filter(|host| host.lost.is_none()) {
        let mut unmeasured = 0;
        for rail in &host.rails {
            let (style, label) = match rail.status {
                Status::Slow => (BAD, "SLOW"),
                Status::Failed => (BAD, "FAILED"),
                Status::Missing => (BAD, "MISSING"),
                Status::Suspect => (DOUBTFUL, "SUSPECT"),
                Status::Ok | Status::Unmeasured => {
                    unmeasured += usize::from(rail.status == Status::Unmeasured);
                    continue;
                }
            };
            let (partners, symptom) = (
                names(report, &rail.partners),
                symptom(report, &rail.figures),
            );
            let detail = match rail.status {
                Status::Missing => "other hosts have it".into(),
                Status::Suspect => format!("with {partners}, which may be the cause, {symptom}"),
                _ => format!("with {partners}, {symptom}"),
            };
            let text = format!(
                "{} {} ({}): {detail}",
                host.name,
                rail.nic,
                place(rail.slot)
            );
            lines.push(finding(style, label, text));
        }
        if unmeasured > 0 {
            let text = format!(
                "{}: no host like it was left to measure {} against",
                host.name,
                counted(unmeasured, "NIC")
            );
            lines.push(finding(DOUBTFUL, "SKIPPED", text));
        }
    }
    for path in &report.bad_paths {
        let [from, to] = path.ranks.map(|rank| &report.hosts[rank].name);
        let (place, symptom) = (place(path.slot), symptom(report, &path.figures));
        let text = format!(
            "{from} to {to} ({place}): each end works with another host, but here {symptom}"
        );
        lines.push(finding(BAD, "PATH", text));
    }
    lines
}

fn symptom(report: &Report, figures: &Figures) -> String {
    if let Some(error) = &figures.error {
        return format!("it fails: {error}");
    }
    let directions = [
        ("sends", figures.send_bytes_per_second),
        ("receives", figures.receive_bytes_per_second),
    ];
    let slow = directions.into_iter().filter_map(|(verb, rate)| {
        let rate = rate.filter(|&rate| rate < report.min_bytes_per_second)?;
        Some(format!("{verb} at {} GB/s", gigabytes(rate)))
    });
    match Vec::from_iter(slow).join(" and ") {
        slow if slow.is_empty() => "it is slow one way or the other".into(),
        slow => format!("it {slow}"),
    }
}

fn summary(report: &Report) -> Vec<String> {
    let rails = report.hosts.iter().flat_map(|host| &host.rails);
    let measured = Vec::from_iter(rails.filter(|rail| !rail.partners.is_empty()));
    let mut lines = Vec::new();
    if let Some(median) = report.median_bytes_per_second {
        let memory = match measured.iter().filter(|rail| rail.gpu.is_some()).count() {
            0 => "in host memory".into(),
            count if count == measured.len() => "in GPU memory".into(),
            count => format!("{count} of them in GPU memory"),
        };
        lines.push(format!(
            "Measured {}, {memory}. The median is {} GB/s, and under {} is slow.",
            counted(measured.len(), "NIC"),
            gigabytes(median),
            gigabytes(report.min_bytes_per_second)
        ));
    }
    let broken = report.replace.iter().map(|&rank| {
        let host = &report.hosts[rank];
        let nics = host.rails.iter().filter(|rail| rail.status.is_fault());
        match Vec::from_iter(nics.map(|rail| &*rail.nic)).join(", ") {
            _ if host.lost.is_some() => format!("{} (lost)", host.name),
            nics => format!("{} ({nics})", host.name),
        }
    });
    lines.push(match Vec::from_iter(broken).join(", ") {
        _ if report.ok => paint(
            GOOD,
            format_args!("All {} hosts passed.", report.hosts.len()),
        ),
        broken if broken.is_empty() => {
            paint(BAD, "The check failed, but no NIC is known to be at fault.")
        }
        broken => paint(BAD, format_args!("Replace: {broken}")),
    });
    lines
}
