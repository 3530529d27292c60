//! What a rail keeps of the peers that it has dropped.

use multirail_core::rail::{Directory as _, Domain as _, Rail as _};

use crate::harness::{Pair, TARGET, open};
use crate::nic;
use crate::process::passes;

#[test]
fn a_peer_that_was_dropped_can_still_write() {
    passes(&[("STRICT", "true")], || {
        let mut pair = Pair::on(&open(&nic(0)), &open(&nic(1)), 100);
        pair.far.resolve(pair.near.rail.landing_address());
        pair.far.peers.clear();
        pair.assert_write_lands(TARGET, 1);
    });
}

/// An address vector has 2048 slots in instant mode.
#[test]
fn the_addresses_of_a_peer_that_keeps_fencing_do_not_pile_up() {
    passes(&[("INSTANT", "true")], || {
        let [ours, mut theirs] = [0, 1].map(|index| open(&nic(index)).open_rail().unwrap());
        for _ in 0..2100 {
            theirs.fence().unwrap();
            ours.directory().resolve(&theirs.landing_address()).unwrap();
        }
    });
}
