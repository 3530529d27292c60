//! A job whose ranks drive the real plugin. Each is this program again, running only the calling test.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{self, Child, Stdio};
use std::time::Duration;
use std::{env, mem, thread};

use multirail_nccl_abi::LogLevel;
use multirail_nccl_abi::client::log::Subscription;
use multirail_nccl_abi::client::{Context, Handle, Plugin, RecvComm, Request, Result, SendComm};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::machine::{Machine, PLUGIN};
use crate::process::run;

const BYTES: usize = 1 << 20;

pub(super) struct Job<'a> {
    machine: &'a Machine,
    pub(super) id: String,
    ranks: Vec<Child>,
}

impl<'a> Job<'a> {
    /// Starts the first `started` of `size` ranks. Their logs have the levels that `NCCL_DEBUG` asks for.
    pub(super) fn start(machine: &'a Machine, started: usize, size: usize) -> Self {
        let test = thread::current().name().unwrap().to_owned();
        let id = format!("{}-{}", process::id(), &test[5..test.len().min(40)]);
        let start = |rank: usize| {
            let log = File::create(machine.place(&format!("logs/{rank}"))).unwrap();
            let mut command = machine.command(env::current_exe().unwrap());
            command
                .args(["--exact", "--nocapture", &test])
                .env("WHY_TEST_RANK", "")
                .envs([("RANK", rank), ("WORLD_SIZE", size)].map(|it| (it.0, it.1.to_string())))
                .envs([("SLURM_JOB_ID", &*id), ("MULTIRAIL_STALL_AFTER", "1s")])
                .stdout(Stdio::null())
                .stderr(log);
            command.spawn().unwrap()
        };
        let ranks = (0..started).map(start).collect();
        Self { machine, id, ranks }
    }

    pub(super) fn pid(&self, rank: usize) -> u32 {
        self.ranks[rank].id()
    }

    pub(super) fn signal(&self, rank: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.ranks[rank]), signal).unwrap();
    }

    pub(super) fn log(&self, rank: usize) -> String {
        fs::read_to_string(self.machine.path(&format!("logs/{rank}"))).unwrap()
    }

    /// Waits until each of `ranks` has logged `words`.
    #[track_caller]
    pub(super) fn await_logs(&self, ranks: &[usize], words: &str) {
        let has_all = || ranks.iter().all(|&rank| self.log(rank).contains(words));
        self.wait_for(|| has_all().then_some(()).ok_or(words.into()));
    }

    /// What `why` makes of the logs, once that is `wanted`.
    #[track_caller]
    pub(super) fn answer_from_logs(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        self.answer("logs", || (), wanted)
    }

    /// What `why` makes of the running ranks, once that is `wanted`.
    #[track_caller]
    pub(super) fn answer_from_hosts(&self, wanted: impl Fn(&Value) -> bool) -> Value {
        let ask = || {
            let (reports, _) = run(&mut self.machine.multirail("why --reports"), 0);
            self.machine.write("reports", reports);
        };
        self.answer("reports", ask, wanted)
    }

    #[track_caller]
    fn answer(&self, path: &str, prepare: impl Fn(), wanted: impl Fn(&Value) -> bool) -> Value {
        self.wait_for(|| {
            prepare();
            let words = format!("why --json --job {} {path}", self.id);
            let output = self.machine.multirail(&words).output().unwrap();
            let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
            let job = answer["jobs"][0].clone();
            wanted(&job).then_some(job).ok_or(format!("{answer:#}"))
        })
    }

    #[track_caller]
    pub(super) fn wait_for<T>(&self, look: impl Fn() -> std::result::Result<T, String>) -> T {
        let mut last = String::new();
        for _ in 0..300 {
            match look() {
                Ok(found) => return found,
                Err(seen) => last = seen,
            }
            thread::sleep(Duration::from_millis(200));
        }
        let logs = String::from_iter((0..self.ranks.len()).map(|rank| self.log(rank)));
        panic!("it never came: {last}\n{logs}");
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        for rank in &mut self.ranks {
            _ = rank.kill();
            _ = rank.wait();
        }
    }
}

pub(super) struct Rank {
    pub(super) number: usize,
    size: usize,
    context: Context,
}

/// Tries until `step` gives something.
pub(super) fn poll<T>(mut step: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        if let Some(done) = step()? {
            return Ok(done);
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// If this process is a rank, runs `program` and then idles until it is killed.
#[allow(unsafe_code)]
pub(super) fn if_a_rank(program: impl FnOnce(&Rank) -> Result<()>) {
    if env::var_os("WHY_TEST_RANK").is_none() {
        return;
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let [number, size] = ["RANK", "WORLD_SIZE"].map(|it| env::var(it).unwrap().parse().unwrap());
    let host = format!("host-{number}");
    // SAFETY: `host` has that length, and only this thread's new namespace is renamed. Without root,
    // all ranks keep the machine's name.
    unsafe {
        if libc::unshare(libc::CLONE_NEWUTS) == 0 {
            libc::sethostname(host.as_ptr().cast(), host.len());
        }
    }
    let shows_info = env::var("NCCL_DEBUG").is_ok_and(|level| level == "INFO");
    let _log = Subscription::new(move |line| {
        // As NCCL's `debug.cc` writes them.
        let (place, text) = (format!("{host}:{0}:{0} [0]", process::id()), &line.text);
        match line.level {
            LogLevel::WARN => eprintln!("\n[2027-01-01 07:00:00] {place} a.rs:1 NCCL WARN {text}"),
            _ if shows_info => eprintln!("{place} NCCL INFO {text}"),
            _ => {}
        }
    });
    // SAFETY: it is this project's plugin.
    let plugin = unsafe { Plugin::load(format!("./{PLUGIN}"), None) }.unwrap();
    let rank = Rank {
        number,
        size,
        context: plugin.init(1).unwrap(),
    };
    eprintln!("ended with {:?}", program(&rank));
    idle()
}

pub(super) fn idle() -> ! {
    loop {
        thread::park();
    }
}

impl Rank {
    /// Connects to the rank `step` places on, and accepts the one as many before. If it is not to
    /// `join`, it only listens.
    pub(super) fn connect(&self, step: usize, joins: bool) -> Result<(SendComm, RecvComm)> {
        let path = |rank: usize| PathBuf::from(format!("handle-{step}-{}", rank % self.size));
        let mut listener = self.context.listen(0)?;
        let draft = path(self.number).with_extension("draft");
        fs::write(&draft, listener.handle().0).unwrap();
        fs::rename(draft, path(self.number)).unwrap();
        if !joins {
            idle();
        }
        let handle = poll(|| Ok(fs::read(path(self.number + step)).ok()))?;
        let mut connector = self
            .context
            .connector(0, Handle(handle.try_into().unwrap()));
        let (mut sender, mut receiver) = (None, None);
        poll(|| {
            if sender.is_none() {
                sender = connector.connect()?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            Ok(sender.as_ref().and(receiver.as_ref()).map(|_| ()))
        })?;
        Ok((sender.unwrap(), receiver.unwrap()))
    }

    /// Passes one message round a ring. The rank that is `first` sends once there is a file called `go`.
    pub(super) fn pass_round(&self, first: Option<usize>) -> Result<()> {
        let (sender, receiver) = self.connect(1, true)?;
        let (from, mut into) = (sender.register(BYTES)?, receiver.register(BYTES)?);
        let send = || {
            let mut request = poll(|| sender.isend(&from, .., 0))?;
            poll(|| Ok(request.test()?.then_some(())))
        };
        eprintln!("connected");
        if first == Some(self.number) {
            poll(|| Ok(fs::metadata("go").ok()))?;
            send()?;
        }
        let mut request = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
        poll(|| Ok(request.test()?.then_some(())))?;
        if first != Some(self.number) {
            send()?;
        }
        idle()
    }

    /// Streams to and from every other rank, until there is an error.
    pub(super) fn stream_with_all(&self) -> Result<()> {
        let mut flows = Vec::new();
        for step in 1..self.size {
            let (sender, receiver) = self.connect(step, true)?;
            let buffers = (sender.register(BYTES)?, receiver.register(BYTES)?);
            flows.push((sender, receiver, buffers, [None, None]));
        }
        let (mut done, mut has_told) = (0, false);
        poll(|| {
            for (sender, receiver, (from, into), requests) in &mut flows {
                if requests[0].is_none() {
                    requests[0] = sender.isend(from, .., 0)?;
                }
                if requests[1].is_none() {
                    requests[1] = receiver.irecv(&mut [into.slot(.., 0)])?;
                }
                for slot in requests {
                    if slot.as_mut().map(Request::test).transpose()? == Some(true) {
                        (*slot, done) = (None, done + 1);
                    }
                }
            }
            if done >= 16 && !mem::replace(&mut has_told, true) {
                eprintln!("streaming");
            }
            Ok(None)
        })
    }
}
