//! Pins two spinning threads to different cores, since the kernel is slow to separate them.

use anyhow::Result;
use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub(super) struct Core(usize);

impl Core {
    /// The first two cores that this thread may use, or the same core twice if it has only one.
    pub(super) fn pair() -> Result<[Self; 2]> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let first = cores.next().expect("this thread runs somewhere");
        Ok([first, cores.next().unwrap_or(first)].map(Self))
    }

    /// Pins this thread to the core. Call it after `init`, or the plugin's threads inherit the
    /// mask.
    pub(super) fn pin(self) -> Result<()> {
        self.pin_thread(None)
    }

    pub(super) fn pin_thread(self, thread: Option<Pid>) -> Result<()> {
        let mut only = CpuSet::new();
        only.set(self.0);
        Ok(sched_setaffinity(thread, &only)?)
    }
}
