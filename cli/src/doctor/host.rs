//! The host that is being checked, and running children in a job's environment.

use std::ffi::OsStr;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use object::ReadCache;

use super::hardware::Hardware;
use super::report::Finding;
use super::trial::Located;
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
    /// The library that kept the helper from starting, if one is damaged.
    pub(super) damaged: Option<PathBuf>,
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
        Ok(self.load(name)?.map(|it| it.path))
    }

    pub(super) fn load(&self, name: impl AsRef<OsStr>) -> Result<Option<Located>> {
        let mut command = child::task(&helper::this_program()?, "locate");
        Ok(self.run(command.arg("--").arg(name))?.findings())
    }

    /// The first file that the dynamic loader opens for `command`, and that is no whole library. The
    /// loader itself dies of one that is cut short, and names nothing.
    pub(super) fn damaged_library(&self, command: &mut Command) -> Option<PathBuf> {
        let log = self.run(command.env("LD_DEBUG", "libs")).ok()?.stderr;
        let tried = log.lines().filter_map(|it| it.split_once("trying file="));
        let mut files = tried.map(|(_, file)| PathBuf::from(file));
        files.find(|file| is_damaged(file))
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
            Ok(output) => {
                let survey: Option<Survey> = output.findings();
                let never_ran = survey.is_none() && matches!(output.ending, Ending::Died(_));
                let helper = helper::path().ok().filter(|_| never_ran);
                SurveyOutcome {
                    survey: survey.unwrap_or_default(),
                    helper_error: (output.ending != Ending::Finished)
                        .then(|| format!("multirail-helper {}", output.describe_ending())),
                    damaged: helper
                        .and_then(|it| self.damaged_library(Command::new(it).arg("--version"))),
                    stderr: output.stderr,
                }
            }
            Err(error) => SurveyOutcome {
                survey: Survey::default(),
                helper_error: Some(format!("{error:#}")),
                damaged: None,
                stderr: String::new(),
            },
        }
    }
}

/// A library's section headers come last, so one that is cut short does not parse.
fn is_damaged(path: &Path) -> bool {
    path.is_file()
        && File::open(path).is_ok_and(|file| object::File::parse(&ReadCache::new(file)).is_err())
}

/// The failure of `subject`, which needs the `damaged` library.
pub(super) fn blame_damaged(subject: &str, damaged: &Path) -> Finding {
    let damaged = damaged.display();
    Finding::failed(
        format!("{subject}: {damaged} is cut short, or is no library"),
        format!("install {damaged} again"),
    )
}
