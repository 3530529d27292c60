//! A peer that is stopped or killed with a message half sent.

use std::ffi::c_int;

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Buffer, Comm, Request, Result};

use crate::job::Job;
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::signals::{await_stop, signal, stop_here};
use crate::traffic::{MIB, Plan, assert_usable, finish, poll, stream};

/// A real NIC goes on when its process is stopped, so only on sockets is a message sure to stall.
const SETUPS: [Setup; 2] = [Setup::TCP, Setup::TCP_SENDRECV];

/// More than the sockets of four rails can hold, so it cannot finish while either end is stopped.
const HUGE_BYTES: usize = 256 * MIB;

fn stop_for_good(rank: &Rank) -> ! {
    stop_here(rank);
    unreachable!("nobody continues this victim")
}

/// Brings a huge message under way and has `victim` stop. The other rank then meets its `fate`,
/// aborts, and must be left with a context that works.
fn lose_peer_in_mid_transfer(setup: Setup, victim: usize, fate: impl Fn(c_int, &mut Request)) {
    fn survive<D>(
        comm: Comm<D>,
        buffer: Buffer,
        mut request: Request,
        fate: impl FnOnce(&mut Request),
    ) -> Result<()> {
        for _ in 0..100 {
            assert!(!request.test()?);
        }
        fate(&mut request);
        drop(request);
        buffer.deregister()?;
        comm.close()
    }

    // It opens every rail's sockets.
    let warm_up = Plan {
        count: 8,
        ..Plan::once(&[MIB])
    };
    Job::of(2).on(setup).victim(victim).run(|rank| {
        let context = rank.init()?;
        if rank.number == SENDER {
            let comm = rank.connect(&context, RECEIVER)?;
            stream(&comm, warm_up)?;
            let buffer = comm.register(HUGE_BYTES)?;
            let stopped = (victim == RECEIVER).then(|| await_stop(rank));
            let request = poll(|| comm.isend(&buffer, .., 0))?;
            let peer = stopped.unwrap_or_else(|| stop_for_good(rank));
            survive(comm, buffer, request, |request| fate(peer, request))?;
        } else {
            let comm = rank.accept(&context, SENDER)?;
            stream(&comm, warm_up)?;
            let mut buffer = comm.register(HUGE_BYTES)?;
            let mut request = poll(|| comm.irecv(&mut [buffer.slot(.., 0)]))?;
            // Until a test, its advertisement may be held back for others to share.
            assert!(!request.test()?);
            if victim == RECEIVER {
                stop_for_good(rank);
            }
            let peer = await_stop(rank);
            survive(comm, buffer, request, |request| fate(peer, request))?;
        }
        assert_usable(&context)?;
        context.finalize()
    });
}

#[test]
fn an_abort_does_not_wait_for_a_stopped_peer() {
    for setup in SETUPS {
        for victim in [SENDER, RECEIVER] {
            lose_peer_in_mid_transfer(setup, victim, |_, _| {});
        }
    }
}

#[test]
fn a_receiver_killed_under_a_write_fails_the_send() {
    for setup in SETUPS {
        lose_peer_in_mid_transfer(setup, RECEIVER, |victim, send| {
            signal(victim, libc::SIGKILL);
            assert_refused(ResultCode::REMOTE_ERROR, "was lost", || finish(send));
        });
    }
}

#[test]
fn a_sender_killed_under_a_write_fails_the_receive() {
    for setup in SETUPS {
        lose_peer_in_mid_transfer(setup, SENDER, |victim, receive| {
            signal(victim, libc::SIGKILL);
            assert_refused(ResultCode::REMOTE_ERROR, "was lost", || finish(receive));
        });
    }
}
