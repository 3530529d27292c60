//! A fork while pages are registered, which an RDMA provider may keep from the child.

use std::hint::black_box;

use multirail_nccl_abi::Version;

use crate::fork::in_a_forked_child;
use crate::job::Job;
use crate::setup::Setup;
use crate::traffic::{MIXED, Plan, Stream, assert_usable, poll};

#[test]
fn a_fork_in_mid_transfer_harms_neither_parent_nor_child() {
    const PLAN: Plan = Plan {
        count: 100,
        ..Plan::once(MIXED)
    };
    let before_v11 = Setup::principal()
        .into_iter()
        .take(1)
        .map(|setup| (setup, Version::V10));
    let newest = Setup::principal()
        .into_iter()
        .map(|setup| (setup, Version::V12));
    for (setup, version) in before_v11.chain(newest) {
        Job::of(2).on(setup).strict().version(version).run(|rank| {
            let (context, peer) = (rank.init()?, [1 - rank.number]);
            let (senders, receivers) = rank.link(&context, &peer, &peer)?;
            let (mut out, mut into) = (
                Stream::new(&senders[0], PLAN)?,
                Stream::new(&receivers[0], PLAN)?,
            );
            let mut forks = 0;
            poll(|| {
                if into.finished > 20 * forks {
                    // As a data loader's worker does.
                    in_a_forked_child(|| {
                        black_box(
                            (0..64)
                                .map(|size| vec![1_u8; size << 12])
                                .collect::<Vec<_>>(),
                        );
                    });
                    forks += 1;
                }
                Ok((out.step()? & into.step()?).then_some(()))
            })?;
            assert!(forks > 1);
            rank.barrier("done");
            assert_usable(&context)
        });
    }
}
