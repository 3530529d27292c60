//! What hosts share, and how they differ.

use std::collections::HashSet;
use std::ffi::CStr;
use std::{env, fs};

use libfabric_sys::bindgen as sys;

use crate::client::{ANY, Node, close, introduce, offer, offers};
use crate::process::{folder, is_neighbour, passes, run_neighbour};

fn nic_names() -> Vec<String> {
    // SAFETY: an offer has a NIC with a name.
    let name = |it: *mut sys::fi_info| unsafe { CStr::from_ptr((*(*(*it).nic).device_attr).name) };
    let names = offers(offer(|_| {}).unwrap()).into_iter().map(name);
    names.map(|it| it.to_str().unwrap().into()).collect()
}

/// The card and VF index of each NIC of the host with that seed, in PCI order.
fn functions(seed: u64) -> [(u8, u8); 4] {
    [79, 80, 81, 82].map(|bus| {
        let file = format!("sys-{seed}/class/infiniband/rdmap{bus}s0/node_guid");
        let text = fs::read_to_string(folder().join(file)).unwrap();
        let guid = u64::from_str_radix(&text.trim().replace(':', ""), 16).unwrap();
        ((guid >> 8) as u8, guid as u8)
    })
}

#[test]
fn hosts_differ_in_the_order_of_their_nics_and_functions() {
    const SEEDS: std::ops::Range<u64> = 1..9;
    let listing = |seed: &str| folder().join(format!("listing-{seed}"));
    passes(&[], || {
        if is_neighbour() {
            let seed = env::var("EFA_SIM_SEED").unwrap();
            return fs::write(listing(&seed), nic_names().join(" ")).unwrap();
        }
        assert!(nic_names().is_sorted());
        assert_eq!(functions(0), [(1, 0), (1, 1), (2, 0), (2, 1)]);
        let (mut listings, mut pairings) = (HashSet::new(), HashSet::new());
        for seed in SEEDS {
            run_neighbour(("SEED", &seed.to_string()));
            listings.insert(fs::read(listing(&seed.to_string())).unwrap());
            let mut found = functions(seed);
            pairings.insert(found);
            found.sort_unstable();
            assert_eq!(found, functions(0));
        }
        assert!(listings.len() > 1 && pairings.len() > 1);
    });
}

#[test]
fn any_nic_reaches_any_other() {
    passes(&[("SEED", "3")], || {
        for (from, to) in (0..16).map(|pair| (pair / 4, pair % 4)) {
            let (here, there) = introduce(Node::on_nic(from), Node::on_nic(to));
            let target = there.memory(1, ANY);
            assert_eq!(
                here.end(here.write(here.memory(1, ANY).fill(1), target, None)),
                0
            );
            assert!(target.is_all(1));
        }
    });
}

#[test]
fn the_processes_of_a_machine_run_out_of_endpoints_together() {
    let take_all = |node: Node| {
        1 + (0..)
            .take_while(|_| node.another_endpoint().is_ok())
            .count()
    };
    passes(&[("MACHINE", "1")], || {
        let node = Node::open(0, 0);
        if is_neighbour() {
            let is_same_machine = env::var("EFA_SIM_MACHINE").unwrap() == "1";
            assert_eq!(take_all(node), if is_same_machine { 157 } else { 256 });
            return assert_eq!(take_all(Node::on_nic(1)), 256);
        }
        let ours: Vec<_> = (1..100).map(|_| node.another_endpoint().unwrap()).collect();
        close(ours[50].endpoint);
        run_neighbour(("MACHINE", "1"));
        run_neighbour(("MACHINE", "2"));
        assert_eq!(take_all(node), 158, "the neighbour's came back as it ended");
    });
}
