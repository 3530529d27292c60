//! Single transfers: sizes, stripes, windows and flushes.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, MAX_GROUP, MAX_RECEIVES, MAX_SENDS, Options};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::rig::{Arena, Rig, Slice, nth_writes};

#[test]
fn a_large_message_is_striped_at_blocks_of_its_destination() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let len = 1_000_003;
    let (from, into) = (
        Arena::patterned(sender.engine(), len),
        Arena::new(receiver.engine(), len + 52),
    );
    let watch = rig.watch(|_| Fate::Deliver);
    let receive = rig.receive(&mut receiver, &[(into.slice(52, len), 0)]);
    rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![len as u32]));
    assert!(into.read(52..52 + len) == from.read(0..len));

    let writes = watch.of(Kind::Write);
    assert_eq!(
        writes.iter().map(|write| write.nic).collect::<Vec<_>>(),
        [0, 1, 2, 3]
    );
    assert!(
        writes[1..]
            .iter()
            .all(|write| write.remote_address % 128 == 0)
    );
    assert_eq!(writes.iter().map(|write| write.len).sum::<usize>(), len);
}

#[test]
fn a_send_longer_than_its_receive_is_cut_and_both_sides_say_so() {
    for (len, room, send_first) in [
        (100, 40, true),
        (100, 40, false),
        (100, 0, true),
        (100, 0, false),
        (1 << 20, 300_001, false),
    ] {
        let rig = Rig::calm();
        let (mut sender, mut receiver) = rig.pair();
        let (from, into) = (
            Arena::patterned(sender.engine(), len),
            Arena::new(receiver.engine(), len),
        );
        let early = send_first.then(|| rig.send(&mut sender, from.all(), 0));
        let receive = rig.receive(&mut receiver, &[(into.slice(0, room), 0)]);
        rig.settle();
        let send = early.unwrap_or_else(|| rig.send(&mut sender, from.all(), 0));
        assert_eq!(rig.sent(&mut sender, send), Ok(room));
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![room as u32]));
        assert!(
            into.read(0..room) == from.read(0..room) && into.read(room..len) == vec![0; len - room]
        );
    }
}

#[test]
fn an_empty_message_may_point_anywhere() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::new(sender.engine(), 8),
        Arena::new(receiver.engine(), 8),
    );
    let watch = rig.watch(|_| Fate::Deliver);
    for room in [
        into.all(),
        into.registration().slice(1, 0).unwrap(),
        Slice::EMPTY,
    ] {
        let receive = rig.receive(&mut receiver, &[(room, 0)]);
        rig.settle();
        let send = rig.send(
            &mut sender,
            from.registration().slice(usize::MAX, 0).unwrap(),
            0,
        );
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![0]));
        assert_eq!(rig.sent(&mut sender, send), Ok(0));
    }
    assert!(watch.of(Kind::Write).is_empty());
}

#[test]
fn a_group_is_not_done_until_its_last_stripe_lands() {
    let sizes = [0, 1, 4096, 8193, 100_000, 1 << 20, (2 << 20) + 7, 4 << 20];
    for held in [0, 3, 5, 8] {
        let rig = Rig::hostile(held as u64);
        let (mut sender, mut receiver) = rig.pair();
        let (from, into) = (
            Arena::patterned(sender.engine(), 4 << 20),
            Arena::new(receiver.engine(), 32 << 20),
        );
        let group: Vec<_> = (0..MAX_GROUP)
            .map(|index| (into.slice(index << 22, 4 << 20), index as i32))
            .collect();
        let receive = rig.receive(&mut receiver, &group);
        rig.settle();
        rig.network.script(nth_writes(held..held + 1, Fate::Hold));
        for (tag, &len) in sizes.iter().enumerate().rev() {
            rig.send(&mut sender, from.slice(0, len), tag as i32);
        }
        rig.settle();
        assert_eq!(receiver.test(receive), Ok(None));
        assert_eq!(rig.network.release(), 1);
        assert_eq!(
            rig.received(&mut receiver, receive),
            Ok(sizes.map(|len| len as u32).to_vec())
        );
        assert_eq!(receiver.test(receive), Err(Error::UnknownRequest));
        for (index, &len) in sizes.iter().enumerate() {
            assert!(into.read(index << 22..(index << 22) + len) == from.read(0..len));
        }
    }
}

#[test]
fn full_windows_are_accepted_and_then_push_back() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::patterned(sender.engine(), MAX_SENDS),
        Arena::new(receiver.engine(), MAX_SENDS),
    );
    let group = |number: usize| {
        [0, 1, 2, 3, 4, 5, 6, 7]
            .map(|index| (into.slice(number * MAX_GROUP + index, 1), index as i32))
    };
    for _ in 0..2 {
        let receives: Vec<_> = (0..MAX_RECEIVES)
            .map(|number| receiver.receive(&group(number)).unwrap().unwrap())
            .collect();
        assert_eq!(receiver.receive(&group(0)), Ok(None));
        rig.settle();
        let mut send = |index| {
            sender
                .send(from.slice(index % MAX_SENDS, 1), (index % MAX_GROUP) as i32)
                .unwrap()
        };
        let sends: Vec<_> = (0..MAX_SENDS).map(|index| send(index).unwrap()).collect();
        assert_eq!(send(MAX_SENDS), None);
        assert!(
            sends
                .into_iter()
                .all(|send| rig.sent(&mut sender, send) == Ok(1))
        );
        assert!(
            receives
                .into_iter()
                .all(|receive| rig.received(&mut receiver, receive) == Ok(vec![1; MAX_GROUP]))
        );
        assert_eq!(into.read(0..MAX_SENDS), from.read(0..MAX_SENDS));
    }
}

#[test]
fn refused_posts_are_queued_and_go_out_with_no_further_call() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::patterned(sender.engine(), 1 << 20),
        Arena::new(receiver.engine(), 1 << 20),
    );
    rig.network.refuse(3);
    let receive = receiver.receive(&[(into.all(), 0)]).unwrap().unwrap();
    rig.settle();
    rig.network.refuse(10);
    let send = sender.send(from.all(), 0).unwrap().unwrap();
    rig.settle();
    assert_eq!(sender.test(send), Ok(Some(1 << 20)));
    assert_eq!(
        receiver.test(receive).unwrap().as_deref(),
        Some(&[1 << 20][..])
    );
}

#[test]
fn retrying_a_send_is_enough_to_get_it_accepted() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    rig.engines.borrow_mut().clear();
    let (from, into) = (
        Arena::patterned(sender.engine(), 1 << 20),
        Arena::new(receiver.engine(), 1 << 20),
    );
    assert_eq!(sender.send(from.all(), 0), Ok(None));
    rig.network.advance(Duration::from_secs(1));
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![1 << 20]));
}

#[test]
fn a_late_receive_finds_a_small_message_without_a_round_trip() {
    let mut conditions = Conditions::calm();
    conditions.delay = Duration::from_micros(20);
    let latency = |options| {
        let rig = Rig::new(0, conditions);
        let (mut sender, mut receiver) = rig.connect(&rig.engine(4), &rig.engine_with(4, options));
        let (from, into) = (
            Arena::patterned(sender.engine(), 4096),
            Arena::new(receiver.engine(), 4096),
        );
        let mut send = sender.send(from.all(), 0).unwrap();
        rig.network.advance(Duration::from_micros(100));
        let posted_at = rig.network.now();
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.until(|| {
            send = send.or_else(|| sender.send(from.all(), 0).unwrap());
            receiver.test(receive).unwrap()
        });
        assert!(into.read(0..4096) == from.read(0..4096));
        rig.network.now().since(posted_at)
    };
    assert_eq!(latency(Options::default()), Duration::ZERO);
    let mut without_eager = Options::default();
    without_eager.eager_bytes_max = None;
    assert!(latency(without_eager) >= 2 * conditions.delay);
}

#[test]
fn ends_with_different_rail_counts_use_what_they_share() {
    for (ours, theirs) in [(4, 2), (3, 4), (1, 4)] {
        let rig = Rig::calm();
        let (from, to) = (rig.engine(ours), rig.engine(theirs));
        // Each connection has another home rail.
        for _ in 0..4 {
            let (mut sender, mut receiver) = rig.connect(&from, &to);
            assert_eq!(
                (sender.rails(), receiver.rails()),
                (ours.min(theirs), ours.min(theirs))
            );
            rig.transfer(&mut sender, &mut receiver, 1 << 20);
            rig.transfer(&mut sender, &mut receiver, 8);
        }
    }
}

#[test]
fn a_flush_reads_on_every_rail_and_waits_for_all() {
    let rig = Rig::calm();
    let (_sender, mut receiver) = rig.pair();
    let into = Arena::new(receiver.engine(), 100);
    assert_eq!(receiver.flush(Slice::EMPTY), Ok(None));
    let watch = rig.watch(|posting| {
        if posting.nic == 2 {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    rig.network.refuse(2);
    let flush = receiver.flush(into.slice(10, 90)).unwrap().unwrap();
    rig.settle();
    let reads: Vec<_> = watch
        .of(Kind::Read)
        .iter()
        .map(|read| (read.nic, read.remote_address))
        .collect();
    assert_eq!(
        reads,
        [0, 1, 2, 3].map(|nic| (nic, into.address(10) as u64))
    );
    assert_eq!(receiver.test(flush), Ok(None));
    rig.network.release();
    assert_eq!(rig.received(&mut receiver, flush), Ok(vec![]));
}

#[test]
fn there_can_be_a_flush_for_every_receive_and_no_more() {
    let rig = Rig::hostile(1);
    let (_sender, mut receiver) = rig.pair();
    let into = Arena::new(receiver.engine(), 1);
    let flushes: Vec<_> = (0..MAX_RECEIVES)
        .map(|_| receiver.flush(into.all()).unwrap().unwrap())
        .collect();
    assert_eq!(receiver.flush(into.all()), Err(Error::TooManyFlushes));
    assert!(
        flushes
            .into_iter()
            .all(|flush| rig.received(&mut receiver, flush) == Ok(vec![]))
    );
}
