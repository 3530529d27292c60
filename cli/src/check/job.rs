//! This host's place in the job, from the launcher's variables and the flags.

use anyhow::{Context, Result, bail, ensure};

use super::args::Args;
use super::hostlist::{self, HOSTS_MAX};

pub(super) const SECRET_VARIABLE: &str = "MULTIRAIL_CHECK_SECRET";

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Job {
    /// Ranks count hosts, not processes.
    pub(super) rank: usize,
    pub(super) size: usize,
    /// The hosts' names by rank, as far as they are known: at least rank 0's.
    pub(super) hosts: Vec<String>,
    /// What a host must know to be let in.
    pub(super) secret: String,
    /// Whether the launcher has started an earlier process on this host, which does the work.
    pub(super) is_spare: bool,
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    fn text(&self, name: &str) -> Result<String> {
        self.get(name)
            .with_context(|| format!("the launcher has not set {name}"))
    }

    fn number(&self, name: &str) -> Result<usize> {
        let text = self.text(name)?;
        (text.trim().parse()).with_context(|| format!("{name} is {text:?}, not a number"))
    }

    fn joined(&self, names: &[&str]) -> Result<String> {
        let values: Result<Vec<_>> = names.iter().map(|name| self.text(name)).collect();
        Ok(values?.join("/"))
    }

    /// torchrun's store has `MASTER_PORT`, so that only tells jobs apart.
    fn torchrun(&self) -> Result<Job> {
        Ok(Job {
            rank: self.number("GROUP_RANK")?,
            size: self.number("GROUP_WORLD_SIZE")?,
            hosts: vec![self.text("MASTER_ADDR")?],
            secret: self.joined(&["TORCHELASTIC_RUN_ID", "MASTER_PORT"])?,
            is_spare: self.number("LOCAL_RANK")? > 0,
        })
    }

    /// mpirun numbers processes, not hosts, and does not say where they are.
    fn mpirun(&self, [rank, size, local_size]: [&str; 3], flag: &str) -> Result<Job> {
        ensure!(
            self.number(local_size)? == 1,
            "start one process on each host, with mpirun {flag}"
        );
        Ok(Job {
            rank: self.number(rank)?,
            size: self.number(size)?,
            // Open MPI 4 makes this random key for each job, and 5 may not.
            secret: (self.get("OMPI_MCA_orte_precondition_transports")).unwrap_or_default(),
            ..Job::default()
        })
    }

    /// The step's list, since the allocation may have more hosts.
    fn srun(&self) -> Result<Job> {
        let hosts = hostlist::expand(&self.text("SLURM_STEP_NODELIST")?)
            .context("SLURM_STEP_NODELIST is not a list of hosts")?;
        let name = self.text("SLURMD_NODENAME")?;
        Ok(Job {
            rank: (hosts.iter().position(|host| *host == name))
                .with_context(|| format!("SLURM_STEP_NODELIST does not have {name}"))?,
            size: hosts.len(),
            hosts,
            secret: self.joined(&["SLURM_JOB_ID", "SLURM_STEP_ID"])?,
            is_spare: self.number("SLURM_LOCALID")? > 0,
        })
    }

    /// The innermost launcher counts: Slurm and Kubernetes often start the others.
    fn launcher(&self, args: &Args, hosts_given: usize) -> Result<Job> {
        let of_list = |rank| Job {
            rank,
            size: hosts_given,
            ..Job::default()
        };
        if let Some(rank) = args.rank {
            Ok(of_list(rank))
        } else if self.has("TORCHELASTIC_RUN_ID") {
            self.torchrun()
        } else if self.has("OMPI_COMM_WORLD_RANK") {
            let names = [
                "OMPI_COMM_WORLD_RANK",
                "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_SIZE",
            ];
            self.mpirun(names, "-N 1")
        } else if self.has("MPI_LOCALNRANKS") {
            self.mpirun(["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"], "-ppn 1")
        } else if self.has("SLURM_STEP_NODELIST") {
            self.srun()
        } else if self.has("JOB_COMPLETION_INDEX") {
            self.number("JOB_COMPLETION_INDEX").map(of_list)
        } else {
            bail!(
                "start this on every host with srun, torchrun, mpirun or an indexed Kubernetes job, or give \
                 --hosts and --rank. For one host, there is multirail doctor"
            )
        }
    }
}

impl Job {
    pub(super) fn find(args: &Args, value_of: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variables = Variables(value_of);
        let given = args.hosts.as_deref().map(hostlist::expand).transpose();
        let given = given.context("--hosts is not a list of hosts")?;
        let mut job = variables.launcher(args, given.as_ref().map_or(0, Vec::len))?;
        job.hosts = given.unwrap_or(job.hosts);
        job.secret = variables.get(SECRET_VARIABLE).unwrap_or(job.secret);

        let Self { rank, size, .. } = job;
        ensure!(
            !job.hosts.is_empty(),
            "this launcher does not say where the hosts are: give --hosts, with rank 0's first"
        );
        ensure!(rank < size, "there is no rank {rank} among {size} hosts");
        ensure!(
            (2..=HOSTS_MAX).contains(&size),
            "this needs 2 to {HOSTS_MAX} hosts, not {size}. For one, there is multirail doctor"
        );
        ensure!(
            !job.secret.is_empty(),
            "nothing tells this job from another: set {SECRET_VARIABLE} to the same random text on every host"
        );
        Ok(job)
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    const SRUN: &str = "SLURM_STEP_NODELIST=n[3-5] SLURM_JOB_NODELIST=n[1-9] SLURMD_NODENAME=n4 \
        SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_LOCALID=0 PMI_RANK=8 PMI_SIZE=24";
    const TORCHRUN: &str = "TORCHELASTIC_RUN_ID=none MASTER_ADDR=m MASTER_PORT=29500 RANK=17 \
        WORLD_SIZE=32 GROUP_RANK=2 GROUP_WORLD_SIZE=4 LOCAL_RANK=1";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 \
        OMPI_COMM_WORLD_LOCAL_SIZE=1 OMPI_MCA_orte_precondition_transports=ab-cd";
    const MPICH: &str = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=1";
    const SECRET: &str = "MULTIRAIL_CHECK_SECRET=s";

    /// The first value of a variable wins.
    fn find(variables: &[&str], flags: &str) -> String {
        let words = ["check"].into_iter().chain(flags.split_whitespace());
        let value_of = |name: &str| {
            let mut all = variables.iter().flat_map(|it| it.split_whitespace());
            all.find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        match Job::find(&Line::parse_from(words).args, value_of) {
            Ok(it) => format!(
                "{}/{} {} {} {}",
                it.rank,
                it.size,
                it.hosts.join(","),
                it.secret,
                it.is_spare
            ),
            Err(error) => format!("{error:#}"),
        }
    }

    #[test]
    fn the_innermost_launcher_gives_the_place() {
        for (variables, flags, expected) in [
            (&[SRUN][..], "", "1/3 n3,n4,n5 7/0 false"),
            (
                &["SLURM_LOCALID=3", SRUN, SECRET],
                "",
                "1/3 n3,n4,n5 s true",
            ),
            (&[SRUN, TORCHRUN], "", "2/4 m none/29500 true"),
            (&[SRUN, OPEN_MPI], "--hosts a", "5/6 a ab-cd false"),
            (&[MPICH, SRUN, SECRET], "--hosts a,b", "1/2 a,b s false"),
            (
                &["JOB_COMPLETION_INDEX=1", SECRET],
                "--hosts c-[0-1].c",
                "1/2 c-0.c,c-1.c s false",
            ),
            (&[SRUN, SECRET], "--hosts a,b --rank 0", "0/2 a,b s false"),
        ] {
            assert_eq!(find(variables, flags), expected);
        }
    }

    #[test]
    fn what_is_lacking_is_named() {
        for (variables, flags, expected) in [
            (
                &["SLURM_JOB_NODELIST=n[1-9]"][..],
                "",
                "start this on every host",
            ),
            (&[OPEN_MPI], "", "give --hosts"),
            (&["JOB_COMPLETION_INDEX=1"], "", "give --hosts"),
            (&[MPICH], "--hosts a", "set MULTIRAIL_CHECK_SECRET"),
            (&["MPI_LOCALNRANKS=8", MPICH], "", "mpirun -ppn 1"),
            (&["GROUP_RANK=x", TORCHRUN], "", "GROUP_RANK is \"x\""),
            (&["GROUP_WORLD_SIZE=9999", TORCHRUN], "", "2 to 4096 hosts"),
            (&[SECRET], "--hosts a,b --rank 2", "no rank 2 among 2"),
        ] {
            let error = find(variables, flags);
            assert!(error.contains(expected), "{error}");
        }
    }
}
