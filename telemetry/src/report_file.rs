//! The anonymous file: a count of changes, as 8 bytes, and then the report as JSON.
//!
//! The count is odd while the rest is being changed, so the writer never waits for a reader. The
//! file's time says when the report was last known to be current. Its writer holds a record lock,
//! which no forked child inherits, and which ends with the process.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::fs::{FlockOperation, MemfdFlags, Mode, OFlags};
use rustix::process::FlockType;

use crate::parse;
use crate::quota::Quota;
use crate::report::Report;
use crate::size_limit::without_sigxfsz;

const NAME: &str = "multirail-report";
const LINK: &str = "/memfd:multirail-report (deleted)";
const HEADER_BYTES: u64 = size_of::<u64>() as u64;

const READ_TRIES: usize = 50;

/// Shows one report at a time, until it is dropped.
#[derive(Debug)]
pub struct Publisher {
    file: File,
    changes: u64,
}

impl Publisher {
    /// Starts with an empty report.
    pub fn new() -> io::Result<Self> {
        let file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        let mut publisher = Self { file, changes: 0 };
        publisher.publish(&Report::default())?;
        Ok(publisher)
    }

    /// Replaces the report. If there is no room for all of it, as under `ulimit -f`, its journals are
    /// left out.
    pub fn publish(&mut self, report: &Report) -> io::Result<()> {
        without_sigxfsz(|| {
            self.write(report).or_else(|_| {
                let mut figures = report.clone();
                (figures.devices.iter_mut()).for_each(|device| device.journals.clear());
                self.write(&figures)
            })
        })
    }

    fn write(&mut self, report: &Report) -> io::Result<()> {
        let json = serde_json::to_vec(report)?;
        self.changes += 2;
        self.file
            .write_all_at(&(self.changes - 1).to_le_bytes(), 0)?;
        self.file.write_all_at(&json, HEADER_BYTES)?;
        self.file.set_len(HEADER_BYTES + json.len() as u64)?;
        self.file.write_all_at(&self.changes.to_le_bytes(), 0)?;
        self.confirm()
    }

    /// Says that the report is still current.
    pub fn confirm(&self) -> io::Result<()> {
        // The lock is taken each time, since it is lost if this process closes any copy of the
        // descriptor.
        rustix::fs::fcntl_lock(&self.file, FlockOperation::NonBlockingLockExclusive)?;
        self.file.set_modified(SystemTime::now())
    }
}

/// A process that shows a report.
#[derive(Debug)]
#[non_exhaustive]
pub struct ProcessReport {
    /// Its id, in the caller's namespace.
    pub process: u32,
    /// Its short name. Like every string in a report, it may hold any character.
    pub command: String,
    /// When the report was last known to be current. It does not advance while the process is
    /// stopped.
    pub confirmed_at: SystemTime,
    /// The sum of its reports, if it has several.
    pub report: io::Result<Report>,
}

/// Every other process of this host that is wanted and shows a report to the caller, by id.
///
/// Each user's reports are read up to a quota. Those beyond it are errors.
pub fn read_reports(is_wanted: impl Fn(u32) -> bool) -> io::Result<Vec<ProcessReport>> {
    let mut quotas = HashMap::new();
    let mut reports: Vec<_> = (fs::read_dir("/proc")?.flatten())
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|&process| is_wanted(process))
        .filter_map(|process| read_process(process, &mut quotas))
        .collect();
    reports.sort_by_key(|found| found.process);
    Ok(reports)
}

/// A failure before a report is open gives `None`: the process has ended, or is another user's.
fn read_process(process: u32, by_user: &mut HashMap<u32, Quota>) -> Option<ProcessReport> {
    let folder = Path::new("/proc").join(process.to_string());
    let (mut inodes, mut times, mut sum) = (HashSet::new(), Vec::new(), Report::default());
    let outcome = (fs::read_dir(folder.join("fd")).ok()?)
        .filter_map(|entry| open_if_written_by(process, &entry.ok()?.path()))
        .filter(|(_, metadata)| inodes.insert(metadata.ino()))
        .try_for_each(|(file, metadata)| {
            times.extend(metadata.modified());
            read(&file, &mut sum, by_user.entry(metadata.uid()).or_default())
        });
    let confirmed_at = times.into_iter().min()?;
    let command = fs::read(folder.join("comm")).ok()?;
    Some(ProcessReport {
        process,
        command: String::from_utf8_lossy(command.trim_ascii_end()).into(),
        confirmed_at,
        report: outcome.map(|()| sum),
    })
}

fn open_if_written_by(process: u32, descriptor: &Path) -> Option<(File, fs::Metadata)> {
    fs::read_link(descriptor).ok().filter(|to| to == LINK)?;
    // The process may have reused the descriptor by now, so opening it must not block or take a
    // terminal.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(descriptor, flags, Mode::empty()).ok()?);
    let metadata = file.metadata().ok().filter(fs::Metadata::is_file)?;
    let lock = rustix::process::fcntl_getlk(&file, &FlockType::ReadLock.into()).ok()??;
    (lock.pid?.as_raw_pid().cast_unsigned() == process).then_some((file, metadata))
}

/// Every try is charged to the quota, since the writer decides how many are needed.
fn read(mut file: &File, sum: &mut Report, quota: &mut Quota) -> io::Result<()> {
    let changes = |file: &File| {
        let mut header = [0; HEADER_BYTES as usize];
        (file.read_exact_at(&mut header, 0)).map(|()| u64::from_le_bytes(header))
    };
    for _ in 0..READ_TRIES {
        quota.take_part()?;
        let (before, mut json) = (changes(file)?, Vec::new());
        if before.is_multiple_of(2) {
            let bytes = file.metadata()?.len().saturating_sub(HEADER_BYTES);
            quota.take_bytes(bytes)?;
            file.seek(SeekFrom::Start(HEADER_BYTES))?;
            file.take(bytes).read_to_end(&mut json)?;
            if changes(file)? == before {
                return parse::add_to(sum, &json, quota);
            }
        }
        thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("its report is half written"))
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    fn read_alone(file: &File) -> io::Result<Report> {
        let mut report = Report::default();
        read(file, &mut report, &mut Quota::default()).map(|()| report)
    }

    fn report_with(sends: u64) -> Report {
        let mut report = Report::default();
        for number in 0..100 + sends as usize % 7 {
            report.device(number, &[]).metrics.counts.sends = sends;
        }
        report
    }

    #[test]
    fn a_reader_never_gets_parts_of_two_reports() {
        let mut publisher = Publisher::new().unwrap();
        publisher.publish(&report_with(0)).unwrap();
        let (file, is_over) = (publisher.file.try_clone().unwrap(), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                (1..300).for_each(|sends| publisher.publish(&report_with(sends)).unwrap());
                is_over.store(true, Ordering::Relaxed);
            });
            while !is_over.load(Ordering::Relaxed) {
                match read_alone(&file) {
                    Ok(report) => {
                        assert!(report == report_with(report.devices[0].metrics.counts.sends));
                    }
                    Err(error) => assert_eq!(error.to_string(), "its report is half written"),
                }
            }
        });
        assert!(read_alone(&file).unwrap() == report_with(299));
    }

    #[test]
    fn a_report_that_is_half_written_or_too_large_or_garbled_is_an_error() {
        let Publisher { file, .. } = Publisher::new().unwrap();
        let error = || read_alone(&file).unwrap_err().to_string();
        file.write_all_at(&3_u64.to_le_bytes(), 0).unwrap();
        assert_eq!(error(), "its report is half written");
        file.write_all_at(b"\x02\0\0\0\0\0\0\0[[", 0).unwrap();
        assert!(error().contains("garbled"), "{}", error());
        file.set_len(1 << 40).unwrap();
        assert_eq!(error(), "its user's reports exceed 128 MiB");
    }

    #[test]
    fn fields_from_another_release_may_be_there_or_missing() {
        let Publisher { file, .. } = Publisher::new().unwrap();
        let json = br#"{"new": 1, "devices": [{"metrics": {"counts": {"sends": 5, "new": 2}}}]}"#;
        file.write_all_at(json, HEADER_BYTES).unwrap();
        assert_eq!(
            read_alone(&file).unwrap().devices[0].metrics.counts.sends,
            5
        );
    }
}
