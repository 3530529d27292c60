//! What `why` has found, as text and as JSON. The JSON's fields are promised to users.

use std::fmt::{self, Display};

use multirail_telemetry::Process;
use serde::Serialize;

use crate::terminal::{BAD, DOUBTFUL, FAINT, HEADING, escape, paint};
use crate::units::counted;

/// The most ranges of ranks, or processes, in one list of the text.
const LISTED_MAX: usize = 16;

#[derive(Serialize)]
pub(super) struct Answer {
    pub(super) jobs: Vec<JobAnswer>,
    /// Why reports may be missing.
    pub(super) warnings: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct JobAnswer {
    pub(super) job: Option<String>,
    /// The most awaited comes first.
    pub(super) causes: Vec<Finding>,
    /// The breaks that nothing waits for.
    pub(super) rails_down: Vec<Finding>,
    pub(super) absent_ranks: Vec<u32>,
    pub(super) findings_left_out: usize,
    pub(super) old_reports: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum What {
    Rank,
    Cycle,
    Nic,
    Path,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) kind: What,
    pub(super) name: String,
    pub(super) advice: String,
    /// The rank, or all that wait for each other.
    pub(super) processes: Vec<Process>,
    /// The NIC, or the two ends of the path.
    pub(super) nics: Vec<Nic>,
    /// All others that wait for it, directly or not.
    pub(super) waiting: Vec<Process>,
    pub(super) reports: Vec<Quote>,
}

impl Finding {
    pub(super) fn new(kind: What, name: String, advice: String) -> Self {
        Self {
            kind,
            name,
            advice,
            processes: Vec::new(),
            nics: Vec::new(),
            waiting: Vec::new(),
            reports: Vec::new(),
        }
    }
}

#[derive(Clone, Serialize)]
pub(super) struct Nic {
    pub(super) host: String,
    pub(super) rail: Option<usize>,
    /// What its host calls it, if that has reported on the rail. Each device has its own.
    pub(super) names: Vec<String>,
}

impl Display for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (host, names) = (&self.host, self.names.join(" or "));
        match self.rail {
            None => write!(f, "a NIC of {host}"),
            Some(rail) if names.is_empty() => write!(f, "the NIC of rail {rail} on {host}"),
            Some(rail) => write!(f, "NIC {names} (rail {rail}) on {host}"),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Quote {
    pub(super) from: Process,
    pub(super) text: String,
}

pub(super) fn name_of(Process { rank, host, pid }: &Process) -> String {
    match (rank, pid) {
        (Some(rank), Some(pid)) => format!("rank {rank} (process {pid} on {host})"),
        (None, Some(pid)) => format!("process {pid} on {host}"),
        (_, None) => format!("a process on {host}"),
    }
}

/// Such as `0-2, 5`. The ranks are sorted.
fn ranges(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|a, b| b - a <= 1);
    list(runs.map(|run| match (run[0], run[run.len() - 1]) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    }))
}

fn list(items: impl Iterator<Item = String>) -> String {
    let mut items = Vec::from_iter(items.take(LISTED_MAX + 1));
    if let Some(last) = items.get_mut(LISTED_MAX) {
        *last = "...".into();
    }
    items.join(", ")
}

fn names(processes: &[Process]) -> String {
    let ranks: Option<Vec<_>> = processes.iter().map(|it| it.rank).collect();
    ranks.map_or_else(|| list(processes.iter().map(name_of)), |it| ranges(&it))
}

impl Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.jobs.iter().try_for_each(|job| writeln!(f, "{job}"))?;
        (self.warnings.iter()).try_for_each(|it| writeln!(f, "{}", paint(DOUBTFUL, it)))
    }
}

impl Display for JobAnswer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(job) = &self.job {
            writeln!(f, "{}", paint(HEADING, format_args!("Job {job}")))?;
        }
        if self.causes.is_empty() {
            writeln!(f, "No rank reports a stall that still lasts.")?;
        }
        for cause in &self.causes {
            let (name, count) = (&cause.name, cause.waiting.len());
            let headline = match (cause.kind, count) {
                (What::Cycle, _) => {
                    format!(
                        "{} ranks wait for each other: {name}",
                        cause.processes.len()
                    )
                }
                (_, 0) => format!("No other rank reports a wait for {name}"),
                (_, 1) => format!("1 rank waits for {name}"),
                _ => format!("{count} ranks wait for {name}"),
            };
            write!(f, "{}\n{cause}", paint(BAD, headline))?;
        }
        if !self.absent_ranks.is_empty() {
            let (count, ranks) = (self.absent_ranks.len(), ranges(&self.absent_ranks));
            let headline = format!("Nothing is known of {}: {ranks}", counted(count, "rank"));
            writeln!(f, "{}", paint(BAD, headline))?;
            writeln!(
                f,
                "  Such a rank has not joined a communicator, or has ended, or its reports are not among these."
            )?;
        }
        for rail in &self.rails_down {
            let headline = format!("Reported down, though nothing waits for it: {}", rail.name);
            write!(f, "{}\n{rail}", paint(DOUBTFUL, headline))?;
        }
        if self.findings_left_out > 0 {
            writeln!(
                f,
                "Left out: {}.",
                counted(self.findings_left_out, "more finding")
            )?;
        }
        if self.old_reports > 0 {
            let count = counted(self.old_reports, "report");
            writeln!(f, "Left out: {count} from over 10 minutes before the last.")?;
        }
        Ok(())
    }
}

/// What follows the headline.
impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.advice)?;
        if self.kind == What::Cycle {
            writeln!(f, "  Ranks in cycles: {}", escape(&names(&self.processes)))?;
        }
        if !self.waiting.is_empty() {
            writeln!(f, "  Ranks that wait: {}", escape(&names(&self.waiting)))?;
        }
        self.reports.iter().try_for_each(|Quote { from, text }| {
            let who = from
                .rank
                .map_or_else(|| name_of(from), |it| format!("rank {it}"));
            writeln!(f, "  {}", paint(FAINT, format_args!("From {who}: {text}")))
        })
    }
}
