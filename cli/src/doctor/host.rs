//! The host that is being checked, and running children in a job's environment.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;

use super::hardware::Hardware;
use crate::child::{self, Ending, Output};
use crate::environment::Environment;
use crate::helper;
use crate::survey::{Libfabric, Survey};

/// The host, as a job would see it.
#[derive(Debug)]
pub(super) struct Host {
    /// Where `/dev`, `/proc`, `/etc` and `/opt` are.
    pub(super) root: PathBuf,
    pub(super) environment: Environment,
    pub(super) hardware: Hardware,
    pub(super) timeout: Duration,
}

/// What the helper found, which is incomplete if it ended early.
#[derive(Debug)]
pub(super) struct SurveyOutcome {
    pub(super) survey: Survey,
    /// How the helper ended, if that was early.
    pub(super) helper_error: Option<String>,
    pub(super) stderr: String,
}

impl Host {
    pub(super) fn run(&self, command: &mut Command) -> Result<Output> {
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
    pub(super) fn locate(&self, name: impl AsRef<OsStr>) -> Result<Option<PathBuf>> {
        let mut command = child::task(&helper::this_program()?, "locate");
        Ok(self.run(command.arg("--").arg(name))?.findings())
    }

    /// Runs the helper with the plugin's `libfabric`, which may not be the one that the helper
    /// would load.
    pub(super) fn survey(&self, libfabric: Option<&Libfabric>) -> SurveyOutcome {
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
