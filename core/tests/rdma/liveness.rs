//! Peers that are dead, and peers that only seem so.

use std::iter;
use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, Event, Options, Protocol};
use multirail_core::sim::{Conditions, Fate, Outage};

use crate::failover::{ERRORS, SILENCE, hosts, rig, within};
use crate::rig::{Arena, Host, Rig, Slice};

const LONG: usize = 200_000;
const SECOND: Duration = Duration::from_secs(1);
const LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
enum Death {
    Killed,
    AllRailsFail,
    AllRailsFallSilent,
    SomeOfEach,
}

impl Death {
    const ALL: [Self; 4] = [
        Self::Killed,
        Self::AllRailsFail,
        Self::AllRailsFallSilent,
        Self::SomeOfEach,
    ];

    fn befall(self, rig: &Rig, [us, them]: [&Host; 2]) {
        for (rail, &nic) in them.nics.iter().enumerate() {
            match self {
                Self::Killed => rig.network.kill(nic),
                Self::AllRailsFail => rig.cut([us, them], rail, ERRORS),
                Self::AllRailsFallSilent => rig.cut([us, them], rail, SILENCE),
                Self::SomeOfEach => rig.cut([us, them], rail, [SILENCE, ERRORS][rail % 2]),
            }
        }
    }
}

/// Runs `scenario` with and without failover, with either protocol, on both kinds of rail.
fn each_setup(mut scenario: impl FnMut(&Rig, [Host; 3])) {
    for offloaded in [false, true] {
        for (protocol, rails, failover) in [
            (Protocol::Rdma, 4, true),
            (Protocol::Rdma, 4, false),
            (Protocol::Rdma, 1, true),
            (Protocol::SendRecv, 1, true),
        ] {
            println!("offloaded: {offloaded}, {protocol} on {rails} rails, failover: {failover}");
            let (rig, mut options) = (rig(offloaded), Options::default());
            (options.protocol, options.failover) = (protocol, failover);
            scenario(
                &rig,
                ["north", "south", "east"].map(|name| rig.host(name, rails, options)),
            );
        }
    }
}

#[track_caller]
fn assert_fails<T>(rig: &Rig, words: &str, mut call: impl FnMut() -> Result<Option<T>, Error>) {
    let start = rig.network.now();
    let error = rig.until(|| call().err());
    assert!(rig.network.now().since(start) < LIMIT);
    assert!(error.to_string().starts_with(words), "{error}");
    assert_eq!(call().err(), Some(error), "it stays");
}

#[test]
fn whoever_waits_for_a_dead_peer_is_told_that_it_was_lost_and_others_carry_on() {
    const LOST: &str = "the peer on south was lost";
    for death in Death::ALL {
        for waiter in ["receive", "send", "offer"] {
            each_setup(|rig, [north, south, east]| {
                println!("{death:?}, {waiter}");
                let (mut sender, mut theirs) = rig.connect(&north.engine, &south.engine);
                let (_theirs, mut receiver) = rig.connect(&south.engine, &north.engine);
                let (mut other, mut bystander) = rig.connect(&north.engine, &east.engine);
                let (ours, into) = (
                    Arena::new(&north.engine, LONG),
                    Arena::new(&south.engine, LONG),
                );
                let receive =
                    (waiter == "receive").then(|| rig.receive(&mut receiver, &[(ours.all(), 0)]));
                if waiter == "send" {
                    rig.receive(&mut theirs, &[(into.all(), 0)]);
                }
                rig.idle(Duration::from_secs(5));
                let _dead = rig.pause(1);
                death.befall(rig, [&north, &south]);
                if let Some(receive) = receive {
                    assert_fails(rig, LOST, || receiver.test(receive));
                } else if waiter == "send" {
                    let send = rig.send(&mut sender, ours.all(), 0);
                    assert_fails(rig, LOST, || sender.test(send));
                } else {
                    assert_fails(rig, LOST, || sender.send(ours.all(), 0));
                }
                rig.transfer(&mut other, &mut bystander, LONG);
            });
        }
    }
}

#[test]
fn writes_that_hang_on_their_way_to_a_silent_peer_leave_room_for_others() {
    const WRITES: usize = 24;
    for offloaded in [false, true] {
        let mut conditions = Conditions::calm();
        (conditions.offloaded, conditions.limits.transmits) = (offloaded, WRITES);
        let rig = Rig::new(0, conditions);
        let [north, south, east] =
            ["north", "south", "east"].map(|name| rig.host(name, 1, Options::default()));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let (mut other, mut bystander) = rig.connect(&north.engine, &east.engine);
        let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, LONG));
        for _ in 0..WRITES {
            rig.receive(&mut receiver, &[(into.all(), 0)]);
        }
        rig.idle(Duration::from_secs(1));
        let _dead = rig.pause(1);
        Death::AllRailsFallSilent.befall(&rig, [&north, &south]);
        let sends = [(); WRITES].map(|()| rig.send(&mut sender, from.all(), 0));
        within(&rig, Duration::from_millis(1), || {
            rig.transfer(&mut other, &mut bystander, LONG)
        });
        assert_fails(&rig, "the peer on south was lost", || sender.test(sends[0]));
        rig.transfer(&mut other, &mut bystander, LONG);
    }
}

#[test]
fn a_peer_that_is_dead_from_the_start_was_never_reached() {
    for death in Death::ALL {
        each_setup(|rig, [north, south, _]| {
            let listener = south.engine.listen().unwrap();
            let _dead = rig.pause(1);
            // Until the peer has resolved its address, an offloaded rail can detect a dead peer
            // only by error completions, and a silent path gives none.
            if matches!(death, Death::AllRailsFallSilent | Death::SomeOfEach) && rig.offloaded {
                return;
            }
            death.befall(rig, [&north, &south]);
            let mut connecting = north.engine.connect(&listener.handle()).unwrap();
            assert_fails(rig, "the peer on south was never reached", || {
                connecting.poll()
            });
        });
    }
}

#[test]
fn a_listener_that_dies_before_it_accepts_was_lost() {
    each_setup(|rig, [north, south, _]| {
        let listener = south.engine.listen().unwrap();
        let mut connecting = north.engine.connect(&listener.handle()).unwrap();
        rig.idle(Duration::from_secs(60));
        assert!(matches!(connecting.poll(), Ok(None)));
        let _dead = rig.pause(1);
        Death::Killed.befall(rig, [&north, &south]);
        assert_fails(rig, "the peer on south was lost", || connecting.poll());
    });
}

#[test]
fn a_peer_that_is_paused_for_minutes_causes_no_error_and_only_stall_reports() {
    each_setup(|rig, [north, south, _]| {
        let (mut sender, mut theirs) = rig.connect(&north.engine, &south.engine);
        let (mut their_sender, mut receiver) = rig.connect(&south.engine, &north.engine);
        let mut listener = south.engine.listen().unwrap();
        let (from, into) = (
            Arena::patterned(&north.engine, LONG),
            Arena::new(&south.engine, LONG),
        );
        let their_receive = rig.receive(&mut theirs, &[(into.all(), 0)]);
        rig.settle();

        let paused = rig.pause(1);
        // On a rail that is not offloaded, nothing moves while the peer is paused.
        let fate = if rig.offloaded {
            Fate::Deliver
        } else {
            Fate::Hold
        };
        rig.watch(move |_| fate);
        let send = rig.send(&mut sender, from.all(), 0);
        let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
        let mut connecting = north.engine.connect(&listener.handle()).unwrap();
        rig.idle(Duration::from_secs(600));
        rig.watch(|_| Fate::Deliver);
        rig.network.release();
        drop(paused);

        assert_eq!(
            rig.received(&mut theirs, their_receive),
            Ok(vec![LONG as u32])
        );
        assert_eq!(rig.sent(&mut sender, send), Ok(LONG));
        rig.send(&mut their_sender, Slice::EMPTY, 0);
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
        let _accepted = rig.wait(|| listener.accept()).unwrap();
        rig.wait(|| connecting.poll()).unwrap();
        rig.idle(Duration::from_secs(5));
        let mut events = [north, south].map(|host| iter::from_fn(move || host.engine.next_event()));
        let is_of_a_stall = |event| matches!(event, Event::Stall(_) | Event::StallEnded { .. });
        assert!(events.iter_mut().flatten().all(is_of_a_stall));
    });
}

#[test]
fn a_sender_waits_for_as_long_as_a_paused_receiver_takes_to_fence() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (from, into) = (
        Arena::patterned(&north.engine, LONG),
        Arena::new(&south.engine, LONG),
    );
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    let paused = rig.pause(1);
    rig.cut([&north, &south], 1, ERRORS);
    let send = rig.send(&mut sender, from.all(), 0);
    rig.idle(Duration::from_secs(300));
    assert_eq!(sender.test(send), Ok(None));
    drop(paused);
    assert_eq!(rig.sent(&mut sender, send), Ok(LONG));
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![LONG as u32]));
}

#[test]
fn a_peer_is_not_lost_because_others_hold_every_probe() {
    let mut conditions = Conditions::hostile();
    (conditions.offloaded, conditions.limits.transmits) = (true, 12);
    let rig = Rig::new(0, conditions);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&south.engine, &north.engine);
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    let mut connects = Vec::new();
    for _ in 0..3 {
        let listener = rig.engine(4).listen().unwrap();
        rig.engines.borrow_mut().pop();
        connects.push((north.engine.connect(&listener.handle()).unwrap(), listener));
    }
    rig.idle(Duration::from_secs(200));
    rig.send(&mut sender, Slice::EMPTY, 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
}

/// Waits for far more peers than there are probes, after `outage` has cut them all off.
fn assert_a_crowd_is_lost_in_time(offloaded: bool, outage: Outage, reaches_itself: bool) {
    let mut conditions = Conditions::calm();
    (conditions.offloaded, conditions.limits.transmits) = (offloaded, 96);
    let rig = Rig::new(0, conditions);
    let host = |name| rig.host(name, 1, Options::default());
    let (north, crowd) = (host("north"), Vec::from_iter((0..250).map(|_| host("one"))));
    let mut pairs = Vec::from_iter(
        crowd
            .iter()
            .map(|it| rig.connect(&it.engine, &north.engine)),
    );
    let wait = |(_, receiver): &mut (_, _)| rig.receive(receiver, &[(Slice::EMPTY, 0)]);
    let receives = Vec::from_iter(pairs.iter_mut().map(wait));
    rig.settle();
    let _dead = Vec::from_iter(crowd.iter().map(|_| rig.pause(1)));
    for peer in crowd.iter().chain((!reaches_itself).then_some(&north)) {
        rig.cut([&north, peer], 0, outage);
    }
    rig.idle(LIMIT);
    for ((_, receiver), receive) in pairs.iter_mut().zip(receives) {
        assert!(matches!(receiver.test(receive), Err(Error::Lost { .. })));
    }
}

#[test]
fn a_silent_crowd_is_lost_in_time() {
    assert_a_crowd_is_lost_in_time(false, SILENCE, true);
}

#[test]
fn so_is_one_behind_a_nic_that_is_silent_or_slow_to_fail() {
    for fails_after in [None, Some(10 * SECOND)] {
        let outage = Outage {
            fails_after,
            ..SILENCE
        };
        assert_a_crowd_is_lost_in_time(true, outage, false);
    }
}

#[test]
fn a_peer_that_falls_silent_during_probes_from_before_it_accepted_is_lost() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    rig.cut([&north, &south], 0, ERRORS);
    let (mut sender, _receiver) = rig.connect(&north.engine, &south.engine);
    rig.mend([&north, &south], 0);
    let (_dead, from) = (rig.pause(1), Arena::new(&north.engine, LONG));
    Death::AllRailsFallSilent.befall(&rig, [&north, &south]);
    assert_fails(&rig, "the peer on south was lost", || {
        sender.send(from.all(), 0)
    });
}

#[test]
fn all_rails_may_fail_for_a_moment() {
    for outage in [ERRORS, SILENCE] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        (0..4).for_each(|rail| rig.cut([&north, &south], rail, outage));
        let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
        let send = rig.send(&mut sender, Slice::EMPTY, 0);
        rig.idle(Duration::from_millis(1500));
        (0..4).for_each(|rail| rig.mend([&north, &south], rail));
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
        assert_eq!(rig.sent(&mut sender, send), Ok(0));
    }
}

#[test]
fn without_failover_one_silent_rail_is_an_error_and_no_hang() {
    let (rig, mut options) = (rig(true), Options::default());
    options.failover = false;
    let [north, south] = ["north", "south"].map(|name| rig.host(name, 4, options));
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    rig.cut([&north, &south], 0, SILENCE);
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    assert_fails(&rig, "the peer on north was lost", || {
        receiver.test(receive)
    });
}

#[test]
fn idle_connections_send_nothing() {
    let rig = rig(true);
    let (mut sender, mut receiver) = rig.pair();
    rig.transfer(&mut sender, &mut receiver, LONG);
    rig.idle(Duration::from_secs(5));
    rig.watch(|posting| panic!("{posting:?}"));
    rig.idle(Duration::from_secs(60));
    rig.watch(|_| Fate::Deliver);
}

#[test]
fn a_paused_peer_that_takes_no_more_messages_is_waited_for_through_a_moment_of_errors() {
    let rig = rig(false);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.idle(SECOND);
    let paused = rig.pause(0);
    let mut failures = 0..4;
    rig.watch(move |_| failures.next().map_or(Fate::Hold, |_| Fate::Fail));
    rig.idle(40 * SECOND);
    assert_eq!(receiver.test(receive), Ok(None));

    rig.watch(|_| Fate::Deliver);
    rig.network.release();
    drop(paused);
    rig.send(&mut sender, Slice::EMPTY, 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
}
