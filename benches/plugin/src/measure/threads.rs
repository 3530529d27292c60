//! The threads of this process: where they run, and their CPU time.
#![allow(unsafe_code)]

use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use rustix::thread::Pid;

use super::cores::Core;

/// How long the threads are watched with nothing to do.
const IDLE_TIME: Duration = Duration::from_millis(200);
/// A thread spins if it uses this share of that time. It may have to share its core.
const SPINNING_SHARE: f64 = 0.1;

#[derive(Clone, Copy)]
struct Thread(libc::pid_t);

impl Thread {
    /// Zero if the thread has ended.
    fn cpu_seconds(self) -> f64 {
        // This is how Linux numbers a thread's clock, as `pthread_getcpuclockid` does.
        let clock = !self.0 << 3 | 6;
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: the pointer is to a local.
        unsafe { libc::clock_gettime(clock, &raw mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    }
}

/// Some of this process's threads.
pub(super) struct Threads(Vec<Thread>);

impl Threads {
    pub(super) fn all() -> Result<Self> {
        let thread = |entry: std::io::Result<fs::DirEntry>| {
            Ok(Thread(entry?.file_name().to_string_lossy().parse()?))
        };
        Ok(Self(
            fs::read_dir("/proc/self/task")?
                .map(thread)
                .collect::<Result<_>>()?,
        ))
    }

    /// Gives this thread one core and the rest another, as a host has a core for each that spins.
    pub(super) fn separate(&self) -> Result<()> {
        let [ours, theirs] = Core::pair()?;
        for thread in &self.0 {
            // It may have ended.
            _ = theirs.pin_thread(Pid::from_raw(thread.0));
        }
        ours.pin()
    }

    /// Leaves out those that spin while there is no work, since their time says nothing of its cost.
    pub(super) fn without_spinning(self) -> Self {
        let before: Vec<_> = self.0.iter().map(|&it| (it, it.cpu_seconds())).collect();
        thread::sleep(IDLE_TIME);
        let most = SPINNING_SHARE * IDLE_TIME.as_secs_f64();
        let resting = before
            .into_iter()
            .filter(|(it, start)| it.cpu_seconds() - start < most);
        Self(resting.map(|(it, _)| it).collect())
    }

    pub(super) fn cpu_seconds(&self) -> f64 {
        self.0.iter().map(|it| it.cpu_seconds()).sum()
    }
}
