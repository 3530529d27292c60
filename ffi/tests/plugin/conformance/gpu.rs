//! What is particular to GPU memory.

use std::{slice, thread};

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::{PtrKind, ResultCode};

use crate::buffers::{Memory, Unregistered, flush, read, register};
use crate::cuda::Gpu;
use crate::job::Job;
use crate::rank::{RECEIVER, SENDER, pair};
use crate::raw::{NULL, assert_refused};
use crate::setup::Setup;
use crate::traffic::{KIB, MIB, Plan, assert_filled, carry, exchange, finish, poll, put_message};

fn on_gpu() -> Vec<Setup> {
    Setup::those(|setup| setup.memory != Memory::Host)
}

#[test]
fn small_sends_from_the_host_start_before_their_receives_on_the_gpu() {
    const SIZES: [usize; 4] = [1, 129, 4 * KIB, 8 * KIB];
    for setup in on_gpu() {
        Job::of(2).on(setup).strict().run(|rank| {
            let context = rank.init()?;
            if rank.number == SENDER {
                let comm = rank.connect(&context, RECEIVER)?;
                let mut sends = Vec::new();
                for size in SIZES {
                    let mut buffer = comm.register(size)?;
                    put_message(&mut buffer, size, size);
                    sends.push((poll(|| comm.isend(&buffer, .., 0))?, buffer));
                }
                rank.tell("started", &[]);
                sends.iter_mut().try_for_each(|(send, _)| finish(send))?;
                rank.hear("received");
                return Ok(());
            }
            let comm = rank.accept(&context, SENDER)?;
            rank.hear("started");
            for size in SIZES {
                let mut buffer = register(&comm, size + 1)?;
                let mut receive = poll(|| comm.irecv(&mut [buffer.slot(.., 0)]))?;
                finish(&mut receive)?;
                assert_eq!(receive.sizes(), [size]);
                flush(&comm, slice::from_mut(&mut buffer), &[size])?;
                let bytes = read(&buffer, size + 1);
                assert_filled(&bytes[..size], size);
                assert_eq!(bytes[size], 0, "a byte landed past the message");
            }
            rank.tell("received", &[]);
            Ok(())
        });
    }
}

#[test]
fn a_stream_capture_survives_connecting_registering_and_flushing() {
    for setup in on_gpu() {
        Job::of(1).on(setup).strict().run(|rank| {
            let (plugin, memory) = (rank.load(), Unregistered::new(MIB));
            let proxy = || -> Result<_> {
                Gpu::enter();
                let context = plugin.init(1)?;
                let comms = pair(&context, &context)?;
                let (mut from, mut into) = (comms.0.register(MIB)?, memory.register(&comms.1)?);
                put_message(&mut from, MIB, 1);
                carry(&comms, &from, &mut into, MIB)?;
                flush(&comms.1, slice::from_mut(&mut into), &[MIB])?;
                Ok(into)
            };
            let into = Gpu::enter()
                .capturing(|| thread::scope(|scope| scope.spawn(proxy).join().unwrap()))?;
            assert_filled(&read(&into, MIB), 1);
            Ok(())
        });
    }
}

#[test]
fn host_memory_that_is_passed_as_cuda_memory_is_refused() {
    for setup in Setup::those(|setup| setup.memory == Memory::GpuPointer) {
        Job::of(1).on(setup).run(|rank| {
            let plugin = rank.load();
            let context = plugin.init(1)?;
            let comms = pair(&context, &context)?;
            // It is registered already, so that a cache could mistake it.
            let (host, mut mhandle) = (comms.0.register(MIB)?, NULL);
            let (comm, data) = (comms.0.as_ptr(), host.as_ptr().cast());
            // SAFETY: each pointer is to a live object.
            assert_refused(ResultCode::INVALID_ARGUMENT, "is in no GPU's", || unsafe {
                plugin
                    .table()
                    .reg_mr(comm, data, MIB, PtrKind::CUDA, &mut mhandle)
            });
            exchange(&comms, Plan::once(&[MIB]))
        });
    }
}
