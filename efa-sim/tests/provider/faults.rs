//! Dead paths and peers.

use crate::client::{AGAIN, ANY, Node, close, pair, until};
use crate::process::passes;

#[test]
fn a_path_that_never_worked_is_unreachable() {
    passes(&[("CUT", "0:0:requests")], || {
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
    passes(&[("CUT", "0:3:requests")], || {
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
    passes(&[("CUT", "0:2:replies")], || {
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
fn a_straggler_lands_though_its_write_failed() {
    passes(&[("CUT", "0:0:late")], || {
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
