//! Aborts before, between and beside transfers. `conformance::abort` has those in mid-stream.

use std::mem;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Context, RecvComm, Result, SendComm};

use crate::job::Job;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::rank::pair;
use crate::setup::Setup;
use crate::traffic::{KIB, MIXED, Plan, Stream, exchange, finish, poll};

const SIZES: &[usize] = &[64, 300 * KIB, 9 * KIB];

#[track_caller]
fn assert_peer_failed<T: std::fmt::Debug>(outcome: Result<T>) {
    let error = outcome.unwrap_err();
    assert_eq!(error.code(), Some(ResultCode::REMOTE_ERROR), "{error}");
}

/// The peer of each abort has a connection with a third context, which must not notice.
/// On plain rails that peer may have to abort in turn, which ends its own context's connections.
fn beside_a_bystander(abort: fn(Context, &Context) -> Result<()>) {
    for setup in Setup::principal() {
        Job::of(1).on(setup).run(|rank| {
            let survivor = rank.init()?;
            let host = match setup.fences() {
                true => &survivor,
                false => &rank.init()?,
            };
            let bystander = pair(&rank.init()?, host)?;
            abort(rank.init()?, &survivor)?;
            exchange(&bystander, Plan::once(MIXED))?;
            exchange(&pair(&survivor, &rank.init()?)?, Plan::once(MIXED))
        });
    }
}

#[test]
fn a_listener_that_closes_before_it_accepts_fails_the_connect() {
    beside_a_bystander(|aborter, survivor| {
        let device = Setup::current().device;
        let listener = aborter.listen(device)?;
        let mut connector = survivor.connector(device, listener.handle());
        assert!(connector.connect()?.is_none());
        // Time for the connect to arrive.
        exchange(&pair(survivor, &aborter)?, Plan::once(SIZES))?;
        listener.close()?;
        assert_peer_failed(poll(|| connector.connect()));
        Ok(())
    });
}

#[test]
fn a_connect_that_is_answered_and_never_claimed_fails_the_accept() {
    beside_a_bystander(|aborter, survivor| {
        let device = Setup::current().device;
        let mut listener = survivor.listen(device)?;
        let mut connector = aborter.connector(device, listener.handle());
        assert!(connector.connect()?.is_none());
        for _ in 0..2 {
            // Time for the connect to arrive, and then the answer.
            exchange(&pair(&aborter, survivor)?, Plan::once(SIZES))?;
            assert!(listener.accept()?.is_none());
        }
        drop(connector);
        aborter.finalize()?;
        assert_peer_failed(poll(|| listener.accept()));
        Ok(())
    });
}

#[test]
fn an_idle_abort_fails_the_peers_next_request() {
    beside_a_bystander(|aborter, survivor| {
        let (outgoing, incoming) = (pair(survivor, &aborter)?, pair(&aborter, survivor)?);
        exchange(&outgoing, Plan::once(SIZES))?;
        exchange(&incoming, Plan::once(SIZES))?;
        outgoing.1.close()?;
        incoming.0.close()?;
        aborter.finalize()?;
        assert_peer_failed(Stream::new(&incoming.1, Plan::once(SIZES))?.run_to(1));
        assert_peer_failed(Stream::new(&outgoing.0, Plan::endless(SIZES))?.run_to(usize::MAX));
        Ok(())
    });
}

/// A late write would hit unmapped pages: the simulator then aborts, and `tcp` faults.
#[test]
fn a_receive_that_nothing_has_met_may_be_unmapped() {
    beside_a_bystander(|aborter, survivor| {
        let (sender, receiver) = pair(survivor, &aborter)?;
        let (from, mut into) = (sender.register(SIZES[1])?, receiver.register(SIZES[1])?);
        let request = poll(|| receiver.irecv(&mut [into.slot(.., 0)]))?;
        // Time for the sender to hear of it.
        exchange(&pair(survivor, &aborter)?, Plan::once(SIZES))?;
        drop(request);
        into.deregister()?;
        let send = || finish(&mut poll(|| sender.isend(&from, .., 0))?);
        // Under SENDRECV a socket may take the first few.
        assert_peer_failed((0..).try_for_each(|_: usize| send()));
        Ok(())
    });
}

/// Leaves both ends with a full window, and then aborts one.
fn abort_in_mid_stream((sender, receiver): (SendComm, RecvComm), round: usize) -> Result<()> {
    let plan = Plan {
        seed: 1000 * round,
        window: 4,
        ..Plan::endless(SIZES)
    };
    let (mut out, mut into) = (Stream::new(&sender, plan)?, Stream::new(&receiver, plan)?);
    poll(|| Ok((out.step()? | into.step()? | (into.finished > round % 4)).then_some(())))?;
    out.post()?;
    match round % 2 {
        0 => drop((out, into)),
        _ => drop((into, out)),
    }
    Ok(())
}

/// Each round's messages differ, so one that reached a successor would fail its check. With so few
/// open at once, ids, keys and addresses all come round again.
#[test]
fn connections_that_follow_aborted_ones_get_only_their_own_messages() {
    for setup in Setup::principal() {
        let job = Job::of(1).on(setup).set("EFA_SIM_JITTER_US", 2000);
        job.run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            (0..16).try_for_each(|round| abort_in_mid_stream(pair(&here, &there)?, round))
        });
    }
}

#[test]
fn a_bystander_keeps_its_traffic_through_repeated_aborts_of_sends() {
    for setup in [Setup::TCP, Setup::P5] {
        Job::of(1).on(setup).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            let (bystander, plan) = (pair(&here, &there)?, Plan::endless(SIZES));
            let mut out = Stream::new(&bystander.0, plan)?;
            let mut into = Stream::new(&bystander.1, plan)?;
            for round in 1..=8 {
                abort_in_mid_stream(pair(&here, &there)?, 2 * round)?;
                let goal = into.finished + 2 * plan.window;
                poll(|| Ok((out.step()? | into.step()? | (into.finished > goal)).then_some(())))?;
            }
            Ok(())
        });
    }
}

#[test]
fn finalize_gives_back_every_endpoint_and_registration_that_was_never_closed() {
    for setup in [Setup::P5, Setup::P5_EFA, Setup::P4D] {
        on_one_machine(Job::of(1).on(setup)).run(|rank| {
            let plugin = rank.load();
            let (here, there) = (plugin.init(1)?, plugin.init(1)?);
            let unaccepted = there.listen(setup.device)?;
            let mut half_made = here.connector(setup.device, unaccepted.handle());
            assert!(half_made.connect()?.is_none());
            let (idle, busy) = (pair(&here, &there)?, pair(&here, &there)?);
            let plan = Plan::endless(MIXED);
            let (mut out, mut into) = (Stream::new(&busy.0, plan)?, Stream::new(&busy.1, plan)?);
            poll(|| Ok((out.step()? | into.step()? | (into.finished > 10)).then_some(())))?;
            mem::forget((out, into));
            mem::forget((unaccepted, half_made, idle, busy));

            let held = NicUsage::now();
            assert!(held.endpoints >= 2 * setup.rails && held.registrations >= 16 * setup.rails);
            for context in [here, there] {
                // SAFETY: all that was made from the context is forgotten, and so never used again.
                unsafe { plugin.table().finalize(context.as_ptr()) }?;
            }
            assert_eq!(NicUsage::now(), NicUsage::default());
            Ok(())
        });
    }
}

/// Under SENDRECV an abort closes the engine, whose registered packets last as long as any handle on it.
#[test]
fn no_closed_memory_handle_keeps_an_engine_that_was_replaced() {
    on_one_machine(Job::of(1).on(Setup::P4D)).run(|rank| {
        let (here, there) = (rank.init()?, rank.init()?);
        let (sender, receiver) = pair(&here, &there)?;
        let before = NicUsage::now();
        let (early, late) = (receiver.register(KIB)?, receiver.register(KIB)?);
        let mut aborted = receiver.register(KIB)?;
        early.deregister()?;
        drop(poll(|| receiver.irecv(&mut [aborted.slot(.., 0)]))?);
        aborted.deregister()?;

        let _successors = pair(&here, &there)?;
        late.deregister()?;
        drop((sender, receiver));
        assert_eq!(NicUsage::now().registrations, before.registrations);
        Ok(())
    });
}
