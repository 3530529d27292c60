//! What NCCL does that its headers do not say, and what it counts on.

use std::collections::VecDeque;
use std::ptr::null_mut;

use memmap2::MmapMut;
use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::rma::{Signal, Table};
use multirail_nccl_abi::rma::{DEVICE_TYPE_PROXY, MrFlags, REQUESTS_MAX, Version};
use multirail_nccl_abi::{Properties, PtrKind};

use super::member::{
    Member, P5_GPU, SIGNALS, assert_reaches, at_once, counter, finish, init, read, register, span,
    write,
};
use crate::job::Job;
use crate::metrics;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::raw::NULL;
use crate::traffic::{MIB, assert_filled};

#[test]
fn each_table_has_the_net_plugins_name_and_devices_as_a_proxy() {
    Job::of(1).on(P5_GPU).set("NCCL_NET", "ofi").run(|rank| {
        for version in Version::ALL {
            assert_eq!(rank.load().rma(Some(version))?.name(), c"OFI");
            let (net, instance) = init(rank, version)?;
            assert_eq!(instance.devices()?, net.devices()?);
            let expected = Properties {
                device_type: DEVICE_TYPE_PROXY,
                max_recvs: 1,
                ..net.properties(0)?
            };
            assert!(expected.ptr_support.contains(PtrKind::CUDA));
            assert_eq!(instance.properties(0)?, expected);
        }
        let properties = Member::join(rank)?.comm.properties()?;
        assert_eq!(properties.flushes_all_puts_on_any_signal, 0);
        Ok(())
    });
}

#[test]
fn connect_may_get_the_net_context_and_a_host_buffer_may_be_freed_before_it_is_deregistered() {
    Job::of(1).run(|rank| {
        let (net, instance) = init(rank, Version::Gin13)?;
        let table = *rank.load().rma(Some(Version::Gin13))?.table();
        let (listener, mut comm) = (instance.listen(0)?, null_mut());
        let (mut handle, mut buffer) = (listener.handle(), MmapMut::map_anon(64).unwrap());
        let (mut mhandle, mut gin_handle) = (NULL, NULL);
        let Table::Gin13(gin) = table else {
            unreachable!()
        };
        // SAFETY: the pointers are to locals, and no request uses the buffer.
        unsafe {
            let handles = &mut (&raw mut handle).cast();
            table.connect(net.as_ptr(), handles, 1, 0, listener.as_ptr(), &mut comm)?;
            drop(listener);
            let (data, flags) = (buffer.as_mut_ptr().cast(), MrFlags::empty());
            let register = gin.reg_mr_sym.unwrap();
            _ = register(
                comm,
                data,
                64,
                PtrKind::HOST,
                flags,
                &mut mhandle,
                &mut gin_handle,
            );
            // A kernel's descriptors carry the second, which the proxy then passes as the first.
            assert!(!mhandle.is_null() && gin_handle == mhandle);
            drop(buffer);
            table.dereg_mr_sym(comm, mhandle)?;
            table.close_coll(comm)
        }
    });
}

#[test]
fn two_inits_with_one_id_have_endpoints_of_their_own_for_their_own_threads() {
    on_one_machine(Job::of(1).on(P5_GPU)).run(|rank| {
        let instances = [init(rank, Version::V14)?.1, init(rank, Version::V14)?.1];
        assert_eq!(NicUsage::now().endpoints, 0, "most jobs never listen");
        let [first] = Member::group([&instances[0]])?;
        let each = NicUsage::now().queues;
        let [second] = Member::group([&instances[1]])?;
        assert!(each > 0 && NicUsage::now().queues == 2 * each);
        at_once([first, second], |number, mut member| {
            let window = register(&member.comm, 8, SIGNALS)?;
            let add = Signal::add(window.at(0), 1 + number as u64);
            (0..20).try_for_each(|_| member.signal(0, add))?;
            assert_reaches(&window, 0, 20 * add.value);
            Ok(())
        })
        .map(drop)
    });
}

/// A put of no bytes has null handles. It must take no place in the order that the peer waits for.
#[test]
fn a_weak_signal_vouches_for_earlier_puts_of_any_size() {
    // One rail is far slower than the signal's.
    Job::of(2)
        .on(P5_GPU)
        .set("EFA_SIM_DELAY_US", "0,0,20000,0")
        .run(|rank| {
            let mut member = Member::join(rank)?;
            let window = register(&member.comm, 2 * MIB + 8, MrFlags::empty())?;
            write(&window, 8, MIB, rank.number);
            let (to, mut weak) = (
                member.set.to(0, 1 - rank.number),
                Signal::increment(window.at(0)),
            );
            weak.is_strong = false;
            _ = [
                member.proxy.iput(to, None)?,
                member
                    .proxy
                    .iput(to, Some(span(&window, 8, MIB + 8, MIB)))?,
                member.proxy.iput(to, None)?,
                member.proxy.iput_signal(to, None, weak)?,
            ];
            member.until(|| counter(&window, 0) == 1)?;
            assert_filled(&read(&window, MIB + 8, MIB), 1 - rank.number);
            rank.barrier("checked");
            Ok(())
        });
}

/// Far more are in flight than NCCL may have, and more in all than 16 bits can number.
#[test]
fn requests_beyond_any_window_wait_and_their_numbers_wrap() {
    const BATCH: u64 = 10_000;
    Job::of(2).run(|rank| {
        let mut member = Member::join(rank)?;
        let window = register(&member.comm, 8, SIGNALS)?;
        let values = 1..=7 * BATCH;
        for first in values
            .clone()
            .step_by(BATCH as usize)
            .filter(|_| rank.number == 0)
        {
            let add = |value| {
                let signal = Signal::add(window.at(0), value);
                member.proxy.iput_signal(member.set.to(0, 1), None, signal)
            };
            let requests = (first..first + BATCH)
                .map(add)
                .collect::<Result<Vec<_>>>()?;
            finish(&mut member.proxy, requests)?;
        }
        match rank.number {
            0 => rank.tell("sent", &[]),
            _ => member.until(|| rank.has_heard("sent"))?,
        }
        assert_reaches(&window, 0, [0, values.sum()][rank.number]);
        Ok(())
    });
}

#[test]
fn a_rank_that_is_flooded_with_signals_still_returns_from_each_call() {
    Job::of(2).run(|rank| {
        let mut member = Member::join(rank)?;
        let window = register(&member.comm, 8, SIGNALS)?;
        let signal = Signal::increment(window.at(0));
        if rank.number == 0 {
            member.until(|| counter(&window, 0) > 0)?;
            (0..20).try_for_each(|_| member.signal(1, signal))?;
            rank.tell("enough", &[]);
        }
        // Each request that ends is replaced, so that the flood has no gap.
        let mut flood = VecDeque::new();
        while !rank.has_heard("enough") {
            while flood.len() < 32 * REQUESTS_MAX {
                flood.push_back(
                    member
                        .proxy
                        .iput_signal(member.set.to(0, 0), None, signal)?,
                );
            }
            finish(&mut member.proxy, flood.drain(..REQUESTS_MAX))?;
        }
        rank.barrier("stopped");
        if rank.number == 1 {
            assert_reaches(&window, 0, 20);
        }
        Ok(())
    });
}

#[test]
fn both_ends_count_one_sided_traffic() {
    Job::of(2).run(|rank| {
        let mut member = Member::join(rank)?;
        let window = register(&member.comm, 2 * MIB, SIGNALS)?;
        metrics::offer(rank);
        if rank.number == 0 {
            let (to, bytes) = (member.set.to(0, 1), span(&window, 8, 8, MIB));
            let put =
                |_| (member.proxy).iput_signal(to, Some(bytes), Signal::increment(window.at(0)));
            let mut requests = (0..10).map(put).collect::<Result<Vec<_>>>()?;
            requests.push(member.proxy.iget(to, span(&window, MIB, MIB, MIB))?);
            finish(&mut member.proxy, requests)?;
        }
        // Connecting and registering took a few notifications, each far short of a mebibyte.
        let other = 1 - rank.number;
        let wanted = [[10, 1], [1, 10]][other];
        let counts = metrics::once(rank, other, |it| {
            let rails = || it.rails.iter().map(|rail| rail.counts);
            let sent: u64 = rails().map(|it| it.sent.bytes).sum();
            let received: u64 = rails().map(|it| it.received.bytes).sum();
            [sent >> 20, received >> 20] == wanted
        })
        .counts;
        let [started, applied] = [counts.one_sided, counts.signals].map(|it| it >= 14);
        assert_eq!([started, applied], [other == 0, other == 1], "{counts:?}");
        rank.barrier("counted");
        Ok(())
    });
}
