//! A rank that fails or is lost. NCCL cannot abort a collective call, so each must end by itself.

use std::fs;
use std::os::fd::OwnedFd;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::log::{Capture, Subscription};
use multirail_nccl_abi::client::rma::Signal;
use multirail_nccl_abi::client::{Error, Result};
use multirail_nccl_abi::rma::{MrFlags, Version};

use super::member::{Member, P5_GPU, SIGNALS, counter, init, listen, register};
use crate::buffers::Memory;
use crate::cuda::Gpu;
use crate::job::{Job, finish_all};
use crate::metrics;
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::die_here;
use crate::traffic::until;

const VICTIM: usize = 1;

/// Runs `scenario` among three ranks, on `tcp` and on the simulator.
fn with_a_victim(scenario: impl Fn(&Rank) -> Result<()>) {
    let job = |setup| Job::of(3).on(setup).victim(VICTIM).start(&scenario);
    finish_all([Setup::TCP, P5_GPU].map(job));
}

/// A survivor that closed at once might be the one that the other blames.
#[track_caller]
fn assert_blames_the_victim(rank: &Rank, error: Error) {
    assert_eq!(error.code(), Some(ResultCode::REMOTE_ERROR), "{error}");
    assert!(error.to_string().contains(" rank 1"), "{error}");
    rank.tell(&format!("blamed-{}", rank.number), &[]);
    rank.hear(&format!("blamed-{}", 2 - rank.number));
}

#[test]
fn connect_names_a_rank_that_is_lost() {
    // With two ranks, as a connect that fails closes its endpoints.
    finish_all([Setup::TCP, P5_GPU].map(|setup| {
        Job::of(2).on(setup).victim(VICTIM).start(|rank| {
            let (listener, handles) = listen(rank, &init(rank, Version::V16)?.1)?;
            if rank.number == VICTIM {
                die_here();
            }
            rank.tell("blamed-2", &[]);
            assert_blames_the_victim(rank, listener.connect(&handles, 0).unwrap_err());
            Ok(())
        })
    }));
}

#[test]
fn registration_names_a_rank_that_is_lost_after_it_took_our_message() {
    with_a_victim(|rank| {
        let member = Member::join(rank)?;
        rank.barrier("joined");
        metrics::offer(rank);
        if rank.number == VICTIM {
            // Each of the others sends three notifications to connect, and three to register.
            for other in [0, 2] {
                metrics::once(rank, other, |it| it.counts.one_sided >= 6);
            }
            die_here();
        }
        assert_blames_the_victim(rank, register(&member.comm, 64, SIGNALS).unwrap_err());
        Ok(())
    });
}

#[test]
fn registration_names_a_rank_that_has_closed() {
    with_a_victim(|rank| {
        let member = Member::join(rank)?;
        rank.barrier("joined");
        if rank.number != VICTIM {
            assert_blames_the_victim(rank, register(&member.comm, 64, SIGNALS).unwrap_err());
        }
        Ok(())
    });
}

#[test]
fn a_rank_that_is_only_late_is_named_once_and_waited_for() {
    Job::of(2).set("MULTIRAIL_STALL_AFTER", "1s").run(|rank| {
        let member = Member::join(rank)?;
        rank.barrier("joined");
        let (log, folder) = (Capture::all_threads(), rank.folder.clone());
        let is_ours =
            |line: &str| line.contains("to register a window") && line.contains("for rank 1 on ");
        let _teller = Subscription::new(move |line| {
            if is_ours(&line.text) {
                fs::write(folder.join("warned"), []).unwrap();
            }
        });
        if rank.number == 1 {
            rank.hear("warned");
        }
        register(&member.comm, 64, SIGNALS)?;
        let count = log.warnings().iter().filter(|it| is_ours(it)).count();
        assert!(count == 1 || rank.number == 1);
        Ok(())
    });
}

/// NCCL never reads the error of its RMA thread, and by default shows no warning.
#[test]
fn a_request_to_a_lost_rank_fails_loudly_and_once() {
    with_a_victim(|rank| {
        let mut member = Member::join(rank)?;
        let signals = register(&member.comm, 8, SIGNALS)?;
        rank.barrier("registered");
        if rank.number == VICTIM {
            die_here();
        }
        let (log, signal) = (Capture::all_threads(), Signal::increment(signals.at(0)));
        let error = std::iter::repeat_with(|| member.signal(VICTIM, signal)).find_map(Result::err);
        assert!(member.signal(VICTIM, signal).is_err() && member.set.has_error()?);
        let is_ours =
            |line: &str| line.contains("failed: rank 1") && line.contains("if the job hangs");
        assert_eq!(log.warnings().iter().filter(|it| is_ours(it)).count(), 1);
        let stderr = fs::read_to_string(rank.folder.join(format!("output-{}", rank.number)));
        let is_loud = |line: &str| line.starts_with("multirail: one-sided") && is_ours(line);
        assert!(stderr.unwrap().lines().any(is_loud));

        member.signal(2 - rank.number, signal)?;
        until(|| counter(&signals, 0) == 1);
        assert_blames_the_victim(rank, error.unwrap());
        Ok(())
    });
}

/// NCCL tries a dmabuf that fails once more, with another descriptor.
#[test]
fn a_registration_that_fails_on_one_rank_fails_on_all_and_can_be_tried_again() {
    Job::of(3)
        .on(Setup::P5.with(Memory::GpuDmabuf))
        .set("EFA_SIM_GPU", "dmabuf")
        .run(|rank| {
            let mut member = Member::join(rank)?;
            let pages = Gpu::enter().allocate_pages(64);
            let fd = match rank.number {
                VICTIM => OwnedFd::from(tempfile::tempfile().unwrap()),
                _ => pages.export(),
            };
            // SAFETY: the simulator refuses a descriptor that is no dmabuf.
            let outcome = unsafe { member.comm.register_dma_buf(pages, fd, MrFlags::empty()) };
            let words = match rank.number {
                VICTIM => "cannot register",
                _ => "rank 1 could not register its part",
            };
            let error = outcome.unwrap_err().to_string();
            assert!(error.contains(words), "{error}");

            let signals = register(&member.comm, 8, SIGNALS)?;
            member.signal((rank.number + 1) % 3, Signal::increment(signals.at(0)))?;
            member.until(|| counter(&signals, 0) == 1)?;
            rank.barrier("signalled");
            Ok(())
        });
}
