//! A path of the simulated EFA that dies under a stream.

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Comm, Result};

use crate::job::{Job, finish_all};
use crate::metrics;
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::setup::Setup;
use crate::traffic::{Direction, MIB, Plan, Stream, poll, stream};

/// One rank's error makes the other abort, as a job's launcher would have it.
fn stream_until_either_fails<D: Direction>(rank: &Rank, comm: Comm<D>) -> Result<()> {
    let mut stream = Stream::new(&comm, Plan::endless(&[MIB, 64]))?;
    let outcome = poll(|| {
        stream.step()?;
        Ok(rank
            .has_heard(&format!("failed-{}", 1 - rank.number))
            .then_some(()))
    });
    assert!(stream.finished > 0, "the path died before the stream began");
    if let Err(error) = outcome {
        assert_eq!(error.code(), Some(ResultCode::REMOTE_ERROR), "{error}");
        rank.tell(&format!("failed-{}", rank.number), &[]);
    }
    stream
        .into_buffers()
        .into_iter()
        .try_for_each(|buffer| buffer.deregister())?;
    comm.close()
}

fn fail_and_abort(rank: &Rank) -> Result<()> {
    let context = rank.init()?;
    match rank.number {
        SENDER => stream_until_either_fails(rank, rank.connect(&context, RECEIVER)?),
        _ => stream_until_either_fails(rank, rank.accept(&context, SENDER)?),
    }?;
    context.finalize()
}

#[test]
fn without_failover_a_dead_path_gives_an_error_and_the_abort_finishes() {
    for (setup, nic) in [(Setup::P5, 2), (Setup::P5_EFA, 2), (Setup::P4D, 0)] {
        for loss in ["requests", "replies", "late"] {
            Job::of(2)
                .on(setup)
                .set("MULTIRAIL_FAILOVER", "off")
                .set("EFA_SIM_CUT", format!("{nic}:300:{loss}"))
                .run(fail_and_abort);
        }
    }
}

/// Eight may share a packet, so there are still more packets than come before a cut.
const MESSAGES: usize = 4000;

fn stream_small_messages(rank: &Rank) -> Result<()> {
    let plan = Plan {
        count: MESSAGES,
        ..Plan::once(&[64, 0, 64, 64])
    };
    let context = rank.init()?;
    match rank.number {
        SENDER => stream(&rank.connect(&context, RECEIVER)?, plan),
        _ => stream(&rank.accept(&context, SENDER)?, plan),
    }?;
    metrics::offer(rank);
    rank.barrier("done");
    context.finalize()
}

/// A single error brings no warning. And only one end need have any, since the probes that follow
/// the first loss may take the second.
fn assert_that_a_message_was_lost(watcher: &Rank) -> Result<()> {
    let ends = [SENDER, RECEIVER].map(|end| metrics::after(watcher, end, MESSAGES as u64));
    let errors = ends.map(|metrics| metrics.rails[0].counts.errors);
    assert_ne!(errors, [0, 0], "the stream never met the cut");
    watcher.barrier("done");
    Ok(())
}

#[test]
fn the_loss_of_one_message_on_a_path_that_is_soon_back_loses_nothing() {
    let start = |setup, first_lost: usize| {
        let cut = format!("0:{first_lost}-{}:requests", first_lost + 1);
        let job = Job::of(3).on(setup).set("EFA_SIM_CUT", cut);
        job.start(|rank| match rank.number {
            SENDER | RECEIVER => stream_small_messages(rank),
            _ => assert_that_a_message_was_lost(rank),
        })
    };
    let setups = [Setup::P5, Setup::P5_SOLICITED];
    let jobs = [300, 303].map(|packet| setups.map(|setup| start(setup, packet)));
    finish_all(jobs.into_iter().flatten());
}
