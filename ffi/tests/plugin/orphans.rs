//! A rank that is killed on `tcp`, and whose child lives on.

use std::process::Command;

use multirail_nccl_abi::ResultCode;

use crate::job::{Job, finish_all};
use crate::rank::{RECEIVER, SENDER};
use crate::raw::assert_refused;
use crate::signals::{die_here, signal};
use crate::traffic::{MIB, Plan, finish, poll, stream};

/// Longer than a job's watchdog, so that only a failed test leaves a child to end by itself.
const CHILD_SECONDS: u32 = 150;

/// As a data loader does.
fn fork() -> u32 {
    // SAFETY: the child makes only calls that are safe after a fork.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::sleep(CHILD_SECONDS);
            libc::_exit(0);
        }
        child.try_into().unwrap()
    }
}

/// By `posix_spawn`, which runs no fork handlers.
fn spawn() -> u32 {
    let child = Command::new("sleep").arg(CHILD_SECONDS.to_string()).spawn();
    child.unwrap().id()
}

#[test]
fn a_dead_ranks_child_does_not_answer_for_it() {
    let job = |(case, start_child): (&str, fn() -> u32)| {
        Job::of(2).case(case).victim(SENDER).start(|rank| {
            let (context, plan) = (rank.init()?, Plan::once(&[MIB]));
            if rank.number == SENDER {
                let comm = rank.connect(&context, RECEIVER)?;
                stream(&comm, plan)?;
                rank.tell("child", &start_child().to_ne_bytes());
                die_here();
            }
            let comm = rank.accept(&context, SENDER)?;
            stream(&comm, plan)?;
            let (child, mut buffer) = (rank.hear_process_id("child"), comm.register(MIB)?);
            assert_refused(ResultCode::REMOTE_ERROR, "was lost", || {
                finish(&mut poll(|| comm.irecv(&mut [buffer.slot(.., 0)]))?)
            });
            signal(child.cast_signed(), libc::SIGKILL);
            Ok(())
        })
    };
    finish_all([("fork", fork as fn() -> u32), ("spawn", spawn)].map(job));
}
