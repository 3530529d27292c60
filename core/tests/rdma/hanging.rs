//! Transmits that never end, and must hold up neither an abort nor another peer.

use std::time::Duration;

use multirail_core::rdma::{Error, Options};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind, Outage};

use crate::failover::{ERRORS, SILENCE, each_death, hosts, rig, within};
use crate::rig::{Arena, Host, Rig, Slice};

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn memory_that_others_have_registered_too_is_given_up_while_its_old_write_hangs() {
    each_death(|rig, outage, _| {
        let [north, south] = hosts(rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let (mut from, into) = (
            Arena::patterned(&north.engine, MIB),
            Arena::new(&south.engine, MIB),
        );
        let keeper = from.register(&north.engine, 0..MIB).unwrap();
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.cut([&north, &south], 2, outage);
        let send = rig.send(&mut sender, from.all(), 0);
        assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
        within(rig, SECOND / 100, || from.deregister());
        rig.received(&mut receiver, receive).unwrap();
        rig.transfer(&mut sender, &mut receiver, MIB);
        drop(keeper);
    });
}

#[test]
fn a_write_that_is_given_up_during_an_abort_is_stopped_too() {
    for wait_ms in (0..1500).step_by(100) {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, MIB));
        rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.settle();
        rig.cut([&north, &south], 1, SILENCE);
        rig.send(&mut sender, from.all(), 0);
        rig.idle(Duration::from_millis(wait_ms));
        drop(from);
        assert!(!north.engine.is_closed(), "after {wait_ms} ms");
    }
}

#[test]
fn one_peers_transmits_on_a_dead_path_do_not_hold_up_the_others_on_that_rail() {
    let mut conditions = Conditions::calm();
    conditions.limits.transmits = 12;
    let rig = Rig::new(0, conditions);
    let ([north, south], east) = (hosts(&rig), rig.engine(4));
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (mut other, mut bystander) = rig.connect(&east, &south.engine);
    rig.cut([&north, &south], 0, SILENCE);
    for _ in 0..12 {
        rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    }
    within(&rig, SECOND / 100, || {
        rig.transfer(&mut other, &mut bystander, MIB)
    });
}

#[test]
fn deregistering_after_a_finished_send_spares_the_engine_when_its_receiver_has_closed() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (mut from, into) = (
        Arena::patterned(&north.engine, MIB),
        Arena::new(&south.engine, MIB),
    );
    let keeper = from.register(&north.engine, 0..MIB).unwrap();
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.cut(
        [&north, &south],
        2,
        Outage {
            loss: Loss::Replies,
            ..SILENCE
        },
    );
    let send = rig.send(&mut sender, from.all(), 0);
    rig.received(&mut receiver, receive).unwrap();
    drop(receiver);
    assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
    from.deregister();
    drop(keeper);
    assert!(!north.engine.is_closed());
}

#[test]
fn deregistering_after_a_finished_send_spares_the_engine_when_the_fence_came_first() {
    let rig = rig(true);
    let ([north, south], east) = (hosts(&rig), rig.engine(4));
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (_other, mut aborted) = rig.connect(&east, &south.engine);
    let (mut from, into) = (
        Arena::patterned(&north.engine, MIB),
        Arena::new(&south.engine, MIB),
    );
    let (keeper, doomed) = (
        from.register(&north.engine, 0..MIB).unwrap(),
        Arena::new(&south.engine, MIB),
    );
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.receive(&mut aborted, &[(doomed.all(), 0)]);
    rig.cut([&north, &south], 2, SILENCE);
    let send = rig.send(&mut sender, from.all(), 0);
    rig.settle();
    drop(doomed);
    assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
    rig.received(&mut receiver, receive).unwrap();
    from.deregister();
    drop(keeper);
    assert!(!north.engine.is_closed());
}

#[test]
fn closing_does_not_wait_for_the_queued_advertisement_of_a_failed_connection() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let _paused = rig.pause(0);
    (0..4).for_each(|rail| rig.cut([&north, &south], rail, ERRORS));
    rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.idle(SECOND / 10);
    (0..4).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
    within(&rig, SECOND / 2, || south.engine.close());
}

/// Runs `scenario` while more peers than can be probed at once are unreachable, or else paused.
fn among_silent_peers(mut scenario: impl FnMut(&Rig, [&Host; 2])) {
    for are_lost in [true, false] {
        let mut conditions = Conditions::calm();
        (conditions.offloaded, conditions.limits.transmits) = (false, 48);
        let rig = Rig::new(0, conditions);
        let host = |name| rig.host(name, 2, Options::default());
        let (north, east, mute) = (host("north"), host("east"), [(); 10].map(|()| host("mute")));
        let mut waits = mute.each_ref().map(|peer| {
            let (sender, mut receiver) = rig.connect(&peer.engine, &north.engine);
            (
                rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]),
                receiver,
                sender,
            )
        });
        rig.idle(SECOND);
        let _paused = mute.each_ref().map(|_| rig.pause(2));
        if are_lost {
            for peer in &mute {
                (0..2).for_each(|rail| rig.cut([&north, peer], rail, SILENCE));
            }
        } else {
            rig.watch(|_| Fate::Hold);
        }
        rig.idle(40 * SECOND);
        rig.watch(|_| Fate::Deliver);
        for (receive, receiver, _) in &mut waits {
            assert_eq!(receiver.test(*receive).is_err(), are_lost);
        }
        scenario(&rig, [&north, &east]);
    }
}

#[test]
fn a_death_is_noticed_among_mute_peers() {
    among_silent_peers(|rig, [north, east]| {
        let (_sender, mut receiver) = rig.connect(&east.engine, &north.engine);
        let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
        rig.idle(SECOND);
        let _dead = rig.pause(1);
        east.nics.iter().for_each(|&nic| rig.network.kill(nic));
        rig.idle(30 * SECOND);
        assert!(matches!(receiver.test(receive), Err(Error::Lost { .. })));
    });
}

#[test]
fn a_lost_advertisement_is_repeated_among_mute_peers() {
    among_silent_peers(|rig, [north, east]| {
        let (mut sender, mut receiver) = rig.connect(&east.engine, &north.engine);
        let [from, into] = [east, north].map(|host| Arena::new(&host.engine, MIB));
        // The outage is so brief that it affects nothing but the advertisement.
        (0..2).for_each(|rail| rig.cut([north, east], rail, SILENCE));
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.settle();
        (0..2).for_each(|rail| rig.mend([north, east], rail));
        rig.send(&mut sender, from.all(), 0);
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![MIB as u32]));
    });
}

#[test]
fn a_rail_is_given_up_for_a_peer_whose_whole_share_hangs_there_though_another_peer_uses_it() {
    let mut conditions = Conditions::calm();
    (conditions.offloaded, conditions.limits.transmits) = (true, 24);
    let rig = Rig::new(0, conditions);
    let [north, south, east] =
        ["north", "south", "east"].map(|name| rig.host(name, 2, Options::default()));
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (_other, mut bystander) = rig.connect(&east.engine, &north.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 100));
    let receives = [(); 20].map(|()| rig.receive(&mut receiver, &[(into.all(), 0)]));
    rig.settle();
    rig.watch(|posting| match (posting.nic, posting.kind, posting.len) {
        (0, Kind::Write, 1..) => Fate::Hold,
        _ => Fate::Deliver,
    });
    rig.cut([&north, &south], 0, SILENCE);
    let sends = receives.map(|_| rig.send(&mut sender, from.all(), 0));
    rig.settle();
    rig.watch(|_| Fate::Hold);
    rig.receive(&mut bystander, &[(Slice::EMPTY, 0)]);
    rig.watch(|_| Fate::Deliver);
    for (send, receive) in sends.into_iter().zip(receives) {
        assert_eq!(rig.sent(&mut sender, send), Ok(100));
        rig.received(&mut receiver, receive).unwrap();
    }
    rig.mend([&north, &south], 0);
    rig.idle(3 * SECOND);
    rig.transfer(&mut sender, &mut receiver, 100);
}
