use std::thread;

use multirail_core::rail::{Address, Directory as _, Post, Rail as _};

use crate::harness::{Node, Pair, TARGET, loopback, on_each_provider, open};

#[test]
fn dropping_one_peer_leaves_another_for_the_same_address() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 100);
        let address = pair.far.rail.landing_address();
        drop(pair.near.rail.directory().resolve(&address).unwrap());
        pair.assert_write_lands(TARGET, 1);
    });
}

#[test]
fn an_address_can_be_dropped_and_resolved_again() {
    on_each_provider(|nic| {
        let mut pair = Pair::new(nic, 100);
        for round in 0..3 {
            pair.assert_write_lands(TARGET, round);
            pair.near.peers.pop();
            pair.near.resolve(pair.far.rail.landing_address());
        }
    });
}

#[test]
fn on_tcp_a_reused_fi_addr_leads_to_the_new_peer_whatever_became_of_the_old_connection() {
    let nic = loopback();
    for connected in [false, true] {
        let mut pair = Pair::new(&nic, 100);
        if connected {
            pair.assert_write_lands(TARGET, 1);
        } else {
            assert_eq!(
                pair.near.post(pair.write(TARGET, 8, 0), 0),
                Ok(Post::Refused)
            );
        }
        pair.near.peers.pop();

        let mut old = std::mem::replace(&mut pair.far, Node::new(&open(&nic), 100));
        let to = pair.near.resolve(pair.far.rail.landing_address());
        (0..10).for_each(|_| old.poll());
        pair.assert_write_lands(to, 2);
        old.poll();
        assert_eq!(old.events, []);
    }
}

#[test]
fn garbled_addresses_are_refused() {
    on_each_provider(|nic| {
        let node = Node::new(&open(nic), 1);
        let good = node.rail.address().as_bytes().to_vec();
        let garbled = [
            vec![1],
            good[..good.len() - 1].to_vec(),
            [&good[..], &[1]].concat(),
            vec![0; good.len()],
            vec![0xff; Address::MAX_LEN],
        ];
        for name in garbled {
            let address = Address::new(&name).unwrap();
            assert!(
                node.rail.directory().resolve(&address).is_err(),
                "{address:?}"
            );
        }
    });
}

#[test]
fn on_tcp_another_family_and_a_missing_port_are_refused() {
    let node = Node::new(&open(&loopback()), 1);
    let family = (libc::AF_INET6 as u16).to_ne_bytes();
    for (at, bytes, call) in [(0, family, "resolve"), (2, [0, 0], "fi_av_insert")] {
        let mut name = node.rail.address().as_bytes().to_vec();
        name[at..][..2].copy_from_slice(&bytes);
        let error = node
            .rail
            .directory()
            .resolve(&Address::new(&name).unwrap())
            .unwrap_err();
        assert_eq!(error.call, call);
    }
}

#[test]
fn peers_and_the_address_table_outlive_their_rail() {
    on_each_provider(|nic| {
        let node = Node::new(&open(nic), 1);
        let (directory, address) = (node.rail.directory(), node.rail.address());
        let peer = directory.resolve(&address).unwrap();
        drop(node);
        assert!(directory.resolve(&address).is_ok());
        drop(peer);
    });
}

#[test]
fn on_tcp_other_threads_resolve_and_register_beside_traffic() {
    let nic = loopback();
    let domain = open(&nic);
    let mut pair = Pair::on(&domain, &domain, 100);
    let (directory, target) = (pair.near.rail.directory(), pair.far.rail.landing_address());
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                for _ in 0..20 {
                    let stranger = Node::new(&domain, 1);
                    for address in [stranger.rail.address(), target] {
                        directory.resolve(&address).unwrap();
                    }
                }
            });
        }
        (0..500).for_each(|round| pair.assert_write_lands(TARGET, round));
    });
}
