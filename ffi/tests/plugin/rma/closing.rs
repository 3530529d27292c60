//! Closing and deregistering are local, whatever the peers and other threads are doing.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::rma::{Signal, Window};
use multirail_nccl_abi::rma::{MrFlags, REQUESTS_MAX, Version};

use super::member::{
    Member, P5_GPU, SIGNALS, assert_reaches, at_once, counter, finish, init, register, span,
};
use crate::footprint::Footprint;
use crate::job::{Job, finish_all};
use crate::nic_usage::on_one_machine;
use crate::rank::Rank;
use crate::setup::Setup;
use crate::signals::{await_stop, stop_here};
use crate::traffic::{KIB, until};

const WINDOW_BYTES: usize = 64 * KIB;

fn everywhere(job: impl Fn() -> Job, scenario: impl Fn(&Rank) -> Result<()>) {
    finish_all([Setup::TCP, P5_GPU].map(|setup| job().on(setup).start(&scenario)));
}

/// Starts a queue's worth of signalled puts, and waits for them if `waits`.
fn burst(member: &mut Member, window: &Window, to: usize, waits: bool) -> Result<()> {
    let (put, signal) = (
        span(window, 8, 32 * KIB, 9 * KIB),
        Signal::increment(window.at(0)),
    );
    let start = |_| (member.proxy).iput_signal(member.set.to(0, to), Some(put), signal);
    let requests = (0..REQUESTS_MAX).map(start).collect::<Result<Vec<_>>>()?;
    finish(&mut member.proxy, requests.into_iter().filter(|_| waits))
}

#[test]
fn one_thread_closes_two_ranks_in_turn_with_requests_in_flight() {
    everywhere(
        || Job::of(1),
        |rank| {
            let instance = init(rank, Version::V16)?.1;
            let ranks = at_once(Member::group([&instance; 2])?, |number, mut member| {
                let window = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
                burst(&mut member, &window, 1 - number, false)?;
                Ok((window, member))
            })?;
            for (window, Member { proxy, set, comm }) in ranks {
                drop((set, proxy));
                window.deregister()?;
                comm.close()?;
            }
            instance.finalize()
        },
    );
}

#[test]
fn closing_does_not_wait_for_a_rank_that_is_stopped() {
    everywhere(
        || Job::of(2).victim(1),
        |rank| {
            let mut member = Member::join(rank)?;
            let window = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            if rank.number == 1 {
                rank.hear("registered");
                stop_here(rank);
            }
            rank.tell("registered", &[]);
            await_stop(rank);
            burst(&mut member, &window, 1, false)?;
            window.deregister()
        },
    );
}

#[test]
fn signals_that_arrive_during_and_after_a_close_end_in_an_error() {
    everywhere(
        || Job::of(2),
        |rank| {
            let mut member = Member::join(rank)?;
            let window = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            if rank.number == 1 {
                member.until(|| counter(&window, 0) > 40)?;
                burst(&mut member, &window, 0, false)?;
                drop((window, member));
                rank.hear("failed");
                return Ok(());
            }
            let bursts = std::iter::repeat_with(|| burst(&mut member, &window, 1, true));
            let error = bursts.filter_map(Result::err).next().unwrap();
            assert!(error.to_string().contains("failed: rank 1 on "), "{error}");
            rank.tell("failed", &[]);
            Ok(())
        },
    );
}

/// Nothing in NCCL makes a rank wait, once it has its signal, until the sender has seen that done.
#[test]
fn a_rank_may_close_as_soon_as_it_has_its_signal() {
    everywhere(
        || Job::of(2),
        |rank| {
            let mut member = Member::join(rank)?;
            let window = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            match rank.number {
                0 => burst(&mut member, &window, 1, true),
                _ => member.until(|| counter(&window, 0) == REQUESTS_MAX as u64),
            }
        },
    );
}

#[test]
fn a_rank_may_close_as_soon_as_its_collective_call_or_its_signal_is_done() {
    everywhere(
        || Job::of(3),
        |rank| {
            let mut member = Member::join(rank)?;
            let window = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            match rank.number {
                0 => burst(&mut member, &window, 1, true)?,
                1 => assert_reaches(&window, 0, REQUESTS_MAX as u64),
                _ => {}
            }
            Ok(())
        },
    );
}

#[test]
fn windows_and_groups_come_and_go_while_another_thread_makes_data_calls() {
    everywhere(
        || Job::of(2),
        |rank| {
            let mut member = Member::join(rank)?;
            let (comm, instance) = (member.comm.clone(), init(rank, Version::V16)?.1);
            let (window, is_over) = (
                register(&comm, WINDOW_BYTES, SIGNALS)?,
                AtomicBool::new(false),
            );
            let sent = at_once([Some(&mut member), None], |_, member| {
                let mut sent = 0;
                if let Some(member) = member {
                    while !is_over.load(Ordering::Relaxed) {
                        burst(member, &window, 1 - rank.number, true)?;
                        sent += REQUESTS_MAX as u64;
                    }
                    return Ok(sent);
                }
                until(|| counter(&window, 0) > 0);
                for _ in 0..10 {
                    let _set = comm.create_context(17)?;
                    register(&comm, WINDOW_BYTES, MrFlags::empty())?.deregister()?;
                }
                Member::group([&instance])?;
                is_over.store(true, Ordering::Relaxed);
                Ok(sent)
            })?[0];
            rank.tell(&format!("sent-{}", rank.number), &sent.to_ne_bytes());
            let received = rank.hear(&format!("sent-{}", 1 - rank.number));
            assert_reaches(&window, 0, u64::from_ne_bytes(received.try_into().unwrap()));
            rank.barrier("counted");
            Ok(())
        },
    );
}

#[test]
fn a_put_into_a_window_that_is_gone_fails_and_the_others_go_on() {
    everywhere(
        || Job::of(2),
        |rank| {
            let mut member = Member::join(rank)?;
            let gone = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            let kept = register(&member.comm, WINDOW_BYTES, SIGNALS)?;
            if rank.number == 1 {
                gone.deregister()?;
                rank.tell("deregistered", &[]);
            } else {
                rank.hear("deregistered");
                let error = burst(&mut member, &gone, 1, true).unwrap_err().to_string();
                assert!(error.contains("withdrawn"), "{error}");
            }
            burst(&mut member, &kept, 1 - rank.number, true)?;
            rank.barrier("sent");
            assert_reaches(&kept, 0, REQUESTS_MAX as u64);
            Ok(())
        },
    );
}

/// NCCL deregisters its windows before it stops its proxy threads.
#[test]
fn a_window_may_be_deregistered_while_another_thread_still_puts_from_it() {
    everywhere(
        || Job::of(1),
        |rank| {
            let mut member = Member::join(rank)?;
            let (comm, window) = (
                member.comm.clone(),
                member.comm.register(WINDOW_BYTES, SIGNALS)?,
            );
            at_once([Some(&mut member), None], |_, member| {
                let Some(member) = member else {
                    until(|| window.counter(0) > 40);
                    // SAFETY: the handle outlasts this call, and dropping `window` repeats it harmlessly.
                    return unsafe { comm.table().dereg_mr_sym(comm.as_ptr(), window.mhandle()) };
                };
                let mut bursts = std::iter::repeat_with(|| burst(member, &window, 0, true));
                let errors = [bursts.find_map(Result::err), bursts.next().unwrap().err()];
                for error in errors.map(|it| it.unwrap().to_string()) {
                    assert!(error.contains("ncclRemoteError"), "{error}");
                }
                Ok(())
            })
            .map(drop)
        },
    );
}

#[test]
fn windows_that_come_and_go_leave_nothing_behind() {
    Job::of(1).run(|rank| {
        let member = Member::join(rank)?;
        let cycle = |count| (0..count).try_for_each(|_| member.comm.register(0, SIGNALS).map(drop));
        cycle(1100)?;
        let before = Footprint::now();
        cycle(4000)?;
        before.assert_restored();
        Ok(())
    });
}

#[test]
fn finalize_reclaims_groups_and_listeners_that_were_never_closed() {
    everywhere(
        || on_one_machine(Job::of(1)),
        |rank| {
            let abandon = |closes_coll| -> Result<()> {
                let (net, instance) = init(rank, Version::V16)?;
                let [mut member] = Member::group([&instance])?;
                let window = member.comm.register(WINDOW_BYTES, SIGNALS)?;
                burst(&mut member, &window, 0, false)?;
                let (table, comm, raw) = (
                    *member.comm.table(),
                    member.comm.as_ptr(),
                    instance.as_ptr(),
                );
                mem::forget((instance.listen(0)?, window, member, instance));
                net.finalize()?;
                // SAFETY: nothing that was made from them is used again.
                unsafe {
                    if closes_coll {
                        table.close_coll(comm)?;
                    }
                    table.finalize(raw)
                }
            };
            // The allocator takes a few rounds to settle.
            [true; 4].into_iter().try_for_each(abandon)?;
            let before = Footprint::now();
            assert_eq!(before.nics, Default::default());
            [false, true, false].into_iter().try_for_each(abandon)?;
            before.assert_restored();
            Ok(())
        },
    );
}
