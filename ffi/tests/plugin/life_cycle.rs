//! Loading, unloading, forking and exiting, and what is left behind.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use multirail_nccl_abi::client::{Context, Result};
use multirail_nccl_abi::{PtrKind, Version};

use crate::fork::in_a_forked_child;
use crate::job::Job;
use crate::rank::{Rank, pair};
use crate::raw::NULL;
use crate::traffic::{MIXED, Plan, Stream, exchange, poll, until};

/// The last version without `finalize`, and the first with it.
const BOTH_KINDS: [Version; 2] = [Version::V10, Version::V11];

const BRIEF: Plan = Plan::once(&[8, 600_000]);

#[derive(Debug, PartialEq)]
struct Usage {
    descriptors: usize,
    threads: usize,
}

impl Usage {
    fn now() -> Self {
        let count = |folder| fs::read_dir(folder).unwrap().count();
        Self {
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
        }
    }

    /// After one use of the plugin, since libfabric keeps some of what it opens for good.
    fn at_rest(rank: &Rank) -> Result<Self> {
        on_a_thread(|| use_once(&rank.init()?))?;
        // Those that the test runner and, before v11, the plugin keep.
        let threads = 2 + usize::from(rank.version < Version::V11);
        until(|| Self::now().threads <= threads);
        Ok(Self::now())
    }

    /// A thread stays listed for a moment after it is joined.
    #[track_caller]
    fn assert_restored(&self) {
        let start = Instant::now();
        until(|| Self::now() == *self || start.elapsed() > Duration::from_secs(30));
        assert_eq!(Self::now(), *self);
    }
}

pub(crate) fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn use_once(context: &Context) -> Result<()> {
    exchange(&pair(context, context)?, BRIEF)
}

#[test]
fn finalize_reclaims_what_was_never_closed() {
    Job::of(1).run(|rank| {
        let before = Usage::at_rest(rank)?;
        let plugin = rank.load();
        let contexts = [plugin.init(1)?, plugin.init(1)?];
        for (here, there) in [(&contexts[0], &contexts[1]), (&contexts[1], &contexts[0])] {
            let (idle, unaccepted) = (there.listen(0)?, there.listen(0)?);
            let mut half_made = here.connector(0, unaccepted.handle());
            assert!(half_made.connect()?.is_none());
            let (sender, receiver) = pair(here, there)?;
            let plan = Plan::endless(MIXED);
            let (mut out, mut into) = (Stream::new(&sender, plan)?, Stream::new(&receiver, plan)?);
            poll(|| Ok((out.step()? | into.step()? | (into.finished > 10)).then_some(())))?;
            mem::forget((idle, unaccepted, half_made, out, into));
        }
        assert!(Usage::now().descriptors > before.descriptors);
        for context in contexts {
            // SAFETY: all that was made from the context is forgotten, and so never used again.
            unsafe { plugin.table().finalize(context.as_ptr()) }?;
        }
        before.assert_restored();
        Ok(())
    });
}

#[test]
fn before_v11_connections_outlive_the_threads_that_made_them() {
    Job::of(1).version(Version::V10).run(|rank| {
        let before = Usage::at_rest(rank)?;
        let context = rank.init()?;
        let (handles, handle) = mpsc::channel();
        let (sender, receiver) = thread::scope(|scope| {
            let accepting = scope.spawn(|| -> Result<_> {
                let mut listener = context.listen(0)?;
                handles.send(listener.handle()).unwrap();
                Ok((poll(|| listener.accept())?, listener))
            });
            let mut connector = context.connector(0, handle.recv().unwrap());
            (
                on_a_thread(|| poll(|| connector.connect())),
                accepting.join().unwrap(),
            )
        });
        let (receiver, listener) = receiver?;
        let comms = (sender?, receiver);
        exchange(&comms, Plan::once(MIXED))?;
        assert!(Usage::now().descriptors > before.descriptors);
        drop(comms);
        // As NCCL's bootstrap does, long after its thread has gone.
        listener.close()?;
        before.assert_restored();
        Ok(())
    });
}

#[test]
fn a_thread_that_has_ended_leaves_nothing_once_its_objects_are_closed() {
    Job::of(1).version(Version::V10).run(|rank| {
        let before = Usage::at_rest(rank)?;
        let (context, table) = (rank.init()?, *rank.load().table());
        let comms = on_a_thread(|| pair(&context, &context))?;
        let (mut bytes, mut handles) = ([0_u8; 64], [NULL; 20]);
        for handle in &mut handles {
            let (comm, data) = (comms.0.as_ptr(), bytes.as_mut_ptr().cast());
            // SAFETY: the bytes outlive their handles.
            unsafe { table.reg_mr(comm, data, bytes.len(), PtrKind::HOST, handle) }?;
        }
        drop(comms);
        for handle in handles {
            assert!(Usage::now().descriptors > before.descriptors);
            // SAFETY: it is live.
            unsafe { table.dereg_mr(NULL, handle) }?;
        }
        before.assert_restored();
        Ok(())
    });
}

/// Lets the upkeep thread take over the transfers, so that what comes next finds it at work.
fn leave_to_upkeep() {
    thread::sleep(Duration::from_millis(3));
}

/// The job checks the status with which the process exits.
#[test]
fn a_process_exits_cleanly_with_transfers_under_way() {
    for version in BOTH_KINDS {
        Job::of(1).version(version).run(|rank| {
            let (sender, receiver) = pair(&rank.init()?, &rank.init()?)?;
            let plan = Plan::endless(&[16 << 20]);
            let (mut out, mut into) = (Stream::new(&sender, plan)?, Stream::new(&receiver, plan)?);
            poll(|| Ok((out.step()? | into.step()? | (into.finished > 0)).then_some(())))?;
            mem::forget((out, into));
            leave_to_upkeep();
            Ok(())
        });
    }
}

#[test]
fn a_forked_child_can_start_the_plugin_for_itself() {
    for version in BOTH_KINDS {
        Job::of(1).version(version).run(|rank| {
            let context = rank.init()?;
            let (sender, receiver) = pair(&context, &context)?;
            let plan = Plan::endless(&[4 << 20]);
            let (mut out, mut into) = (Stream::new(&sender, plan)?, Stream::new(&receiver, plan)?);
            for round in 1..=6 {
                poll(|| {
                    Ok((out.step()? | into.step()? | (into.finished > 9 * round)).then_some(()))
                })?;
                leave_to_upkeep();
                in_a_forked_child(|| use_once(&rank.init().unwrap()).unwrap());
            }
            Ok(())
        });
    }
}
