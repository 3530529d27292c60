//! Shows the engines to their operator: in the log, to `multirail top`, and in dumps of stalls.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, process, thread};

use multirail_core::rdma::{Event, Stall};
use multirail_telemetry::perfetto::Trace;
use multirail_telemetry::warn;
use multirail_telemetry::{Publisher, Report, without_sigxfsz};

use crate::raw::Engine;
use crate::{headroom, system};

/// How often the report is brought up to date.
pub(crate) const PERIOD: Duration = Duration::from_secs(1);

/// A hang stalls many connections at once, and one dump has them all.
const DUMP_EVERY: Duration = Duration::from_secs(60);

/// The most dumps that a process writes.
const DUMPS_MAX: u32 = 16;

/// An engine, and where it is.
pub(crate) struct Subject {
    pub(crate) engine: Engine,
    pub(crate) device: usize,
    /// By rail.
    pub(crate) nics: Vec<String>,
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}: {}", self.device, self.nics.join(", "))
    }
}

pub(crate) struct Monitor {
    /// `None` once it has failed.
    publisher: Option<Publisher>,
    published: Report,
    due_at: Instant,
    /// The counts of the engines that have closed.
    legacy: Report,
    dump_folder: Option<PathBuf>,
    last_dump: Option<(Instant, PathBuf)>,
}

impl Monitor {
    pub(crate) fn new(dump_folder: Option<PathBuf>) -> Self {
        Self {
            publisher: Publisher::new().inspect_err(give_up_publishing).ok(),
            published: Report::default(),
            due_at: Instant::now(),
            legacy: Report::default(),
            dump_folder,
            last_dump: None,
        }
    }

    /// Keeps the counts of an engine that is leaving, so that no total ever falls.
    pub(crate) fn inherit_from(&mut self, subject: &Subject) {
        let device = self.legacy.device(subject.device, &subject.nics);
        device.metrics += &subject.engine.metrics().totals();
    }

    pub(crate) fn publish_if_due<'a>(&mut self, all: impl ExactSizeIterator<Item = &'a Subject>) {
        let now = Instant::now();
        if now < self.due_at {
            return;
        }
        self.due_at = now + PERIOD;
        let report = self.publisher.as_ref().and_then(|_| self.report(all));
        let (Some(publisher), Some(report)) = (&mut self.publisher, report) else {
            return;
        };
        let outcome = match report == self.published {
            true => publisher.confirm(),
            false => publisher.publish(&report),
        };
        self.published = report;
        if let Err(error) = outcome {
            give_up_publishing(&error);
            self.publisher = None;
        }
    }

    /// `None` if memory is short: a job that still works must not die of being watched.
    fn report<'a>(&self, all: impl ExactSizeIterator<Item = &'a Subject>) -> Option<Report> {
        headroom::check(headroom::to_report(all.len())).ok()?;
        let mut report = self.legacy.clone();
        for subject in all {
            let device = report.device(subject.device, &subject.nics);
            device.metrics += &subject.engine.metrics();
            device.journals.push(subject.engine.journal());
        }
        Some(report)
    }

    /// Logs what has happened to `subject`, which is among `all`.
    pub(crate) fn announce<'a>(
        &mut self,
        event: Event,
        subject: &Subject,
        all: impl ExactSizeIterator<Item = &'a Subject>,
    ) {
        // Every engine finds the same, and a job has many.
        static UNEQUAL_RAILS: Once = Once::new();
        match event {
            Event::UnequalRails { .. } => UNEQUAL_RAILS.call_once(|| warn!("{event}")),
            Event::RailUp { .. } => log::info!("{event} ({subject})"),
            Event::Stall(stall) => self.announce_stall(&stall, subject, all),
            _ => warn!("{event} ({subject})"),
        }
    }

    fn announce_stall<'a>(
        &mut self,
        stall: &Stall,
        subject: &Subject,
        all: impl ExactSizeIterator<Item = &'a Subject>,
    ) {
        static DUMPS: AtomicU32 = AtomicU32::new(0);
        self.last_dump.take_if(|(at, _)| at.elapsed() >= DUMP_EVERY);
        if let (Some(folder), None) = (&self.dump_folder, &self.last_dump)
            && DUMPS.fetch_add(1, Ordering::Relaxed) < DUMPS_MAX
            && let Some(report) = self.report(all)
        {
            let path = folder.join(dump_name());
            dump_in_background(report, path.clone());
            self.last_dump = Some((Instant::now(), path));
        }
        let advice = match &self.last_dump {
            Some((_, path)) => format!("The last events go to {}", path.display()),
            None => format!("`multirail trace {}` gives the last events", process::id()),
        };
        warn!("{stall} ({subject}). {advice}");
    }
}

fn give_up_publishing(error: &io::Error) {
    warn!("`multirail top` and `multirail metrics` will not see this process: {error}");
}

/// Containers repeat host names and process ids, both side by side and when they restart.
fn dump_name() -> String {
    let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let (host, time) = (system::host_name(), time.replace([':', '-'], ""));
    format!("multirail-{host}-{}-{time}.json", process::id())
}

/// The folder may be on a file server that is as stuck as the job, and upkeep must go on.
fn dump_in_background(report: Report, path: PathBuf) {
    let dump = move || {
        if let Err(error) = without_sigxfsz(|| dump(&report, &path)) {
            warn!("Cannot write {}: {error}", path.display());
        }
    };
    if let Err(error) = thread::Builder::new()
        .name("multirail-dump".into())
        .spawn(dump)
    {
        warn!("Cannot start a thread to write the last events: {error}");
    }
}

/// Nobody waits for this, so the process may end at any point. Only a whole trace gets the name.
fn dump(report: &Report, path: &Path) -> io::Result<()> {
    let (mut trace, draft) = (Trace::default(), path.with_extension("partial"));
    trace.add(process::id(), report);
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&draft)?
        .write_all(format!("{trace}\n").as_bytes())
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_run_with_the_same_host_and_id_has_another_name_for_its_dump() {
        let first = dump_name();
        thread::sleep(Duration::from_micros(2));
        assert_ne!(dump_name(), first);
    }

    #[test]
    fn a_dump_that_fails_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("taken.json");
        fs::create_dir(&path).unwrap();
        let error = dump(&Report::default(), &path).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::IsADirectory);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
