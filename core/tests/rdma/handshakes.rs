//! A rail's own handshake is lost, though its path works.

use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, Options};
use multirail_core::sim::{Fate, Kind};

use crate::failover::{ERRORS, SILENCE, hosts, news, rails_in_use, rig, within};
use crate::rig::{Arena, nth_writes};

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);
const UNREPORTED: Fate = Fate::Stall { is_reported: false };

#[test]
fn the_write_goes_through_a_new_landing_endpoint_and_the_rail_stays_in_use() {
    for (is_reported, time) in [(true, SECOND / 10), (false, 2 * SECOND)] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let mut pair = rig.connect(&north.engine, &south.engine);
        rig.watch(nth_writes(1..2, Fate::Stall { is_reported }));
        within(&rig, time, || rig.transfer(&mut pair.0, &mut pair.1, MIB));
        rig.idle(SECOND);
        assert_eq!(rails_in_use(&rig, &mut pair), [0, 1, 2, 3]);
        assert_eq!([news(&north), news(&south)].concat(), [""; 0]);
    }
}

#[test]
fn while_its_reply_cannot_get_back_the_rail_is_shunned_and_nothing_is_fenced() {
    for outage in [ERRORS, SILENCE] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let mut pair = rig.connect(&north.engine, &south.engine);
        rig.network.cut(south.nics[2], north.nics[2], outage);
        let seen = rig.watch(|posting| match (posting.nic, posting.kind, posting.len) {
            (2, Kind::Write, 1..) => UNREPORTED,
            _ => Fate::Deliver,
        });
        for _ in 0..12 {
            within(&rig, 2 * SECOND, || {
                rig.transfer(&mut pair.0, &mut pair.1, MIB)
            });
            rig.idle(SECOND / 4);
        }
        let writes = seen.of(Kind::Write).into_iter();
        let handshakes = writes.filter(|write| write.nic == 2 && write.len > 0);
        assert_eq!(handshakes.count(), 1);
        let warnings = news(&north).into_iter().filter(|it| it.contains("is down"));
        assert_eq!(warnings.count(), 1);

        rig.watch(|_| Fate::Deliver);
        rig.mend([&north, &south], 2);
        rig.idle(20 * SECOND);
        rig.transfer(&mut pair.0, &mut pair.1, MIB);
        rig.idle(SECOND);
        assert_eq!(rails_in_use(&rig, &mut pair), [0, 1, 2, 3]);
    }
}

#[test]
fn a_write_that_fails_while_a_new_handshake_is_asked_for_is_still_fenced() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 100));
    let receives = [(); 2].map(|()| rig.receive(&mut receiver, &[(into.all(), 0)]));
    rig.settle();
    let mut fates = [Fate::Hold, Fate::Stall { is_reported: true }].into_iter();
    rig.watch(move |posting| match (posting.kind, posting.len) {
        (Kind::Write, 1..) => fates.next().unwrap_or(Fate::Deliver),
        _ => Fate::Deliver,
    });
    rig.cut([&north, &south], 0, ERRORS);
    rig.send(&mut sender, from.all(), 0);
    rig.send(&mut sender, from.all(), 0);
    rig.idle(SECOND / 5);
    rig.network.release();
    for receive in receives {
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![100]));
    }
}

#[test]
fn a_sender_without_failover_asks_again_when_it_is_told_to_shun() {
    let (rig, mut options) = (rig(true), Options::default());
    let south = rig.host("south", 4, options);
    options.failover = false;
    let north = rig.host("north", 4, options);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, MIB));
    rig.network.cut(south.nics[2], north.nics[2], SILENCE);
    rig.watch(nth_writes(2..3, UNREPORTED));
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    let send = rig.send(&mut sender, from.all(), 0);
    rig.idle(3 * SECOND);
    assert_eq!(sender.test(send), Ok(None));
    rig.mend([&north, &south], 2);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![MIB as u32]));
}

#[test]
fn it_takes_neither_failover_nor_a_second_rail() {
    for (rails, failover) in [(4, false), (1, true)] {
        let (rig, mut options) = (rig(true), Options::default());
        options.failover = failover;
        let [north, south] = ["north", "south"].map(|name| rig.host(name, rails, options));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        rig.watch(nth_writes(0..1, UNREPORTED));
        within(&rig, 2 * SECOND, || {
            rig.transfer(&mut sender, &mut receiver, MIB)
        });
    }
}

#[test]
fn a_receiver_that_is_paused_meanwhile_is_waited_for() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let from = Arena::patterned(&north.engine, MIB);
    let into = Arena::new(&south.engine, MIB);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    rig.watch(nth_writes(0..4, UNREPORTED));
    let paused = rig.pause(1);
    let send = rig.send(&mut sender, from.all(), 0);
    rig.idle(50 * SECOND);
    assert_eq!(sender.test(send), Ok(None));
    drop(paused);
    assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
    rig.received(&mut receiver, receive).unwrap();
    assert!(into.read(0..MIB) == from.read(0..MIB));
}

#[test]
fn a_copy_that_is_refused_while_no_nic_reaches_itself_fails_its_receive() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let from = Arena::patterned(&north.engine, 100);
    let into = Arena::of_kind(&south.engine, 100, MemoryKind::Cuda(1));
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    (0..4).for_each(|rail| rig.cut([&south, &south], rail, SILENCE));
    rig.watch(|posting| match (posting.kind, posting.len) {
        (Kind::Write, 100) => UNREPORTED,
        _ => Fate::Deliver,
    });
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    let outcome = within(&rig, 30 * SECOND, || rig.received(&mut receiver, receive));
    assert!(matches!(outcome, Err(Error::Rail { .. })), "{outcome:?}");
}

#[test]
fn the_copy_of_an_eager_message_gets_a_new_landing_endpoint_too() {
    let rig = rig(true);
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), 100);
    let into = Arena::of_kind(receiver.engine(), 100, MemoryKind::Cuda(0));
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    rig.watch(nth_writes(0..1, UNREPORTED));
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    let sizes = within(&rig, 5 * SECOND, || rig.received(&mut receiver, receive));
    assert_eq!(sizes, Ok(vec![100]));
    assert_eq!(into.read(0..100), from.read(0..100));
}
