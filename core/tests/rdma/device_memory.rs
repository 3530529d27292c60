//! Memory that only the NICs may touch.

use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::rdma::{Error, Options};
use multirail_core::sim::{Fate, Kind};

use crate::failover::{SILENCE, hosts, rails_in_use, rig, within};
use crate::rig::{Arena, Receiver, Rig, Sender, nth_writes};

const SECOND: Duration = Duration::from_secs(1);
const GPU: MemoryKind = MemoryKind::Cuda(1);

/// A pair whose sender has sent `len` bytes eagerly, and the memory of both.
fn sent_ahead(rig: &Rig, len: usize) -> (Sender, Receiver, Arena, Arena) {
    let (mut sender, receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), len);
    let into = Arena::of_kind(receiver.engine(), len, GPU);
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    (sender, receiver, from, into)
}

#[test]
fn the_nic_copies_an_eager_message_in_and_only_then_is_it_received() {
    let rig = Rig::calm();
    let (_sender, mut receiver, from, into) = sent_ahead(&rig, 5000);
    let seen = rig.watch(nth_writes(0..1, Fate::Hold));
    let receive = rig.receive(&mut receiver, &[(into.slice(3, 4000), 0)]);
    rig.settle();
    assert_eq!(receiver.test(receive), Ok(None));
    assert!(into.read(0..5000) == [0; 5000], "the CPU wrote it");

    rig.network.release();
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![4000]));
    assert!(into.read(0..5000) == [&[0; 3], &from.read(0..4000)[..], &[0; 997]].concat());
    assert_eq!(seen.of(Kind::Write).len(), 1, "the sender wrote it as well");
}

#[test]
fn a_copy_that_the_rail_refuses_is_posted_later() {
    let rig = Rig::calm();
    let (_sender, mut receiver, from, into) = sent_ahead(&rig, 100);
    rig.network.refuse(5);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![100]));
    assert_eq!(into.read(0..100), from.read(0..100));
}

#[test]
fn a_copy_that_fails_is_made_again_and_one_that_always_does_fails_its_receive() {
    for (failures, fate, arrives) in [
        (1, Fate::Fail, true),
        (100, Fate::Fail, false),
        (1, Fate::Reject, false),
    ] {
        let rig = Rig::calm();
        let (_sender, mut receiver, from, into) = sent_ahead(&rig, 100);
        rig.watch(nth_writes(0..failures, fate));
        let outcome = receiver
            .receive(&[(into.all(), 0)])
            .and_then(|request| rig.received(&mut receiver, request.unwrap()));
        assert_eq!(
            matches!(outcome, Err(Error::Rail { .. })),
            !arrives,
            "{outcome:?}"
        );
        assert_eq!(into.read(0..100) == from.read(0..100), arrives);
    }
}

#[test]
fn a_copy_that_hangs_is_cancelled_and_made_again_and_its_rail_comes_back() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let mut pair = rig.connect(&north.engine, &south.engine);
    let from = Arena::patterned(&north.engine, 100);
    let mut into = Arena::of_kind(&south.engine, 100, GPU);
    let keeper = into.register(&south.engine, 0..100).unwrap();
    let send = rig.send(&mut pair.0, from.all(), 0);
    rig.settle();
    rig.cut([&south, &south], 0, SILENCE);
    let receive = rig.receive(&mut pair.1, &[(into.all(), 0)]);
    let sizes = within(&rig, 2 * SECOND, || rig.received(&mut pair.1, receive));
    assert_eq!(
        (sizes, into.read(0..100)),
        (Ok(vec![100]), from.read(0..100))
    );
    rig.sent(&mut pair.0, send).unwrap();

    into.deregister();
    rig.network.guard(into.address(0)..into.address(100));
    rig.mend([&south, &south], 0);
    rig.idle(2 * SECOND);
    assert_eq!(rails_in_use(&rig, &mut pair), [0, 1, 2, 3]);
    drop(keeper);
}

#[test]
fn a_copy_that_hangs_on_every_rail_fails_its_receive_and_costs_no_rail() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let mut other = rig.connect(&north.engine, &south.engine);
    let from = Arena::patterned(&north.engine, 100);
    let into = Arena::of_kind(&south.engine, 100, GPU);
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    (0..4).for_each(|rail| rig.cut([&south, &south], rail, SILENCE));
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    let outcome = within(&rig, 30 * SECOND, || rig.received(&mut receiver, receive));
    assert!(matches!(outcome, Err(Error::Rail { .. })), "{outcome:?}");

    rig.network.guard(into.address(0)..into.address(100));
    (0..4).for_each(|rail| rig.mend([&south, &south], rail));
    rig.idle(2 * SECOND);
    assert_eq!(rails_in_use(&rig, &mut other), [0, 1, 2, 3]);
}

#[test]
fn no_copy_lands_after_an_abort() {
    for fate in [Fate::Delay(Duration::from_millis(5)), Fate::Hold] {
        for deregister in [true, false] {
            let rig = Rig::calm();
            let (_sender, mut receiver, _from, mut into) = sent_ahead(&rig, 100);
            let engine = receiver.engine().clone();
            rig.watch(nth_writes(0..1, fate));
            rig.receive(&mut receiver, &[(into.all(), 0)]);
            if deregister {
                into.deregister();
            } else {
                drop(receiver);
            }
            into.write(0, &[0; 100]);
            rig.network.release();
            rig.network.advance(Duration::from_millis(10));
            assert_eq!(into.read(0..100), [0; 100]);
            assert!(!engine.is_closed());
        }
    }
}

#[test]
fn a_send_from_it_waits_for_its_advertisement() {
    let rig = Rig::calm();
    let (mut sender, _receiver) = rig.pair();
    let from = Arena::of_kind(sender.engine(), 8, GPU);
    assert_eq!(sender.send(from.all(), 0), Ok(None));
}

#[test]
fn a_flush_can_be_switched_off() {
    let rig = Rig::calm();
    let mut options = Options::default();
    options.flush_by_read = false;
    let (_sender, mut receiver) = rig.connect(&rig.engine(4), &rig.engine_with(4, options));
    let into = Arena::of_kind(receiver.engine(), 8, GPU);
    assert_eq!(receiver.flush(into.all()), Ok(None));
}
