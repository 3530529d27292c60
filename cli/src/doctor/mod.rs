//! `multirail doctor`: checks this host, and says how to fix what is wrong.
//!
//! This process loads no library. Children do, so that a crash or a hang is only a finding. Each
//! module below has one or two of the checks.

mod efa;
mod gpudirect;
mod hardware;
mod libfabric;
mod locked_memory;
mod nccl;
mod plugin;
mod rails;
mod report;
mod trial;
mod tuner;
mod variables;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::ValueHint;

use self::hardware::Hardware;
use self::report::Report;
pub use self::trial::{locate, try_plugin};
use crate::child::{self, Ending, Output};
use crate::environment::Environment;
use crate::survey::{Libfabric, Survey};
use crate::units::parse_duration;
use crate::{helper, terminal};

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

/// The host, as a job would see it.
#[derive(Debug)]
struct Host {
    /// Where `/dev`, `/proc`, `/etc` and `/opt` are.
    root: PathBuf,
    environment: Environment,
    hardware: Hardware,
    timeout: Duration,
}

/// What the helper found, which is incomplete if it ended early.
#[derive(Debug)]
struct SurveyOutcome {
    survey: Survey,
    /// How the helper ended, if that was early.
    helper_error: Option<String>,
    stderr: String,
}

/// Runs every check.
pub fn run(args: &Args) -> Result<()> {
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

    terminal::show_progress(0.0, "starting the plugin");
    let search = plugin::Search::as_nccl_would(&host)?;
    report.add("plugin", search.findings()?)?;
    terminal::show_progress(0.3, "looking for NCCL");
    report.add(
        "nccl",
        nccl::check(&host, args.nccl.as_deref(), search.library())?,
    )?;

    terminal::show_progress(0.5, "trying each rail");
    let surveyed = host.survey(search.libfabric());
    let libfabric = search.libfabric().or(surveyed.survey.libfabric.as_ref());
    report.add(
        "libfabric",
        libfabric::check(&host, &search, libfabric, &surveyed),
    )?;
    report.add("efa", [efa::check(&host, libfabric, &surveyed)])?;
    report.add("failover", [efa::check_failover(&surveyed)])?;
    report.add("nics", [host.hardware.check_nics(&surveyed.survey)])?;
    report.add("device-files", [host.hardware.check_device_files()])?;
    report.add("locked-memory", [locked_memory::check(&host)])?;
    report.add("gpudirect", [gpudirect::check(&host, &surveyed.survey)])?;
    report.add(
        "variables",
        variables::check(&host, &search, &surveyed.survey)?,
    )?;
    report.add("rails", rails::check(&host, &surveyed))?;
    report.finish()
}

impl Host {
    fn run(&self, command: &mut Command) -> Result<Output> {
        let own: Vec<_> = command
            .get_envs()
            .map(|(name, _)| name.to_owned())
            .collect();
        let is_free = |(name, _): &(&OsStr, _)| !own.iter().any(|own| own == name);
        Output::of(
            command.envs(self.environment.variables().filter(is_free)),
            self.timeout,
        )
    }

    /// The file that the dynamic loader would load for `name`, if it would load one.
    fn locate(&self, name: impl AsRef<OsStr>) -> Result<Option<PathBuf>> {
        let mut command = child::task(&helper::this_program()?, "locate");
        Ok(self.run(command.arg("--").arg(name))?.findings())
    }

    /// Runs the helper with the plugin's `libfabric`, which may not be the one that the helper
    /// would load.
    fn survey(&self, libfabric: Option<&Libfabric>) -> SurveyOutcome {
        let value_of = |name: &str| self.environment.get(name).map(OsStr::to_owned);
        let output = Survey::command(value_of).and_then(|mut command| {
            // The rest of the time is for opening the NICs.
            command.arg(format!("--loopback={}", (self.timeout / 3).as_secs_f64()));
            command
                .env("FI_LOG_LEVEL", "warn")
                .env("FI_LOG_PROV", "efa");
            if let Some(folder) =
                libfabric.and_then(|libfabric| Path::new(&libfabric.path).parent())
            {
                let given = self
                    .environment
                    .get("LD_LIBRARY_PATH")
                    .filter(|given| !given.is_empty());
                let folders = Vec::from_iter(given.into_iter().chain([folder.as_os_str()]));
                command.env("LD_LIBRARY_PATH", folders.join(OsStr::new(":")));
            }
            self.run(&mut command)
        });
        match output {
            Ok(output) => SurveyOutcome {
                survey: output.findings().unwrap_or_default(),
                helper_error: (output.ending != Ending::Finished)
                    .then(|| format!("multirail-helper {}", output.describe_ending())),
                stderr: output.stderr,
            },
            Err(error) => SurveyOutcome {
                survey: Survey::default(),
                helper_error: Some(format!("{error:#}")),
                stderr: String::new(),
            },
        }
    }
}
