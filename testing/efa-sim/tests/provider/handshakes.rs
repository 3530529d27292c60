//! RMA on the `efa` fabric, and the errors of the provider's own operations.

use std::ptr::null_mut;

use crate::client::{AGAIN, ANY, LOCAL, Node, assert_quiet, close, introduce, pair};
use crate::offers::{HOMOGENEOUS_PEERS, USE_UNSOLICITED_WRITE_RECV};
use crate::process::{EFA, OLD, Settings, is_caught, passes};

const P4D: (&str, &str) = ("PROFILE", "p4d");

fn shake_hands((here, there): (Node, Node)) -> (Node, Node) {
    assert_eq!(here.read(here.memory(1, ANY), there.memory(1, ANY)), 0);
    here.next_with(there).unwrap();
    (here, there)
}

#[test]
fn sixteen_operations_queue_until_the_target_polls() {
    passes(&[EFA], || {
        let (here, there) = pair();
        there.remove(0);
        let (source, target) = (here.memory(1, ANY).fill(1), there.memory(1, ANY));
        assert_eq!(
            (0..).find(|_| here.write(source, target, None) == AGAIN),
            Some(16)
        );
        assert_quiet(&[here]);
        assert!(target.is_all(0));
        (0..16).for_each(|_| assert!(here.next_with(there).is_ok()));
        assert_eq!(here.end(here.write(source.fill(2), target, None)), 0);
        assert!(target.is_all(2), "later writes land unpolled");
    });
}

#[test]
fn homogeneous_peers_skip_the_handshake_and_so_must_be_known() {
    passes(&[EFA], || {
        let here = Node::open(0, 0).with_option(HOMOGENEOUS_PEERS, true);
        let (here, there) = introduce(here.unwrap(), Node::open(0, 0));
        let write = || here.end(here.write(here.memory(1, ANY), there.memory(1, ANY), None));
        assert_eq!(write(), 0);
        there.remove(0);
        assert_eq!(write(), 14);
    });
}

#[test]
fn an_emulated_write_succeeds_before_the_target_has_placed_it() {
    let lands_by_polling = |nodes| {
        let (here, there) = shake_hands(nodes);
        let (source, target) = (
            here.memory(100_000, ANY).fill(1),
            there.memory(100_000, ANY),
        );
        assert_eq!(here.end(here.write(source, target, Some(9))), 0);
        assert!(target.is_all(0));
        assert_eq!(there.next().unwrap().data, 9);
        assert!(target.is_all(1));
    };
    passes(&[EFA, P4D], || lands_by_polling(pair()));
    passes(&[EFA], || {
        let mismatched = Node::open(0, 0).with_option(USE_UNSOLICITED_WRITE_RECV, false);
        lands_by_polling(introduce(Node::open(0, 0), mismatched.unwrap()));
    });
}

#[test]
fn without_unsolicited_writes_efa_brings_its_own_receives() {
    passes(&[EFA, ("UNSOLICITED_WRITES", "false")], || {
        let (here, there) = shake_hands(pair());
        assert_eq!(
            here.end(here.write(here.memory(1, ANY), there.memory(1, ANY), Some(9))),
            0
        );
        assert_eq!(there.next().unwrap().data, 9);
    });
}

#[test]
fn a_failed_handshake_is_an_event_and_its_writes_never_complete() {
    let write_to_a_closed_peer = |here: Node| {
        let (here, there) = introduce(here, Node::open(0, 0));
        close(there.endpoint);
        assert_eq!(
            here.write(here.memory(1, ANY), there.memory(1, ANY), None),
            0
        );
        assert_eq!(here.next_event(there), 9);
        assert_quiet(&[here]);
    };
    passes(&[EFA], || write_to_a_closed_peer(Node::open(0, 0)));
    is_caught("point 15: with no event queue", &[EFA], || {
        let mut careless = Node::open(0, 0);
        careless.events = null_mut();
        write_to_a_closed_peer(careless.another_endpoint().unwrap());
    });
}

#[test]
fn a_bad_incoming_write_is_an_event_if_emulated_or_in_an_old_release() {
    for (setting, event) in [(P4D, 4111), (OLD, 7)] {
        passes(&[EFA, setting], || {
            let (here, there) = shake_hands(pair());
            assert_eq!(
                here.write(here.memory(1, ANY), there.memory(1, LOCAL), Some(1)),
                0
            );
            assert_eq!(there.next_event(there), event);
            assert_eq!(there.peek(), AGAIN);
        });
    }
}

#[test]
fn silence_has_a_number_for_each_release_and_stage() {
    let fails_as = |settings: Settings<'_>, shakes_hands: bool, numbers: (i32, i32)| {
        passes(settings, || {
            let (here, _) = if shakes_hands {
                shake_hands(pair())
            } else {
                pair()
            };
            let message = here.memory(1, ANY);
            loop {
                assert_eq!(here.send(message), 0);
                here.await_entry();
                if here.peek() != 0 {
                    break;
                }
                here.next().unwrap();
            }
            let error = here.take_error(0);
            assert_eq!((error.prov_errno, error.err), numbers);
        });
    };
    let cut = ("CUT", "0:20:requests:self");
    fails_as(&[EFA, cut], true, (4124, libc::ECONNABORTED));
    fails_as(&[EFA, cut], false, (4126, libc::ECONNABORTED));
    fails_as(&[EFA, cut, OLD], false, (13, libc::EHOSTUNREACH));
}
