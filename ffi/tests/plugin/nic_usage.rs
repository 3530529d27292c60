//! What this process holds of the simulated NICs.

use std::fs;

use crate::job::Job;

/// The simulator's limit on a NIC's registrations, and the size of each stretch of its lock file.
const REGISTRATIONS_MAX: usize = 262_144;

/// Makes a job's ranks share their NICs. The simulator then locks a byte for each thing taken.
pub(crate) fn on_one_machine(job: Job) -> Job {
    job.set("EFA_SIM_MACHINE", 0)
}

/// Summed over all NICs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NicUsage {
    pub(crate) endpoints: usize,
    pub(crate) queues: usize,
    pub(crate) registrations: usize,
}

impl NicUsage {
    /// All zero, unless the job is [`on_one_machine`].
    pub(crate) fn now() -> Self {
        let mut counts = [0; 3];
        for descriptor in fs::read_dir("/proc/self/fdinfo").unwrap() {
            // Another thread may have closed it.
            let info = fs::read_to_string(descriptor.unwrap().path()).unwrap_or_default();
            // A lock on a whole file is the plugin's, on its metrics.
            let locks = info.lines().filter(|line| line.starts_with("lock:"));
            for lock in locks.filter(|line| !line.ends_with("EOF")) {
                let mut numbers = lock.rsplit(' ').map(|word| word.parse::<usize>().unwrap());
                let (last, first) = (numbers.next().unwrap(), numbers.next().unwrap());
                (first..=last).for_each(|byte| counts[byte / REGISTRATIONS_MAX % 3] += 1);
            }
        }
        let [endpoints, queues, registrations] = counts;
        Self {
            endpoints,
            queues,
            registrations,
        }
    }
}
