//! An abort while the peer is silent, on rails that fence.

use std::thread;
use std::time::Duration;

use multirail_nccl_abi::client::log::Capture;

use super::flows::{Ends, Flows, Load};
use super::outage::{ALL_RAILS, Outage};
use super::{BYSTANDER, FAILING_OVER, hosts};
use crate::job::Job;
use crate::rank::{RECEIVER, SENDER};
use crate::traffic::{KIB, Plan, Stream};

const WRITES: Plan = Plan::endless(&[160 * KIB]);

/// Communicators share an engine once a NIC has no more endpoints, as two connections of one do.
#[test]
fn writes_that_hang_are_stopped_and_their_engines_other_connection_carries_on() {
    for (setup, failover) in FAILING_OVER.into_iter().zip(["yes", "no"]) {
        let job = Job::of(3).on(setup).set("MULTIRAIL_FAILOVER", failover);
        job.run(|rank| {
            let (context, log) = (hosts::boot(rank)?, Capture::all_threads());
            let sound_ends = Ends::connect(rank, &context, &[(SENDER, BYSTANDER)])?;
            let mut sound = Flows::start(rank, "sound", &sound_ends, Load::MIXED)?;
            if rank.number == RECEIVER {
                let comm = rank.accept(&context, SENDER)?;
                let mut doomed = Stream::new(&comm, WRITES)?;
                doomed.step()?;
                thread::sleep(Duration::from_millis(200));
                Outage::SILENCE.afflict(rank, ALL_RAILS);
                rank.tell("silent", &[]);
                rank.hear("aborted");
                return Ok(());
            }
            if rank.number == SENDER {
                let comm = rank.connect(&context, RECEIVER)?;
                let mut doomed = Stream::new(&comm, WRITES)?;
                sound.until(|_| rank.has_heard("silent"))?;
                sound.advance()?;
                doomed.step()?;
                sound.step()?;
                (doomed.into_buffers().into_iter()).try_for_each(|it| it.deregister())?;
                comm.close()?;
                rank.tell("aborted", &[]);
            }
            sound.until(|_| rank.has_heard("aborted"))?;
            sound.advance()?;
            sound.finish()?;
            assert_eq!(log.warnings(), [""; 0]);
            Ok(())
        });
    }
}
