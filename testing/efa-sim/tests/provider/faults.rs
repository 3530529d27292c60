//! Slow and dead paths, and dead peers.

use std::time::{Duration, Instant};

use crate::client::{AGAIN, ANY, Node, assert_quiet, close, introduce, pair, until};
use crate::process::{EFA, OLD, passes};

#[test]
fn a_path_that_never_worked_is_unreachable() {
    passes(&[("CUT", "0:0:requests:self")], || {
        let (here, there) = pair();
        let target = there.memory(1, ANY);
        assert_eq!(
            here.end(here.write(here.memory(1, ANY).fill(1), target, Some(0))),
            15
        );
        assert!(target.is_all(0));
    });
}

#[test]
fn a_path_that_dies_under_a_write_leaves_part_of_it() {
    passes(&[("CUT", "0:3:requests:self")], || {
        let (here, there) = pair();
        let (source, target) = (
            here.memory(1 << 20, ANY).fill(1),
            there.memory(1 << 20, ANY),
        );
        assert_eq!(here.end(here.write(source, target, Some(0))), 13);
        assert!(!target.is_all(0) && !target.is_all(1));
        assert_eq!(there.peek(), AGAIN);
    });
}

#[test]
fn a_failed_write_may_have_landed_with_its_immediate() {
    // The byte goes twice, and the third packet is the immediate.
    passes(&[("CUT", "0:2:replies:self")], || {
        let (here, there) = pair();
        let target = there.memory(1, ANY);
        assert_eq!(
            here.end(here.write(here.memory(1, ANY).fill(1), target, Some(9))),
            13
        );
        assert!(target.is_all(1));
        assert_eq!(there.next().unwrap().data, 9);
    });
}

#[test]
fn a_late_packet_lands_though_its_write_failed() {
    passes(&[("CUT", "0:0:late:self")], || {
        let (here, there) = pair();
        let target = there.memory(1, ANY);
        assert_eq!(
            here.end(here.write(here.memory(1, ANY).fill(1), target, None)),
            15
        );
        close(here.endpoint);
        until(|| target.is_all(1));
    });
}

#[test]
fn a_vanished_peer_fails_only_its_own_operations() {
    passes(&[], || {
        let (here, there) = (Node::open(0, 0), Node::open(0, 0));
        let mut vanished = there.name();
        vanished[1] ^= 1;
        here.insert(vanished);
        assert_eq!(here.end(here.send(here.memory(1, ANY))), 9);
        here.remove(0);
        here.insert(there.name());
        there.receive(there.memory(1, ANY), std::ptr::null_mut());
        assert_eq!(here.end(here.send(here.memory(1, ANY))), 0);
    });
}

/// How a read by one NIC from another ends.
fn read_across(from: usize, to: usize) -> i32 {
    let (here, there) = introduce(Node::on_nic(from), Node::on_nic(to));
    here.end(here.read(here.memory(1, ANY), there.memory(1, ANY)))
}

#[test]
fn paths_die_one_way_or_both_and_leave_the_others_alone() {
    let cuts = "0:0:requests,1:0:requests:out,2:0:requests:both";
    passes(&[("CUT", cuts), ("SILENCE_MS", "1")], || {
        assert_eq!(
            [0, 1, 2, 3].map(|nic| read_across(nic, 3) == 0),
            [true, false, false, true]
        );
        assert_eq!(
            [0, 1, 2, 3].map(|nic| read_across(3, nic) == 0),
            [false, true, false, true]
        );
    });
}

#[test]
fn a_path_can_come_back() {
    // Each read takes two packets, unless the first is lost.
    passes(&[("CUT", "1:2-4:requests"), ("SILENCE_MS", "1")], || {
        assert_eq!([(); 4].map(|()| read_across(0, 1)), [0, 13, 13, 0]);
    });
}

#[test]
fn a_long_message_whose_grant_is_lost_fails_its_receive() {
    // The first packet to leave NIC 1 is its handshake, and the second is the grant.
    passes(&[EFA, ("CUT", "1:1:requests:out")], || {
        let (here, there) = introduce(Node::on_nic(0), Node::on_nic(1));
        _ = (here.peek(), there.peek());
        assert_eq!(
            there.receive(there.memory(1 << 20, ANY), std::ptr::null_mut()),
            0
        );
        assert_eq!(here.send(here.memory(1 << 20, ANY)), 0);
        assert!(matches!(there.next_with(here), Err(4124 | 4126)));
        assert_quiet(&[here]);
    });
}

#[test]
fn a_long_message_needs_no_handshake_and_a_lost_one_is_an_event_in_the_old_release() {
    passes(&[EFA, OLD, ("CUT", "1:0-1:requests:out")], || {
        let (here, there) = introduce(Node::on_nic(0), Node::on_nic(1));
        _ = (here.peek(), there.peek());
        let buffer = there.memory(1 << 20, ANY);
        assert_eq!(there.receive(buffer, std::ptr::null_mut()), 0);
        assert_eq!(here.send(here.memory(1 << 20, ANY)), 0);
        assert!(there.next_with(here).is_ok());
        assert!(matches!(there.next_event(here), 4124 | 4126));
    });
}

#[test]
fn delay_bandwidth_and_silence_take_their_time_on_their_own_nic() {
    const AGE: &str = "4000000000";
    let takes = |setting, len, least_ms| {
        passes(&[setting], || {
            let (here, there) = introduce(Node::on_nic(1), Node::on_nic(2));
            let (source, target) = (here.memory(len, ANY), there.memory(len, ANY));
            let start = Instant::now();
            (0..2).for_each(|_| assert_eq!(here.write(source, target, None), 0));
            (0..2).for_each(|_| _ = here.next());
            assert!(start.elapsed() >= Duration::from_millis(least_ms));
        });
    };
    // Were another NIC's delay applied, the writes would outlast the test.
    let delays = format!("{AGE},200000,{AGE}");
    takes(("DELAY_US", &delays), 1, 200);
    // The two share the link.
    takes(("MBPS", "0,8,0"), 100_000, 200);
    takes(("CUT", "2:0:requests"), 1, 100);
}
