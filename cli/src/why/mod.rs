//! `multirail why`: follows the stall reports of a hung job to what its ranks wait for.

mod answer;
mod evidence;
mod host;
mod logs;
mod nics;
mod waits;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::ValueHint;

use self::answer::Answer;
use self::evidence::Evidence;
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  multirail why slurm-77.out    a job's log, or any number of its ranks' logs
  multirail why logs/           every file in that folder and below
  multirail why                 the processes of this host, now
  srun --overlap --jobid 77 --ntasks-per-node 1 multirail why --reports | multirail why -";

/// Name the rank or the NIC that a hung job is waiting for, or the cycle
///
/// It follows the plugin's stall reports, which logs have if NCCL_DEBUG is WARN or INFO.
/// Running processes have them in any case.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Logs, folders of logs, or - for standard input. With none, it asks this host's processes
    #[arg(value_name = "LOG", value_hint = ValueHint::AnyPath)]
    logs: Vec<PathBuf>,
    /// Only this job
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// Print the reports of this host's processes, for a `multirail why -` that reads every host's
    #[arg(long, conflicts_with_all = ["logs", "job", "json"])]
    reports: bool,
    /// Print the answer as JSON
    #[arg(long)]
    json: bool,
}

/// Prints the answer.
pub fn run(args: &Args) -> Result<()> {
    if args.reports {
        let mut lines = host::lines()?.into_iter();
        return lines.try_for_each(|line| terminal::print(terminal::escape(&line)));
    }
    let mut evidence = Evidence::of_job(args.job.clone());
    for path in &args.logs {
        logs::read_path(path, &mut evidence)?;
    }
    if args.logs.is_empty() {
        logs::read(host::lines()?.join("\n").as_bytes(), &mut evidence)?;
    }
    let mut warnings = evidence.warnings();
    if evidence.is_empty() {
        warnings.iter().for_each(terminal::note);
        match (&args.job, args.logs.is_empty()) {
            (Some(job), _) => bail!("there is no report of job {job}"),
            (None, true) => bail!("no process of yours on this host runs multirail"),
            (None, false) => bail!(
                "the logs have no report of multirail's. It takes NCCL_DEBUG=WARN, and a wait of \
                 MULTIRAIL_STALL_AFTER. If the job still runs, try `multirail why` on its hosts"
            ),
        }
    }
    if args.logs.is_empty() {
        warnings
            .push("Only this host was asked. `multirail why --help` shows how to ask all.".into());
    }
    let is_one_host = args.logs.is_empty();
    let jobs = evidence.into_jobs().into_iter();
    let answer = Answer {
        jobs: jobs.map(|job| waits::follow(&job, is_one_host)).collect(),
        warnings,
    };
    match args.json {
        true => terminal::print(serde_json::to_string_pretty(&answer)?),
        false => terminal::print(answer.to_string().trim_end()),
    }
}
