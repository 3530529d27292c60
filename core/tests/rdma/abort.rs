//! Failed operations, and closing or deregistering with work in flight.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::Error;
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::rig::{Arena, LANDED, Rig, Slice, nth_writes};

const MIB: usize = 1 << 20;
/// Too long for a message, and too short to be striped.
const WRITTEN: usize = 9000;

fn unsealable() -> Rig {
    let mut conditions = Conditions::calm();
    conditions.seals = false;
    Rig::new(0, conditions)
}

#[test]
fn without_failover_a_failed_write_shows_on_the_oldest_request_and_stays() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair_without_failover();
    let (from, into) = (
        Arena::new(sender.engine(), WRITTEN),
        Arena::new(receiver.engine(), 8 * WRITTEN),
    );
    let receives: Vec<_> = (0..8)
        .map(|index| rig.receive(&mut receiver, &[(into.slice(WRITTEN * index, WRITTEN), 0)]))
        .collect();
    rig.settle();
    let (mut first, mut fifth) = (nth_writes(0..1, Fate::Hold), nth_writes(4..5, Fate::Fail));
    rig.network
        .script(move |posting| match (first(posting), fifth(posting)) {
            (Fate::Deliver, fate) | (fate, _) => fate,
        });
    let sends: Vec<_> = (0..8)
        .map(|_| rig.send(&mut sender, from.all(), 0))
        .collect();
    let start = rig.network.now();
    let error = rig.sent(&mut sender, sends[0]).unwrap_err();
    // The error waits until the first write has been stopped.
    assert!(rig.network.now().since(start) < Duration::from_millis(400));
    assert_eq!(rig.network.release(), 0);
    assert!(
        matches!(error, Error::Rail { rail: 0, cause } if cause.code == 113),
        "{error}"
    );
    assert_eq!(
        (sender.test(sends[0]), sender.send(from.all(), 0)),
        (Err(error), Err(error))
    );
    assert_eq!(sender.test(sends[1]), Ok(Some(WRITTEN)));
    assert_eq!(
        rig.received(&mut receiver, receives[0]),
        Err(Error::PeerWriteFailed(0))
    );
}

#[test]
fn on_one_rail_a_failed_message_or_flush_fails_its_connection_alone() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(1), rig.engine(1));
    let [
        (mut eager, _a),
        (_b, mut advertising),
        (_c, mut flushing),
        (mut sender, mut receiver),
    ] = [(); 4].map(|()| rig.connect(&from, &to));
    let into = Arena::new(&to, 8);
    rig.network.script(|_| Fate::Fail);
    let send = rig.send(&mut eager, Slice::EMPTY, 0);
    let receive = rig.receive(&mut advertising, &[(Slice::EMPTY, 0)]);
    let flush = flushing.flush(into.all()).unwrap().unwrap();
    assert!(matches!(
        rig.sent(&mut eager, send),
        Err(Error::Lost { .. })
    ));
    assert!(matches!(
        rig.received(&mut advertising, receive),
        Err(Error::Lost { .. })
    ));
    assert!(matches!(
        rig.received(&mut flushing, flush),
        Err(Error::Rail { .. })
    ));
    rig.network.script(|_| Fate::Deliver);
    rig.transfer(&mut sender, &mut receiver, MIB);
}

#[test]
fn nothing_lands_after_deregistering_or_closing_though_the_key_stays_valid() {
    for by_closing in [false, true] {
        let rig = Rig::calm();
        let (mut sender, mut receiver) = rig.pair();
        let (from, mut into) = (
            Arena::patterned(sender.engine(), MIB),
            Arena::new(receiver.engine(), MIB),
        );
        let keeper = into.register(receiver.engine(), 0..MIB).unwrap();
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.network.script(nth_writes(0..4, Fate::Hold));
        let send = rig.send(&mut sender, from.all(), 0);
        let start = rig.network.now();
        if by_closing {
            drop(receiver);
        } else {
            into.deregister();
            assert_eq!(receiver.test(receive), Err(Error::Aborted));
        }
        assert_eq!(rig.network.now(), start, "it waited");
        assert_eq!(rig.network.release(), 4);
        assert!(rig.sent(&mut sender, send).is_err());
        rig.settle();
        assert!(into.read(0..MIB) == vec![0; MIB]);
        drop(keeper);
    }
}

#[test]
fn a_write_that_the_receivers_abort_fails_is_not_blamed_on_the_rail() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair_without_failover();
    let (from, into) = (
        Arena::new(sender.engine(), WRITTEN),
        Arena::new(receiver.engine(), WRITTEN),
    );
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    rig.network.script(nth_writes(0..1, Fate::Fail));
    let send = rig.send(&mut sender, from.all(), 0);
    drop(receiver);
    assert_eq!(rig.sent(&mut sender, send), Err(Error::PeerAborted));
}

#[test]
fn reusing_a_registration_with_work_in_flight_is_an_abort() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), MIB);
    let mut into = Arena::new(receiver.engine(), MIB);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.network.script(nth_writes(0..4, Fate::Hold));
    let send = rig.send(&mut sender, from.all(), 0);
    into.reuse(0..MIB).unwrap();
    assert_eq!(receiver.test(receive), Err(Error::Aborted));
    assert_eq!(rig.network.release(), 4);
    assert!(rig.sent(&mut sender, send).is_err());
    rig.settle();
    assert!(into.read(0..MIB) == vec![0; MIB]);
}

#[test]
fn a_bystanders_write_that_a_fence_stopped_is_written_again() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (_victim, mut aborted) = rig.connect(&rig.engine(4), receiver.engine());
    let (from, into) = (
        Arena::patterned(sender.engine(), MIB),
        Arena::new(receiver.engine(), MIB),
    );
    let doomed = Arena::new(receiver.engine(), 8);
    rig.receive(&mut aborted, &[(doomed.all(), 0)]);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    let watch = rig.watch(nth_writes(1..3, Fate::Hold));
    let send = rig.send(&mut sender, from.all(), 0);
    rig.settle();
    drop(doomed);
    rig.network.advance(Duration::from_secs(1));
    rig.settle();
    assert_eq!(
        watch.of(Kind::Write).len(),
        4,
        "a piece was written again while it could still land"
    );
    rig.network.release();
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![MIB as u32]));
    assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
    assert!(into.read(0..MIB) == from.read(0..MIB));
    let cuts: Vec<_> = watch
        .of(Kind::Write)
        .iter()
        .map(|write| (write.remote_address, write.len))
        .collect();
    assert_eq!(cuts[4..], cuts[1..3]);
}

#[test]
fn immediates_lost_to_a_fence_are_made_good_without_writing_again() {
    let mut notices = 0;
    for seed in 0..40 {
        let rig = Rig::hostile(seed);
        let (mut sender, mut receiver) = rig.pair();
        let (_victim, mut aborted) = rig.connect(sender.engine(), receiver.engine());
        let (from, into) = (
            Arena::patterned(sender.engine(), WRITTEN),
            Arena::new(receiver.engine(), WRITTEN),
        );
        let doomed = Arena::new(receiver.engine(), 8);
        rig.receive(&mut aborted, &[(doomed.all(), 0)]);
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.settle();
        let watch = rig.watch(|_| Fate::Deliver);
        let send = rig.send(&mut sender, from.all(), 0);
        drop(doomed);
        assert_eq!(rig.sent(&mut sender, send), Ok(WRITTEN));
        let expected = from.read(0..WRITTEN);
        drop(from);
        // A sender that closes now cannot answer the fence, so what it has already sent must be
        // enough to complete the receive.
        let _sender = (seed % 2 == 0).then_some(sender);
        assert_eq!(
            rig.received(&mut receiver, receive),
            Ok(vec![WRITTEN as u32])
        );
        assert_eq!(into.read(0..WRITTEN), expected);
        let written_once = watch.of(Kind::Write).len() == 1;
        notices += usize::from(
            written_once
                && watch
                    .of(Kind::Send)
                    .iter()
                    .any(|send| send.message[0] == LANDED),
        );
    }
    assert!(notices > 0, "no seed lost an immediate");
}

#[test]
fn deregistering_under_writes_that_end_soon_fails_only_their_connection() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (mut other_sender, mut other_receiver) = rig.connect(sender.engine(), receiver.engine());
    let (from, into) = (
        Arena::new(sender.engine(), MIB),
        Arena::new(receiver.engine(), MIB),
    );
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    let watch = rig.watch(|_| Fate::Deliver);
    let send = rig.send(&mut sender, from.all(), 0);
    let second = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    drop(from);
    assert_eq!(sender.test(send), Err(Error::Aborted));
    assert_eq!(rig.received(&mut receiver, second), Err(Error::PeerAborted));
    assert_ne!(receiver.test(receive), Ok(None));
    assert_eq!(watch.of(Kind::Write).len(), 4);
    rig.transfer(&mut other_sender, &mut other_receiver, MIB);
}

#[test]
fn deregistering_purges_queued_posts() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::new(sender.engine(), MIB),
        Arena::new(receiver.engine(), MIB),
    );
    let flushed = Arena::new(receiver.engine(), 8);
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    let watch = rig.watch(|_| Fate::Deliver);
    rig.network.refuse(usize::MAX);
    rig.send(&mut sender, from.all(), 0);
    receiver.flush(flushed.all()).unwrap();
    drop((from, flushed));
    rig.network.refuse(0);
    rig.settle();
    assert!(watch.of(Kind::Write).is_empty() && watch.of(Kind::Read).is_empty());
    assert!(!sender.engine().is_closed() && !receiver.engine().is_closed());
}

#[test]
fn a_fence_that_fails_closes_the_engine_instead() {
    let rig = unsealable();
    let (mut sender, mut receiver) = rig.pair();
    let (from, mut into) = (
        Arena::patterned(sender.engine(), MIB),
        Arena::new(receiver.engine(), MIB),
    );
    let keeper = into.register(receiver.engine(), 0..MIB).unwrap();
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.network.script(nth_writes(0..4, Fate::Hold));
    let send = rig.send(&mut sender, from.all(), 0);
    rig.network.fail_after(Some(2));
    into.deregister();
    assert!(receiver.engine().is_closed());
    rig.network.release();
    assert!(rig.sent(&mut sender, send).is_err());
    assert!(into.read(0..MIB) == vec![0; MIB]);
    drop(keeper);
}

#[test]
fn deregistering_other_memory_is_no_abort() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::patterned(sender.engine(), 100),
        Arena::new(receiver.engine(), 100),
    );
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    drop(into.register(receiver.engine(), 0..100));
    rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![100]));
}

#[test]
fn a_receive_whose_advertisement_is_rejected_leaves_nothing_behind() {
    let mut conditions = Conditions::calm();
    conditions.limits.immediates = 8;
    let rig = Rig::new(0, conditions);
    let (sender, mut receiver) = rig.pair();
    let (from, to) = (sender.engine().clone(), receiver.engine().clone());
    let into = Arena::new(&to, 100);
    rig.network.script(|_| Fate::Reject);
    assert!(matches!(
        receiver.receive(&[(into.all(), 0); 8]),
        Err(Error::Rail { .. })
    ));
    rig.network.script(|_| Fate::Deliver);
    drop(receiver);
    rig.settle();
    drop(into);
    let (mut sender, mut receiver) = rig.connect(&from, &to);
    rig.transfer(&mut sender, &mut receiver, 100);
}

#[test]
fn an_idle_bystander_never_writes_to_the_closed_endpoints() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (_victim, mut aborted) = rig.connect(&rig.engine(4), receiver.engine());
    let doomed = Arena::new(receiver.engine(), 8);
    rig.receive(&mut aborted, &[(doomed.all(), 0)]);
    drop(doomed);
    rig.network.advance(Duration::from_secs(1));
    let watch = rig.watch(|_| Fate::Deliver);
    rig.transfer(&mut sender, &mut receiver, MIB);
    assert_eq!(watch.of(Kind::Write).len(), 4);
}

#[test]
fn an_abort_on_another_thread_does_not_rely_on_a_fence_that_failed_halfway() {
    for _ in 0..20 {
        let rig = unsealable();
        let (sender, mut receiver) = rig.pair();
        let (_other_sender, mut other) = rig.connect(sender.engine(), receiver.engine());
        let [mut into, others] = [(); 2].map(|()| Arena::new(receiver.engine(), 8));
        rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.receive(&mut other, &[(others.all(), 0)]);
        rig.settle();
        // Holding the `Close`s keeps the spawned thread in its abort, with the old endpoints open.
        let watch = rig.watch(|_| Fate::Hold);
        rig.network.fail_after(Some(1));
        std::thread::scope(|scope| {
            scope.spawn(move || drop(other));
            while watch.of(Kind::Send).is_empty() {
                std::thread::yield_now();
            }
            into.deregister();
            assert!(receiver.engine().is_closed());
        });
    }
}
