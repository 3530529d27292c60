//! The rails of `multirail-fabric` on this provider, where `tcp` cannot show what EFA would do.

#![allow(unsafe_code)]

#[allow(dead_code, reason = "these tests use only part of it")]
#[path = "../provider/client.rs"]
mod client;
#[path = "../../../../fabric/tests/rails/harness.rs"]
mod harness;
#[allow(dead_code, reason = "these tests use only part of it")]
#[path = "../provider/process.rs"]
mod process;

mod addresses;
mod cancelling;
mod queue_pairs;
mod receives;

use multirail_fabric::{Nic, Query, find_nics};

/// The simulated NIC with that place in PCI order.
fn nic(index: usize) -> Nic {
    find_nics(&Query::default()).unwrap().swap_remove(index)
}
