//! What an engine reports about itself: stalls, counts and its journal.

use std::cell::RefCell;
use std::iter;
use std::time::Duration;

use multirail_core::rdma::{
    Error, Event, HostName, Metrics, Options, Protocol, Record, RequestId, Stall, StallReason,
    Step, Suspect, Work,
};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::failover::{ERRORS, hosts, news, rig};
use crate::rig::{Arena, Host, Rig, Sender, Slice, nth_writes};

const MIB: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(100);

fn stalls(host: &Host) -> Vec<Stall> {
    let stall = |event| match event {
        Event::Stall(stall) => Some(stall),
        _ => None,
    };
    let events = iter::from_fn(|| host.engine.next_event());
    events.filter_map(stall).collect()
}

/// Waits for three minutes, with `poll` called all along, and returns `host`'s only stall.
#[track_caller]
fn only_stall(rig: &Rig, host: &Host, mut poll: impl FnMut()) -> Stall {
    let mut wait = |time: Duration| {
        for _ in 0..time.div_duration_f32(TICK) as usize {
            poll();
            rig.idle(TICK);
        }
        stalls(host)
    };
    assert_eq!(wait(MINUTE - 10 * TICK), []);
    let [stall] = wait(20 * TICK)[..] else {
        panic!("not one stall after a minute");
    };
    assert_eq!(wait(2 * MINUTE), []);
    stall
}

fn summary(stall: Stall) -> (Work, u64, u32, StallReason) {
    let wait = stall.wait;
    (wait.work, wait.number, wait.bytes, wait.reason)
}

fn metrics(rig: &Rig, host: &Host) -> Metrics {
    rig.idle(2 * TICK);
    host.engine.metrics()
}

#[test]
fn a_stall_is_one_line_with_both_hosts_the_message_the_rails_and_whose_move_it_is() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    rig.cut([&north, &south], 2, ERRORS);
    (0..3).for_each(|_| rig.transfer(&mut sender, &mut receiver, MIB));
    let from = Arena::patterned(&north.engine, MIB);
    let stall = only_stall(&rig, &north, || {
        assert_eq!(sender.send(from.all(), 0), Ok(None));
    });
    let (ours, theirs) = (stall.connection, stall.peer_connection.unwrap());
    assert_eq!(
        stall.to_string(),
        format!(
            "Stall on north: send 3 of 1048576 bytes to south has waited 60.0 s: the peer has not \
             posted the receive. Connection {ours} here, {theirs} there; 3 of 4 rails in use, not rail 2"
        )
    );
    assert_eq!(north.engine.metrics().stalled, 1);
    assert_eq!(south.engine.journal().hosts, [(theirs, "north".into())]);

    rig.transfer(&mut sender, &mut receiver, MIB);
    let after = metrics(&rig, &north);
    assert_eq!((after.stalled, after.counts.stalls), (0, 1));
}

#[test]
fn an_engine_that_has_long_been_idle_still_notices_all_that_happens() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    rig.idle(MINUTE);
    let (mut closed, _) = rig.connect(&south.engine, &north.engine);
    assert_eq!(metrics(&rig, &south).connections, 2);
    rig.idle(MINUTE);
    assert_eq!(closed.send(Slice::EMPTY, 0), Err(Error::PeerClosed));
    assert_eq!(metrics(&rig, &south).connections, 1);
    rig.idle(MINUTE);
    rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    let stall = only_stall(&rig, &south, || {});
    assert_eq!(summary(stall), (Work::Receive, 0, 0, StallReason::NotSent));
}

#[test]
fn a_send_that_waits_says_why() {
    for (protocol, len, posted_tag, reason) in [
        (Protocol::Rdma, 8, None, StallReason::NotPosted),
        (Protocol::Rdma, MIB, Some(5), StallReason::WrongTag(0)),
        (Protocol::SendRecv, MIB, None, StallReason::NotTaken),
    ] {
        let (rig, mut options) = (rig(true), Options::default());
        options.protocol = protocol;
        let [north, south] = ["north", "south"].map(|name| rig.host(name, 1, options));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let (from, mut send) = (Arena::patterned(&north.engine, len), None);
        posted_tag.map(|tag| rig.receive(&mut receiver, &[(Slice::EMPTY, tag)]));
        if protocol == Protocol::SendRecv {
            rig.watch(|posting| {
                if posting.len == MIB {
                    Fate::Hold
                } else {
                    Fate::Deliver
                }
            });
        }
        let stall = only_stall(&rig, &north, || {
            send = send.or_else(|| sender.send(from.all(), 0).unwrap());
        });
        assert_eq!(summary(stall), (Work::Send, 0, len as u32, reason));
        rig.network.release();
    }
}

#[test]
fn both_ends_name_the_piece_that_hangs() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, MIB));
    rig.watch(|posting| match (posting.kind, posting.nic, posting.len) {
        (Kind::Write, 2, 1..) => Fate::Hold,
        _ => Fate::Deliver,
    });
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.send(&mut sender, from.all(), 0);
    let (stripe, rail, stripes) = (2, 2, 4);
    assert_eq!(
        summary(only_stall(&rig, &north, || ())),
        (
            Work::Send,
            0,
            MIB as u32,
            StallReason::Unacknowledged { stripe, rail }
        )
    );
    assert_eq!(
        summary(stalls(&south)[0]),
        (
            Work::Receive,
            0,
            MIB as u32,
            StallReason::Incomplete { stripe, stripes }
        )
    );
    rig.network.release();
}

#[test]
fn a_receive_whose_advertisement_hangs_blames_that_rail_and_not_the_sender() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let into = Arena::new(&south.engine, MIB);
    rig.settle();
    let mut advertisement = Some(Fate::Hold);
    rig.watch(move |_| advertisement.take().unwrap_or(Fate::Deliver));
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    let reason = only_stall(&rig, &south, || ()).wait.reason;
    assert_eq!(reason, StallReason::MessageUnacknowledged(0));
    assert_eq!(reason.suspect(), Suspect::Network(Some(0)));
    rig.network.release();
}

#[test]
fn a_stall_hides_none_with_another_suspect() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let [mut idle, mut inward, mut flushed] =
        [(); 3].map(|()| rig.connect(&south.engine, &north.engine));
    let mut outward = rig.connect(&north.engine, &south.engine);
    let [here, there] = [&north, &south].map(|host| Arena::new(&host.engine, 2 * MIB));
    rig.watch(
        |posting| match (posting.kind, posting.nic % 4, posting.len) {
            (Kind::Write, 2, 1024..) | (Kind::Read, ..) => Fate::Hold,
            _ => Fate::Deliver,
        },
    );
    rig.receive(&mut idle.1, &[(Slice::EMPTY, 0)]);
    rig.idle(TICK);
    rig.receive(&mut inward.1, &[(here.slice(0, MIB), 0)]);
    rig.send(&mut inward.0, there.slice(0, MIB), 0);
    rig.idle(TICK);
    rig.receive(&mut outward.1, &[(there.slice(MIB, MIB), 0)]);
    rig.send(&mut outward.0, here.slice(MIB, MIB), 0);
    rig.idle(TICK);
    flushed.1.flush(here.slice(MIB, 8)).unwrap();
    rig.idle(3 * MINUTE);
    let suspects = stalls(&north)
        .into_iter()
        .map(|it| it.wait.reason.suspect());
    assert_eq!(
        Vec::from_iter(suspects),
        [
            Suspect::Peer,
            Suspect::Network(None),
            Suspect::Network(Some(2)),
            Suspect::OwnNic
        ]
    );
    rig.network.release();
}

#[test]
fn when_a_stall_ends_one_that_it_stood_for_is_reported() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let mut pairs = [(); 2].map(|()| rig.connect(&north.engine, &south.engine));
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 100));
    let other = Arena::new(&south.engine, 100);
    rig.receive(&mut pairs[0].1, &[(into.all(), 0)]);
    rig.idle(5 * TICK);
    rig.receive(&mut pairs[1].1, &[(other.all(), 0)]);
    let first = only_stall(&rig, &south, || ());

    rig.send(&mut pairs[0].0, from.all(), 0);
    rig.idle(10 * TICK);
    let end = format!("The stall of connection {} is over", first.connection);
    assert_eq!(news(&south), [end]);
    rig.idle(MINUTE);
    let [second] = stalls(&south).try_into().unwrap();
    assert_ne!(second.connection, first.connection);

    // The report of a wait that an abort ends must stand.
    drop(pairs);
    rig.idle(MINUTE);
    assert_eq!(news(&south), [""; 0]);
}

#[test]
fn a_send_that_is_given_up_is_not_called_over() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, _receiver) = rig.connect(&north.engine, &south.engine);
    let from = Arena::new(&north.engine, MIB);
    only_stall(&rig, &north, || {
        assert_eq!(sender.send(from.all(), 0), Ok(None));
    });
    rig.idle(MINUTE);
    assert_eq!(news(&north), [""; 0]);
}

#[test]
fn a_failed_piece_waits_for_a_paused_peers_fence() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, MIB));
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    let _paused = rig.pause(1);
    rig.cut([&north, &south], 1, ERRORS);
    rig.send(&mut sender, from.all(), 0);
    let reason = only_stall(&rig, &north, || ()).wait.reason;
    assert_eq!(reason, StallReason::Unfenced { stripe: 1, rail: 1 });
}

#[test]
fn a_receive_a_flush_and_a_connect_that_wait_say_why() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let into = Arena::new(&south.engine, 100);
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    let stall = only_stall(&rig, &south, || ());
    assert_eq!(
        summary(stall),
        (Work::Receive, 0, 100, StallReason::NotSent)
    );

    rig.watch(|posting| {
        if posting.kind == Kind::Read {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    receiver.flush(into.all()).unwrap();
    let stall = only_stall(&rig, &south, || ());
    assert_eq!(summary(stall), (Work::Flush, 0, 0, StallReason::OwnNic));
    rig.network.release();

    let listener = south.engine.listen().unwrap();
    let _connecting = north.engine.connect(&listener.handle()).unwrap();
    let stall = only_stall(&rig, &north, || ());
    assert_eq!(
        summary(stall),
        (Work::Connect, 0, 0, StallReason::NotAccepted)
    );
}

#[test]
fn nothing_is_reported_of_a_connection_that_is_idle_or_always_busy_or_if_that_is_off() {
    for (stall_after, pause) in [(Some(MINUTE), MINUTE / 2), (None, 2 * MINUTE)] {
        let (rig, mut options) = (rig(true), Options::default());
        options.stall_after = stall_after;
        let [north, south] = ["north", "south"].map(|name| rig.host(name, 4, options));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        // A refused send that is never retried is not a stall.
        let from = Arena::new(&north.engine, MIB);
        assert_eq!(sender.send(from.all(), 0), Ok(None));
        rig.idle(2 * MINUTE);
        for _ in 0..4 {
            let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
            rig.idle(pause);
            rig.send(&mut sender, Slice::EMPTY, 0);
            rig.received(&mut receiver, receive).unwrap();
        }
        assert_eq!((stalls(&north), stalls(&south)), (vec![], vec![]));
    }
}

#[test]
fn an_eager_send_that_is_cut_counts_the_bytes_that_the_rail_carried() {
    let rig = rig(true);
    let [north, south] = ["north", "south"].map(|name| rig.host(name, 1, Options::default()));
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let (data, room) = (
        Arena::new(&north.engine, 4096),
        Arena::new(&south.engine, 16),
    );
    // The advertisement is on its way, so it meets the send before that is acknowledged.
    let receive = rig.receive(&mut receiver, &[(room.all(), 0)]);
    let send = sender.send(data.all(), 0).unwrap().unwrap();
    assert_eq!(rig.sent(&mut sender, send), Ok(16));
    rig.received(&mut receiver, receive).unwrap();
    let (out, into) = (metrics(&rig, &north), metrics(&rig, &south));
    let bytes = [out.rails[0].counts.sent, into.rails[0].counts.received].map(|it| it.bytes);
    assert_eq!(bytes, [4096; 2]);
}

#[test]
fn every_byte_is_counted_once_at_each_end_on_the_rail_that_carried_it() {
    const SIZES: [usize; 5] = [0, 8, 8192, 100_000, MIB];
    for (protocol, rails) in [(Protocol::Rdma, 4), (Protocol::SendRecv, 1)] {
        let (rig, mut options) = (rig(true), Options::default());
        options.protocol = protocol;
        let [north, south] = ["north", "south"].map(|name| rig.host(name, rails, options));
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        for len in SIZES.repeat(30) {
            rig.transfer(&mut sender, &mut receiver, len);
        }
        let (out, into) = (metrics(&rig, &north), metrics(&rig, &south));
        assert_eq!((out.counts.sends, into.counts.receives), (150, 150));
        assert_eq!((out.connections, out.peers), (1, 1));
        let sent: Vec<_> = out.rails.iter().map(|it| it.counts.sent.bytes).collect();
        let received = into.rails.iter().map(|it| it.counts.received.bytes);
        assert!(received.eq(sent.iter().copied()) && !sent.contains(&0));
        assert_eq!(
            sent.iter().sum::<u64>(),
            30 * SIZES.iter().sum::<usize>() as u64
        );
        for latencies in [out.counts.send_latencies, into.counts.receive_latencies] {
            let samples: u64 = latencies.buckets().map(|(_, count)| count).sum();
            assert!((1..20).contains(&samples) && !latencies.sum().is_zero());
        }
    }
}

#[test]
fn a_dead_rail_shows_with_its_peer_until_it_is_back_and_its_counts_outlive_the_engine() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    rig.cut([&north, &south], 1, ERRORS);
    rig.transfer(&mut sender, &mut receiver, MIB);
    rig.idle(10 * TICK);
    let trouble = |metrics: Metrics| -> Vec<_> {
        let rails = metrics.rails.into_iter();
        rails
            .map(|it| {
                (
                    [it.counts.errors, it.counts.retries, it.counts.failovers],
                    it.hosts_down,
                )
            })
            .collect()
    };
    let mut expected = vec![([0; 3], vec![]); 4];
    expected[1] = ([1; 3], vec!["south".to_owned()]);
    assert_eq!(trouble(north.engine.metrics()), expected);

    rig.mend([&north, &south], 1);
    rig.idle(30 * TICK);
    expected[1].1.clear();
    assert_eq!(trouble(north.engine.metrics()), expected);
    north.engine.close();
    let last = north.engine.metrics();
    assert_eq!((last.connections, last.counts.failures), (0, 1));
    assert_eq!(trouble(last), expected);
}

#[test]
fn registrations_count_as_hits_and_misses() {
    let rig = rig(true);
    let engine = rig.engine(2);
    let arena = Arena::new(&engine, 100);
    (0..3).for_each(|_| drop(arena.register(&engine, 0..10).unwrap()));
    let counts = engine.metrics().counts;
    assert_eq!((counts.cache_hits, counts.cache_misses), (3, 1));
}

#[test]
fn the_journal_keeps_the_last_steps_in_order() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    (0..1000).for_each(|_| rig.transfer(&mut sender, &mut receiver, 100_000));
    rig.idle(TICK);
    let records = north.engine.journal().records;
    assert!(records.len() == 512 && records.is_sorted_by_key(|record| record.at));
    let last = records[508..]
        .iter()
        .map(|it| (it.step, it.number, it.bytes));
    assert_eq!(
        last.collect::<Vec<_>>(),
        [
            (Step::SendStarted, 999, 100_000),
            (Step::PieceStarted, 999, 100_000),
            (Step::PieceDone, 999, 100_000),
            (Step::SendDone, 999, 100_000),
        ]
    );
}

/// Starts three writes a microsecond apart, with a `poll` before the third, and then polls every
/// microsecond. Returns the microseconds by which the journal dates their starts and their ends.
fn dates_of_three_writes(offloaded: bool, poll: fn(&mut Sender, RequestId)) -> [Vec<u128>; 2] {
    const LEN: usize = 100_000;
    let rig = rig(offloaded);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 4 * LEN));
    for nth in 0..4 {
        rig.receive(&mut receiver, &[(into.slice(nth * LEN, LEN), 0)]);
    }
    rig.settle();
    // The first send is timed for the metrics, which reads the clock.
    let mut newest = rig.send(&mut sender, from.slice(0, 8), 0);
    assert_eq!(rig.sent(&mut sender, newest), Ok(8));
    for microsecond in 0..10 {
        if microsecond >= 2 {
            poll(&mut sender, newest);
        }
        if microsecond <= 2 {
            newest = sender.send(from.slice(0, LEN), 0).unwrap().unwrap();
        }
        rig.network.advance(Duration::from_micros(1));
    }
    rig.idle(TICK);
    let records = north.engine.journal().records;
    let those = |step| records.iter().filter(move |record| record.step == step);
    let first = those(Step::PieceStarted).next().unwrap().at;
    [Step::PieceStarted, Step::PieceDone]
        .map(|step| (those(step).map(|record| record.at.since(first).as_micros())).collect())
}

#[test]
fn large_writes_share_a_reading_of_the_clock_only_until_the_next_poll() {
    let by_test = |sender: &mut Sender, request| _ = sender.test(request);
    let by_progress = |sender: &mut Sender, _| sender.engine().progress();
    let round_trip = 2 * Conditions::calm().delay.as_micros();
    for poll in [by_test, by_progress] {
        for (offloaded, starts) in [(true, [0, 0, 2]), (false, [0, 1, 2])] {
            let ends = [0, 1, 2].map(|start| start + round_trip);
            assert_eq!(dates_of_three_writes(offloaded, poll), [starts, ends]);
        }
    }
}

#[test]
fn a_tracer_is_told_of_every_step_even_of_a_small_message() {
    thread_local!(static TOLD: RefCell<Vec<(Step, HostName)>> = RefCell::default());
    let (rig, mut options) = (rig(true), Options::default());
    options.tracer =
        Some(|record: &Record, host| TOLD.with_borrow_mut(|told| told.push((record.step, host))));
    let [north, south] = ["north", "south"].map(|name| rig.host(name, 4, options));
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 8));
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    let about = |peer| -> Vec<_> {
        let told = TOLD.with_borrow(Vec::clone).into_iter();
        told.filter(|(_, host)| *host == HostName::new(peer))
            .map(|(step, _)| step)
            .collect()
    };
    use Step::*;
    assert_eq!(about("north"), [ReceiveStarted, PieceLanded, ReceiveDone]);
    assert_eq!(
        about("south"),
        [
            AdvertArrived,
            SendStarted,
            PieceStarted,
            AdvertUsed,
            PieceDone,
            SendDone
        ]
    );
}

#[test]
fn a_receive_that_may_be_idle_is_a_stall_only_once_its_message_has_begun() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let [from, into] = [&north, &south].map(|it| Arena::new(&it.engine, MIB));
    receiver.allow_idle_receives();
    rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.idle(2 * MINUTE);
    assert_eq!(stalls(&south), []);
    assert_eq!(metrics(&rig, &south).stalled, 0);
    rig.network.script(nth_writes(1..2, Fate::Hold));
    rig.send(&mut sender, from.all(), 0);
    let reason = only_stall(&rig, &south, || ()).wait.reason;
    assert!(matches!(reason, StallReason::Incomplete { .. }), "{reason}");
}
