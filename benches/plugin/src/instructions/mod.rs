//! Counts a plugin's instructions per operation under callgrind, and holds them to a budget.
//!
//! Only the calling thread is counted, and the plugin reads a clock that moves in fixed steps.

mod budget;
mod profile;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::budget::Budget;
use crate::calls::LoadedPlugin;
use crate::fabric::{Fixture, library};
use crate::process;
use crate::workload::{Repeat, Workload};

const WARM_UP: usize = 1000;
const OPERATIONS: usize = 4000;
/// This only ends a run that hangs. A normal count takes seconds.
const TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Debug, clap::Args)]
pub(crate) struct Options {
    /// A release build of the plugin
    plugin: PathBuf,
    /// The file that holds the budget
    budget: PathBuf,
    /// Write the budget anew, from these counts
    #[arg(long)]
    rewrite: bool,
    /// Count only this workload, or these
    #[arg(long, conflicts_with = "rewrite", value_delimiter = ',')]
    only: Vec<Workload>,
    /// A folder in which to keep each workload's profile, for callgrind_annotate
    #[arg(long)]
    profiles: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let has_valgrind = Command::new("valgrind").arg("--version").output().is_ok();
    if options.rewrite {
        let budget = Budget::above(&count_all(options)?);
        budget.write(&options.budget)?;
        println!("Wrote {}", options.budget.display());
        return Ok(());
    }
    let budget = Budget::read(&options.budget)?;
    if budget.architecture != env::consts::ARCH {
        let architecture = budget.architecture;
        println!("SKIPPED the instruction counts: the budget is for {architecture}");
    } else if !has_valgrind {
        println!("SKIPPED the instruction counts: there is no valgrind on PATH");
    } else {
        budget.check(&count_all(options)?)?;
        println!("Every count is within its budget");
    }
    Ok(())
}

fn count_all(options: &Options) -> Result<BTreeMap<String, f64>> {
    let (plugin, fixture) = (library(Some(&options.plugin), "")?, Fixture::new(None)?);
    let mut counts = BTreeMap::new();
    let workloads = match &options.only[..] {
        [] => Workload::value_variants(),
        only => only,
    };
    for &workload in workloads {
        let name = workload.to_possible_value().expect("none is skipped");
        let name = name.get_name();
        let profile =
            (options.profiles.as_ref()).map_or_else(|| fixture.path(name), |it| it.join(name));
        let count = count(&fixture, &plugin, (workload, name), &profile);
        let count = count.with_context(|| format!("cannot count {name}"))?;
        println!("{name:16}{count:8.1} instructions");
        counts.insert(name.to_owned(), count);
    }
    Ok(counts)
}

fn count(
    fixture: &Fixture,
    plugin: &Path,
    (workload, name): (Workload, &str),
    profile: &Path,
) -> Result<f64> {
    let mut command = fixture.command(workload.fabric(), "valgrind".as_ref());
    command
        .args(["--tool=callgrind", "--quiet", "--fair-sched=yes"])
        // Collection is toggled for each thread by itself.
        .args(["--collect-atstart=no", "--toggle-collect=*counted_section*"])
        .args(["--compress-strings=no", "--compress-pos=no"])
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(env::current_exe()?)
        .args(["count".as_ref(), plugin.as_os_str(), name.as_ref()])
        .env("LD_PRELOAD", library(None, "libstepped_clock.so")?)
        .stdin(Stdio::null());
    process::run(vec![command], TIMEOUT)?;
    let profile = fs::read_to_string(profile)?;
    let total = profile::instructions_of(&profile, plugin, &fixture.simulator)?;
    ensure!(total > 0, "callgrind saw nothing of the plugin");
    Ok(total as f64 / OPERATIONS as f64)
}

/// What the worker runs under callgrind.
pub(crate) fn exercise(plugin: LoadedPlugin, workload: Workload) -> Result<()> {
    let mut repeat = workload.prepare(plugin)?;
    repeat(WARM_UP)?;
    counted_section(&mut repeat)
}

/// callgrind finds this by its name.
#[inline(never)]
fn counted_section(repeat: &mut Repeat) -> Result<()> {
    repeat(OPERATIONS)
}
