//! NCCL's abort: deregister, free and close with work in flight.

use std::ptr::NonNull;
use std::{mem, slice};

use multirail_nccl_abi::client::{Buffer, Comm, Result, Table};
use multirail_nccl_abi::{PtrKind, ResultCode};

use crate::buffers::Memory;
use crate::cuda::{Allocation, Gpu};
use crate::job::Job;
use crate::rank::{RECEIVER, Rank, SENDER, pair};
use crate::raw::{Ptr, assert_refused};
use crate::setup::Setup;
use crate::traffic::{Direction, KIB, MIB, Plan, Stream, assert_usable, poll, stream};

const BULK_BYTES: usize = 4 * MIB;
const BULK: Plan = Plan::endless(&[BULK_BYTES, 64, 300 * KIB]);

/// Zeroes where a buffer was, as the next allocation might put there.
enum Recycled {
    Host(NonNull<u8>),
    Gpu(Allocation),
}

impl Recycled {
    /// Deregisters and frees `buffer`. Gives nothing if another thread's mapping took its place.
    fn from(buffer: Buffer) -> Result<Option<Self>> {
        let (start, kind) = (buffer.as_ptr(), buffer.kind());
        buffer.deregister()?;
        if kind == PtrKind::CUDA {
            return Ok(Some(Self::Gpu(Gpu::enter().allocate(BULK_BYTES))));
        }
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE,
        );
        // SAFETY: these flags replace no mapping.
        let mapped = unsafe { libc::mmap(start.cast(), BULK_BYTES, access, flags, -1, 0) };
        Ok(NonNull::new(start)
            .filter(|_| mapped == start.cast())
            .map(Self::Host))
    }

    fn is_untouched(&self) -> bool {
        let zeroes = vec![0; BULK_BYTES];
        match self {
            Self::Host(start) => {
                // SAFETY: these bytes were mapped for this value, and nobody else has a right to them.
                zeroes == unsafe { slice::from_raw_parts(start.as_ptr(), BULK_BYTES) }
            }
            Self::Gpu(allocation) => zeroes == Gpu::enter().read(allocation.start(), BULK_BYTES),
        }
    }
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
        .filter_map(|buffer| Recycled::from(buffer).transpose())
        .collect::<Result<_>>()?;
    match close_first {
        Some(_) => mem::forget(comm),
        None => comm.close()?,
    }
    rank.hear("peer-gave-up");
    assert!(!recycled.is_empty());
    assert!(
        recycled.iter().all(Recycled::is_untouched),
        "bytes landed after deregMr"
    );
    Ok(())
}

fn stream_until_aborted<D: Direction>(rank: &Rank, comm: Comm<D>) -> Result<()> {
    assert_refused(ResultCode::REMOTE_ERROR, "failed: ", || stream(&comm, BULK));
    comm.close()?;
    rank.tell("peer-gave-up", &[]);
    Ok(())
}

fn abort_on_either_side(setup: Setup, closes_first: bool) {
    for aborter in [SENDER, RECEIVER] {
        Job::of(2).on(setup).run(|rank| {
            let context = rank.init()?;
            match (rank.number, rank.number == aborter) {
                (SENDER, true) => abort_in_mid_stream(
                    rank,
                    rank.connect(&context, RECEIVER)?,
                    closes_first.then_some(Table::close_send),
                ),
                (SENDER, false) => stream_until_aborted(rank, rank.connect(&context, RECEIVER)?),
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

#[test]
fn memory_may_be_freed_as_soon_as_it_is_deregistered_and_the_peer_fails() {
    for setup in Setup::all() {
        abort_on_either_side(setup, false);
    }
}

#[test]
fn a_connection_may_be_closed_before_its_memory_is_deregistered() {
    for setup in Setup::principal() {
        abort_on_either_side(setup, true);
    }
}

/// Aborts one connection after another, at its receiver, beside one that must not notice.
fn abort_receives_beside_a_bystander(before_abort: fn(), wanted: fn(&Setup) -> bool) {
    const ABORTS: usize = 12;
    // On a plain rail, a receiver's abort takes its whole context.
    for setup in
        Setup::those(|setup| setup.fences() && setup.memory == Memory::Host && wanted(setup))
    {
        Job::of(1).on(setup).run(|rank| {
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
    abort_receives_beside_a_bystander(|| {}, |_| true);
}

/// A data loader's worker holds copies of our sockets, so closing ours ends no connection by itself.
#[test]
fn aborts_take_effect_while_forked_workers_live() {
    let fork_a_worker = || {
        // SAFETY: the child only waits, for the signal that the end of this thread sends it.
        unsafe {
            if libc::fork() == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::sleep(150);
                libc::_exit(0);
            }
        }
    };
    abort_receives_beside_a_bystander(fork_a_worker, |setup| setup.fabric == "tcp");
}
