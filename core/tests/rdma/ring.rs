//! Advertisements that are written into the sender's ring, through torn, late and repeated writes.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, Options};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::failover::rig;
use crate::rig::{ADVERT, Arena, EAGER, Receiver, Rig, Sender, Watch, pattern};
use crate::simulation::{assert_nothing_leaks, for_each_seed};

const ENTRIES: usize = 16;
const SLOT: usize = 64;

/// A connection that has carried enough for its sender to offer a ring.
fn with_ring(rig: &Rig, (mut sender, mut receiver): (Sender, Receiver)) -> (Sender, Receiver) {
    (0..9).for_each(|_| rig.transfer(&mut sender, &mut receiver, 9000));
    rig.settle();
    (sender, receiver)
}

/// How many advertisements were written, and how many were sent as messages.
fn written_and_sent(watch: &Watch) -> (usize, usize) {
    let sent = watch.of(Kind::Send).into_iter();
    let adverts = sent.filter(|it| it.message[0] == ADVERT);
    (watch.of(Kind::ControlWrite).len(), adverts.count())
}

/// Moves `count` messages of device memory with `window` in flight, each to a place and of a size of its own.
fn stream(rig: &Rig, (sender, receiver): &mut (Sender, Receiver), count: usize, window: usize) {
    let from = Arena::of_kind(sender.engine(), count * SLOT, MemoryKind::Cuda(0));
    let into = Arena::new(receiver.engine(), count * SLOT);
    from.write(0, &pattern(7, count * SLOT));
    let room = |nth: usize| 1 + nth % SLOT;
    let (mut receives, mut sends) = (Vec::new(), Vec::new());
    for nth in 0..count {
        while receives.len() < count.min(nth + window) {
            let buffer = into.slice(receives.len() * SLOT, room(receives.len()));
            receives.push(rig.receive(receiver, &[(buffer, 0)]));
        }
        sends.push(rig.send(sender, from.slice(nth * SLOT, SLOT), 0));
        assert_eq!(
            rig.received(receiver, receives[nth]),
            Ok(vec![room(nth) as u32])
        );
        assert_eq!(rig.sent(sender, sends[nth]), Ok(room(nth)));
        let mut expected = from.read(nth * SLOT..nth * SLOT + room(nth));
        expected.resize(SLOT, 0);
        assert_eq!(into.read(nth * SLOT..(nth + 1) * SLOT), expected);
    }
}

#[test]
fn a_connection_gets_a_ring_once_it_has_carried_a_few_messages() {
    for (offloaded, expected) in [(true, (91, 9)), (false, (0, 100))] {
        let rig = rig(offloaded);
        let pair = rig.pair();
        let watch = rig.watch(|_| Fate::Deliver);
        stream(&rig, &mut with_ring(&rig, pair), 91, 1);
        assert_eq!(written_and_sent(&watch), expected);
    }
}

#[test]
fn groups_and_receives_beyond_the_ring_go_as_messages() {
    let rig = rig(true);
    let mut pair = with_ring(&rig, rig.pair());
    let watch = rig.watch(|_| Fate::Deliver);
    stream(&rig, &mut pair, 32, 32);
    assert_eq!(written_and_sent(&watch), (ENTRIES, 32 - ENTRIES));

    let (watch, into) = (rig.watch(|_| Fate::Deliver), Arena::new(pair.1.engine(), 2));
    rig.receive(&mut pair.1, &[(into.slice(0, 1), 0), (into.slice(1, 1), 1)]);
    assert_eq!(written_and_sent(&watch), (0, 1));
}

#[test]
fn an_entry_whose_write_has_failed_is_sent_as_a_message_and_never_written_again() {
    for loss in Loss::ALL {
        let rig = rig(true);
        let mut pair = with_ring(&rig, rig.pair());
        let mut fate = Some(Fate::Lose(loss));
        let watch = rig.watch(move |posting| {
            let first = fate.take_if(|_| posting.kind == Kind::ControlWrite);
            first.unwrap_or(Fate::Deliver)
        });
        stream(&rig, &mut pair, 4 * ENTRIES, 1);
        assert_eq!(written_and_sent(&watch), (4 * ENTRIES - 3, 4), "{loss:?}");
        let writes = watch.of(Kind::ControlWrite);
        assert!(
            writes[1..]
                .iter()
                .all(|it| it.remote_address != writes[0].remote_address)
        );
    }
}

#[test]
fn a_write_that_lands_laps_late_harms_no_later_advertisement() {
    let rig = rig(true);
    let mut pair = with_ring(&rig, rig.pair());
    let mut fate = Some(Fate::Hold);
    rig.watch(move |posting| match posting.kind {
        Kind::ControlWrite => fate.take().unwrap_or(Fate::Deliver),
        // With its rail's probes hanging too, the advertisement moves to another rail.
        Kind::Write if posting.len == 0 && posting.nic == 0 => Fate::Hold,
        _ => Fate::Deliver,
    });
    stream(&rig, &mut pair, 2 * ENTRIES, 1);

    let (sender, receiver) = &mut pair;
    let into = Arena::new(receiver.engine(), ENTRIES);
    let start = |nth| rig.receive(receiver, &[(into.slice(nth, 1), 0)]);
    let receives: Vec<_> = (0..ENTRIES).map(start).collect();
    rig.settle();
    assert!(rig.network.release() > 0);
    rig.settle();
    let from = Arena::of_kind(sender.engine(), 1, MemoryKind::Cuda(0));
    for receive in receives {
        rig.send(sender, from.all(), 0);
        assert_eq!(rig.received(receiver, receive), Ok(vec![1]));
    }
}

#[test]
fn no_connection_gets_the_ring_of_an_earlier_one() {
    let rig = rig(true);
    let (from, to) = (rig.engine(4), rig.engine(4));
    let watch = rig.watch(|_| Fate::Deliver);
    // More than the engine's first block holds.
    for _ in 0..40 {
        let mut pair = with_ring(&rig, rig.connect(&from, &to));
        stream(&rig, &mut pair, 1, 1);
        rig.settle();
        stream(&rig, &mut pair, 1, 1);
    }
    let writes = watch.of(Kind::ControlWrite);
    let places: BTreeSet<_> = writes.iter().map(|it| it.remote_address).collect();
    assert!(writes.len() >= 79 && places.len() == writes.len());
}

#[test]
fn without_memory_for_more_rings_connections_keep_to_messages() {
    let rig = rig(true);
    let (from, to) = (rig.engine(4), rig.engine(4));
    (0..32).for_each(|_| drop(with_ring(&rig, rig.connect(&from, &to))));
    let mut pair = rig.connect(&from, &to);
    let (source, into) = (Arena::new(&from, 9000), Arena::new(&to, 9000));
    let watch = rig.watch(|_| Fate::Deliver);
    rig.network.fail_after(Some(0));
    for _ in 0..20 {
        let receive = rig.receive(&mut pair.1, &[(into.all(), 0)]);
        let send = rig.send(&mut pair.0, source.all(), 0);
        assert_eq!(rig.received(&mut pair.1, receive), Ok(vec![9000]));
        assert_eq!(rig.sent(&mut pair.0, send), Ok(9000));
        rig.settle();
    }
    assert!(!rig.network.fail_after(None) && !from.is_closed());
    assert_eq!(written_and_sent(&watch), (0, 20));
}

#[test]
fn an_eager_send_is_done_though_its_owner_tests_it_only_long_after_the_receiver_has_gone() {
    for receiver_closes in [false, true] {
        let rig = rig(true);
        let mut options = Options::default();
        options.stall_after = Some(Duration::from_secs(5));
        let pair = rig.connect(&rig.engine_with(4, options), &rig.engine(4));
        let (mut sender, mut receiver) = with_ring(&rig, pair);
        let (from, into) = (
            Arena::new(sender.engine(), 8),
            Arena::new(receiver.engine(), 4),
        );
        let send = rig.send(&mut sender, from.all(), 0);
        let watch = rig.watch(|_| Fate::Deliver);
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![4]));
        assert_eq!(written_and_sent(&watch), (1, 0));
        let _open = (!receiver_closes).then_some(receiver);
        rig.idle(Duration::from_secs(15));
        assert!(sender.engine().next_event().is_none());
        assert_eq!(sender.test(send), Ok(Some(4)));
    }
}

#[test]
fn an_entry_that_no_call_has_read_still_settles_its_eager_send_at_a_close() {
    for case in ["ack lost", "sender dropped", "receiver aborts"] {
        let rig = rig(true);
        let (mut sender, mut receiver) = with_ring(&rig, rig.pair());
        let (from, into) = (
            Arena::new(sender.engine(), 8),
            Arena::new(receiver.engine(), 8),
        );
        let watch = rig.watch(move |posting| match posting.message.first() {
            Some(&EAGER) if case == "ack lost" => Fate::Lose(Loss::Replies),
            _ => Fate::Deliver,
        });
        let send = rig.send(&mut sender, from.all(), 0);
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![8]));
        assert_eq!(written_and_sent(&watch), (1, 0));
        if case != "ack lost" {
            let other = rig.receive(&mut receiver, &[(into.all(), 1)]);
            rig.network.advance(Duration::from_micros(10));
            if case == "sender dropped" {
                drop(sender);
                assert_eq!(rig.received(&mut receiver, other), Err(Error::PeerClosed));
                continue;
            }
        }
        drop(receiver);
        rig.settle();
        assert_eq!(sender.test(send), Ok(Some(8)), "{case}");
    }
}

#[test]
fn a_send_that_no_entry_meets_fails_once_the_receiver_has_closed() {
    let rig = rig(true);
    let (mut sender, receiver) = with_ring(&rig, rig.pair());
    drop(receiver);
    let from = Arena::of_kind(sender.engine(), 8, MemoryKind::Cuda(0));
    assert_eq!(
        rig.wait(|| sender.send(from.all(), 0)),
        Err(Error::PeerClosed)
    );
}

/// The hostile network tears writes, and places parts of them twice. The script loses some too.
#[test]
fn random_faults_of_ring_writes_never_change_a_message() {
    for_each_seed(0..40, |seed| {
        let mut conditions = Conditions::hostile();
        conditions.offloaded = true;
        let (rig, mut random) = (Rig::new(seed, conditions), Rng::with_seed(seed));
        let mut pair = with_ring(&rig, rig.pair());
        let window = random.usize(1..=24);
        let watch = rig.watch(move |posting| match (posting.kind, random.u8(..100)) {
            (Kind::ControlWrite, 0) => Fate::Lose(Loss::ALL[random.usize(..3)]),
            (Kind::ControlWrite, 1..10) => Fate::Delay(Duration::from_micros(random.u64(..500))),
            _ => Fate::Deliver,
        });
        stream(&rig, &mut pair, 400, window);
        assert!(written_and_sent(&watch).0 >= ENTRIES);
        drop(pair);
        assert_nothing_leaks(rig);
    });
}
