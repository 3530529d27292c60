//! A peer that is stopped or killed with a message half sent.

use std::ffi::c_int;
use std::{fs, process};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Buffer, Comm, Request, Result};

use crate::job::Job;
use crate::rank::{RECEIVER, Rank, SENDER};
use crate::raw::assert_refused;
use crate::setup::Setup;
use crate::traffic::{MIB, Plan, assert_usable, finish, poll, stream, until};

/// A real NIC goes on when its process is stopped, so only on sockets is a message sure to stall.
const SETUPS: [Setup; 2] = [Setup::TCP, Setup::TCP_SENDRECV];

/// More than the sockets of four rails can hold, so it cannot finish while either end is stopped.
const HUGE_BYTES: usize = 256 * MIB;

fn stop_here(rank: &Rank) -> ! {
    rank.tell("victim", &process::id().to_ne_bytes());
    // SAFETY: it only stops this process, which the job or the peer then kills.
    unsafe { libc::raise(libc::SIGSTOP) };
    unreachable!("nobody continues a victim")
}

/// Returns the victim's process id once it has stopped.
fn await_stop(rank: &Rank) -> c_int {
    let victim = c_int::from_ne_bytes(rank.hear("victim").try_into().unwrap());
    until(|| {
        fs::read_to_string(format!("/proc/{victim}/status"))
            .unwrap()
            .contains("(stopped)")
    });
    victim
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
            let peer = stopped.unwrap_or_else(|| stop_here(rank));
            survive(comm, buffer, request, |request| fate(peer, request))?;
        } else {
            let comm = rank.accept(&context, SENDER)?;
            stream(&comm, warm_up)?;
            let mut buffer = comm.register(HUGE_BYTES)?;
            let request = poll(|| comm.irecv(&mut [buffer.slot(.., 0)]))?;
            if victim == RECEIVER {
                stop_here(rank);
            }
            let peer = await_stop(rank);
            survive(comm, buffer, request, |request| fate(peer, request))?;
        }
        assert_usable(&context)?;
        context.finalize()
    });
}

fn kill(victim: c_int) {
    // SAFETY: it is a rank of this job, which is stopped, so the id is still its own.
    assert_eq!(unsafe { libc::kill(victim, libc::SIGKILL) }, 0);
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
            kill(victim);
            assert_refused(ResultCode::REMOTE_ERROR, "was lost", || finish(send));
        });
    }
}

#[test]
fn a_sender_killed_under_a_write_fails_the_receive() {
    for setup in SETUPS {
        lose_peer_in_mid_transfer(setup, SENDER, |victim, receive| {
            kill(victim);
            assert_refused(ResultCode::REMOTE_ERROR, "was lost", || finish(receive));
        });
    }
}
