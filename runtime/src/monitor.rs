//! Reports on the engines: their events in the log, their metrics to `multirail top`, and a trace
//! file when a request stalls.
//!
//! # Evidence
//!
//! A dump's thread owns a copy of all that it writes, and names the file only once that is whole: the
//! plugin's test `the_last_events_go_to_a_private_file_in_which_the_stalled_request_has_no_end`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, process, thread};

use multirail_core::rdma::{Engine, Event, Stall};
use multirail_telemetry::perfetto::Trace;
use multirail_telemetry::{Publisher, Report, warn, without_sigxfsz};

use crate::headroom;
use crate::system::{self, System};

/// How often the report is brought up to date.
pub(crate) const PERIOD: Duration = Duration::from_secs(1);

/// The least time between dumps. A hang stalls many connections at once, and one dump covers them
/// all.
const DUMP_EVERY: Duration = Duration::from_secs(60);

/// The most dumps that a process writes.
const DUMPS_MAX: u32 = 16;

/// An engine, with the device and NICs under which it is reported.
pub(crate) struct MonitoredEngine {
    pub(crate) engine: Engine<System>,
    pub(crate) device: usize,
    /// By rail.
    pub(crate) nics: Vec<String>,
}

impl fmt::Display for MonitoredEngine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device {}: {}", self.device, self.nics.join(", "))
    }
}

pub(crate) struct Monitor {
    /// `None` once publishing has failed.
    publisher: Option<Publisher>,
    published: Report,
    due_at: Instant,
    /// The counts of the engines that have closed.
    closed_totals: Report,
    dump_folder: Option<PathBuf>,
    last_dump: Option<(Instant, PathBuf)>,
}

impl Monitor {
    pub(crate) fn new(dump_folder: Option<PathBuf>) -> Self {
        Self {
            publisher: Publisher::new().inspect_err(give_up_publishing).ok(),
            published: Report::default(),
            due_at: Instant::now(),
            closed_totals: Report::default(),
            dump_folder,
            last_dump: None,
        }
    }

    /// Keeps the counts of an engine that has closed, so that no published counter ever falls.
    pub(crate) fn keep_totals_of(&mut self, closed: &MonitoredEngine) {
        let device = self.closed_totals.device(closed.device, &closed.nics);
        device.metrics += &closed.engine.metrics().totals();
    }

    pub(crate) fn publish_if_due<'a>(
        &mut self,
        all: impl ExactSizeIterator<Item = &'a MonitoredEngine>,
    ) {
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

    /// Gives `None` if memory is short, since a failed allocation would abort a job that still
    /// works.
    fn report<'a>(
        &self,
        all: impl ExactSizeIterator<Item = &'a MonitoredEngine>,
    ) -> Option<Report> {
        headroom::check(headroom::to_report(all.len())).ok()?;
        let mut report = self.closed_totals.clone();
        for it in all {
            let device = report.device(it.device, &it.nics);
            device.metrics += &it.engine.metrics();
            device.journals.push(it.engine.journal());
        }
        Some(report)
    }

    /// Logs an event of `source`. A stall's dump covers `all` the engines.
    pub(crate) fn log_event<'a>(
        &mut self,
        event: Event,
        source: &MonitoredEngine,
        all: impl ExactSizeIterator<Item = &'a MonitoredEngine>,
    ) {
        // Every engine of a device reports unequal rails, so log only the first.
        static UNEQUAL_RAILS: Once = Once::new();
        match event {
            Event::UnequalRails { .. } => UNEQUAL_RAILS.call_once(|| warn!("{event}")),
            Event::RailUp { .. } => log::info!("{event} ({source})"),
            Event::Stall(stall) => self.log_stall(&stall, source, all),
            _ => warn!("{event} ({source})"),
        }
    }

    fn log_stall<'a>(
        &mut self,
        stall: &Stall,
        source: &MonitoredEngine,
        all: impl ExactSizeIterator<Item = &'a MonitoredEngine>,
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
        warn!("{stall} ({source}). {advice}");
    }
}

fn give_up_publishing(error: &io::Error) {
    warn!("`multirail top` and `multirail metrics` will not see this process: {error}");
}

/// The name includes the time, because containers repeat host names and process ids.
fn dump_name() -> String {
    let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
    let (host, time) = (system::host_name(), time.replace([':', '-'], ""));
    format!("multirail-{host}-{}-{time}.json", process::id())
}

/// Writes on a thread that nobody joins: the folder may be on a file server that hangs too.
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

/// The process may end in the middle of this, so the file gets its name only once it is whole.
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
