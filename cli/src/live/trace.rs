//! `multirail trace`.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use multirail_telemetry::perfetto::Trace;

use super::{Process, ProcessFilter};
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  multirail trace        > all.json   every process of this host
  multirail trace 12345  > one.json   the one that a stall report names";

/// Write the last events of running processes as a trace that Perfetto opens
///
/// Each engine keeps its last 512. A request that is still waiting is a slice with no end.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    filter: ProcessFilter,
}

/// Writes it to standard output.
pub fn run(args: &Args) -> Result<()> {
    ensure!(
        !io::stdout().is_terminal(),
        "a trace is not for the terminal: add `> trace.json`, and open that in Perfetto"
    );
    let (processes, mut trace) = (args.filter.find_all()?, Trace::default());
    processes
        .iter()
        .filter_map(Process::read_error)
        .for_each(terminal::note);
    processes.iter().for_each(|it| trace.add(it.id, &it.report));
    ensure!(
        !trace.is_empty(),
        "no multirail process of yours has any events"
    );
    // Print it in one call, since each write to standard output has a cost.
    terminal::print(trace.to_string())
}
