//! Child processes, for work that may crash or hang, or that needs an environment of its own.

use std::fmt::{self, Display};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::terminal;

/// Started under this name, our programs read a [`Task`](crate::command::Task).
pub(crate) const NAME: &str = "multirail-child";

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A process that is stuck in a driver does not die, and must not hold us up.
const REAPING_TIME: Duration = Duration::from_secs(1);
const OUTPUT_BYTES_MAX: u64 = 1 << 20;

/// One of our programs, to do the task of that name.
pub(crate) fn task(program: &Path, name: &str) -> Command {
    let mut command = Command::new(program);
    command.arg0(NAME).arg(name);
    command
}

/// Tells the parent all that is known so far. It goes by the last that it was told.
pub fn publish(findings: &impl Serialize) -> Result<()> {
    // A library may have left a line unfinished.
    terminal::print(format_args!("\n{}", serde_json::to_string(findings)?))
}

/// A child, which is killed and reaped when dropped.
#[derive(Debug)]
pub(crate) struct Child(process::Child);

impl Child {
    pub(crate) fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.spawn();
        let program = command.get_program().display();
        Ok(Self(
            child.with_context(|| format!("cannot run {program}"))?,
        ))
    }

    /// How it ended, if it does so within `patience`.
    pub(crate) fn wait(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.0.try_wait() {
                Ok(None) if start.elapsed() < patience => thread::sleep(POLL_INTERVAL),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        self.wait(REAPING_TIME);
    }
}

/// How a child ended, and the last of what it wrote.
#[derive(Debug)]
pub(crate) struct Output {
    pub(crate) ending: Ending,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Finished,
    Died(ExitStatus),
    Hung(Duration),
}

impl Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("finished"),
            Self::Died(status) => write!(f, "died with {status}"),
            Self::Hung(time) => write!(f, "hung for {}", humantime::format_duration(*time)),
        }
    }
}

impl Output {
    /// Runs `command`, and kills it after `timeout`.
    pub(crate) fn of(command: &mut Command, timeout: Duration) -> Result<Self> {
        Self::watching(command, |child| match child.wait(timeout) {
            Some(status) => status.into(),
            None => Ending::Hung(timeout),
        })
    }

    /// Runs `command` until `watch` returns.
    pub(crate) fn watching(
        command: &mut Command,
        watch: impl FnOnce(&mut Child) -> Ending,
    ) -> Result<Self> {
        // Unlike a pipe, a file neither fills up nor waits for a grandchild to close it.
        let capture = || memfd_create("output", MemfdFlags::CLOEXEC).map(File::from);
        let (stdout, stderr) = (capture()?, capture()?);
        command.stdin(Stdio::null());
        command.stdout(stdout.try_clone()?);
        command.stderr(stderr.try_clone()?);
        let ending = watch(&mut Child::spawn(command)?);
        Ok(Self {
            ending,
            stdout: tail(stdout)?,
            stderr: tail(stderr)?,
        })
    }

    /// What the child gave to [`publish`] last.
    pub(crate) fn findings<T: DeserializeOwned>(&self) -> Option<T> {
        let mut lines = self.stdout.lines().rev();
        lines.find_map(|line| serde_json::from_str(line).ok())
    }

    /// The ending, with the child's last words if it had any.
    pub(crate) fn obituary(&self) -> String {
        match self.stderr.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => format!("{} ({line:.400})", self.ending),
            None => self.ending.to_string(),
        }
    }
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        if status.success() {
            Self::Finished
        } else {
            Self::Died(status)
        }
    }
}

fn tail(mut file: File) -> Result<String> {
    let start = file.metadata()?.len().saturating_sub(OUTPUT_BYTES_MAX);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
