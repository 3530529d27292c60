//! Rails that cannot fence, and so do not fail over.

use std::time::Duration;

use multirail_core::rdma::Error;
use multirail_core::sim::{Conditions, Fate};

use crate::failover::{ERRORS, SILENCE, hosts, within};
use crate::rig::{Arena, Rig, Slice, nth_writes};

const MIB: usize = 1 << 20;

fn rig(offloaded: bool) -> Rig {
    let mut conditions = Conditions::calm();
    (conditions.fences, conditions.offloaded) = (false, offloaded);
    Rig::new(0, conditions)
}

#[test]
fn a_dead_rail_fails_its_connections_and_is_named() {
    for outage in [ERRORS, SILENCE] {
        for offloaded in [false, true] {
            let rig = rig(offloaded);
            let [north, south] = hosts(&rig);
            let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            rig.cut([&north, &south], 2, outage);
            let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
            let error = rig.received(&mut receiver, receive).unwrap_err();
            let words = "the peer on north was lost: rail 2: ";
            assert!(error.to_string().starts_with(words), "{error}");
        }
    }
}

/// This happens when the peer is paused, and its receives run out on one rail before the others.
#[test]
fn a_rail_whose_messages_wait_at_a_host_that_answers_is_waited_for() {
    let rig = rig(false);
    let (mut sender, mut receiver) = rig.pair();
    rig.network.script(|posting| match posting.nic {
        2 => Fate::Hold,
        _ => Fate::Deliver,
    });
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.idle(Duration::from_secs(40));
    rig.network.script(|_| Fate::Deliver);
    assert!(rig.network.release() > 0);
    rig.send(&mut sender, Slice::EMPTY, 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
}

#[test]
fn aborting_a_receive_closes_its_engine_and_nothing_lands() {
    let rig = rig(true);
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), MIB);
    let mut into = Arena::new(receiver.engine(), MIB);
    let _keeper = into.register(receiver.engine(), 0..MIB).unwrap();
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.network.script(nth_writes(0..4, Fate::Hold));
    let send = rig.send(&mut sender, from.all(), 0);
    into.deregister();
    assert!(receiver.engine().is_closed());
    assert_eq!(rig.network.release(), 4);
    assert_eq!(rig.sent(&mut sender, send), Err(Error::PeerAborted));
    assert!(into.read(0..MIB) == vec![0; MIB]);
}

#[test]
fn a_write_that_will_not_end_is_stopped_by_closing_the_engine_unless_its_sender_is_detached() {
    for detaches in [false, true] {
        let rig = rig(true);
        let (mut sender, mut receiver) = rig.pair();
        let engine = sender.engine().clone();
        let (from, into) = (Arena::new(&engine, MIB), Arena::new(receiver.engine(), MIB));
        rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.network.script(nth_writes(0..1, Fate::Hold));
        rig.send(&mut sender, from.all(), 0);
        if detaches {
            sender.detach_on_drop();
        }
        within(&rig, Duration::from_millis(400), || drop(sender));
        assert_eq!(engine.is_closed(), !detaches);
        drop(from);
        assert!(engine.is_closed());
        // The network panics if this reads memory that is no longer registered.
        assert_eq!(rig.network.release(), 1);
        rig.settle();
    }
}

#[test]
fn a_receive_that_outlives_its_sender_fails_alone() {
    let rig = rig(true);
    let (sender, mut receiver) = rig.pair();
    let into = Arena::new(receiver.engine(), MIB);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    drop(sender);
    assert_eq!(rig.received(&mut receiver, receive), Err(Error::PeerClosed));
    drop(into);
    assert!(!receiver.engine().is_closed());
}
