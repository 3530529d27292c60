//! More peers fall silent than a rail has probes and knocks for.

use std::thread;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Context, Receiving, RecvComm, Result, SendComm};

use super::flows::NAP;
use super::outage::{ALL_RAILS, Outage};
use crate::job::{Job, Started, finish_all};
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::{await_stop, signal, stop_here};
use crate::traffic::{Plan, Stream, poll};

const HUB: usize = 0;
const CROWD: usize = 1;
const LONER: usize = 2;

/// Each of the crowd's contexts is a peer.
const PEERS: usize = 12;
/// Leaves a rail 8 knocks and 2 probes.
const QUEUE_DEPTH: usize = 64;

fn join_the_hub(rank: &Rank, peers: usize) -> Result<Vec<(SendComm, Context)>> {
    let join = |peer| {
        let context = rank.init()?;
        rank.hear(&format!("turn-{}-{peer}", rank.number));
        Ok((rank.connect(&context, HUB)?, context))
    };
    (0..peers).map(join).collect()
}

fn admit(hub: &Rank, context: &Context, from: usize, peers: usize) -> Result<Vec<RecvComm>> {
    let admit = |peer| {
        let mut listener = hub.listen(context, from)?;
        hub.tell(&format!("turn-{from}-{peer}"), &[]);
        poll(|| listener.accept())
    };
    (0..peers).map(admit).collect()
}

fn waits_on(comms: &[RecvComm]) -> Result<Vec<Stream<'_, Receiving>>> {
    let plan = Plan {
        window: 1,
        ..Plan::endless(&[64])
    };
    comms.iter().map(|comm| Stream::new(comm, plan)).collect()
}

/// Until each of the `doomed` has failed. None of the `spared` may.
fn await_losses(
    mut doomed: Vec<Stream<'_, Receiving>>,
    spared: &mut [Stream<'_, Receiving>],
) -> Result<()> {
    while !doomed.is_empty() {
        thread::sleep(NAP);
        spared.iter_mut().try_for_each(|it| it.step().map(drop))?;
        doomed.retain_mut(|stream| {
            let error = stream.step().err();
            let code = error.as_ref().map(|error| error.code());
            assert!(code.is_none_or(|it| it == Some(ResultCode::REMOTE_ERROR)));
            error.is_none()
        });
    }
    Ok(())
}

fn lose_a_crowd(setup: Setup) -> Started {
    let job = Job::of(2).on(setup).set("OFI_NCCL_CQ_SIZE", QUEUE_DEPTH);
    job.case("cut off").start(|rank| {
        if rank.number == CROWD {
            let _peers = join_the_hub(rank, PEERS)?;
            rank.hear("admitted");
            Outage::SILENCE.afflict(rank, ALL_RAILS);
            rank.barrier("struck");
            rank.hear("lost");
            return Ok(());
        }
        let context = rank.init()?;
        let crowd = admit(rank, &context, CROWD, PEERS)?;
        rank.tell("admitted", &[]);
        rank.barrier("struck");
        await_losses(waits_on(&crowd)?, &mut [])?;
        rank.tell("lost", &[]);
        Ok(())
    })
}

fn lose_one_beside_a_stopped_crowd(setup: Setup) -> Started {
    let job = Job::of(3).on(setup).set("OFI_NCCL_CQ_SIZE", QUEUE_DEPTH);
    job.case("stopped").start(|rank| {
        if rank.number != HUB {
            let _peers = join_the_hub(rank, if rank.number == CROWD { PEERS } else { 1 })?;
            rank.hear("admitted");
            if rank.number == CROWD {
                stop_here(rank);
            } else {
                Outage::SILENCE.afflict(rank, ALL_RAILS);
                rank.tell("struck", &[]);
            }
            rank.hear("lost");
            return Ok(());
        }
        let context = rank.init()?;
        let crowd = admit(rank, &context, CROWD, PEERS)?;
        let loner = admit(rank, &context, LONER, 1)?;
        rank.tell("admitted", &[]);
        let stopped = await_stop(rank);
        rank.hear("struck");
        let mut spared = waits_on(&crowd)?;
        // The crowd has its knocks first, and would be lost first.
        for _ in 0..100 {
            thread::sleep(NAP);
            spared.iter_mut().try_for_each(|it| it.step().map(drop))?;
        }
        let outcome = await_losses(waits_on(&loner)?, &mut spared);
        signal(stopped, libc::SIGCONT);
        rank.tell("lost", &[]);
        outcome
    })
}

#[test]
fn any_number_of_silent_peers_are_lost_and_stopped_ones_hide_none() {
    finish_all([
        lose_a_crowd(Setup::P5),
        lose_a_crowd(Setup::P5_EFA),
        lose_one_beside_a_stopped_crowd(Setup::P5_EFA),
    ]);
}
