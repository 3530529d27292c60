//! What the `efa` fabric never gets over by itself: a lost handshake, and a lost message.

use std::thread;

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::log::Capture;

use super::flows::{Ends, Flows, Load, NAP};
use super::outage::{Outage, set_cuts};
use crate::job::{Job, Started, finish_all};
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::setup::Setup;
use crate::traffic::{KIB, Plan, Stream, stream};

const SETUPS: [Setup; 2] = [Setup::P5_EFA, Setup::P5_OLD];

/// Streams both before and after `victim` gets its `cuts`, unless they hold from the start.
fn stream_through(job: Job, victim: usize, cuts: String, is_from_start: bool) -> Started {
    job.case((victim, &cuts)).start(move |rank| {
        let context = rank.init()?;
        let cut_if = |is_time| {
            if is_time && rank.number == victim {
                set_cuts(rank, &cuts);
            }
        };
        cut_if(is_from_start);
        let ends = Ends::connect(rank, &context, &[(SENDER, RECEIVER)])?;
        let mut flows = Flows::start(rank, "only", &ends, Load::MIXED)?;
        flows.meet("flowing")?;
        cut_if(!is_from_start);
        flows.meet("cut")?;
        flows.meet("afterwards")?;
        flows.finish()?;
        rank.barrier("done");
        drop(ends);
        context.finalize()
    })
}

/// Rail 2 carries only writes, so its first packet each way is of a handshake.
#[test]
fn a_lost_handshake_is_made_again_with_or_without_failover() {
    let cases = [SENDER, RECEIVER].map(|victim| ["on", "off"].map(|failover| (victim, failover)));
    finish_all(cases.into_iter().flatten().map(|(victim, failover)| {
        let job = Job::of(2)
            .on(Setup::P5_OLD)
            .set("MULTIRAIL_FAILOVER", failover);
        stream_through(job, victim, "2:0-1:requests:out".into(), true)
    }));
}

/// The receiver's first packet answers the sender's, and is the provider's own.
#[test]
fn under_sendrecv_a_lost_handshake_is_done_without() {
    finish_all([Setup::P4D, Setup::P4D_OLD].map(|setup| {
        let job = Job::of(2).on(setup).set("EFA_SIM_SILENCE_MS", 1);
        // With jitter, our acceptance could overtake the handshake and be lost in its place.
        job.set("EFA_SIM_JITTER_US", 0).start(|rank| {
            let (context, plan) = (rank.init()?, Plan::once(&[256 * KIB]));
            if rank.number == RECEIVER {
                set_cuts(rank, "0:0-1:requests:out");
                let comm = rank.accept(&context, SENDER)?;
                let mut receiving = Stream::new(&comm, plan)?;
                thread::sleep(NAP);
                // The provider's error is in a queue that is seldom read.
                (0..10_000).try_for_each(|_| receiving.step().map(drop))?;
                rank.tell("waited", &[]);
                receiving.run_to(1)?;
                rank.barrier("done");
            } else {
                let comm = rank.connect(&context, RECEIVER)?;
                rank.hear("waited");
                stream(&comm, plan)?;
                rank.barrier("done");
            }
            context.finalize()
        })
    }));
}

#[test]
fn every_rail_loses_messages_for_a_moment() {
    let cuts: String = (0..4)
        .map(|nic| format!("{nic}:0-2:requests:out\n"))
        .collect();
    let cases = SETUPS.map(|setup| [SENDER, RECEIVER].map(|victim| (setup, victim)));
    finish_all(
        cases.into_iter().flatten().map(|(setup, victim)| {
            stream_through(Job::of(2).on(setup), victim, cuts.clone(), false)
        }),
    );
}

/// More than a rail has couriers.
const SPOKES: usize = 5;
const HUB: usize = 0;

fn lose_and_regain_a_rail_in_turn(rank: &Rank) -> Result<()> {
    let (context, log) = (rank.init()?, Capture::all_threads());
    let edges = Vec::from_iter((1..=SPOKES).map(|spoke| (HUB, spoke)));
    let ends = Ends::connect(rank, &context, &edges)?;
    let mut flows = Flows::start(rank, "all", &ends, Load::MIXED)?;
    flows.meet("flowing")?;
    let before = NicUsage::now();
    let news = |words| {
        (log.lines().iter())
            .filter(|line| line.text.contains(words))
            .count()
    };
    for spoke in 1..=SPOKES {
        for (rails, words) in [(&[0][..], " is down"), (&[], " is back in use")] {
            if rank.number == spoke {
                Outage::ERRORS.afflict(rank, rails);
            }
            flows.until(|_| rank.number != HUB || news(words) == spoke)?;
            flows.meet(&format!("{spoke}{words}"))?;
        }
    }
    let added = NicUsage::now().endpoints - before.endpoints;
    assert!((1..SPOKES).contains(&added), "{added} more endpoints");
    rank.barrier("counted");
    if rank.number == HUB {
        Outage::ERRORS.afflict(rank, &[1, 2, 3]);
    }
    flows.meet("cut")?;
    flows.meet("on-the-mended")?;
    flows.finish()?;
    rank.barrier("done");
    drop(ends);
    context.finalize()
}

#[test]
fn a_rail_comes_back_for_one_peer_after_another_on_a_few_endpoints() {
    for setup in SETUPS {
        let job = on_one_machine(Job::of(1 + SPOKES).on(setup)).longer(2);
        job.run(lose_and_regain_a_rail_in_turn);
    }
}
