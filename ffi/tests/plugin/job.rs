//! Runs a scenario in processes of its own, since a plugin's state and settings are per process.
//!
//! Each process is this binary again, running only the calling test. It skips that test's other
//! jobs, so whatever a test does outside [`Job::run`] must be harmless to repeat.

use std::cell::Cell;
use std::fmt::Debug;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use multirail_nccl_abi::Version;
use multirail_nccl_abi::client::Result;
use tempfile::TempDir;

use crate::rank::{Rank, library_path};
use crate::setup::Setup;

/// Far more than most jobs need, even on a busy machine.
const WATCHDOG: Duration = Duration::from_secs(120);

/// Words that a job's setup or settings must contain, for a developer to run only some.
const ONLY: &str = "MULTIRAIL_SETUPS";

const PROVIDER: &str = "libefa-fi.so";
const DRIVER: &str = "libcuda.so.1";
pub(crate) const GDRCOPY: &str = "libgdrapi.so.2";

const JOB: &str = "PLUGIN_TEST_JOB";
pub(crate) const CASE: &str = "PLUGIN_TEST_CASE";
const RANK: &str = "PLUGIN_TEST_RANK";
const FOLDER: &str = "PLUGIN_TEST_FOLDER";

thread_local!(static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) });

#[derive(Debug)]
#[must_use]
pub(crate) struct Job {
    /// By rank.
    setups: Vec<Setup>,
    version: Version,
    /// These override those of the setups.
    settings: Vec<(&'static str, String)>,
    victim: Option<usize>,
    watchdog: Duration,
    /// The names under which the ranks can load the simulator.
    simulator_names: &'static [&'static str],
}

impl Job {
    /// On [`Setup::TCP`], through the newest ABI.
    pub(crate) fn of(ranks: usize) -> Self {
        Self {
            setups: vec![Setup::TCP; ranks],
            version: Version::V12,
            settings: Vec::new(),
            victim: None,
            watchdog: WATCHDOG,
            simulator_names: &[PROVIDER, DRIVER, GDRCOPY],
        }
    }

    pub(crate) fn version(self, version: Version) -> Self {
        Self { version, ..self }
    }

    pub(crate) fn on(mut self, setup: Setup) -> Self {
        self.setups.fill(setup);
        self
    }

    pub(crate) fn with_rank_on(mut self, rank: usize, setup: Setup) -> Self {
        self.setups[rank] = setup;
        self
    }

    /// Makes a simulator end the process at the first error that the plugin causes.
    pub(crate) fn strict(self) -> Self {
        self.set("EFA_SIM_STRICT", true)
    }

    /// Takes the pretend CUDA driver away.
    pub(crate) fn without_cuda(self) -> Self {
        Self {
            simulator_names: &[PROVIDER],
            ..self
        }
    }

    pub(crate) fn rails(self, rails: usize) -> Self {
        self.set("OFI_NCCL_FORCE_NUM_RAILS", rails)
    }

    pub(crate) fn set(mut self, variable: &'static str, value: impl ToString) -> Self {
        self.settings.push((variable, value.to_string()));
        self
    }

    /// Names the job's case in its failure, and for [`ONLY`].
    pub(crate) fn case(self, case: impl Debug) -> Self {
        self.set(CASE, format!("{case:?}"))
    }

    /// Lets it take this many times as long as others may.
    pub(crate) fn longer(self, factor: u32) -> Self {
        Self {
            watchdog: WATCHDOG * factor,
            ..self
        }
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
        finish_all([self.start(scenario)]);
    }

    /// As [`run`](Self::run), for jobs that mostly wait, and so can go side by side.
    pub(crate) fn start(self, scenario: impl FnOnce(&Rank) -> Result<()>) -> Started {
        let job = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
        match env::var(JOB) {
            Err(_) if self.is_chosen() => Started(Some(self.launch(job))),
            Ok(wanted) if wanted == job => self.take_part(scenario),
            _ => Started(None),
        }
    }

    fn is_chosen(&self) -> bool {
        let name = format!("{} {:?}", self.setups[0], self.settings);
        env::var(ONLY).map_or(true, |words| {
            words.split(' ').all(|word| name.contains(word))
        })
    }

    fn take_part(self, scenario: impl FnOnce(&Rank) -> Result<()>) -> ! {
        // SAFETY: it only asks for a signal, so that an interrupted run leaves no process behind.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        let number: usize = env::var(RANK).unwrap().parse().unwrap();
        self.setups[number].make_current();
        let rank = Rank {
            number,
            count: self.setups.len(),
            version: self.version,
            folder: env::var_os(FOLDER).unwrap().into(),
        };
        scenario(&rank).unwrap();
        rank.tell(&format!("finished-{}", rank.number), &[]);
        process::exit(0)
    }

    fn launch(self, number: String) -> Running {
        let folder = tempfile::tempdir().unwrap();
        let simulator = library_path().with_file_name("libefa_sim.so");
        for name in self.simulator_names {
            symlink(&simulator, folder.path().join(name)).unwrap();
        }
        Running {
            processes: (0..self.setups.len())
                .map(|rank| self.spawn(&number, rank, folder.path()))
                .collect(),
            job: self,
            number,
            folder,
            since: Instant::now(),
        }
    }

    fn spawn(&self, job: &str, rank: usize, folder: &Path) -> Process {
        let test = thread::current();
        let output = File::create(folder.join(format!("output-{rank}"))).unwrap();
        let mut command = Command::new(env::current_exe().unwrap());
        self.setups[rank].prepare(&mut command, folder);
        command
            .args([
                test.name().unwrap(),
                "--exact",
                "--nocapture",
                "--include-ignored",
            ])
            // Tests provoke errors by the hundred, and check the warning of each.
            .env("MULTIRAIL_LIMIT_WARNINGS", "no")
            .envs(self.settings.iter().cloned())
            .env(JOB, job)
            .env(RANK, rank.to_string())
            .env(FOLDER, folder)
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output);
        Process(command.spawn().unwrap())
    }
}

/// Empty in a process that does not supervise the job.
#[must_use]
pub(crate) struct Started(Option<Running>);

/// Waits for all of `jobs`, and then panics if any has failed.
pub(crate) fn finish_all(jobs: impl IntoIterator<Item = Started>) {
    let mut jobs: Vec<_> = jobs.into_iter().filter_map(|job| job.0).collect();
    let mut problems = Vec::new();
    while !jobs.is_empty() {
        thread::sleep(Duration::from_millis(5));
        jobs.retain_mut(|job| match job.has_finished() {
            Ok(has_finished) => !has_finished,
            Err(problem) => {
                problems.push(job.give_up(&problem));
                false
            }
        });
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

struct Running {
    /// They must end before their folder does.
    processes: Vec<Process>,
    job: Job,
    number: String,
    folder: TempDir,
    since: Instant,
}

impl Running {
    fn has_finished(&mut self) -> Result<bool, String> {
        let mut running = Vec::new();
        for (rank, Process(child)) in self.processes.iter_mut().enumerate() {
            let is_victim = self.job.victim == Some(rank);
            let finished = || self.folder.path().join(format!("finished-{rank}")).exists();
            match child.try_wait().unwrap() {
                None if is_victim => {}
                None => running.push(rank),
                Some(status) if status.success() && finished() => {}
                Some(status) if is_victim && status.signal() == Some(libc::SIGKILL) => {}
                Some(status) => return Err(format!("rank {rank} failed ({status})")),
            }
        }
        if !running.is_empty() && self.since.elapsed() > self.job.watchdog {
            return Err(format!("ranks {running:?} hang"));
        }
        Ok(running.is_empty())
    }

    /// Ends the ranks, shows their output, and says which job had the `problem`.
    fn give_up(&mut self, problem: &str) -> String {
        self.processes.clear();
        let (job, number) = (&self.job, &self.number);
        for rank in 0..job.setups.len() {
            let output = fs::read(self.folder.path().join(format!("output-{rank}"))).unwrap();
            let output = String::from_utf8_lossy(&output);
            println!("--- job {number}, rank {rank}\n{output}");
        }
        format!(
            "{problem}, in job {number}: {}, {}, {:?}",
            job.setups[0], job.version, job.settings
        )
    }
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
