//! Asks the processes of this host, and gives what they say as lines of a log.

use anyhow::{Context, Result};
use multirail_telemetry::read_reports;
use multirail_telemetry::tag::{Kind, Tag};

use crate::live::STALE_AFTER;
use crate::terminal;

/// For each process, whether it runs, its lasting stalls, and its rails that are down.
pub(super) fn lines() -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for found in read_reports(|_| true).context("cannot list the processes in /proc")? {
        let (id, age) = (found.process, found.confirmed_at.elapsed());
        let report = match found.report {
            Ok(report) => report,
            Err(error) => {
                terminal::note(format_args!("process {id} cannot be read: {error}"));
                continue;
            }
        };
        let Some(identity) = report.identity else {
            terminal::note(format_args!("process {id} does not say which rank it is"));
            continue;
        };
        let (state, kind) = match age.is_ok_and(|age| age >= STALE_AFTER) {
            true => ("is stopped or stuck", Kind::Stopped),
            false => ("is running", Kind::Running),
        };
        lines.push(format!("Process {id} {state} {}", Tag::new(kind, identity)));
        lines.extend(report.lines);
    }
    Ok(lines)
}
