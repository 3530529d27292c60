//! Signals into GPU memory, which the CPU adds through GDRCopy.

use std::sync::Barrier;
use std::thread;

use multirail_nccl_abi::client::rma::{Signal, Window};
use multirail_nccl_abi::client::{GpuMemory, Result};
use multirail_nccl_abi::rma::{MrFlags, REQUESTS_MAX, Version};

use super::member::{
    Member, P5_GPU, SIGNALS, assert_reaches, at_once, counter, finish, init, read, register, span,
    write,
};
use crate::cuda::{Gpu, Lent, Segments};
use crate::job::Job;
use crate::traffic::{KIB, assert_filled, until};

fn alone(scenario: impl FnOnce(&mut Member) -> Result<()>) {
    (Job::of(1).on(P5_GPU).strict()).run(|rank| scenario(&mut Member::join(rank)?));
}

/// Adds `value` to this rank's own counter, and waits until that shows `sum`.
fn add(member: &mut Member, window: &Window, offset: usize, value: u64, sum: u64) -> Result<()> {
    let before = counter(window, offset);
    member.signal(0, Signal::add(window.at(offset), value))?;
    member.until(|| counter(window, offset) != before)?;
    assert_eq!(counter(window, offset), sum);
    Ok(())
}

#[test]
fn a_counter_that_the_gpu_may_reset_is_read_before_each_add() {
    for flags in [MrFlags::FORCE_SO, MrFlags::empty()] {
        alone(|member| {
            let window = register(&member.comm, 200 * KIB, flags)?;
            let offset = 200 * KIB - 8;
            add(member, &window, offset, 5, 5)?;
            Gpu::enter().write(window.as_ptr().addr() + offset, &100_u64.to_ne_bytes());
            add(member, &window, offset, u64::MAX, 99)
        });
    }
}

#[test]
fn one_address_may_be_registered_again_and_shorter() {
    alone(|member| {
        let memory = Gpu::enter().allocate(4 * KIB);
        let (comm, start) = (member.comm.clone(), memory.start());
        let lend = |len| comm.register_gpu(Lent(start..start + len), SIGNALS);
        let (long, last) = (lend(4 * KIB)?, 4 * KIB - 8);
        add(member, &long, 0, 1, 1)?;
        let (short, again) = (lend(8)?, lend(4 * KIB)?);
        add(member, &short, 0, 2, 3)?;
        add(member, &long, 0, 4, 7)?;
        add(member, &long, last, 1, 1)?;
        drop((long, short));
        add(member, &again, last, 2, 3)?;

        // What is known of a counter does not pass to the next array of signals at its address.
        let _keeps_the_mapping = lend(8)?;
        drop(again);
        Gpu::enter().write(start + last, &[0; 8]);
        add(member, &lend(4 * KIB)?, last, 1, 1)
    });
}

/// The simulator's GDRCopy refuses a pin that leaves its allocation.
#[test]
fn a_window_may_span_several_allocations() {
    const EACH: usize = Segments::EACH_BYTES;
    alone(|member| {
        let segments = Segments::new(Gpu::enter(), 3);
        let start = segments.addresses().start + EACH - 64;
        Gpu::enter().write(start, &vec![0; EACH + 128]);
        for _ in 0..2 {
            let window = (member.comm).register_gpu(Lent(start..start + EACH + 128), SIGNALS)?;
            for offset in [56, 64, EACH + 56, EACH + 120] {
                let before = counter(&window, offset);
                add(member, &window, offset, 3, before + 3)?;
            }
            drop(window);
            segments.remap(1);
        }
        Ok(())
    });
}

#[test]
fn the_first_signal_may_arrive_on_a_thread_with_no_cuda_context() {
    Job::of(2).on(P5_GPU).run(|rank| {
        let mut member = Member::join(rank)?;
        let window = register(&member.comm, 64 * KIB, MrFlags::empty())?;
        write(&window, 8, 16 * KIB, rank.number);
        rank.barrier("written");
        let (put, signal) = (span(&window, 8, 32 * KIB, 16 * KIB), window.at(0));
        let Member { proxy, set, .. } = &mut member;
        let send = || {
            let to = set.to(0, 1 - rank.number);
            let request = proxy.iput_signal(to, Some(put), Signal::increment(signal))?;
            finish(proxy, [request])
        };
        thread::scope(|scope| scope.spawn(send).join().unwrap())?;
        // Nothing of NCCL's need be polling.
        until(|| counter(&window, 0) == 1);
        assert_filled(&read(&window, 32 * KIB, 16 * KIB), 1 - rank.number);
        rank.barrier("checked");
        Ok(())
    });
}

/// An add that finds its counter busy waits, and its request's id must not be reused meanwhile.
#[test]
fn adds_to_one_counter_are_exact_through_several_groups_and_threads() {
    const BATCHES: u64 = 300;
    // Only an instant network leaves adds a large enough share of the time to overlap.
    Job::of(1)
        .on(P5_GPU)
        .set("EFA_SIM_INSTANT", true)
        .run(|rank| {
            let (instance, memory) = (init(rank, Version::V16)?.1, Gpu::enter().allocate(8));
            let start = Barrier::new(3);
            let sums = at_once([SIGNALS, SIGNALS, MrFlags::empty()], |group, flags| {
                let [mut member] = Member::group([&instance])?;
                Gpu::enter();
                let window = member.comm.register_gpu(Lent(memory.addresses()), flags)?;
                start.wait();
                let mut values = (1..).map(|it| it << (12 * group));
                let mut sum = 0;
                for _ in 0..BATCHES {
                    let requests = values.by_ref().take(REQUESTS_MAX).map(|value| {
                        sum += value;
                        let signal = Signal::add(window.at(0), value);
                        member.proxy.iput_signal(member.set.to(0, 0), None, signal)
                    });
                    let requests = requests.collect::<Result<Vec<_>>>()?;
                    finish(&mut member.proxy, requests)?;
                }
                Ok((sum, window, member))
            })?;
            let expected: u64 = sums.iter().map(|it| it.0).sum();
            assert_reaches(&sums[0].1, 0, expected);
            Ok(())
        });
}
