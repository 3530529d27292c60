//! NCCL's abort over a real provider: deregister, free and close with work in flight.

use std::ffi::c_int;
use std::{fs, mem, process, slice};

use multirail_nccl_abi::ResultCode;
use multirail_nccl_abi::client::{Buffer, Comm, Context, Request, Result, Table};

use crate::job::{Fabric, Job};
use crate::rank::{Rank, pair};
use crate::raw::{Ptr, assert_refused};
use crate::traffic::{
    Direction, KIB, MIB, MIXED, Plan, Stream, exchange, finish, poll, stream, until,
};

const SENDER: usize = 0;
const RECEIVER: usize = 1;

const BULK_BYTES: usize = 4 * MIB;
const BULK: Plan = Plan::endless(&[BULK_BYTES, 64, 300 * KIB]);

/// Deregisters and unmaps `buffer`, and maps zeroes in its place as the next allocation might.
/// Gives nothing if another thread's mapping got there first.
fn recycle(buffer: Buffer) -> Result<Option<*const u8>> {
    let start = buffer.as_ptr();
    buffer.deregister()?;
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE,
    );
    // SAFETY: these flags replace no mapping.
    let mapped = unsafe { libc::mmap(start.cast(), BULK_BYTES, access, flags, -1, 0) };
    Ok((mapped == start.cast()).then_some(start.cast_const()))
}

type Close = unsafe fn(&Table, Ptr) -> Result<()>;

/// Aborts with a full window. A late write would show in the recycled pages here, and a late read
/// of them in the peer's check of its messages.
fn abort_in_mid_stream<D: Direction>(
    rank: &Rank,
    comm: Comm<D>,
    close_first: Option<Close>,
) -> Result<()> {
    let mut stream = Stream::new(&comm, BULK)?;
    stream.run_to(5)?;
    let buffers = stream.into_buffers();
    if let Some(close) = close_first {
        // SAFETY: the connection is not used again: `deregMr` ignores it, and it is forgotten below.
        unsafe { close(rank.load().table(), comm.as_ptr()) }?;
    }
    let recycled: Vec<_> = buffers
        .into_iter()
        .filter_map(|buffer| recycle(buffer).transpose())
        .collect::<Result<_>>()?;
    match close_first {
        Some(_) => mem::forget(comm),
        None => comm.close()?,
    }
    rank.hear("peer-gave-up");
    assert!(!recycled.is_empty());
    for start in recycled {
        // SAFETY: `recycle` mapped these bytes, and nobody else has a right to them.
        let bytes = unsafe { slice::from_raw_parts(start, BULK_BYTES) };
        assert!(bytes == vec![0; BULK_BYTES], "bytes landed after deregMr");
    }
    Ok(())
}

fn stream_until_aborted<D: Direction>(rank: &Rank, comm: Comm<D>) -> Result<()> {
    assert_refused(ResultCode::REMOTE_ERROR, "failed: ", || stream(&comm, BULK));
    comm.close()?;
    rank.tell("peer-gave-up", &[]);
    Ok(())
}

fn assert_usable(context: &Context) -> Result<()> {
    exchange(&pair(context, context)?, Plan::once(MIXED))
}

#[test]
fn an_abort_on_either_side_lets_go_of_its_memory_and_fails_the_peer() {
    let sides = [SENDER, RECEIVER];
    for (fabric, aborter) in Fabric::ALL
        .into_iter()
        .flat_map(|fabric| sides.map(|side| (fabric, side)))
    {
        for closes_first in [false, true] {
            Job::of(2).over(fabric).run(|rank| {
                let context = rank.init()?;
                match (rank.number, rank.number == aborter) {
                    (SENDER, true) => abort_in_mid_stream(
                        rank,
                        rank.connect(&context, RECEIVER)?,
                        closes_first.then_some(Table::close_send),
                    ),
                    (SENDER, false) => {
                        stream_until_aborted(rank, rank.connect(&context, RECEIVER)?)
                    }
                    (_, true) => abort_in_mid_stream(
                        rank,
                        rank.accept(&context, SENDER)?,
                        closes_first.then_some(Table::close_recv),
                    ),
                    (_, false) => stream_until_aborted(rank, rank.accept(&context, SENDER)?),
                }?;
                assert_usable(&context)
            });
        }
    }
}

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
fn lose_peer_in_mid_transfer(victim: usize, fate: impl Fn(c_int, &mut Request)) {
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
    Job::of(2).victim(victim).run(|rank| {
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
    for victim in [SENDER, RECEIVER] {
        lose_peer_in_mid_transfer(victim, |_, _| {});
    }
}

#[test]
fn a_receiver_killed_under_a_write_fails_the_send() {
    lose_peer_in_mid_transfer(RECEIVER, |victim, send| {
        kill(victim);
        assert_refused(ResultCode::REMOTE_ERROR, "test failed: rail", || {
            finish(send)
        });
    });
}

#[test]
fn a_receive_from_a_killed_sender_is_never_reported_done() {
    lose_peer_in_mid_transfer(SENDER, |victim, receive| {
        kill(victim);
        for _ in 0..10_000 {
            assert!(!matches!(receive.test(), Ok(true)));
        }
    });
}

/// Aborts one connection after another, at its receiver, beside one that must not notice.
fn abort_receives_beside_a_bystander(fabrics: &[Fabric], before_abort: fn()) {
    const ABORTS: usize = 12;
    for (fabric, rails) in fabrics
        .iter()
        .flat_map(|&fabric| [(fabric, 1), (fabric, 4)])
    {
        Job::of(1).over(fabric).rails(rails).run(|rank| {
            let (here, there) = (rank.init()?, rank.init()?);
            let bystander = pair(&here, &there)?;
            let (mut out, mut into) = (
                Stream::new(&bystander.0, BULK)?,
                Stream::new(&bystander.1, BULK)?,
            );
            let mut carry_on = || {
                out.step()
                    .and(into.step())
                    .map(|_| into.finished)
                    .expect("the bystander failed")
            };
            for abort in 0..ABORTS {
                let (sender, receiver) = pair(&here, &there)?;
                let plan = Plan {
                    seed: 30_000,
                    window: 2,
                    ..BULK
                };
                let (mut doomed_out, mut doomed_in) =
                    (Stream::new(&sender, plan)?, Stream::new(&receiver, plan)?);
                poll(|| {
                    carry_on();
                    doomed_in.step()?;
                    doomed_out.step()?;
                    Ok((doomed_in.finished > abort % 3).then_some(()))
                })?;
                before_abort();
                drop(doomed_in);
                receiver.close()?;
                let error = poll(|| {
                    carry_on();
                    Ok(doomed_out.step().err())
                })?;
                assert_eq!(error.code(), Some(ResultCode::REMOTE_ERROR), "{error}");
            }
            let target = carry_on() + 2 * BULK.window;
            poll(|| Ok((carry_on() >= target).then_some(())))
        });
    }
}

#[test]
fn a_bystander_keeps_its_traffic_through_repeated_aborts_of_receives() {
    abort_receives_beside_a_bystander(&Fabric::ALL, || {});
}

/// A data loader's worker holds copies of our sockets, so closing ours ends no connection by itself.
#[test]
fn aborts_take_effect_while_forked_workers_live() {
    abort_receives_beside_a_bystander(&[Fabric::Tcp], || {
        // SAFETY: the child only waits, for the signal that the end of this thread sends it.
        unsafe {
            if libc::fork() == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::sleep(150);
                libc::_exit(0);
            }
        }
    });
}
