//! A NIC has few queue pairs, and hands out the lowest that is free.

use std::collections::HashSet;
use std::iter;

use multirail_core::rail::{Address, Domain as _, Rail as _};

use crate::harness::{Pair, open};
use crate::nic;
use crate::process::passes;

/// The GID and queue pair number, without the Q_Key.
fn port(name: Address) -> Vec<u8> {
    name.as_bytes()[..18].to_vec()
}

#[test]
fn a_queue_pair_that_was_just_fenced_off_is_given_to_no_other_endpoint() {
    passes(&[], || {
        let domain = open(&nic(0));
        let mut rail = domain.open_rail().unwrap();
        let mut ports = HashSet::from([port(rail.landing_address())]);
        for _ in 0..8 {
            rail.fence().unwrap();
            assert!(ports.insert(port(rail.landing_address())));
        }
        let other = open(&nic(0)).open_rail().unwrap();
        assert!(ports.insert(port(other.address())));
        assert!(ports.insert(port(other.landing_address())));
    });
}

#[test]
fn a_nic_whose_only_free_queue_pairs_are_retired_still_fences_cancels_and_opens() {
    passes(&[], || {
        let domain = open(&nic(0));
        let mut pair = Pair::on(&domain, &domain, 100);
        let mut rails = Vec::from_iter(iter::from_fn(|| domain.open_rail().ok()));
        for round in 0..3 {
            pair.far.rail.fence().unwrap();
            pair.near.rail.cancel_rma().unwrap();
            let to = pair.near.resolve(pair.far.rail.landing_address());
            pair.assert_write_lands(to, round);

            rails.pop();
            rails.push(domain.open_rail().unwrap());
        }
    });
}
