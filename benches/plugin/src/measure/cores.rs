//! Keeps two spinning threads apart, which the scheduler is too slow to do.

use anyhow::Result;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy)]
pub(super) struct Core(usize);

impl Core {
    /// The first two that this thread may use, or its only one twice.
    pub(super) fn pair() -> Result<[Self; 2]> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let first = cores.next().expect("this thread runs somewhere");
        Ok([first, cores.next().unwrap_or(first)].map(Self))
    }

    /// Moves this thread there. Call it after `init`, or the plugin's own threads go there too.
    pub(super) fn take(self) -> Result<()> {
        let mut only = CpuSet::new();
        only.set(self.0);
        Ok(sched_setaffinity(None, &only)?)
    }
}
