//! What only the simulated EFA can show.

use multirail_nccl_abi::client::log::Capture;

use crate::job::{Fabric, Job};
use crate::traffic::{MIXED, Plan, Stream, poll};

#[test]
fn the_four_nics_beside_a_gpu_make_one_device_on_efa_direct() {
    Job::of(1).over(Fabric::EFA).rails(0).run(|rank| {
        let log = Capture::all_threads();
        let context = rank.init()?;
        assert_eq!(context.devices()?, 1);
        assert_eq!(context.properties(0)?.speed_mbps, 400_000);
        let selected = "NET/OFI Selected provider is efa, fabric is efa-direct (found 4 nics)";
        assert!(log.lines().iter().any(|line| line.text == selected));
        Ok(())
    });
}

#[test]
fn a_ring_breaks_no_rule_on_uneven_and_reluctant_rails() {
    const RANKS: usize = 3;
    let plan = |sender| Plan {
        count: 70,
        seed: 1000 * sender,
        ..Plan::once(MIXED)
    };
    for (seed, unsolicited_writes) in [(1, true), (2, false)] {
        Job::of(RANKS)
            .over(Fabric::SimulatedEfa { unsolicited_writes })
            .set("EFA_SIM_STRICT", true)
            .set("EFA_SIM_SEED", seed)
            .set("EFA_SIM_EAGAIN_PERCENT", 30)
            .set("EFA_SIM_JITTER_US", 2000)
            .set("EFA_SIM_DELAY_US", "0,3000,0")
            .set("EFA_SIM_MBPS", "0,0,500,0")
            .run(|rank| {
                let (next, previous) =
                    ((rank.number + 1) % RANKS, (rank.number + RANKS - 1) % RANKS);
                let context = rank.init()?;
                let (senders, receivers) = rank.link(&context, &[next], &[previous])?;
                let mut out = Stream::new(&senders[0], plan(rank.number))?;
                let mut into = Stream::new(&receivers[0], plan(previous))?;
                poll(|| Ok((out.step()? & into.step()?).then_some(())))?;
                rank.barrier("done");
                Ok(())
            });
    }
}
