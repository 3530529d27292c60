//! Child processes, for work that may crash or hang, or that needs an environment of its own.

use std::fmt::{self, Display};
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::terminal;

/// Started under this name, our programs read a [`Task`](crate::command::Task).
pub(crate) const NAME: &str = "multirail-child";

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How long to wait for a killed child. One that is stuck in a driver does not die.
const REAPING_TIME: Duration = Duration::from_secs(1);
const OUTPUT_BYTES_MAX: usize = 1 << 20;

/// A command that starts `program`, one of ours, as a child that does the task `name`.
pub(crate) fn task(program: &Path, name: &str) -> Command {
    let mut command = Command::new(program);
    command.arg0(NAME).arg(name);
    command
}

/// Prints all findings so far, as JSON. The parent uses the last that were printed.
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

    /// How it ended, if it does so within `timeout`.
    pub(crate) fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.0.try_wait() {
                Ok(None) if start.elapsed() < timeout => thread::sleep(POLL_INTERVAL),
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
        Self::reading(command, Stdio::null(), timeout)
    }

    /// As [`Self::of`], with this standard input.
    pub(crate) fn reading(command: &mut Command, input: Stdio, timeout: Duration) -> Result<Self> {
        Self::watching(command.stdin(input), |child| match child.wait(timeout) {
            Some(status) => status.into(),
            None => Ending::Hung(timeout),
        })
    }

    /// Runs `command` until `watch` returns.
    pub(crate) fn watching(
        command: &mut Command,
        watch: impl FnOnce(&mut Child) -> Ending,
    ) -> Result<Self> {
        let ((stdout, their_stdout), (stderr, their_stderr)) = (Capture::new()?, Capture::new()?);
        command.stdout(their_stdout).stderr(their_stderr);
        let ending = watch(&mut Child::spawn(command)?);
        Ok(Self {
            ending,
            stdout: stdout.finish()?,
            stderr: stderr.finish()?,
        })
    }

    /// What the child gave to [`publish`] last.
    pub(crate) fn findings<T: DeserializeOwned>(&self) -> Option<T> {
        let mut lines = self.stdout.lines().rev();
        lines.find_map(|line| serde_json::from_str(line).ok())
    }

    /// How the child ended, with the last line of its standard error if there is one.
    pub(crate) fn describe_ending(&self) -> String {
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

/// The last of what a child writes. A file would be subject to `ulimit -f`, and a pipe would not end
/// until every grandchild had closed it.
struct Capture {
    socket: UnixStream,
    reader: JoinHandle<io::Result<Vec<u8>>>,
}

impl Capture {
    /// Also returns the end for the child.
    fn new() -> Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        let ours = socket.try_clone()?;
        let reader = thread::Builder::new().spawn(move || {
            let mut tail = Vec::new();
            while (&ours)
                .take(OUTPUT_BYTES_MAX as u64)
                .read_to_end(&mut tail)?
                > 0
            {
                tail.drain(..tail.len().saturating_sub(OUTPUT_BYTES_MAX));
            }
            Ok(tail)
        })?;
        Ok((Self { socket, reader }, theirs.into()))
    }

    fn finish(self) -> Result<String> {
        // Shutting down ends the reader once it has read what is already buffered.
        self.socket.shutdown(Shutdown::Read)?;
        let tail = self.reader.join().expect("reading does not panic")?;
        Ok(String::from_utf8_lossy(&tail).into_owned())
    }
}
