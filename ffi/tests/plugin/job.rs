//! Runs a scenario in processes of its own, since a plugin's state and settings are per process.
//!
//! Each process is this binary again, running only the calling test. It skips that test's other
//! jobs, so whatever a test does outside [`Job::run`] must be harmless to repeat.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::Result;

use crate::rank::{Rank, library_path};

/// Far more than any job needs, even on a busy machine.
const WATCHDOG: Duration = Duration::from_secs(120);

const JOB: &str = "PLUGIN_TEST_JOB";
const RANK: &str = "PLUGIN_TEST_RANK";
const FOLDER: &str = "PLUGIN_TEST_FOLDER";

thread_local!(static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) });

/// What carries a job's traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    Tcp,
    /// The four NICs beside one GPU of a p5, on `efa-direct`.
    SimulatedEfa {
        unsolicited_writes: bool,
    },
}

impl Fabric {
    pub(crate) const EFA: Self = Self::SimulatedEfa {
        unsolicited_writes: true,
    };
    pub(crate) const ALL: [Self; 3] = [
        Self::Tcp,
        Self::EFA,
        Self::SimulatedEfa {
            unsolicited_writes: false,
        },
    ];
}

#[derive(Debug)]
#[must_use]
pub(crate) struct Job {
    ranks: usize,
    version: Version,
    fabric: Fabric,
    settings: Vec<(&'static str, String)>,
    victim: Option<usize>,
}

impl Job {
    /// On four rails, through the newest ABI.
    pub(crate) fn of(ranks: usize) -> Self {
        let job = Self {
            ranks,
            version: Version::V12,
            fabric: Fabric::Tcp,
            settings: Vec::new(),
            victim: None,
        };
        job.set("FI_PROVIDER", "tcp")
            .set("FI_TCP_IFACE", "lo")
            .rails(4)
    }

    pub(crate) fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    pub(crate) fn over(self, fabric: Fabric) -> Self {
        const P5: &str = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/../runtime/tests/topologies/p5.48xl-topo.xml"
        );
        let job = Self { fabric, ..self };
        match fabric {
            Fabric::Tcp => job,
            Fabric::SimulatedEfa { unsolicited_writes } => job
                .set("FI_PROVIDER", "efa")
                .set("HWLOC_XMLFILE", P5)
                .set("EFA_SIM_UNSOLICITED_WRITES", unsolicited_writes),
        }
    }

    pub(crate) fn rails(self, rails: usize) -> Self {
        self.set("OFI_NCCL_FORCE_NUM_RAILS", rails)
    }

    pub(crate) fn set(mut self, variable: &'static str, value: impl ToString) -> Self {
        self.settings.retain(|(known, _)| *known != variable);
        self.settings.push((variable, value.to_string()));
        self
    }

    /// Lets `rank` be stopped or killed. It is ended once the others have finished.
    pub(crate) fn victim(self, rank: usize) -> Self {
        Self {
            victim: Some(rank),
            ..self
        }
    }

    /// Panics unless every rank gets through `scenario` and then exits cleanly.
    pub(crate) fn run(self, scenario: impl FnOnce(&Rank) -> Result<()>) {
        let job = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
        match env::var(JOB) {
            Err(_) => self.supervise(&job),
            Ok(wanted) if wanted == job => self.take_part(scenario),
            Ok(_) => {}
        }
    }

    fn take_part(self, scenario: impl FnOnce(&Rank) -> Result<()>) -> ! {
        // SAFETY: it only asks for a signal, so that an interrupted run leaves no process behind.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let rank = Rank {
            number: env::var(RANK).unwrap().parse().unwrap(),
            count: self.ranks,
            version: self.version,
            folder: env::var_os(FOLDER).unwrap().into(),
        };
        scenario(&rank).unwrap();
        rank.tell(&format!("finished-{}", rank.number), &[]);
        process::exit(0)
    }

    fn supervise(&self, job: &str) {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let simulator = library_path().with_file_name("libefa_sim.so");
        symlink(simulator, folder.join("libefa-fi.so")).unwrap();
        let mut processes: Vec<_> = (0..self.ranks)
            .map(|rank| self.spawn(job, rank, folder))
            .collect();
        let outcome = self.await_ranks(&mut processes, folder);
        drop(processes);
        if let Err(problem) = outcome {
            for rank in 0..self.ranks {
                let output = fs::read(folder.join(format!("output-{rank}"))).unwrap();
                println!("--- rank {rank}\n{}", String::from_utf8_lossy(&output));
            }
            panic!("{problem}, in job {job}: {self:?}");
        }
    }

    fn spawn(&self, job: &str, rank: usize, folder: &Path) -> Process {
        let test = thread::current();
        let output = File::create(folder.join(format!("output-{rank}"))).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        for (name, _) in env::vars_os() {
            let prefixed = |prefix: &&str| name.as_encoded_bytes().starts_with(prefix.as_bytes());
            if ["EFA_SIM_", "FI_", "NCCL_", "OFI_NCCL_"]
                .iter()
                .any(prefixed)
            {
                command.env_remove(name);
            }
        }
        if self.fabric != Fabric::Tcp {
            command.env("FI_PROVIDER_PATH", format!("@{}", folder.display()));
            command.env("EFA_SIM_DIR", folder);
        }
        command
            .args([
                test.name().unwrap(),
                "--exact",
                "--nocapture",
                "--include-ignored",
            ])
            .envs(self.settings.iter().cloned())
            .env(JOB, job)
            .env(RANK, rank.to_string())
            .env(FOLDER, folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output);
        Process(command.spawn().unwrap())
    }

    fn await_ranks(&self, processes: &mut [Process], folder: &Path) -> Result<(), String> {
        let start = Instant::now();
        loop {
            let mut running = Vec::new();
            for (rank, Process(child)) in processes.iter_mut().enumerate() {
                let is_victim = self.victim == Some(rank);
                let finished = || folder.join(format!("finished-{rank}")).exists();
                match child.try_wait().unwrap() {
                    None if is_victim => {}
                    None => running.push(rank),
                    Some(status) if status.success() && finished() => {}
                    Some(status) if is_victim && status.signal() == Some(libc::SIGKILL) => {}
                    Some(status) => return Err(format!("rank {rank} failed ({status})")),
                }
            }
            if running.is_empty() {
                return Ok(());
            }
            if start.elapsed() > WATCHDOG {
                return Err(format!("ranks {running:?} hang"));
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
