//! `--explain`: what the tuner would choose at each size, and from which source.

use std::iter::successors;

use anyhow::{Context, Result};
use multirail::nccl::{Lookup, Tuning};
use multirail::tuning::{Algorithm, Collective, Question, Source};
use multirail_cli::terminal::{FAINT, HEADING, escape, note, paint, print};
use multirail_cli::units::format_bytes;

use super::cell::Cell;
use super::job::{Job, title};

const HEADINGS: [&str; 5] = ["size", "algorithm", "protocol", "channels", "from"];

pub(super) fn run(job: &Job, collective: Collective) -> Result<()> {
    let report = job.report();
    let devices = job
        .devices()
        .context("the plugin would not start on this host")?;
    let tuning = Tuning::forecast(&report, &devices)?;
    if let Some(fault) = tuning.fault(&report) {
        note(format_args!("warning: {fault}"));
    }
    print(paint(HEADING, title(collective, job.shape)))?;
    print(escape(&format!("Tuning: {tuning}")))?;
    print(format_args!("{}\n", tuning.low_latency))?;
    print(paint(HEADING, align(HEADINGS)))?;

    let variable = job.environment.get("NCCL_ALGO").unwrap_or_default();
    let offered = Cell::offered(collective, job.shape).map(|cell| cell.algorithm);
    let algorithms =
        Vec::from_iter(offered.filter(|&it| allows(&variable.to_string_lossy(), collective, it)));
    let sizes = successors(Some(job.min_bytes), |bytes| bytes.checked_mul(2));
    for bytes in sizes.take_while(|&bytes| bytes <= job.max_bytes) {
        let question = Question::new(collective, bytes as u64);
        let decision = tuning.explain(job.shape, question, &algorithms)?;
        let size = format_bytes(bytes);
        let Some((source, choice)) = decision.choice else {
            let protocol = if decision.withheld.is_empty() {
                "-"
            } else {
                "simple"
            };
            let source = match tuning.lookup {
                Lookup::Other(_) => "the other tuner",
                _ => "NCCL",
            };
            print(paint(FAINT, align([&size, "-", protocol, "-", source])))?;
            continue;
        };
        let source = match source {
            Source::Table { line } => format!("the table, line {line}"),
            Source::Aws => "AWS's tuner".into(),
        };
        let channels = choice.channels.map_or("-".into(), |it| it.to_string());
        let (algorithm, protocol) = (choice.algorithm.name(), choice.protocol.name());
        print(align([&size, algorithm, protocol, &channels, &source]))?;
    }
    Ok(())
}

/// `NCCL_ALGO` is a list, or after `^` a list of those to leave out. More may follow, each for one
/// collective, as in `ring;allreduce:^tree`.
fn allows(value: &str, collective: Collective, algorithm: Algorithm) -> bool {
    let last = value
        .rsplit(';')
        .find_map(|entry| match entry.split_once(':') {
            Some((only, list)) => (only.parse() == Ok(collective)).then_some(list),
            None => Some(entry).filter(|list| !list.is_empty()),
        });
    let list = last.unwrap_or("^");
    let mut names = list.trim_start_matches('^').split(',');
    names.any(|name| name.parse() == Ok(algorithm)) != list.starts_with('^')
}

fn align([size, algorithm, protocol, channels, source]: [&str; 5]) -> String {
    format!("{size:>12}  {algorithm:10} {protocol:8} {channels:>8}  {source}")
}
