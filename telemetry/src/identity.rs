//! Which rank of which job a process is, by its launcher's variables.

use std::env;

use serde::{Deserialize, Serialize};

/// A rank and the count of ranks. Inner launchers come first, since `srun` may start `torchrun`.
const RANKS: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

/// Schedulers come first, since operators know a job by their id.
const JOBS: [&str; 6] = [
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "RAY_JOB_ID",
    "TORCHELASTIC_RUN_ID",
    "PMIX_NAMESPACE",
];

/// The most characters that a [`word`] keeps.
pub(crate) const WORD_MAX: usize = 64;

/// A process, as far as it is known.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    /// Its rank in its job.
    pub rank: Option<u32>,
    /// Its host.
    pub host: String,
    /// Its id, as it sees that itself.
    pub pid: Option<u32>,
}

/// What a process knows of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// The process.
    pub process: Process,
    /// How many ranks its job has.
    pub ranks: Option<u32>,
    /// Its job's id.
    pub job: Option<String>,
}

impl Identity {
    /// That of this process, whose peers call its host `host`.
    pub fn of_this_process(host: String) -> Self {
        Self::new(host, std::process::id(), |name| env::var(name).ok())
    }

    fn new(host: String, pid: u32, variable: impl Fn(&str) -> Option<String>) -> Self {
        let number = |name| variable(name)?.trim().parse::<u32>().ok();
        let place = (RANKS.iter()).find_map(|(rank, ranks)| Some((number(rank)?, number(ranks))));
        let mut jobs = JOBS.iter().filter_map(|name| variable(name));
        // torchrun's id is "none" unless one is given.
        let job = jobs.find(|job| !["", "none"].contains(&job.trim()));
        Self {
            process: Process {
                rank: place.map(|(rank, _)| rank),
                host,
                pid: Some(pid),
            },
            ranks: place.and_then(|(_, ranks)| ranks),
            job: job.map(|job| word(job.trim())),
        }
    }
}

pub(crate) fn is_plain(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "_-.:*@/+#".contains(letter)
}

/// Makes `text` one word that no shell, terminal or JSON encoder would change.
pub(crate) fn word(text: &str) -> String {
    let plain = |letter| if is_plain(letter) { letter } else { '_' };
    text.chars().map(plain).take(WORD_MAX).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rank_is_the_innermost_launchers_and_the_job_the_schedulers() {
        const SLURM: &str = "SLURM_PROCID=1,SLURM_STEP_NUM_TASKS=2,SLURM_JOB_ID=77";
        for (variables, rank, ranks, job) in [
            (SLURM.into(), Some(1), Some(2), Some("77")),
            (
                format!("{SLURM},RANK=9,WORLD_SIZE=16,TORCHELASTIC_RUN_ID=x"),
                Some(9),
                Some(16),
                Some("77"),
            ),
            (format!("{SLURM},RANK=-1"), Some(1), Some(2), Some("77")),
            (
                "RANK=3,TORCHELASTIC_RUN_ID=none".into(),
                Some(3),
                None,
                None,
            ),
            (
                "PMIX_NAMESPACE=a b]\n@1".into(),
                None,
                None,
                Some("a_b__@1"),
            ),
        ] {
            let variable = |name: &str| {
                let mut pairs = variables.split(',').filter_map(|it| it.split_once('='));
                Some(pairs.find(|pair| pair.0 == name)?.1.into())
            };
            let found = Identity::new("north".into(), 1, variable);
            let found = (found.process.rank, found.ranks, found.job.as_deref());
            assert_eq!(found, (rank, ranks, job), "{variables}");
        }
    }
}
