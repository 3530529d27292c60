//! The threads of this process: where they run, and their CPU time.
#![allow(unsafe_code)]

use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;
use rustix::thread::{Pid, gettid};

use super::cores::Core;

/// A thread spins if, with no work, it is found awake this many times at this interval.
const LOOKS: usize = 20;
const INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
struct Thread(libc::pid_t);

impl Thread {
    fn is_runnable(self) -> bool {
        let status = fs::read_to_string(format!("/proc/self/task/{}/status", self.0));
        status.is_ok_and(|it| it.contains("State:\tR"))
    }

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
    pub(super) fn without_spinning(mut self) -> Self {
        let caller = Thread(gettid().as_raw_pid());
        let mut spinning: Vec<_> = self.0.iter().copied().filter(|&it| it != caller).collect();
        for _ in 0..LOOKS {
            thread::sleep(INTERVAL);
            spinning.retain(|it| it.is_runnable());
        }
        self.0.retain(|it| !spinning.contains(it));
        self
    }

    pub(super) fn cpu_seconds(&self) -> f64 {
        self.0.iter().map(|it| it.cpu_seconds()).sum()
    }
}
