//! GPU memory that is freed and mapped anew while NCCL still has it registered.
//!
//! Destroying a CUDA graph only queues the deregistration of its buffers, until its communicator's
//! next launches. Meanwhile another communicator may register new memory at the same addresses.

use std::ops::Range;

use multirail_nccl_abi::client::{Buffer, Comm, GpuMemory, Result};

use crate::buffers::{Memory, flush, read, register};
use crate::cuda::{Gpu, Lent, Segments, export};
use crate::job::Job;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::rank::{Rank, pair};
use crate::setup::Setup;
use crate::traffic::{MIB, assert_filled, carry, put_message};

fn lend<D>(comm: &Comm<D>, addresses: Range<usize>) -> Result<Buffer> {
    let memory = Lent(addresses.clone());
    match Setup::current().memory {
        // SAFETY: it is a dmabuf of those addresses.
        Memory::GpuDmabuf => unsafe { comm.register_dma_buf(memory, export(addresses)) },
        _ => comm.register_gpu(memory),
    }
}

/// Registers `addresses` on one communicator, has `replace` their memory, and then receives into
/// them on another.
fn outlive_the_memory(rank: &Rank, addresses: Range<usize>, replace: impl FnOnce()) -> Result<()> {
    let (first, second, peer) = (rank.init()?, rank.init()?, rank.init()?);
    let (old, new, len) = (pair(&peer, &first)?, pair(&peer, &second)?, addresses.len());
    let stale = lend(&old.1, addresses.clone())?;
    let before = NicUsage::now();
    let hit = lend(&new.1, addresses.clone())?;
    assert_eq!(NicUsage::now(), before, "the same memory was not found");
    hit.deregister()?;

    replace();
    let (mut from, mut into) = (register(&new.0, len)?, [lend(&new.1, addresses)?]);
    put_message(&mut from, len, 1);
    carry(&new, &from, &mut into[0], len)?;
    flush(&new.1, &mut into, &[len])?;
    assert_filled(&read(&into[0], len), 1);
    stale.deregister()
}

fn jobs() -> impl Iterator<Item = Job> {
    let setups = Setup::principal_with_every_memory().into_iter();
    let on_gpu = setups.filter(|setup| setup.memory != Memory::Host);
    on_gpu.map(|setup| on_one_machine(Job::of(1).on(setup).strict()))
}

#[test]
fn an_allocation_at_the_address_of_a_freed_one_is_registered_anew() {
    for job in jobs() {
        job.run(|rank| {
            let allocate = || Gpu::enter().allocate_pages(2 * MIB);
            let mut allocation = Some(allocate());
            let addresses = allocation.as_ref().unwrap().addresses();
            outlive_the_memory(rank, addresses.clone(), || {
                allocation = None;
                assert_eq!(allocation.insert(allocate()).addresses(), addresses);
            })
        });
    }
}

#[test]
fn so_is_memory_of_several_mappings_whichever_is_replaced() {
    for replaced in 0..3 {
        for job in jobs() {
            job.case(replaced).run(|rank| {
                let segments = Segments::new(Gpu::enter(), 3);
                outlive_the_memory(rank, segments.addresses(), || segments.remap(replaced))
            });
        }
    }
}
