//! Puts, gets and signals, through each of NCCL's RMA and GIN tables.

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::rma::Signal;
use multirail_nccl_abi::rma::{MrFlags, REQUESTS_MAX, Version};

use crate::buffers::Memory;
use crate::job::{Job, finish_all};
use crate::rank::Rank;
use crate::rma::experts::{CONTEXTS, Experts};
use crate::rma::member::{Member, SIGNALS, counter, finish, read, register, span, write};
use crate::setup::Setup;
use crate::traffic::{MIB, MIXED, assert_filled, fill};

/// The setups whose rails fence, in the memory that NCCL would use there.
fn usual() -> Vec<Setup> {
    Setup::those(|it| {
        let is_usual = it.is_principal() && it.fences() && it.has_one_sided();
        is_usual && (it.memory == Memory::GpuDmabuf || !it.is_simulated())
    })
}

/// Each rank does every kind of operation to the next, which with one rank is itself.
fn every_operation(rank: &Rank, version: Version) -> Result<()> {
    const AREA: usize = MIB + 128;
    const OUT: usize = 1;
    const PUT: usize = AREA + 8;
    const GOT: usize = 2 * AREA + 3;
    let mut member = Member::join_as(rank, version, 2)?;
    // Sizes may differ by rank.
    let data = register(&member.comm, (3 + rank.number) * AREA, MrFlags::empty())?;
    let signals = register(&member.comm, 16, SIGNALS)?;
    let next = (rank.number + 1) % rank.count;
    let previous = (rank.number + rank.count - 1) % rank.count;
    for (round, &len) in (1..).zip(MIXED) {
        let seed = |rank| 10 * round + rank;
        write(&data, OUT, len, seed(rank.number));
        let (to, put) = (member.set.to(round % 2, next), span(&data, OUT, PUT, len));
        let mut one = Signal::increment(signals.at(0));
        one.value = 77;
        let requests = match round % 3 {
            0 => vec![
                member.proxy.iput(to, Some(put))?,
                member.proxy.iput_signal(to, None, one)?,
            ],
            _ => vec![member.proxy.iput_signal(to, Some(put), one)?],
        };
        finish(&mut member.proxy, requests)?;
        member.until(|| counter(&signals, 0) == round as u64)?;
        assert_filled(&read(&data, PUT, len), seed(previous));

        let from = member.set.to(0, previous);
        let get = member.proxy.iget(from, span(&data, GOT, OUT, len))?;
        finish(&mut member.proxy, [get])?;
        let flush = member.proxy.iflush(from, (len > 1).then_some(&signals))?;
        finish(&mut member.proxy, [flush])?;
        assert_filled(&read(&data, GOT, len), seed(previous));

        member.signal(next, Signal::add(signals.at(8), 1 << 40))?;
        member.until(|| counter(&signals, 8) == (round as u64) << 40)?;
        rank.barrier(&format!("round-{round}"));
    }
    assert!(!member.set.has_error()?);
    data.deregister()?;
    signals.deregister()
}

#[test]
fn each_table_puts_gets_and_signals() {
    for setup in usual() {
        finish_all(Version::ALL.map(|version| {
            let job = Job::of(2).on(setup).case(version);
            job.start(|rank| every_operation(rank, version))
        }));
    }
}

#[test]
fn every_setup_with_writes_puts_gets_and_signals() {
    // The test above takes dmabufs, and the variants differ only in how they post.
    let is_wanted = |it: &Setup| match it.is_simulated() {
        true => it.memory == Memory::GpuPointer || (it.is_principal() && it.memory == Memory::Host),
        false => true,
    };
    for setups in Setup::those(|it| it.has_one_sided() && is_wanted(it)).chunks(4) {
        finish_all(setups.iter().map(|&setup| {
            (Job::of(2).on(setup)).start(|rank| every_operation(rank, Version::V16))
        }));
    }
}

#[test]
fn a_rank_can_be_its_own_peer() {
    for setup in usual() {
        (Job::of(1).on(setup).strict()).run(|rank| every_operation(rank, Version::V14));
    }
}

#[test]
fn eight_ranks_dispatch_and_combine() {
    for setup in usual() {
        Job::of(8).on(setup).run(|rank| {
            let mut member = Member::join_as(rank, Version::V15, CONTEXTS)?;
            let mut experts = Experts::new(rank, &member)?;
            (0..3).try_for_each(|_| experts.round(&mut member))?;
            experts.finish();
            Ok(())
        });
    }
}

/// As DeepEP asks for. NCCL also registers a host buffer for each context.
#[test]
fn each_of_129_contexts_holds_32_requests_for_each_peer() {
    const CONTEXTS: usize = 129;
    const EACH: usize = 8 * REQUESTS_MAX;
    for setup in usual() {
        // As on Hopper, whose puts need no flush.
        let job = Job::of(2).on(setup).set("EFA_SIM_HIDE_GPU_WRITES", false);
        job.run(|rank| {
            let mut member = Member::join_as(rank, Version::V16, CONTEXTS)?;
            let data = register(&member.comm, 2 * CONTEXTS * EACH, MrFlags::empty())?;
            let signals = register(&member.comm, 2 * CONTEXTS * 8, SIGNALS)?;
            let sources = (0..CONTEXTS).map(|_| member.comm.register(EACH, MrFlags::empty()));
            let sources = sources.collect::<Result<Vec<_>>>()?;
            let mut requests = Vec::new();
            for (context, source) in sources.iter().enumerate() {
                let (slot, mut bytes) = (rank.number * CONTEXTS + context, [0; EACH]);
                fill(&mut bytes, slot);
                source.write(0, &bytes);
                for (peer, offset) in (0..2 * REQUESTS_MAX).map(|it| (it % 2, it / 2 * 8)) {
                    let mut put = span(source, offset, 0, 8);
                    put.remote = data.at(slot * EACH + offset);
                    let (to, signal) = (member.set.to(context, peer), signals.at(8 * slot));
                    requests.push((member.proxy).iput_signal(
                        to,
                        Some(put),
                        Signal::increment(signal),
                    )?);
                }
            }
            // They may be tested in any order.
            finish(&mut member.proxy, requests.into_iter().rev())?;
            for slot in 0..2 * CONTEXTS {
                member.until(|| counter(&signals, 8 * slot) == REQUESTS_MAX as u64)?;
                assert_filled(&read(&data, slot * EACH, EACH), slot);
            }
            rank.barrier("checked");
            Ok(())
        });
    }
}
