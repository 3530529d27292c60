//! Patterns of traffic on which other plugins have hung.

use std::thread;
use std::time::Duration;

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Connector, Listener, RecvComm, Result, SendComm};

use crate::footprint::resident_bytes;
use crate::job::Job;
use crate::rank::{Rank, pair};
use crate::raw::assert_logged;
use crate::setup::Setup;
use crate::traffic::{
    KIB, MIB, MIXED, Plan, Stream, assert_filled, exchange, fill, finish, poll, stream,
};

#[test]
fn a_one_way_chain_flows_in_bounded_memory_whichever_link_is_slow() {
    for setup in Setup::principal() {
        // The simulator takes longer over each message, and is there in three setups.
        let stage_len = if setup.is_simulated() { 2_000 } else { 25_000 };
        let plan = Plan {
            count: 4 * stage_len,
            window: 32,
            ..Plan::once(&[64, 4 * KIB, 0, 9 * KIB, 8])
        };
        Job::of(3).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            let (to, from): (&[_], &[_]) = match rank.number {
                0 => (&[1], &[]),
                1 => (&[2], &[0]),
                _ => (&[], &[1]),
            };
            let (senders, receivers) = rank.link(&context, to, from)?;
            let mut out = senders
                .first()
                .map(|comm| Stream::new(comm, plan))
                .transpose()?;
            let mut into = receivers
                .first()
                .map(|comm| Stream::new(comm, plan))
                .transpose()?;
            let mut resident = Vec::new();
            // The first stage warms up, and each later one has its slow rank.
            for (stage, end) in (stage_len..=plan.count).step_by(stage_len).enumerate() {
                for goal in (end - stage_len..=end).step_by(500) {
                    if stage == rank.number + 1 {
                        thread::sleep(Duration::from_millis(3));
                    }
                    into.as_mut().map(|into| into.run_to(goal)).transpose()?;
                    out.as_mut().map(|out| out.run_to(goal)).transpose()?;
                }
                resident.push(resident_bytes());
            }
            assert!(
                resident[3] < resident[0] + 16 * MIB,
                "memory grew: {resident:?}"
            );
            Ok(())
        });
    }
}

#[test]
fn a_sender_that_only_retries_gets_through_to_a_late_receiver() {
    for setup in Setup::principal() {
        Job::of(2).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            if rank.number == 0 {
                let comm = rank.connect(&context, 1)?;
                let mut buffer = comm.register(MIB)?;
                fill(buffer.bytes_mut(), 0);
                let early = (0..1000).find_map(|_| comm.isend(&buffer, .., 0).transpose());
                rank.tell("retrying", &[]);
                finish(&mut early.unwrap_or_else(|| poll(|| comm.isend(&buffer, .., 0)))?)
            } else {
                let comm = rank.accept(&context, 0)?;
                rank.hear("retrying");
                thread::sleep(Duration::from_millis(200));
                stream(&comm, Plan::once(&[MIB]))
            }
        });
    }
}

/// Offers the sends on every connection, and only once all ranks have, posts the receives.
fn all_to_all(
    rank: &Rank,
    round: &str,
    sizes: &'static [usize],
    senders: &[SendComm],
    receivers: &[RecvComm],
) -> Result<()> {
    // Connection `shift` of the sender is also connection `shift` of the receiver.
    let plan = |shift: usize| Plan {
        seed: 100 * shift,
        ..Plan::once(sizes)
    };
    let outs = senders
        .iter()
        .zip(0..)
        .map(|(comm, shift)| Stream::new(comm, plan(shift)));
    let mut outs = outs.collect::<Result<Vec<_>>>()?;
    outs.iter_mut().try_for_each(Stream::post)?;
    rank.barrier(round);
    let ins = receivers
        .iter()
        .zip(0..)
        .map(|(comm, shift)| Stream::new(comm, plan(shift)));
    let mut ins = ins.collect::<Result<Vec<_>>>()?;
    poll(|| {
        let sent = outs
            .iter_mut()
            .try_fold(true, |all, out| out.step().map(|done| all & done))?;
        let all = ins
            .iter_mut()
            .try_fold(sent, |all, into| into.step().map(|done| all & done))?;
        Ok(all.then_some(()))
    })
}

fn all_pairs_among_eight(job: Job, provider: &str) {
    job.run(|rank| {
        let log = Capture::all_threads();
        let context = rank.init()?;
        assert_logged(&log, &format!("Selected provider is {provider},"));
        let to: Vec<_> = (1..rank.count)
            .map(|shift| (rank.number + shift) % rank.count)
            .collect();
        let from: Vec<_> = to.iter().copied().rev().collect();
        let (senders, receivers) = rank.link(&context, &to, &from)?;
        all_to_all(rank, "mixed", MIXED, &senders, &receivers)?;
        let large = match Setup::current().is_simulated() {
            true => &[2 * MIB],
            false => &[16 * MIB],
        };
        // One peer at a time, or the job would take 2 GiB.
        for shift in 0..to.len() {
            all_to_all(
                rank,
                &format!("large-{shift}"),
                large,
                &senders[shift..=shift],
                &receivers[shift..=shift],
            )?;
        }
        Ok(())
    });
}

#[test]
fn all_pairs_finish_with_sends_offered_first() {
    for setup in Setup::principal() {
        all_pairs_among_eight(Job::of(8).on(setup), setup.provider());
    }
}

#[test]
fn all_pairs_finish_with_sends_offered_first_on_rxm() {
    const RXM: &str = "tcp;ofi_rxm";
    // Each of its rails takes 300 MB.
    for setup in Setup::those(|setup| setup.fabric == "tcp" && setup.rails == 1) {
        all_pairs_among_eight(Job::of(8).on(setup).set("FI_PROVIDER", RXM), RXM);
    }
}

#[test]
fn one_thread_makes_256_connections_to_itself_in_random_order() {
    const COUNT: usize = 256;
    for setup in Setup::principal() {
        Job::of(1).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            let mut listeners: Vec<Listener> = (0..COUNT)
                .map(|_| context.listen(setup.device))
                .collect::<Result<_>>()?;
            let mut connectors: Vec<Connector> = listeners
                .iter()
                .map(|listener| context.connector(setup.device, listener.handle()))
                .collect();
            let mut ends: Vec<_> = (0..COUNT).map(|_| (None, None)).collect();
            let (mut order, mut rng): (Vec<_>, _) =
                ((0..2 * COUNT).collect(), fastrand::Rng::with_seed(7));
            poll(|| {
                rng.shuffle(&mut order);
                for call in &order {
                    let index = call / 2;
                    match (call % 2, &mut ends[index]) {
                        (0, (sender @ None, _)) => *sender = connectors[index].connect()?,
                        (1, (_, receiver @ None)) => *receiver = listeners[index].accept()?,
                        _ => {}
                    }
                }
                Ok(ends
                    .iter()
                    .all(|(sender, receiver)| sender.is_some() && receiver.is_some())
                    .then_some(()))
            })?;
            let pairs: Vec<_> = ends
                .into_iter()
                .filter_map(|(sender, receiver)| sender.zip(receiver))
                .collect();
            pairs.iter().zip(0..).try_for_each(|(comms, seed)| {
                exchange(
                    comms,
                    Plan {
                        seed,
                        ..Plan::once(&[8, 20_000])
                    },
                )
            })
        });
    }
}

#[test]
fn a_service_thread_connects_and_registers_while_a_progress_thread_streams() {
    for setup in Setup::principal() {
        Job::of(1).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            let busy = pair(&context, &context)?;
            let plan = Plan::endless(MIXED);
            let (mut out, mut into) = (Stream::new(&busy.0, plan)?, Stream::new(&busy.1, plan)?);
            let service = || {
                let connect_and_register = |round| {
                    busy.0.register(round * KIB)?.deregister()?;
                    busy.1.register(MIB)?.deregister()?;
                    pair(&context, &context)
                };
                (1..=64)
                    .map(connect_and_register)
                    .collect::<Result<Vec<_>>>()
            };
            let made = thread::scope(|scope| {
                let service = scope.spawn(service);
                poll(|| {
                    out.step()?;
                    into.step()?;
                    Ok((service.is_finished() && into.finished > 100).then_some(()))
                })?;
                service.join().unwrap()
            })?;
            made.iter()
                .try_for_each(|comms| exchange(comms, Plan::once(&[20_000])))
        });
    }
}

/// Each step needs the other side's engine, whose owner is by then waiting outside the plugin.
#[test]
fn a_side_that_has_stopped_calling_still_serves_its_peer() {
    const LEN: usize = 16 * MIB;
    for setup in Setup::principal() {
        Job::of(2).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            if rank.number == 0 {
                let comm = rank.connect(&context, 1)?;
                stream(&comm, Plan::once(&[LEN]))?;
                rank.tell("first-sent", &[]);

                let mut buffer = comm.register(LEN)?;
                fill(buffer.bytes_mut(), 1);
                let mut request = poll(|| comm.isend(&buffer, .., 0))?;
                rank.hear("second-received");
                finish(&mut request)
            } else {
                let comm = rank.accept(&context, 0)?;
                let mut buffer = comm.register(LEN)?;
                for message in 0..2 {
                    let mut request = poll(|| comm.irecv(&mut [buffer.slot(.., 0)]))?;
                    rank.hear("first-sent");
                    finish(&mut request)?;
                    assert_filled(buffer.bytes(), message);
                }
                rank.tell("second-received", &[]);
                Ok(())
            }
        });
    }
}

#[test]
fn a_ring_breaks_no_rule_on_uneven_and_reluctant_rails() {
    const RANKS: usize = 3;
    let plan = |sender| Plan {
        count: 21,
        seed: 1000 * sender,
        ..Plan::once(MIXED)
    };
    for (setup, seed) in Setup::all().into_iter().zip(1..) {
        Job::of(RANKS)
            .on(setup)
            .strict()
            .set("EFA_SIM_SEED", seed)
            .set("EFA_SIM_EAGAIN_PERCENT", 30)
            .set("EFA_SIM_JITTER_US", 2000)
            .set("EFA_SIM_DELAY_US", "0,3000,0")
            .set("EFA_SIM_MBPS", "0,0,500,0")
            .run(|rank| {
                let (next, previous) =
                    ((rank.number + 1) % RANKS, (rank.number + RANKS - 1) % RANKS);
                let context = rank.init()?;
                let (senders, receivers) = rank.link(&context, &[next], &[previous])?;
                let mut out = Stream::new(&senders[0], plan(rank.number))?;
                let mut into = Stream::new(&receivers[0], plan(previous))?;
                poll(|| Ok((out.step()? & into.step()?).then_some(())))?;
                rank.barrier("done");
                Ok(())
            });
    }
}
