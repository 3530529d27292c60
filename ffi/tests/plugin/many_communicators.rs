//! More communicators than a NIC has endpoints for.

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Context, Result};

use crate::job::Job;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::rank::{Rank, pair};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::traffic::{Plan, exchange};

/// Three quarters of a NIC's 256 endpoints.
const LIMIT: usize = 192;
const ADVICE: &str = "destroy communicators that are no longer needed";

/// A communicator that has opened its engine.
fn open(rank: &Rank) -> Result<Context> {
    let context = rank.init()?;
    context.listen(Setup::current().device)?;
    Ok(context)
}

fn open_many(rank: &Rank, count: usize) -> Result<Vec<Context>> {
    (0..count).map(|_| open(rank)).collect()
}

fn assert_both_ends_work(contexts: &[Context]) -> Result<()> {
    let comms = pair(&contexts[0], contexts.last().unwrap())?;
    exchange(&comms, Plan::once(&[8, 600_000]))
}

#[test]
fn where_rails_fence_those_past_the_limit_share_engines() {
    on_one_machine(Job::of(1).on(Setup::P5EN)).run(|rank| {
        let contexts = open_many(rank, 128)?;
        assert_eq!(NicUsage::now().endpoints, LIMIT * Setup::P5EN.rails);
        assert_both_ends_work(&contexts)
    });
}

#[test]
fn on_plain_rails_one_past_the_limit_is_refused_until_another_has_ended() {
    for setup in [Setup::P4D, Setup::P5_EFA, Setup::P5_2_1] {
        Job::of(1).on(setup).run(|rank| {
            let mut contexts = open_many(rank, LIMIT)?;
            let words = format!("its limit of {LIMIT} of the NIC's 256 endpoints; {ADVICE}");
            assert_refused(ResultCode::SYSTEM_ERROR, &words, || open(rank).map(drop));
            contexts.pop();
            contexts.push(open(rank)?);
            assert_both_ends_work(&contexts)
        });
    }
}

/// As on a p4d, where two GPUs have one NIC.
#[test]
fn two_processes_fill_a_nic_with_128_each_and_are_then_told_its_limit() {
    on_one_machine(Job::of(2).on(Setup::P4D)).run(|rank| {
        let contexts = open_many(rank, 128)?;
        rank.barrier("full");
        let words = format!("the 256 endpoints that the NIC has for all processes; {ADVICE}");
        assert_refused(ResultCode::SYSTEM_ERROR, &words, || open(rank).map(drop));
        rank.barrier("refused");
        assert_both_ends_work(&contexts)
    });
}

#[test]
fn on_tcp_128_open() {
    for setup in [Setup::TCP, Setup::TCP_SENDRECV] {
        let job = Job::of(1).on(setup).rails(1);
        job.run(|rank| assert_both_ends_work(&open_many(rank, 128)?));
    }
}
