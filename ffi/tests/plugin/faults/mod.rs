//! Rails and peers that fail under traffic, on the simulated EFA and on veth links.

mod figures;
mod flows;
pub(crate) mod hosts;
mod outage;
mod veth;

mod aborts;
mod crowds;
mod dead_rail;
mod plain_rails;
mod rma;
mod silent_peer;
mod uneven_rails;

use std::env;

use crate::job::Job;
use crate::rank::{RECEIVER, SENDER};
use crate::setup::Setup;

/// The third rank of a simulated job. Nothing is wrong with its paths.
const BYSTANDER: usize = 2;

const FAILING_OVER: [Setup; 2] = [Setup::P5, Setup::P5_SOLICITED];
const PLAIN: [Setup; 2] = [Setup::P5_EFA, Setup::P5_OLD];

/// Whether to run every case on every setup.
fn is_exhaustive() -> bool {
    env::var_os("MULTIRAIL_ALL_FAULTS").is_some()
}

fn job_on(setup: Setup) -> Job {
    let job = Job::of(if setup.is_simulated() { 3 } else { 2 }).on(setup);
    match figures::are_wanted() {
        // A gap should count from the error, and not include the NIC's wait before it.
        true => job.set("EFA_SIM_SILENCE_MS", 1),
        false => job,
    }
}

/// The other end of the connection between [`SENDER`] and [`RECEIVER`].
fn opposite(end: usize) -> usize {
    SENDER + RECEIVER - end
}
