//! What the plugin offers of GPUDirect, and how it flushes, as only the simulator can show.

use std::ptr::null_mut;

use multirail_nccl_abi::{PtrKind, Version};

use crate::buffers::{Memory, read, register};
use crate::job::Job;
use crate::rank::pair;
use crate::raw::{NULL, RawComm};
use crate::setup::Setup;
use crate::traffic::{KIB, MIB, assert_filled, assert_usable, carry, finish, put_message};

const PROTOCOLS: [Setup; 2] = [Setup::P5, Setup::P4D];

#[test]
fn only_the_kinds_of_memory_that_work_are_offered() {
    let (host, cuda, dmabuf) = (PtrKind::HOST, PtrKind::CUDA, PtrKind::DMABUF);
    for setup in PROTOCOLS {
        for (variable, value, offered, memory) in [
            (
                "EFA_SIM_GPU",
                "both",
                host | cuda | dmabuf,
                Memory::GpuPointer,
            ),
            (
                "EFA_SIM_GPU",
                "dmabuf",
                host | cuda | dmabuf,
                Memory::GpuDmabuf,
            ),
            ("EFA_SIM_GPU", "peermem", host | cuda, Memory::GpuPointer),
            (
                "OFI_NCCL_DISABLE_DMABUF",
                "1",
                host | cuda,
                Memory::GpuPointer,
            ),
            ("EFA_SIM_GPU", "copies", host, Memory::Host),
            ("EFA_SIM_GPU", "none", host, Memory::Host),
        ] {
            Job::of(1)
                .on(setup.with(memory))
                .strict()
                .set(variable, value)
                .run(|rank| {
                    let context = rank.init()?;
                    assert_eq!(context.properties(0)?.ptr_support, offered);
                    assert_usable(&context)
                });
        }
    }
}

#[test]
fn without_a_cuda_driver_only_host_memory_is_offered() {
    for setup in PROTOCOLS {
        Job::of(1).on(setup).without_cuda().run(|rank| {
            let context = rank.init()?;
            assert_eq!(context.properties(0)?.ptr_support, PtrKind::HOST);
            assert_usable(&context)
        });
    }
}

/// Under SENDRECV, NCCL 2.20 to 2.23 would count on a receive to cut a registered send.
#[test]
fn registrations_are_global_under_rdma_unless_the_cache_is_off() {
    for (setup, is_rdma) in PROTOCOLS.into_iter().zip([true, false]) {
        for cache_disabled in [false, true] {
            Job::of(1)
                .on(setup)
                .version(Version::V8)
                .set("OFI_NCCL_MR_CACHE_DISABLE", cache_disabled)
                .run(|rank| {
                    let is_global = rank.init()?.properties(0)?.reg_is_global;
                    assert_eq!(is_global, is_rdma && !cache_disabled);
                    Ok(())
                });
        }
    }
}

/// As NCCL 2.20 to 2.23 do when a registered receive is met by a shorter send.
#[test]
fn a_flush_may_give_the_size_received_with_the_address_after_it() {
    const CHUNK: usize = 512 * KIB;
    for (setup, left) in PROTOCOLS
        .into_iter()
        .flat_map(|it| [(it, CHUNK / 2), (it, 1)])
    {
        let job = Job::of(1).on(setup.with(Memory::GpuPointer)).strict();
        job.version(Version::V8).run(|rank| {
            let (context, table) = (rank.init()?, *rank.load().table());
            let comms = pair(&context, &context)?;
            let mut from = register(&comms.0, CHUNK)?;
            let mut into = register(&comms.1, CHUNK + left)?;
            put_message(&mut from, CHUNK, 1);
            carry(&comms, &from, &mut into, CHUNK)?;

            let (receiver, mut request) = (RawComm(&table, comms.1.as_ptr()), NULL);
            let (mut after, mut size) = (into.as_ptr().wrapping_add(CHUNK).cast(), CHUNK as _);
            // SAFETY: each array has one entry, and nothing else uses the connection.
            unsafe {
                table.iflush(
                    receiver.1,
                    1,
                    &mut after,
                    &mut size,
                    &mut into.mhandle(),
                    &mut request,
                )?;
                receiver.finish(request, null_mut())?;
            }
            assert_filled(&read(&into, CHUNK), 1);
            Ok(())
        });
    }
}

#[test]
fn data_reaches_the_gpu_with_the_flush_that_is_chosen_and_not_before() {
    /// Enough to be striped, so that a flush of fewer rails leaves some of it hidden.
    const LEN: usize = 4 * MIB;
    for setup in PROTOCOLS {
        for (variable, value, gives_request, reveals) in [
            ("OFI_NCCL_GDR_FLUSH_DISABLE", 0, true, true),
            ("OFI_NCCL_GDR_FLUSH_DISABLE", 1, false, false),
            ("OFI_NCCL_CUDA_FLUSH_ENABLE", 1, false, true),
        ] {
            Job::of(1)
                .on(setup.with(Memory::GpuPointer))
                .strict()
                .set(variable, value)
                .run(|rank| {
                    let comms = pair(&rank.init()?, &rank.init()?)?;
                    let (mut from, mut into) = (register(&comms.0, LEN)?, register(&comms.1, LEN)?);
                    put_message(&mut from, LEN, 1);
                    carry(&comms, &from, &mut into, LEN)?;
                    assert!(read(&into, LEN) == vec![0; LEN], "it needed no flush");

                    let request = comms.1.iflush(&mut [into.slot(.., 0)])?;
                    assert_eq!(request.is_some(), gives_request);
                    request.map_or(Ok(()), |mut request| finish(&mut request))?;
                    match reveals {
                        true => assert_filled(&read(&into, LEN), 1),
                        false => assert!(read(&into, LEN) == vec![0; LEN], "it was flushed"),
                    }
                    Ok(())
                });
        }
    }
}
