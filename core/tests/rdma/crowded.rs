//! Engines with more receives open, or more peers, than their queues were sized for.

use std::time::Duration;

use multirail_core::rdma::{Engine, Error, MAX_GROUP};
use multirail_core::sim::{Conditions, Network};

use crate::rig::{Arena, Receiver, Rig, Sender, Slice};

const LONG: usize = 300_000;

/// Connections that have opened all the receives that they can, for which nothing is sent.
fn crowd(rig: &Rig, [from, to]: [&Engine<Network>; 2], into: &Arena) -> Vec<(Sender, Receiver)> {
    let open = |_| {
        let (sender, mut receiver) = rig.connect(from, to);
        rig.receive(&mut receiver, &[(into.all(), 0)]);
        while receiver.receive(&[(into.all(), 0)]).unwrap().is_some() {}
        (sender, receiver)
    };
    (0..100).map(open).collect()
}

#[test]
fn every_connection_can_open_a_receive_when_the_completion_queue_is_spoken_for() {
    for offloaded in [false, true] {
        let mut conditions = Conditions::calm();
        (conditions.offloaded, conditions.limits.immediates) = (offloaded, 40);
        let rig = Rig::new(0, conditions);
        let (from, to) = (rig.engine(4), rig.engine(4));
        let (source, into) = (
            Arena::patterned(&from, LONG),
            Arena::new(&to, MAX_GROUP * LONG),
        );
        let _crowd = crowd(&rig, [&from, &to], &into);
        let (mut sender, mut receiver) = rig.connect(&from, &to);
        for len in [0, 100, LONG] {
            rig.transfer(&mut sender, &mut receiver, len);
        }
        let group: Vec<_> = (0..MAX_GROUP)
            .map(|nth| (into.slice(nth * LONG, LONG), 0))
            .collect();
        let receive = rig.receive(&mut receiver, &group);
        for _ in 0..MAX_GROUP {
            rig.send(&mut sender, source.all(), 0);
        }
        assert_eq!(
            rig.received(&mut receiver, receive),
            Ok(vec![LONG as u32; MAX_GROUP])
        );
        assert!(into.read(0..MAX_GROUP * LONG) == source.read(0..LONG).repeat(MAX_GROUP));
    }
}

#[test]
fn so_can_it_when_the_rail_takes_no_more_tagged_receives() {
    for unexpected in [0, 16] {
        let mut conditions = Conditions::calm();
        (conditions.tagged.receives, conditions.tagged.unexpected) = (40, unexpected);
        let rig = Rig::new(0, conditions);
        let (from, to) = (rig.tagged_engine(), rig.tagged_engine());
        let into = Arena::new(&to, 8);
        let _crowd = crowd(&rig, [&from, &to], &into);
        let (mut sender, mut receiver) = rig.connect(&from, &to);
        for len in [0, 100, LONG, 100] {
            rig.transfer(&mut sender, &mut receiver, len);
        }
        // A sender that is ahead closes before it hears that the receive is deferred.
        if unexpected > 0 {
            let send = rig.send(&mut sender, Slice::EMPTY, 0);
            rig.sent(&mut sender, send).unwrap();
            drop(sender);
            let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
            assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
        }
    }
}

#[test]
fn aborting_a_deferred_receive_closes_the_engine_only_if_a_posted_one_shares_its_memory() {
    for is_shared in [false, true] {
        let mut conditions = Conditions::calm();
        conditions.tagged.receives = 40;
        let rig = Rig::new(0, conditions);
        let (from, to) = (rig.tagged_engine(), rig.tagged_engine());
        let (into, mut deferred) = (Arena::new(&to, 8), Arena::new(&to, 8));
        let _crowd = crowd(
            &rig,
            [&from, &to],
            if is_shared { &deferred } else { &into },
        );
        let (_sender, mut receiver) = rig.connect(&from, &to);
        let receive = rig.receive(&mut receiver, &[(deferred.all(), 0)]);
        deferred.deregister();
        assert_eq!(receiver.test(receive), Err(Error::Aborted));
        assert_eq!(to.is_closed(), is_shared);
    }
}

#[test]
fn a_late_rank_has_a_receive_posted_for_a_window_of_advertisements_from_every_peer() {
    let mut conditions = Conditions::calm();
    (conditions.offloaded, conditions.limits.receives) = (true, 2048);
    let rig = Rig::new(0, conditions);
    let late = rig.engine(4);
    let mut pairs: Vec<_> = (0..100)
        .map(|_| rig.connect(&late, &rig.engine(4)))
        .collect();
    rig.idle(Duration::from_millis(200));
    let _paused = rig.pause(0);
    for (_, receiver) in &mut pairs {
        for _ in 0..8 {
            // Two buffers, since receives of one buffer would share advertisements.
            rig.receive(receiver, &[(Slice::EMPTY, 0); 2]);
        }
    }
    rig.settle();
    assert_eq!(rig.network.messages_without_a_receive(), 0);
}
