//! Rails that die and come back, while others reach the peer.

use std::time::Duration;
use std::{iter, mem};

use multirail_core::memory::MemoryKind;
use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, Event, Options};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind, Outage};

use crate::rig::{ADVERT, Arena, CONNECT, Host, Receiver, Rig, Sender, Slice};

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

pub(crate) const ERRORS: Outage = Outage {
    loss: Loss::Requests,
    fails_after: Some(Duration::ZERO),
};
pub(crate) const SILENCE: Outage = Outage {
    loss: Loss::Requests,
    fails_after: None,
};

pub(crate) fn rig(offloaded: bool) -> Rig {
    let mut conditions = Conditions::calm();
    conditions.offloaded = offloaded;
    Rig::new(0, conditions)
}

pub(crate) fn hosts(rig: &Rig) -> [Host; 2] {
    ["north", "south"].map(|name| rig.host(name, 4, Options::default()))
}

/// Runs `scenario` for each outage, on both kinds of rail, with how soon traffic must resume.
pub(crate) fn each_death(mut scenario: impl FnMut(&Rig, Outage, Duration)) {
    for offloaded in [false, true] {
        for loss in Loss::ALL {
            for (fails_after, limit) in [(Some(Duration::ZERO), SECOND / 10), (None, 2 * SECOND)] {
                println!("offloaded: {offloaded}, {loss:?}, fails after {fails_after:?}");
                scenario(&rig(offloaded), Outage { loss, fails_after }, limit);
            }
        }
    }
}

#[track_caller]
pub(crate) fn within<T>(rig: &Rig, limit: Duration, work: impl FnOnce() -> T) -> T {
    let start = rig.network.now();
    let result = work();
    let time = rig.network.now().since(start);
    assert!(time <= limit, "it took {time:?}");
    result
}

pub(crate) fn news(host: &Host) -> Vec<String> {
    iter::from_fn(|| host.engine.next_event())
        .map(|event| event.to_string())
        .collect()
}

/// The rails on which a run of transfers writes.
pub(crate) fn rails_in_use(rig: &Rig, (sender, receiver): &mut (Sender, Receiver)) -> Vec<usize> {
    let seen = rig.watch(|_| Fate::Deliver);
    // Enough for a rail that looks slow to be tried again.
    (0..500).for_each(|_| rig.transfer(sender, receiver, 9000));
    let writes = seen.of(Kind::Write);
    (0..4)
        .filter(|&rail| {
            writes
                .iter()
                .any(|write| write.nic == rail && write.len > 0)
        })
        .collect()
}

#[test]
fn traffic_resumes_in_time_whichever_rail_dies_and_however() {
    for (rail, len) in [(0, MIB), (2, MIB), (0, 100), (0, 0)] {
        each_death(|rig, outage, limit| {
            let [north, south] = hosts(rig);
            let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            rig.cut([&north, &south], rail, outage);
            within(rig, limit, || rig.transfer(&mut sender, &mut receiver, len));
            within(rig, SECOND / 100, || {
                rig.transfer(&mut sender, &mut receiver, len)
            });
            assert!(!north.engine.is_closed());
        });
    }
}

#[test]
fn one_warning_names_the_rail_and_the_peer_and_it_is_used_again_once_it_is_back() {
    each_death(|rig, outage, _| {
        let [north, south] = hosts(rig);
        let mut pairs = [(); 3].map(|()| rig.connect(&north.engine, &south.engine));
        rig.cut([&north, &south], 1, outage);
        for (sender, receiver) in &mut pairs {
            rig.transfer(sender, receiver, MIB);
        }
        rig.idle(100 * SECOND);
        assert_eq!(rails_in_use(rig, &mut pairs[0]), [0, 2, 3]);
        for (host, peer) in [(&north, "south"), (&south, "north")] {
            let news = news(host);
            assert!(
                news.len() == 1 && news[0].starts_with(&format!("rail 1 to {peer} is down")),
                "{news:?}"
            );
        }

        rig.mend([&north, &south], 1);
        rig.idle(2 * SECOND);
        assert_eq!(rails_in_use(rig, &mut pairs[0]), [0, 1, 2, 3]);
        assert_eq!(news(&north), ["rail 1 to south is back in use"]);
    });
}

#[test]
fn one_error_is_only_counted_and_a_second_within_a_minute_brings_the_warning() {
    for (pause, warnings) in [(50 * SECOND, 1), (70 * SECOND, 0)] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        for (failures, warnings) in [(1, 0), (2, warnings)] {
            let mut fate = Fate::Fail;
            rig.network.script(move |it| match it.message.first() {
                Some(&ADVERT) => mem::replace(&mut fate, Fate::Deliver),
                _ => Fate::Deliver,
            });
            rig.transfer(&mut sender, &mut receiver, 100);
            rig.idle(pause);
            let counts = south.engine.metrics().rails[0].counts;
            assert_eq!((counts.errors, counts.failovers), (failures, failures));
            let news = news(&south);
            let down = news.iter().filter(|line| line.contains(" is down"));
            assert_eq!(down.count(), warnings, "{news:?}");
        }
    }
}

#[test]
fn the_last_live_rail_is_enough() {
    each_death(|rig, outage, limit| {
        let [north, south] = hosts(rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        for rail in [0, 3, 1] {
            rig.cut([&north, &south], rail, outage);
            within(rig, limit, || rig.transfer(&mut sender, &mut receiver, MIB));
        }
        rig.idle(60 * SECOND);
        rig.transfer(&mut sender, &mut receiver, MIB);
    });
}

#[test]
fn a_connection_is_made_once_over_any_one_rail() {
    for alive in 0..4 {
        each_death(|rig, outage, limit| {
            let [north, south] = hosts(rig);
            (0..4)
                .filter(|&rail| rail != alive)
                .for_each(|rail| rig.cut([&north, &south], rail, outage));
            let mut listener = south.engine.listen().unwrap();
            let mut connecting = north.engine.connect(&listener.handle()).unwrap();
            let (mut receiver, mut sender) = within(rig, limit, || {
                (
                    rig.wait(|| listener.accept()).unwrap(),
                    rig.wait(|| connecting.poll()).unwrap(),
                )
            });
            rig.transfer(&mut sender, &mut receiver, MIB);

            (0..4).for_each(|rail| rig.mend([&north, &south], rail));
            rig.idle(SECOND);
            assert!(
                listener.accept().unwrap().is_none(),
                "a late Connect was accepted again"
            );
            rig.transfer(&mut sender, &mut receiver, MIB);
        });
    }
}

#[test]
fn a_connect_that_comes_again_after_its_listener_has_closed_is_not_refused() {
    for delay_ms in [0, 100, 300, 600] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let mut listener = south.engine.listen().unwrap();
        rig.network.cut(
            north.nics[0],
            south.nics[0],
            Outage {
                loss: Loss::Replies,
                ..SILENCE
            },
        );
        rig.network.cut(south.nics[0], north.nics[0], SILENCE);
        let mut connecting = north.engine.connect(&listener.handle()).unwrap();
        rig.idle(Duration::from_millis(delay_ms));
        let mut receiver = rig.wait(|| listener.accept()).unwrap();
        drop(listener);
        rig.transfer(
            &mut rig.wait(|| connecting.poll()).unwrap(),
            &mut receiver,
            MIB,
        );
    }
}

#[test]
fn a_rail_that_is_working_off_a_long_queue_is_not_taken_for_dead() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (from, into) = (Arena::new(&north.engine, 8), Arena::new(&south.engine, 8));
    let receives = [(); 12].map(|()| rig.receive(&mut receiver, &[(into.all(), 0)]));
    rig.settle();
    let mut queue = Duration::ZERO;
    rig.watch(move |posting| {
        if (posting.nic, posting.kind) != (0, Kind::Write) {
            return Fate::Deliver;
        }
        queue += SECOND / 4;
        Fate::Delay(queue)
    });
    for _ in receives {
        rig.send(&mut sender, from.all(), 0);
    }
    within(&rig, 4 * SECOND, || {
        rig.received(&mut receiver, receives[11])
    })
    .unwrap();
    assert!(news(&north).is_empty());
}

#[test]
fn a_read_that_hangs_on_a_dead_rail_is_done_again_and_never_lands_late() {
    let rig = rig(false);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (into, exported) = (
        Arena::new(&north.engine, 8),
        Arena::patterned(&south.engine, 8),
    );
    let remote = receiver.export(exported.all()).unwrap();
    rig.cut([&north, &south], 0, SILENCE);
    let read = rig.wait(|| sender.read(into.all(), &remote, 0)).unwrap();
    assert_eq!(
        within(&rig, 2 * SECOND, || rig.sent(&mut sender, read)),
        Ok(8)
    );
    assert_eq!(into.read(0..8), exported.read(0..8));
    rig.network.guard(into.address(0)..into.address(8));
    rig.mend([&north, &south], 0);
    rig.idle(SECOND);
}

#[test]
fn an_eager_send_ends_though_its_advertisement_is_lost_and_its_receiver_closes() {
    for closes in [false, true] {
        each_death(|rig, outage, _| {
            let [north, south] = hosts(rig);
            let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            let sends = [(); 16].map(|()| rig.send(&mut sender, Slice::EMPTY, 0));
            rig.settle();
            rig.cut([&north, &south], 0, outage);
            for _ in sends {
                let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
                assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
            }
            let _receiver = (!closes).then_some(receiver);
            within(rig, 2 * SECOND, || {
                sends.map(|send| rig.sent(&mut sender, send).unwrap())
            });
        });
    }
}

#[test]
fn a_replayed_connect_is_counted_and_not_accepted() {
    let rig = Rig::calm();
    let [north, south] = hosts(&rig);
    let seen = rig.watch(|_| Fate::Deliver);
    let mut listener = south.engine.listen().unwrap();
    let _connecting = north.engine.connect(&listener.handle()).unwrap();
    let _receiver = rig.wait(|| listener.accept()).unwrap();
    let connect = seen
        .of(Kind::Send)
        .into_iter()
        .find(|seen| seen.message[0] == CONNECT)
        .unwrap();
    (0..3).for_each(|_| rig.network.inject(&connect.to, &connect.message));
    rig.settle();
    assert!(listener.accept().unwrap().is_none());
    assert_eq!(south.engine.dropped(), 3);
}

#[test]
fn a_nic_that_dies_wholly_holds_up_no_eager_copy_or_flush() {
    for copy_first in [true, false] {
        each_death(|rig, outage, limit| {
            let [north, south] = hosts(rig);
            let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            let from = Arena::patterned(&north.engine, 100);
            let mut into = Arena::of_kind(&south.engine, 100, MemoryKind::Cuda(0));
            let send = rig.send(&mut sender, from.all(), 0);
            rig.settle();
            rig.cut([&north, &south], 0, outage);
            rig.cut([&south, &south], 0, outage);
            within(rig, limit, || {
                for is_copy in [copy_first, !copy_first] {
                    let request = match is_copy {
                        true => rig.receive(&mut receiver, &[(into.all(), 0)]),
                        false => receiver.flush(into.all()).unwrap().unwrap(),
                    };
                    rig.received(&mut receiver, request).unwrap();
                }
                assert_eq!(rig.sent(&mut sender, send), Ok(100));
            });
            assert_eq!(into.read(0..100), from.read(0..100));

            into.deregister();
            into.write(0, &[0; 100]);
            rig.mend([&south, &south], 0);
            rig.transfer(&mut sender, &mut receiver, MIB);
            assert_eq!(into.read(0..100), [0; 100]);
            assert!(!south.engine.is_closed());
        });
    }
}

#[test]
fn one_peers_dead_rail_is_still_used_for_the_others() {
    each_death(|rig, outage, _| {
        let ([north, south], east) = (hosts(rig), rig.host("east", 4, Options::default()));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let mut same_sender = rig.connect(&north.engine, &east.engine);
        let mut same_receiver = rig.connect(&east.engine, &south.engine);
        rig.cut([&north, &south], 3, outage);
        rig.transfer(&mut sender, &mut receiver, MIB);
        rig.idle(SECOND);
        assert_eq!(rails_in_use(rig, &mut same_sender), [0, 1, 2, 3]);
        assert_eq!(rails_in_use(rig, &mut same_receiver), [0, 1, 2, 3]);
        assert!(news(&east).is_empty());
    });
}

#[test]
fn a_rail_that_flaps_is_kept_out_for_longer_each_time_and_reported_once() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let mut absences = Vec::new();
    for _ in 0..6 {
        rig.cut([&north, &south], 0, ERRORS);
        rig.transfer(&mut sender, &mut receiver, 100);
        rig.mend([&north, &south], 0);
        // An advertisement goes on the home rail, whenever that is in use.
        let (start, seen) = (rig.network.now(), rig.watch(|_| Fate::Deliver));
        let is_advertised_at_home = || {
            let adverts = [Kind::Send, Kind::ControlWrite].map(|kind| seen.of(kind));
            adverts
                .iter()
                .flatten()
                .any(|it| it.nic == 0 && it.message[0] == ADVERT)
        };
        while !is_advertised_at_home() {
            assert!(rig.network.now().since(start) < 60 * SECOND);
            rig.idle(SECOND / 10);
            rig.transfer(&mut sender, &mut receiver, 0);
        }
        absences.push(rig.network.now().since(start).as_secs());
    }
    assert_eq!(absences, [0, 1, 2, 4, 8, 16]);
    let warnings = iter::from_fn(|| south.engine.next_event());
    assert_eq!(
        warnings
            .filter(|event| matches!(event, Event::RailDown { .. }))
            .count(),
        1
    );
}

#[test]
fn a_rail_that_cannot_be_fenced_is_sealed_until_it_can() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let mut pair = rig.connect(&north.engine, &south.engine);
    let (from, into) = (
        Arena::patterned(&north.engine, MIB),
        Arena::new(&south.engine, MIB),
    );
    let receive = rig.receive(&mut pair.1, &[(into.all(), 0)]);
    rig.cut(
        [&north, &south],
        2,
        Outage {
            loss: Loss::Late,
            ..ERRORS
        },
    );
    rig.network.fail_after(Some(0));
    rig.send(&mut pair.0, from.all(), 0);
    assert_eq!(rig.received(&mut pair.1, receive), Ok(vec![MIB as u32]));
    assert!(into.read(0..MIB) == from.read(0..MIB));

    rig.network.guard(into.address(0)..into.address(MIB));
    rig.mend([&north, &south], 2);
    rig.idle(SECOND);
    assert_eq!(rails_in_use(&rig, &mut pair), [0, 1, 3]);
    rig.idle(2 * SECOND);
    assert_eq!(rails_in_use(&rig, &mut pair), [0, 1, 2, 3]);
}

#[test]
fn writes_that_fail_on_every_rail_end_in_an_error_though_probes_get_through() {
    let rig = rig(true);
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::new(sender.engine(), 100),
        Arena::new(receiver.engine(), 100),
    );
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    rig.watch(|posting| match (posting.kind, posting.len) {
        (Kind::Write, 1..) => Fate::Fail,
        _ => Fate::Deliver,
    });
    let send = rig.send(&mut sender, from.all(), 0);
    let error = within(&rig, 30 * SECOND, || rig.sent(&mut sender, send));
    assert!(matches!(error, Err(Error::Rail { .. })), "{error:?}");
    assert!(matches!(
        receiver.test(receive),
        Err(Error::PeerWriteFailed(_))
    ));
}

#[test]
fn unequal_rails_are_reported_once() {
    for (ours, theirs) in [(4, 2), (3, 4)] {
        let rig = Rig::calm();
        let (north, south) = (
            rig.host("north", ours, Options::default()),
            rig.host("south", theirs, Options::default()),
        );
        for (from, to) in [(&north, &south), (&south, &north), (&north, &south)] {
            let (mut sender, mut receiver) = rig.connect(&from.engine, &to.engine);
            rig.transfer(&mut sender, &mut receiver, MIB);
        }
        let shared = ours.min(theirs);
        assert_eq!(
            news(&north),
            [format!(
                "south has {theirs} rails and we have {ours}, so only {shared} are used"
            )]
        );
        assert_eq!(news(&south).len(), 1);
    }
}
