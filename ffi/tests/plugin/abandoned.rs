//! What NCCL leaves open when it aborts, and what it still uses after `finalize`.

use std::mem;

use multirail_nccl_abi::client::log::Capture;
use multirail_nccl_abi::client::{Context, Result};
use multirail_nccl_abi::{PtrKind, ResultCode, Version};

use crate::footprint::Footprint;
use crate::job::Job;
use crate::life_cycle::on_a_thread;
use crate::nic_usage::{NicUsage, on_one_machine};
use crate::platforms::pretend_nccl;
use crate::rank::{Rank, pair};
use crate::raw::{NULL, assert_refused};
use crate::setup::Setup;
use crate::traffic::{MIXED, Plan, assert_usable, exchange, poll};

/// A service thread whose communicator is aborted while it connects. NCCL closes what is connected,
/// but neither the listeners, nor the connects, nor the handles of the user's buffers.
fn abort_while_connecting(rank: &Rank) -> Result<()> {
    let (context, table) = (rank.init()?, *rank.load().table());
    let device = Setup::current().device;
    let mut bytes = [0_u8; 64];
    on_a_thread(|| {
        let (sender, _receiver) = pair(&context, &context)?;
        let (data, mut handle) = (bytes.as_mut_ptr().cast(), NULL);
        // SAFETY: the bytes outlive the thread, and nothing is sent from them.
        unsafe { table.reg_mr(sender.as_ptr(), data, 64, PtrKind::HOST, &mut handle) }?;
        for _ in 0..8 {
            let mut listener = context.listen(device)?;
            let mut connector = context.connector(device, listener.handle());
            assert!(connector.connect()?.is_none() && listener.accept()?.is_none());
            mem::forget(listener);
        }
        Ok(())
    })
}

#[test]
fn before_v11_a_hundred_aborts_while_connecting_leave_nothing() {
    for setup in [Setup::TCP, Setup::P5, Setup::P4D] {
        on_one_machine(Job::of(1).on(setup).version(Version::V10)).run(|rank| {
            (0..3).try_for_each(|_| abort_while_connecting(rank))?;
            let (before, log) = (Footprint::now(), Capture::all_threads());
            (0..100).try_for_each(|_| abort_while_connecting(rank))?;
            before.assert_restored();
            assert_eq!(log.warnings(), [""; 0]);
            Ok(())
        });
    }
}

/// Once a connection has failed to open, NCCL's clean-up stops there, and closes none of the rest.
#[test]
fn a_failed_connect_leaves_no_endpoint_though_nothing_is_closed() {
    for version in [Version::V10, Version::V12] {
        on_one_machine(Job::of(1).on(Setup::P5).version(version)).run(|rank| {
            let (plugin, _another_communicator) = (rank.load(), rank.init()?);
            let context = plugin.init(1)?;
            on_a_thread(|| -> Result<()> {
                mem::forget(pair(&context, &context)?);
                let mut connector = context.connector(0, context.listen(0)?.handle());
                assert!(poll(|| connector.connect()).is_err());
                Ok(())
            })?;
            // SAFETY: all that was made from the context is forgotten, and so never used again.
            unsafe { plugin.table().finalize(context.as_ptr()) }?;
            mem::forget(context);
            assert_eq!(NicUsage::now().endpoints, 0);
            Ok(())
        });
    }
}

#[test]
fn an_nccl_that_is_known_to_finalize_last_gets_everything_freed_at_once() {
    for (release, frees) in [(22803, false), (22807, true)] {
        on_one_machine(Job::of(1).on(Setup::P5).version(Version::V11)).run(|rank| {
            let _nccl = pretend_nccl(rank, release);
            let (plugin, _another_communicator) = (rank.load(), rank.init()?);
            let context = plugin.init(1)?;
            mem::forget(pair(&context, &context)?);
            // SAFETY: all that was made from the context is forgotten, and so never used again.
            unsafe { plugin.table().finalize(context.as_ptr()) }?;
            assert_eq!(NicUsage::now() == NicUsage::default(), frees);
            Ok(())
        });
    }
}

#[test]
fn a_listener_that_has_ended_with_its_thread_says_so() {
    Job::of(1).version(Version::V10).run(|rank| {
        let context = rank.init()?;
        let mut listener = on_a_thread(|| context.listen(0))?;
        let words = "has ended with its context or thread";
        assert_refused(ResultCode::INVALID_ARGUMENT, words, || listener.accept());
        listener.close()
    });
}

/// NCCL 2.28.3 with `splitShare=1`: the child has a context of its own, but its proxy is the
/// parent's, and so uses the parent's context after that is finalized.
fn outlive_the_parent(child_work: fn(&Context, &dyn Fn() -> Result<()>) -> Result<()>) {
    for setup in [Setup::TCP, Setup::P5, Setup::P4D] {
        on_one_machine(Job::of(1).on(setup).version(Version::V11)).run(|rank| {
            let (plugin, _child) = (rank.load(), rank.init()?);
            let (table, log) = (*plugin.table(), Capture::all_threads());
            let split = || {
                let parent = plugin.init(1)?;
                // SAFETY: the plugin keeps what is open, which is what this tests.
                let finalize = || unsafe { table.finalize(parent.as_ptr()) };
                let outcome = on_a_thread(|| child_work(&parent, &finalize));
                mem::forget(parent);
                outcome
            };
            split()?;
            let before = Footprint::now();
            assert_eq!(before.nics.endpoints, 0);
            split()?;
            before.assert_restored();
            assert_eq!(log.warnings(), [""; 0]);
            Ok(())
        });
    }
}

#[test]
fn connections_live_on_after_finalize_until_they_are_closed() {
    outlive_the_parent(|parent, finalize| {
        let comms = pair(parent, parent)?;
        let earlier = comms.0.register(64)?;
        finalize()?;
        exchange(&comms, Plan::once(MIXED))?;
        assert_usable(parent)?;
        earlier.deregister()
    });
}

#[test]
fn a_child_may_make_its_first_connection_after_finalize() {
    outlive_the_parent(|parent, finalize| {
        finalize()?;
        assert_usable(parent)
    });
}
