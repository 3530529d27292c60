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

use multirail_core::rdma::{ConnectionName, Engine, Event, ProcessName, Stall, Suspect};
use multirail_telemetry::perfetto::Trace;
use multirail_telemetry::tag::{Kind, Tag};
use multirail_telemetry::{DeviceReport, Fault, Process, Publisher, Report, warn, without_sigxfsz};

use crate::system::{self, System};
use crate::{headroom, identity};

/// How often the report is brought up to date.
pub(crate) const PERIOD: Duration = Duration::from_secs(1);

/// The least time between dumps. A hang stalls many connections at once, and one dump covers them
/// all.
const DUMP_EVERY: Duration = Duration::from_secs(60);

/// An engine counts its stalled connections within this time of a stall's report.
const COUNTED_WITHIN: Duration = Duration::from_secs(5);

/// The most dumps that a process writes.
const DUMPS_MAX: u32 = 16;

const WHOSE_IS_UNKNOWN: &str = "Nothing here shows yet whether our NIC or the peer's is at fault";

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

/// A stall that has been reported, and is not known to have ended.
struct LastingStall {
    device: usize,
    connection: ConnectionName,
    reported_at: Instant,
    line: String,
}

pub(crate) struct Monitor {
    /// `None` once publishing has failed.
    publisher: Option<Publisher>,
    published: Report,
    due_at: Instant,
    /// The counts of the engines that have closed.
    closed_totals: Report,
    stalls: Vec<LastingStall>,
    dump_folder: Option<PathBuf>,
    last_dump: Option<(Instant, PathBuf)>,
}

impl Monitor {
    pub(crate) fn new(dump_folder: Option<PathBuf>) -> Self {
        let own = identity::read();
        if let Some(rank) = own.process.rank {
            let tag = Tag::new(Kind::Started, own);
            log::info!("This process is rank {rank} of its job {tag}");
        }
        Self {
            stalls: Vec::new(),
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
        let Some(mut report) = self.report(all) else {
            return;
        };
        self.add_findings(&mut report);
        let Some(publisher) = &mut self.publisher else {
            self.published = report;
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

    /// Adds who this process is, the stalls that last, and whose NIC keeps each rail down.
    fn add_findings(&mut self, report: &mut Report) {
        report.identity = Some(identity::own());
        // The stall of a connection that has failed or closed has no event for its end.
        self.stalls.retain(|stall| {
            let device = report.devices.iter().find(|it| it.number == stall.device);
            stall.reported_at.elapsed() < COUNTED_WITHIN
                || device.is_some_and(|it| it.metrics.stalled > 0)
        });
        report.lines = self.stalls.iter().map(|it| it.line.clone()).collect();
        for device in &mut report.devices {
            let before = (self.published.devices.iter()).find(|it| it.number == device.number);
            for (rail, now) in device.metrics.rails.iter().enumerate() {
                let last = before.and_then(|it| *it.faults.get(rail)?);
                let earlier = before.and_then(|it| it.metrics.rails.get(rail));
                let peers = device.metrics.peers;
                let fault = Fault::of([earlier.unwrap_or(&Default::default()), now], last, peers);
                device.faults.push(fault);
                let lines = fault.map_or(Vec::new(), |it| fault_lines(it, device, rail));
                if fault != last && fault != Some(Fault::Unknown) {
                    lines.iter().for_each(|line| warn!("{line}"));
                }
                report.lines.extend(lines);
            }
        }
        report.lines.truncate(Report::LINES_MAX);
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
            Event::RailDown { rail, host, .. } => {
                let tag = identity::tag_about(Kind::RailDown, host, ProcessName::default());
                let tag = on_rail(tag, rail, &source.nics);
                warn!("{event} ({source}). {WHOSE_IS_UNKNOWN} {tag}");
            }
            Event::RailUp { rail, host, .. } => {
                let tag = identity::tag_about(Kind::RailUp, host, ProcessName::default());
                log::info!("{event} ({source}) {}", on_rail(tag, rail, &source.nics));
            }
            Event::StallEnded { connection, .. } => {
                let ended = (source.device, connection);
                self.stalls.retain(|it| (it.device, it.connection) != ended);
                warn!("{event} {}", identity::resumed(connection));
            }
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
        let line = format!("{stall} ({source}) {}", stall_tag(stall, &source.nics));
        warn!("{line}. {advice}");
        let key = (source.device, stall.connection);
        self.stalls.retain(|it| (it.device, it.connection) != key);
        if self.stalls.len() < Report::LINES_MAX {
            self.stalls.push(LastingStall {
                device: source.device,
                connection: stall.connection,
                reported_at: Instant::now(),
                line,
            });
        }
    }
}

fn stall_tag(stall: &Stall, nics: &[String]) -> Tag {
    let (kind, rail) = match stall.wait.reason.suspect() {
        Suspect::Peer => (Kind::PeerStall, None),
        Suspect::Network(rail) => (Kind::PathStall, rail),
        Suspect::OwnNic => (Kind::NicStall, None),
        Suspect::OwnUser => (Kind::UserStall, None),
    };
    let tag = identity::tag_about(kind, stall.peer_host, stall.peer_process);
    let tag = identity::of_stall(tag, stall.connection, stall.time);
    rail.into_iter()
        .fold(tag, |tag, rail| on_rail(tag, rail, nics))
}

fn on_rail(mut tag: Tag, rail: usize, nics: &[String]) -> Tag {
    (tag.rail, tag.nic) = (Some(rail), nics.get(rail).cloned());
    tag
}

/// Says whose NIC keeps `rail` down: in one line if it is ours, and otherwise in one for each host.
fn fault_lines(fault: Fault, device: &DeviceReport, rail: usize) -> Vec<String> {
    let tag = |kind| on_rail(Tag::new(kind, identity::own()), rail, &device.nics);
    let (metrics, number) = (&device.metrics.rails[rail], device.number);
    let nic = device.nics.get(rail).map_or("", String::as_str);
    let (kind, whose) = match fault {
        Fault::Ours => {
            let sign = match metrics.loopbacks_down {
                0 => "it carries nothing, and fails towards several hosts",
                _ => "it does not reach itself",
            };
            let tag = tag(Kind::NicDown);
            return vec![format!(
                "Our NIC {nic}, rail {rail} of device {number}, is at fault: {sign} {tag}"
            )];
        }
        Fault::Peer => (
            Kind::PeerNicDown,
            "The peer's NIC or the path is at fault, as ours works with other peers",
        ),
        Fault::Unknown => (Kind::RailDown, WHOSE_IS_UNKNOWN),
    };
    let line = |host: &String| {
        let mut tag = tag(kind);
        tag.peer = Some(Process {
            host: host.clone(),
            ..Process::default()
        });
        format!(
            "Our NIC {nic}, rail {rail} of device {number}, does not reach {host}. {whose} {tag}"
        )
    };
    metrics.hosts_down.iter().map(line).collect()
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
