//! The commands that look at the multirail processes of this host.

pub mod metrics;
pub mod top;
pub mod trace;

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use multirail_telemetry::{Report, read_reports};

/// A process whose report is this old is stopped or stuck, not merely busy.
pub(crate) const STALE_AFTER: Duration = Duration::from_secs(3);

/// Which processes to look at.
#[derive(Debug, clap::Args)]
struct ProcessFilter {
    /// Only these processes, rather than all of yours. Root sees everyone's
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
}

/// A process, with an empty report if that could not be read.
struct Process {
    id: u32,
    command: String,
    confirmed_at: SystemTime,
    report: Report,
    unreadable: Option<std::io::Error>,
}

impl Process {
    fn age(&self) -> Duration {
        self.confirmed_at.elapsed().unwrap_or_default()
    }

    fn read_error(&self) -> Option<String> {
        let error = self.unreadable.as_ref()?;
        Some(format!("process {} cannot be read: {error}", self.id))
    }
}

impl ProcessFilter {
    /// The chosen processes that are running now.
    fn find(&self) -> Result<Vec<Process>> {
        let is_wanted = |id| self.processes.is_empty() || self.processes.contains(&id);
        let found = read_reports(is_wanted).context("cannot list the processes in /proc")?;
        let processes = found.into_iter().map(|it| {
            let (report, unreadable) = match it.report {
                Ok(report) => (report, None),
                Err(error) => (Report::default(), Some(error)),
            };
            Process {
                id: it.process,
                command: it.command,
                confirmed_at: it.confirmed_at,
                report,
                unreadable,
            }
        });
        Ok(processes.collect())
    }

    /// As [`find`](Self::find), but it is an error if a process that was named is not running.
    fn find_all(&self) -> Result<Vec<Process>> {
        let found = self.find()?;
        let is_missing = |id: &&u32| !found.iter().any(|process| process.id == **id);
        if let Some(id) = self.processes.iter().find(is_missing) {
            bail!("process {id} has ended, is not running multirail, or is another user's");
        }
        Ok(found)
    }
}
