//! A rank under `ulimit -f`, `-v` or `-n`: it works, or gets an error that names the cause.

use std::fs::{self, File};
use std::{env, iter};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Handle, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::job::{Job, finish_all};
use crate::metrics;
use crate::platforms::on_ec2;
use crate::rank::{SENDER, pair};
use crate::raw::{assert_logged, assert_refused};
use crate::setup::Setup;
use crate::traffic::{KIB, MIB, Plan, assert_usable, exchange, poll, until};

fn limit(resource: Resource, value: usize) {
    let lower = Rlimit {
        current: Some(value as u64),
        ..getrlimit(resource)
    };
    setrlimit(resource, lower).unwrap();
}

/// The rank's own output is a file, so its echo of the log must go elsewhere.
fn forbid_files() {
    rustix::stdio::dup2_stderr(File::create("/dev/null").unwrap()).unwrap();
    limit(Resource::Fsize, 0);
}

fn await_warning(log: &Capture, words: &str) {
    until(|| log.warnings().iter().any(|line| line.contains(words)));
}

#[test]
fn with_little_room_for_files_the_figures_are_still_shown() {
    const PLAN: Plan = Plan {
        count: 300,
        ..Plan::once(&[8])
    };
    Job::of(2).run(|rank| {
        if rank.number == 1 {
            metrics::after(rank, 0, 2 * PLAN.count as u64);
            rank.tell("seen", &[]);
            return Ok(());
        }
        limit(Resource::Fsize, 16 * KIB);
        let context = rank.init()?;
        exchange(&pair(&context, &context)?, PLAN)?;
        metrics::offer(rank);
        rank.hear("seen");
        Ok(())
    });
}

#[test]
fn with_no_room_for_files_each_that_is_not_written_is_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::of(1).set("MULTIRAIL_STALL_AFTER", "1s");
    (job.set("MULTIRAIL_TRACE_DIR", folder.path().display())).run(|rank| {
        let (plugin, log) = (rank.load(), Capture::all_threads());
        forbid_files();
        let context = plugin.init(1)?;
        assert_logged(&log, "will not see this process: File too large");
        let (_sender, receiver) = pair(&context, &context)?;
        let mut into = receiver.register(100)?;
        let _receive = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
        await_warning(&log, ".json: File too large");
        assert_usable(&context)
    });
    assert_eq!(fs::read_dir(folder).unwrap().count(), 0);
}

#[test]
fn with_no_room_for_the_topology_init_goes_on_without_it() {
    on_ec2(Setup::P5, "p5.48xlarge").run(|rank| {
        // The simulator writes its own files as it starts.
        let plugin = rank.load();
        let _first = plugin.init(1)?;
        let path = env::var_os("NCCL_TOPO_FILE").unwrap();
        fs::remove_file(&path).unwrap();
        forbid_files();
        plugin.init(1)?;
        assert_ne!(env::var_os("NCCL_TOPO_FILE"), Some(path));
        Ok(())
    });
}

fn mapped_bytes() -> usize {
    let statm = fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = statm.split(' ').next().unwrap().parse().unwrap();
    // SAFETY: it only reads a constant of the process.
    pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize
}

#[test]
fn with_any_address_space_to_spare_it_works_or_names_the_limit() {
    let job = |spare_mib: usize| {
        // With one arena, no thread has address space set aside for it.
        let job = Job::of(1).rails(1).set("MALLOC_ARENA_MAX", 1);
        job.case(spare_mib).start(|rank| {
            let (plugin, log) = (rank.load(), Capture::all_threads());
            limit(Resource::As, mapped_bytes() + spare_mib * MIB);
            let attempt = || -> Result<()> {
                let context = plugin.init(1)?;
                exchange(&pair(&context, &context)?, Plan::once(&[8, 64 * KIB]))
            };
            if attempt().is_err() {
                assert_logged(&log, "out of memory: check `ulimit -v`");
                assert!(spare_mib < 40, "that should have been enough");
            }
            Ok(())
        })
    };
    finish_all([1, 3, 4, 9, 10, 12, 20, 26, 32, 34, 40].map(job));
}

#[test]
fn a_listener_with_no_descriptor_for_a_connection_fails_both_ends() {
    Job::of(2).rails(1).run(|rank| {
        let context = rank.init()?;
        if rank.number == SENDER {
            let handle = Handle(rank.hear("handle").try_into().unwrap());
            until(|| rank.has_heard("starved"));
            let mut connector = context.connector(0, handle);
            // A closing listener frees descriptors, and so may yet take the `Connect`. The peer is then
            // "lost" rather than "never reached".
            assert_refused(
                ResultCode::REMOTE_ERROR,
                "connect failed: the peer on",
                || poll(|| connector.connect()),
            );
            rank.tell("failed", &[]);
            return Ok(());
        }
        let mut listener = context.listen(0)?;
        rank.tell("handle", &listener.handle().0);
        limit(Resource::Nofile, 256);
        let hoard: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
        // A note would need a descriptor.
        fs::create_dir(rank.folder.join("starved")).unwrap();
        let log = Capture::all_threads();
        let error = poll(|| listener.accept()).unwrap_err();
        assert_eq!(error.code(), Some(ResultCode::SYSTEM_ERROR));
        assert_logged(&log, "A peer cannot connect: accept: too many open files");
        assert_eq!(log.warnings().len(), 2, "closing needs no descriptor");
        drop(hoard);
        rank.hear("failed");
        Ok(())
    });
}
