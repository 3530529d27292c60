//! `multirail doctor`: checks this host, and says how to fix what is wrong.
//!
//! This process loads no library. Children do, so that a crash or a hang is only a finding. `causes`,
//! `host`, `report` and `trial` serve the checks, and each other module has one or two of them, or part of one.

mod causes;
mod efa;
mod gpudirect;
mod hardware;
mod harmful;
mod host;
mod libfabric;
mod limits;
mod names;
mod nccl;
mod one_sided;
mod plugin;
mod rails;
mod report;
mod trial;
mod tuner;
mod variables;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueHint;

use self::hardware::Hardware;
use self::host::Host;
use self::report::Report;
pub use self::trial::{locate, try_plugin};
use crate::environment::Environment;
use crate::terminal;
use crate::units::parse_duration;

const EXAMPLES: &str = "\
Examples:
  multirail doctor                            in the environment that a job will have
  multirail doctor --nccl lib/libnccl.so.2    for a job that brings its own NCCL
  srun multirail doctor --json                on every node, for a script";

/// Check that NCCL would run well on this host, and say how to fix what is wrong
///
/// Run it as a job would run: as the same user, in the same container, with the same variables. It
/// contacts no other host. The exit status is 1 if a check failed, and 0 if there are only warnings.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The NCCL library to check [default: the system's, and that of python3's PyTorch]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    nccl: Option<PathBuf>,

    /// Give up on a step after this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,

    /// Print one JSON object instead of a line per check
    #[arg(long)]
    json: bool,
}

/// Runs every check.
pub fn run(args: &Args) -> Result<()> {
    // A limit can be so low that no child starts.
    check_all(args).map_err(|error| match causes::general_fix(&format!("{error:#}")) {
        Some(fix) => anyhow!("doctor cannot go on: {error:#}. Fix: {fix}"),
        None => error,
    })
}

fn check_all(args: &Args) -> Result<()> {
    // This variable exists only so that tests can supply a fake host.
    let root = std::env::var_os("_MULTIRAIL_DOCTOR_ROOT").map_or("/".into(), PathBuf::from);
    let environment = Environment::of_a_job(&root);
    let sysfs = environment.text("MULTIRAIL_SYSFS").unwrap_or("/sys");
    let host = Host {
        hardware: Hardware::read(sysfs.as_ref(), &root.join("dev")),
        environment,
        root,
        timeout: args.timeout,
    };
    let mut report = Report::new(args.json);

    terminal::show_progress(0.0, "looking for NCCL");
    let nccls = nccl::Libraries::find(&host, args.nccl.as_deref())?;
    let nccl = nccls.of_the_job();
    terminal::show_progress(0.2, "starting the plugin");
    let search = plugin::Search::as_nccl_would(&host, nccl)?;
    terminal::show_progress(0.5, "trying each rail");
    let surveyed = host.survey(search.libfabric());
    let survey = &surveyed.survey;
    let libfabric = search.libfabric().or(survey.libfabric.as_ref());

    let traced = |findings| causes::trace(&host, survey, findings);
    report.add("plugin", traced(search.findings()?))?;
    report.add("nccl", nccls.check(&host, search.library())?)?;
    report.add(
        "libfabric",
        traced(libfabric::check(&host, &search, libfabric, &surveyed)),
    )?;
    report.add("efa", traced(vec![efa::check(&host, libfabric, &surveyed)]))?;
    report.add("failover", [efa::check_failover(&surveyed)])?;
    report.add(
        "nics",
        [host.hardware.check_nics(survey, &host.environment)],
    )?;
    report.add("device-files", [host.hardware.check_device_files()])?;
    report.add("locked-memory", [limits::check_locked_memory(&host)])?;
    report.add("open-files", [limits::check_open_files(&host)])?;
    report.add("gpudirect", traced(vec![gpudirect::check(&host, survey)]))?;
    report.add("one-sided", one_sided::check(&host, nccl, survey))?;
    report.add("variables", variables::check(&host, nccl, &search, survey)?)?;
    report.add("tuning", tuner::check(&host, survey)?)?;
    report.add("rails", traced(rails::check(&host, &surveyed)))?;
    report.finish()
}
