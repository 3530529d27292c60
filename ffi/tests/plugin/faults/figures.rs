//! Records how long failures take to handle, if a file is named for that. No test depends on the
//! times.

use std::env;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

use crate::job::CASE;
use crate::rank::Rank;
use crate::setup::Setup;

/// The file that gets a line for each.
const REPORT: &str = "MULTIRAIL_FAULT_REPORT";

pub(super) fn record(rank: &Rank, what: &str, time: Duration) {
    let Some(path) = env::var_os(REPORT) else {
        return;
    };
    let (setup, case) = (Setup::current(), env::var(CASE).unwrap());
    let line = format!(
        "{what}\t{} ms\t{setup}\trank {}\t{case}\n",
        time.as_millis(),
        rank.number
    );
    let report = File::options().append(true).create(true).open(path);
    report.unwrap().write_all(line.as_bytes()).unwrap();
}

/// Whether times are being recorded. Busy jobs should then run one at a time, and poll often.
pub(super) fn are_wanted() -> bool {
    env::var_os(REPORT).is_some()
}
