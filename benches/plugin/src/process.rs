//! Workers, which may crash or hang, and what they report.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

/// Long enough that polling does not disturb a worker that uses every core.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Reading {
    pub(crate) value: f64,
    /// The libfabric that was loaded. This program links to it, so every plugin gets the same.
    pub(crate) libfabric: Option<String>,
}

/// Tells the parent process what this worker has measured, if anything.
pub(crate) fn publish(value: f64) -> Result<()> {
    if value.is_finite() {
        let mappings = fs::read_to_string("/proc/self/maps")?;
        let mut files = (mappings.lines()).filter_map(|line| Some(&line[line.find('/')?..]));
        let libfabric = files.find(|it| it.contains("/libfabric.so"));
        let libfabric = libfabric.map(str::to_owned);
        // A library may have left a line unfinished.
        println!(
            "\n{}",
            serde_json::to_string(&Reading { value, libfabric })?
        );
    }
    Ok(())
}

pub(crate) fn reading_in(output: &str) -> Result<Reading> {
    let reading = output.lines().find_map(|it| serde_json::from_str(it).ok());
    reading.context("it gave no figure")
}

/// A worker process, which is killed when dropped.
struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Runs `commands` side by side, and returns all that they wrote.
pub(crate) fn run(commands: Vec<Command>, timeout: Duration) -> Result<String> {
    // Unlike a pipe, a file does not fill up.
    let mut file = tempfile::tempfile()?;
    let workers = commands.into_iter().map(|it| start(it, &file));
    let outcome = wait(workers.collect::<Result<_>>()?, timeout);
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    let output = String::from_utf8_lossy(&bytes);
    match (outcome, output.lines().rfind(|it| !it.trim().is_empty())) {
        (Ok(()), _) => Ok(output.into_owned()),
        (Err(error), Some(line)) => bail!("{error}, after `{}`", line.escape_debug()),
        (Err(error), None) => Err(error),
    }
}

fn start(mut command: Command, output: &File) -> Result<Worker> {
    command.stdout(output.try_clone()?);
    let child = command.stderr(output.try_clone()?).spawn();
    let program = command.get_program().display();
    (child.map(Worker)).with_context(|| format!("cannot run {program}"))
}

fn wait(mut workers: Vec<Worker>, timeout: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < timeout {
        thread::sleep(POLL_INTERVAL);
        let mut is_over = true;
        for worker in &mut workers {
            match worker.0.try_wait()? {
                Some(status) if !status.success() => bail!("it ended with {status}"),
                status => is_over &= status.is_some(),
            }
        }
        if is_over {
            return Ok(());
        }
    }
    bail!(
        "it had not ended in {}",
        humantime::format_duration(timeout)
    )
}
