//! What `init` does to the process's environment.

use std::ffi::CStr;
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::log::Capture;

use crate::job::Job;
use crate::platforms::on_ec2;
use crate::rank::Rank;
use crate::setup::Setup;

/// Runs `init` and `finalize` while other threads read the environment.
fn init_among_readers(rank: &Rank) -> Result<()> {
    const READERS: usize = 8;
    let (started, finished) = (Barrier::new(READERS + 1), AtomicBool::new(false));
    let read = || {
        started.wait();
        while !finished.load(Ordering::Relaxed) {
            // SAFETY: nothing calls `setenv`, unless the plugin has the fault that this seeks.
            let (absent, kept) = unsafe {
                (
                    libc::getenv(c"NCCL_ABSENT".as_ptr()),
                    CStr::from_ptr(libc::getenv(c"NCCL_ALGO".as_ptr())),
                )
            };
            assert_eq!((absent.is_null(), kept), (true, c"Ring"));
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        for _ in 0..READERS {
            scope.spawn(read);
        }
        started.wait();
        let outcome = rank.init().and_then(|context| context.finalize());
        finished.store(true, Ordering::Relaxed);
        outcome
    })
}

#[test]
fn init_adds_the_simple_protocol_while_other_threads_read_the_environment() {
    for (job, count) in [(Job::of(1), 2), (on_ec2(Setup::P4D, "p4d.24xlarge"), 5)] {
        job.set("NCCL_ALGO", "Ring").run(|rank| {
            let mut before: Vec<_> = env::vars_os().collect();
            before.retain(|(name, value)| name != "FI_PROVIDER" || !value.is_empty());
            init_among_readers(rank)?;

            let log = Capture::all_threads();
            rank.init()?;
            assert_eq!(log.warnings(), [""; 0], "a second init mistook our values");
            let after: Vec<_> = env::vars_os().collect();
            let added = after.strip_prefix(&before[..]).unwrap();
            assert_eq!(added.len(), count, "{added:?}");
            for (name, value) in [("FI_EFA_FORK_SAFE", "1"), ("NCCL_PROTO", "simple")] {
                assert!(added.contains(&(name.into(), value.into())), "{added:?}");
            }
            Ok(())
        });
    }
}

#[test]
fn libfabrics_own_variables_work_as_people_type_them() {
    for (provider, interface) in [(" TCP\r", "lo\r"), ("", " lo")] {
        let job = Job::of(1).set("FI_PROVIDER", provider);
        job.set("FI_TCP_IFACE", interface).run(|rank| {
            assert_eq!(rank.init()?.properties(0)?.name, c"lo");
            Ok(())
        });
    }
}
