//! `multirail tune`: prints runs of nccl-tests, and makes a tuning table from their logs.

mod cell;
mod comparison;
mod explain;
mod job;
mod logs;
mod report;
mod script;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use multirail::tuning::Table;
use multirail_cli::terminal::{escape, note, print};
use multirail_cli::tune::{Args, REPEATS_MIN};
use multirail_cli::units::counted;

use self::comparison::Comparison;
use self::job::{Job, parse_name};

/// The first line of each table that is written here.
const SIGNATURE: &str = "# Written by multirail tune";

pub(crate) fn run(args: &Args) -> Result<()> {
    if args.commands {
        script::run(&Job::new(&args.shape)?, &args.script)
    } else if let Some(collective) = &args.explain {
        explain::run(&Job::new(&args.shape)?, parse_name(collective)?)
    } else {
        make_table(args)
    }
}

fn make_table(args: &Args) -> Result<()> {
    let assumed = args.assume.as_deref().map(parse_name).transpose()?;
    let runs = logs::read(&args.logs, assumed)?;
    ensure!(!runs.is_empty(), "the logs hold no run that can be used");
    let comparisons = Comparison::of(&runs);
    comparisons.iter().try_for_each(report::show)?;
    ensure!(
        comparisons.iter().any(Comparison::has_a_verdict),
        "there is nothing to compare: that takes {REPEATS_MIN} default runs, and {REPEATS_MIN} with \
         one algorithm and protocol forced. `multirail tune --commands` prints them"
    );
    print(report::LEGEND)?;

    let table = Table::from_iter(comparisons.iter().flat_map(Comparison::rows));
    let rows = table.rows().len();
    ensure!(
        rows <= Table::MAX_ROWS,
        "the table would have {rows} rows, and the limit is {}",
        Table::MAX_ROWS
    );
    let path = &args.output;
    write(path, &table).with_context(|| format!("cannot write {}", path.display()))?;
    let shown = escape(&path.to_string_lossy());
    print(format_args!("\nWrote {} to {shown}.", counted(rows, "row")))?;
    note(match rows {
        0 => "note: nothing beat the default by more than the noise, so jobs need no table",
        _ => "note: copy it to every host, and set MULTIRAIL_TUNING to its full path",
    });
    Ok(())
}

/// Replaces an earlier result, but neither a log nor a table that someone wrote by hand.
fn write(path: &Path, table: &Table) -> Result<()> {
    if path.is_file() {
        let mut start = Vec::new();
        (File::open(path)?.take(SIGNATURE.len() as u64)).read_to_end(&mut start)?;
        ensure!(
            start.is_empty() || start == SIGNATURE.as_bytes(),
            "it exists, and multirail tune did not write it. Move it, or name another with --output"
        );
    }
    Ok(fs::write(path, format!("{SIGNATURE}\n{table}"))?)
}
