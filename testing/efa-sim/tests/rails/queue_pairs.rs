//! A NIC has few queue pairs, and hands out the lowest that is free.

use std::collections::HashSet;
use std::iter;

use multirail_core::rail::{Address, Domain as _, Rail as _};

use crate::harness::{Pair, open};
use crate::process::passes;
use crate::{client, nic};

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
        // Another library takes a queue pair, so that the rails fill the NIC exactly.
        let other_library = client::Node::on_nic(0);
        (1..256 - 9).for_each(|_| _ = other_library.another_endpoint().unwrap());
        let domain = open(&nic(0));
        let mut pair = Pair::on(&domain, &domain, 100);
        let mut rails = vec![domain.open_rail().unwrap()];
        assert_eq!(domain.open_rail().unwrap_err().code, libc::ENOMEM);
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

#[test]
fn the_rails_of_a_process_leave_a_quarter_of_a_nic_whichever_domains_they_are_in() {
    passes(&[], || {
        let mut rails = Vec::from_iter(iter::from_fn(|| open(&nic(0)).open_rail().ok()));
        assert_eq!(rails.len(), 192 / 3);
        let error = open(&nic(0)).open_rail().unwrap_err();
        assert!(error.reason.contains("192 of the NIC's 256"), "{error}");
        open(&nic(1)).open_rail().unwrap();

        let old = port(rails[0].landing_address());
        rails[0].fence().unwrap();
        assert_ne!(port(rails[0].landing_address()), old);
        rails[0].close();
        open(&nic(0)).open_rail().unwrap();
    });
}
