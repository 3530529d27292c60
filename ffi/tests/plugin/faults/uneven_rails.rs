//! Rails that work, but differ in number or in speed.

use multirail_nccl_abi::client::Result;
use multirail_nccl_abi::client::log::Capture;

use super::flows::{Ends, Flows, Load};
use super::{FAILING_OVER, PLAIN, hosts, opposite};
use crate::job::Job;
use crate::rank::Rank;
use crate::setup::Setup;

fn warnings_of_traffic_both_ways(rank: &Rank, expected: usize) -> Result<Vec<String>> {
    let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
    let ends = Ends::connect(rank, &context, &[(0, 1), (1, 0)])?;
    let mut flows = Flows::start(rank, "both", &ends, Load::MIXED)?;
    flows.advance()?;
    // Another thread writes the warning.
    flows.until(|_| log.warnings().len() >= expected)?;
    flows.meet("flowing")?;
    flows.finish()?;
    let warnings = log.warnings();
    assert_eq!(warnings.len(), expected, "{warnings:#?}");
    rank.barrier("checked");
    Ok(warnings)
}

#[test]
fn unequal_rail_counts_work_with_one_warning() {
    for (rank_with_fewer, fewer) in [(1, 2), (0, 3)] {
        let job = Job::of(2).on(Setup::P5);
        job.with_rank_on(rank_with_fewer, Setup::P5.with_rails(fewer))
            .run(|rank| {
                let warnings = warnings_of_traffic_both_ways(rank, 1)?;
                let ours = Setup::current().rails;
                let words = format!(
                    " has {} rails and we have {ours}, so only {fewer} are used",
                    4 + fewer - ours
                );
                let host = hosts::name_of(rank, opposite(rank.number));
                assert!(
                    warnings[0].contains(&words) && warnings[0].contains(&host),
                    "{warnings:?}"
                );
                Ok(())
            });
    }
}

#[test]
fn a_slow_rail_carries_the_right_bytes_and_is_not_taken_for_dead() {
    for setup in FAILING_OVER.into_iter().chain(PLAIN) {
        Job::of(2)
            .on(setup)
            .strict()
            .set("EFA_SIM_MBPS", "0,100,0")
            .set("EFA_SIM_DELAY_US", "0,20000,0")
            .run(|rank| warnings_of_traffic_both_ways(rank, 0).map(drop));
    }
}
