//! When signals and notifications are applied.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::platform::Platform;
use multirail_core::rdma::{
    Counters, Error, ExportOptions, MAX_NOTIFICATION_BYTES, Options, Signal, Transfer,
};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind, Outage};

use crate::exchange::Exchange;
use crate::party::{MIB, Party, Shared};
use crate::rig::{Arena, NOTICE, Rig, WINDOW, nth_writes};
use crate::simulation::{assert_nothing_leaks, for_each_seed, hostile_either_way};

#[test]
fn a_signal_shows_one_trip_after_its_put_has_left() {
    let mut conditions = Conditions::calm();
    conditions.delay = Duration::from_micros(100);
    let rig = Rig::new(0, conditions);
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    // The simulated time for one message.
    let start = rig.network.now();
    from.put((&link, 0), &to, 0..0, Some(1));
    to.await_counter(&rig, 1, 1);
    let trip = rig.network.now().since(start);

    let start = rig.network.now();
    from.put((&link, 0), &to, 0..8, Some(0));
    to.await_counter(&rig, 0, 1);
    assert!(to.has_same(&from, 0..8));
    assert!(rig.network.now().since(start) < 2 * trip);
}

#[test]
fn a_signal_waits_for_earlier_puts_and_signals_of_its_stream_and_of_no_other() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, MIB + 16);
    rig.network.script(nth_writes(2..3, Fate::Hold));
    from.put((&link, 0), &to, 16..MIB + 16, None);
    from.put((&link, 0), &to, 0..8, Some(0));
    from.put((&link, 0), &to, 0..0, Some(1));
    from.put((&link, 1), &to, 8..16, Some(2));
    to.await_counter(&rig, 2, 1);
    rig.settle();
    assert_eq!([to.counter(0), to.counter(1)], [0, 0]);

    assert_eq!(rig.network.release(), 1);
    to.await_counter(&rig, 1, 1);
    assert!(to.counter(0) == 1 && to.has_same(&from, 0..MIB + 16));
}

#[test]
fn a_small_put_does_not_queue_behind_another_streams_large_one() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 40 * MIB);
    let watch = rig.watch(|it| {
        if it.len > 8192 {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let large = from.put((&link, 0), &to, MIB..40 * MIB, Some(0));
    let medium = from.put((&link, 2), &to, 8..MIB, Some(2));
    from.put((&link, 1), &to, 0..8, Some(1));
    to.await_counter(&rig, 1, 1);
    let posted: usize = watch.of(Kind::Write).iter().map(|it| it.len).sum();
    assert!(posted <= 10 * MIB, "{posted} bytes are in the NICs' queues");

    while !from.queue.test(medium).unwrap() {
        rig.network.release();
        rig.step();
    }
    assert!(
        !to.has_same(&from, 30 * MIB..40 * MIB),
        "the streams take turns"
    );
    rig.network.script(|_| Fate::Deliver);
    rig.network.release();
    assert_eq!(from.finish(&rig, large), Ok(()));
    assert!(to.has_same(&from, 0..40 * MIB));
}

#[test]
fn a_notice_that_comes_twice_is_applied_once_whether_or_not_it_waits() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    let watch = rig.watch(nth_writes(0..1, Fate::Hold));
    from.put((&link, 0), &to, 0..8, Some(0));
    let sent = watch.of(Kind::Send);
    let notice = sent.iter().find(|it| it.message[0] == NOTICE).unwrap();
    for expected in [0, 1] {
        rig.network.inject(&notice.to, &notice.message);
        rig.settle();
        assert_eq!(to.counter(0), expected);
        rig.network.release();
    }
    to.await_counter(&rig, 0, 1);
    assert_eq!(to.counter(0), 1);
}

#[test]
fn a_put_whose_write_fails_is_signalled_once_and_never_lands_afterwards() {
    for (loss, stripe) in Loss::ALL.into_iter().zip(0..) {
        let rig = Rig::calm();
        let (mut from, mut to, link) = Party::pair(&rig, MIB);
        rig.network
            .script(nth_writes(stripe..stripe + 1, Fate::Lose(loss)));
        let put = from.put((&link, 0), &to, 0..MIB, Some(0));
        to.await_counter(&rig, 0, 1);
        assert!(to.has_same(&from, 0..MIB));
        rig.network.guard(to.data.addresses(0..MIB));
        assert_eq!(from.finish(&rig, put), Ok(()));
        rig.idle(Duration::from_millis(100));
        assert_eq!(to.counter(0), 1);
    }
}

#[test]
fn puts_and_signals_carry_on_when_any_rail_goes_silent() {
    for rail in 0..4 {
        let rig = Rig::calm();
        let hosts = ["a", "b"].map(|name| rig.host(name, 4, Options::default()));
        let [mut from, mut to] = [0, 1].map(|it| Party::new(&hosts[it].engine, it as u32, 4 * MIB));
        let link = from.open_link(&rig, &to);
        let (loss, fails_after) = (Loss::Requests, None);
        rig.cut(hosts.each_ref(), rail, Outage { loss, fails_after });
        let puts =
            [0, 1, 2, 3].map(|it| from.put((&link, 0), &to, it * MIB..(it + 1) * MIB, Some(0)));
        for (put, count) in puts.into_iter().zip(1..) {
            to.await_counter(&rig, 0, count as u64);
            assert!(to.has_same(&from, 0..count * MIB));
            assert_eq!(from.finish(&rig, put), Ok(()));
        }
        assert_eq!(to.counter(0), 4);
    }
}

#[test]
fn a_signal_that_is_done_is_applied_though_its_link_closes_at_once() {
    for_each_seed(0..30, |seed| {
        let rig = hostile_either_way(seed);
        let (mut from, mut to, link) = Party::pair(&rig, MIB);
        let paused = rig.pause(1);
        let puts = [0, 1, 2].map(|_| from.put((&link, 0), &to, 0..MIB, Some(0)));
        puts.into_iter()
            .for_each(|it| from.finish(&rig, it).unwrap());
        drop((link, paused));
        to.await_counter(&rig, 0, 3);
    });
}

#[test]
fn a_put_whose_signal_was_seen_is_done_though_its_acknowledgements_are_lost_and_the_target_closes()
{
    let rig = Rig::calm();
    let hosts = ["a", "b"].map(|name| rig.host(name, 4, Options::default()));
    let [mut from, mut to] = [0, 1].map(|it| Party::new(&hosts[it].engine, it as u32, MIB));
    let link = from.open_link(&rig, &to);
    for (&ours, &theirs) in hosts[0].nics.iter().zip(&hosts[1].nics).skip(1) {
        let (loss, fails_after) = (Loss::Replies, None);
        rig.network.cut(ours, theirs, Outage { loss, fails_after });
    }
    let put = from.put((&link, 0), &to, 0..MIB, Some(0));
    to.await_counter(&rig, 0, 1);
    drop(to);
    assert_eq!(from.finish(&rig, put), Ok(()));
}

#[test]
fn a_transfer_of_nothing_is_done_and_uses_no_number() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    let watch = rig.watch(|_| Fate::Deliver);
    for _ in 0..300 {
        let empty = from.put((&link, 0), &to, 8..8, None);
        assert_eq!(from.queue.test(empty), Ok(true));
    }
    assert!(watch.of(Kind::Send).is_empty() && watch.of(Kind::Write).is_empty());
    from.put((&link, 0), &to, 0..0, Some(0));
    to.await_counter(&rig, 0, 1);
}

#[test]
fn all_that_nccl_can_queue_is_taken_while_the_target_is_paused() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8 * 129 * 32);
    let (paused, mut puts) = (rig.pause(1), Vec::new());
    for (at, stream) in (0..129 * 32).map(|it| (8 * it, it % 129)) {
        puts.push(from.put((&link, stream as u16), &to, at..at + 8, Some(stream)));
    }
    rig.settle();
    drop(paused);
    puts.into_iter()
        .for_each(|it| from.finish(&rig, it).unwrap());
    (0..129).for_each(|stream| to.await_counter(&rig, stream, 32));
    assert!((0..129).all(|it| to.counter(it) == 32) && to.has_same(&from, 0..8 * 129 * 32));
}

#[test]
fn the_numbers_in_immediates_wrap() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    for round in 1..=(1 << 18) / 60 + 10 {
        let puts = Vec::from_iter((0..30).map(|_| from.put((&link, 0), &to, 0..8, Some(0))));
        to.await_counter(&rig, 0, 30 * round);
        puts.into_iter()
            .for_each(|it| from.finish(&rig, it).unwrap());
    }
    assert_eq!(to.engine().dropped(), 0);
}

/// The network panics if a completion queue overruns.
#[test]
fn many_links_to_a_paused_target_stay_within_its_completion_queue() {
    let mut conditions = Conditions::calm();
    (conditions.limits.immediates, conditions.limits.transmits) = (40, 24);
    let rig = Rig::new(0, conditions);
    let [mut from, mut to] = [1, 2].map(|name| Party::new(&rig.engine(1), name, 8));
    let links = Vec::from_iter((0..30).map(|_| from.open_link(&rig, &to)));
    let paused = rig.pause(1);
    for link in links.iter().cycle().take(3000) {
        let put = from.put((link, 0), &to, 0..8, None);
        from.finish(&rig, put).unwrap();
    }
    drop(paused);
    links
        .iter()
        .for_each(|link| _ = from.put((link, 0), &to, 0..8, Some(0)));
    to.await_counter(&rig, 0, 30);
}

#[test]
fn a_busy_link_is_acknowledged_seldom() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    let watch = rig.watch(|_| Fate::Deliver);
    for count in 1..=1000 {
        from.put((&link, 0), &to, 0..8, Some(0));
        to.await_counter(&rig, 0, count);
        from.queue.progress();
    }
    let sent = watch.of(Kind::Send);
    let windows = sent.iter().filter(|it| it.message[0] == WINDOW).count();
    assert!((30..40).contains(&windows), "{windows}");
}

#[test]
fn a_notification_follows_a_get_and_names_its_sender() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, MIB);
    rig.network.script(|it| {
        if it.kind == Kind::Read {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let pages =
        Vec::from_iter((0..256).map(|it| from.data.segment(&to.data, it << 12..(it + 1) << 12)));
    let longest = [9; MAX_NOTIFICATION_BYTES];
    let get = from
        .queue
        .submit(&link, 0, Transfer::get(&pages).with_notification(&longest));
    from.queue
        .submit(&link, 0, Transfer::put(&[]).with_notification(b""))
        .unwrap();
    rig.settle();
    assert_eq!(to.notifications(), []);

    assert_eq!(rig.network.release(), 256);
    assert_eq!(from.finish(&rig, get.unwrap()), Ok(()));
    rig.settle();
    assert_eq!(to.notifications(), [(1, longest.to_vec()), (1, Vec::new())]);
    assert!(from.has_same(&to, 0..MIB));
}

#[test]
fn a_notice_that_waits_for_a_get_holds_up_no_later_data_and_is_passed_by_no_later_notice() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 16);
    rig.network.script(|it| {
        if it.kind == Kind::Read {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let segments = [from.data.segment(&to.data, 0..8)];
    let get = Transfer::get(&segments).with_signal(to.signal(0, 1));
    from.queue.submit(&link, 0, get).unwrap();
    from.put((&link, 0), &to, 8..16, Some(1));
    rig.settle();
    assert!(to.has_same(&from, 8..16) && [to.counter(0), to.counter(1)] == [0, 0]);
    rig.network.release();
    to.await_counter(&rig, 1, 1);
    assert_eq!(to.counter(0), 1);
}

#[test]
fn unread_notifications_hold_their_sender_back_and_none_is_lost() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let notify = |count: usize| {
        let bytes = [count as u8; 4000];
        from.queue
            .submit(&link, 0, Transfer::put(&[]).with_notification(&bytes))
    };
    let last = (0..600).map(notify).last().unwrap().unwrap();
    rig.idle(Duration::from_secs(1));
    assert_eq!(from.queue.test(last), Ok(false));

    let mut all = to.notifications();
    assert!(all.len() * 4000 <= MIB + 4000);
    rig.until(|| {
        all.extend(to.notifications());
        (all.len() == 600).then_some(())
    });
    assert!(
        all.iter()
            .enumerate()
            .all(|(count, it)| it.1 == [count as u8; 4000])
    );
}

#[test]
fn notifications_that_were_delivered_and_are_unread_outlast_their_link() {
    for is_aborted in [false, true] {
        let rig = Rig::calm();
        let (mut from, to, link) = Party::pair(&rig, 8);
        let notification = Transfer::put(&[]).with_notification(&[1; 4000]);
        (0..300).for_each(|_| from.run(&rig, &link, notification).unwrap());
        if is_aborted {
            rig.network.script(nth_writes(0..1, Fate::Hold));
            from.put((&link, 0), &to, 0..8, None);
        }
        drop(link);
        rig.idle(Duration::from_secs(30));
        assert_eq!(to.notifications().len(), 300);
    }
}

#[derive(Clone, Default)]
struct Mapping {
    is_busy: Arc<AtomicBool>,
    sum: Arc<AtomicU64>,
}

impl Counters for Mapping {
    fn try_add(&mut self, offset: u64, value: u64) -> Result<bool, Error> {
        if offset != 8 {
            return Err(Error::BadCounter("it is not mapped"));
        }
        let is_free = !self.is_busy.load(Ordering::Relaxed);
        self.sum
            .fetch_add(value * u64::from(is_free), Ordering::Relaxed);
        Ok(is_free)
    }
}

#[test]
fn a_counter_in_device_memory_is_left_to_its_mapping_which_may_be_busy_or_fail() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let (mapping, mut options) = (Mapping::default(), ExportOptions::default());
    options.counters = Some(Box::new(mapping.clone()));
    let gpu = Shared::with(
        to.engine(),
        Arena::of_kind(to.engine(), 16, MemoryKind::Cuda(0)),
        options,
    );
    let signal =
        |offset| Transfer::put(&[]).with_signal(Signal::new(&gpu.remote, offset, 5).unwrap());

    mapping.is_busy.store(true, Ordering::Relaxed);
    from.run(&rig, &link, signal(8)).unwrap();
    from.put((&link, 0), &to, 0..0, Some(0));
    rig.settle();
    assert_eq!(to.counter(0), 0);
    mapping.is_busy.store(false, Ordering::Relaxed);
    rig.settle();
    assert_eq!((mapping.sum.load(Ordering::Relaxed), to.counter(0)), (5, 1));
    assert_eq!(gpu.arena.read(0..16), [0; 16]);

    from.run(&rig, &link, signal(0)).unwrap();
    rig.settle();
    assert_eq!(link.check(), Err(Error::PeerAborted));
}

#[test]
fn where_a_write_needs_a_flush_its_signal_waits_for_the_read_back() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, MIB);
    let mut options = ExportOptions::default();
    options.needs_flush = true;
    to.data = rig.with_upkeep(|| Shared::with(to.engine(), Arena::new(to.engine(), MIB), options));
    rig.idle(Duration::from_millis(50));
    let watch = rig.watch(|it| {
        if it.kind == Kind::Read && it.len > 0 {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    from.put((&link, 0), &to, 0..MIB, Some(0));
    rig.settle();
    assert!(to.has_same(&from, 0..MIB) && to.counter(0) == 0);
    assert_eq!(rig.network.release(), watch.of(Kind::Write).len());
    to.await_counter(&rig, 0, 1);
}

#[test]
fn random_transfers_are_applied_in_order_and_once() {
    for_each_seed(0..40, |seed| {
        let rig = hostile_either_way(seed);
        let engines = [4, 1 + seed as usize % 4].map(|rails| rig.engine(rails));
        let ends = [[0, 1], [1, 0], [0, 0]].map(|ends| ends.map(|it| &engines[it]));
        let mut exchanges = ends.map(|ends| Exchange::new(&rig, ends, seed));
        rig.until(|| {
            exchanges.iter_mut().for_each(|it| it.step().unwrap());
            exchanges.iter().all(Exchange::is_done).then_some(())
        });
        assert!(engines.iter().all(|it| it.dropped() == 0));
        rig.with_upkeep(|| drop(exchanges));
        drop(engines);
        assert_nothing_leaks(rig);
    });
}
