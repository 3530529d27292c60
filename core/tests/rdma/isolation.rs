//! Aborts on rails that fence: each is quick, costs the same however many come, and fails no other connection.

use std::time::Duration;

use multirail_core::rdma::{Error, Options};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::failover::{SILENCE, hosts, news, rig, within};
use crate::rig::{Arena, ROUTING, Rig, Slice, nth_writes};

const MIB: usize = 1 << 20;
const MILLISECOND: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
enum Ending {
    Deregistration,
    Drop,
    Error,
}

/// The victim's writes hang at a silent peer, and a bystander's are in flight to another.
fn end_a_sender(offloaded: bool, rails: usize, failover: bool, ending: Ending) {
    println!("offloaded: {offloaded}, {rails} rails, failover: {failover}, {ending:?}");
    let (rig, mut options) = (rig(offloaded), Options::default());
    options.failover = failover;
    let [north, south, east] = ["north", "south", "east"].map(|it| rig.host(it, rails, options));
    let (mut victim, mut silent) = rig.connect(&north.engine, &south.engine);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &east.engine);
    let [mut doomed, from] = [(); 2].map(|()| Arena::patterned(&north.engine, MIB));
    let [unfilled, into] = [&south, &east].map(|host| Arena::new(&host.engine, MIB));
    // This second registration keeps the region open when `doomed` is deregistered.
    let _keeper = doomed.register(&north.engine, 0..MIB).unwrap();
    rig.receive(&mut silent, &[(unfilled.all(), 0)]);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    let paused = rig.pause(1);
    (0..rails).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
    let hung = rig.send(&mut victim, doomed.all(), 0);
    rig.watch(|posting| match posting.len {
        9000.. => Fate::Hold,
        _ => Fate::Deliver,
    });
    let send = rig.send(&mut sender, from.all(), 0);
    rig.watch(|_| Fate::Deliver);

    match ending {
        Ending::Deregistration => {
            within(&rig, 260 * MILLISECOND, || doomed.deregister());
            assert_eq!(victim.test(hung), Err(Error::Aborted));
        }
        Ending::Drop => within(&rig, 260 * MILLISECOND, || drop(victim)),
        Ending::Error => {
            let error = rig.sent(&mut victim, hung);
            assert!(matches!(error, Err(Error::Lost { .. })), "{error:?}");
        }
    }
    rig.network.guard(doomed.address(0)..doomed.address(MIB));
    (0..rails).for_each(|rail| rig.mend([&north, &south], rail));
    drop(paused);
    rig.network.release();
    assert_eq!(rig.sent(&mut sender, send), Ok(MIB));
    assert_eq!(rig.received(&mut receiver, receive), Ok(vec![MIB as u32]));
    assert!(into.read(0..MIB) == from.read(0..MIB));
    rig.idle(1000 * MILLISECOND);
    let metrics = east.engine.metrics();
    assert!(metrics.rails.iter().all(|rail| rail.counts.failovers == 0));
    assert_eq!(news(&east), [""; 0]);
}

#[test]
fn once_a_sender_has_ended_nothing_reads_its_memory_and_other_peers_carry_on() {
    for ending in [Ending::Deregistration, Ending::Drop, Ending::Error] {
        for (rails, failover) in [(4, true), (4, false), (1, true)] {
            for offloaded in [false, true] {
                end_a_sender(offloaded, rails, failover, ending);
            }
        }
    }
}

#[test]
fn many_connections_to_a_silent_peer_are_aborted_in_one_grace() {
    let mut conditions = Conditions::calm();
    // The transmit queue is so short that most writes are posted only after the first are
    // cancelled.
    (conditions.offloaded, conditions.limits.transmits) = (true, 48);
    let rig = Rig::new(0, conditions);
    let [north, south] = hosts(&rig);
    let into = Arena::new(&south.engine, MIB);
    let mut pairs: Vec<_> = (0..128)
        .map(|_| rig.connect(&north.engine, &south.engine))
        .collect();
    for (_, receiver) in &mut pairs {
        rig.receive(receiver, &[(into.all(), 0)]);
    }
    rig.settle();
    (0..4).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
    let (senders, _receivers): (Vec<_>, Vec<_>) = pairs.into_iter().unzip();
    let ends: Vec<_> = (senders.into_iter())
        .map(|mut sender| {
            let from = Arena::new(&north.engine, MIB);
            rig.send(&mut sender, from.all(), 0);
            (from, sender)
        })
        .collect();
    within(&rig, 400 * MILLISECOND, || {
        drop(ends);
        assert!(!north.engine.is_closed());
        north.engine.close();
    });
}

/// How many times senders are told of a fence while `count` receives are aborted, `gap` apart.
fn routings_in_a_run_of_aborts(count: usize, gap: Duration) -> usize {
    let (rig, mut options) = (rig(true), Options::default());
    options.closes_together = true;
    let (from, to) = (rig.engine(4), rig.engine_with(4, options));
    let mut ends: Vec<_> = (0..count)
        .map(|_| (Arena::new(&to, 8), rig.connect(&from, &to)))
        .collect();
    for (arena, (_, receiver)) in &mut ends {
        rig.receive(receiver, &[(arena.all(), 0)]);
    }
    rig.idle(100 * MILLISECOND);
    let watch = rig.watch(|_| Fate::Deliver);
    for end in ends {
        drop(end);
        (0..4).for_each(|_| rig.stride(gap / 4));
    }
    let sends = watch.of(Kind::Send);
    sends.iter().filter(|it| it.message[0] == ROUTING).count()
}

#[test]
fn a_run_of_aborts_tells_the_senders_of_its_fence_only_if_it_lasts_many_seconds() {
    for (gap_ms, routings_max) in [(1, 0), (12, 0), (30, 400)] {
        let routings = routings_in_a_run_of_aborts(400, gap_ms * MILLISECOND);
        assert!(routings <= routings_max, "{gap_ms} ms apart: {routings}");
    }
}

/// Each aborted connection is new, and so needs a fence of its own.
#[test]
fn a_run_of_aborts_that_never_ends_does_not_starve_a_bystander() {
    for (closes_together, gap_ms, aborts_max) in [(false, 300, 2), (false, 8, 30), (true, 300, 40)]
    {
        let (rig, mut options) = (rig(false), Options::default());
        options.closes_together = closes_together;
        let (from, to) = (rig.engine(4), rig.engine_with(4, options));
        let (mut sender, mut receiver) = rig.connect(&from, &to);
        let [source, into, doomed] = [&from, &to, &to].map(|engine| Arena::new(engine, MIB));
        let abort_another = || {
            let (_sender, mut victim) = rig.connect(&from, &to);
            rig.receive(&mut victim, &[(doomed.all(), 0)]);
        };
        let pause = || (0..40).for_each(|_| rig.stride(gap_ms * MILLISECOND / 40));
        for _ in 0..4 {
            let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
            abort_another();
            let send = rig.send(&mut sender, source.all(), 0);
            let is_done = (0..aborts_max).any(|_| {
                pause();
                abort_another();
                receiver.test(receive).unwrap().is_some()
            });
            assert!(is_done, "{closes_together}, {gap_ms} ms apart");
            rig.sent(&mut sender, send).unwrap();
        }
    }
}

#[test]
fn a_read_whose_second_piece_is_rejected_has_a_request_until_its_first_is_stopped() {
    let rig = rig(true);
    let (mut sender, mut receiver) = rig.pair();
    let [into, shared] = [sender.engine(), receiver.engine()].map(|it| Arena::new(it, MIB));
    let remote = receiver.export(shared.all()).unwrap();
    rig.network.script(|it| match (it.kind, it.nic) {
        (Kind::Read, 0) => Fate::Hold,
        (Kind::Read, _) => Fate::Reject,
        _ => Fate::Deliver,
    });
    assert!(sender.read(into.all(), &remote, 0).unwrap().is_some());
    drop(sender);
    assert_eq!(rig.network.release(), 0);
}

#[test]
fn every_peer_hears_of_a_communicators_abort_whether_or_not_its_engine_then_closes() {
    for closes in [false, true] {
        let (rig, mut options) = (rig(true), Options::default());
        options.closes_together = true;
        let (from, to) = (rig.engine(4), rig.engine_with(4, options));
        let (mut senders, mut receivers): (Vec<_>, Vec<_>) =
            (0..100).map(|_| rig.connect(&from, &to)).unzip();
        for receiver in &mut receivers {
            rig.receive(receiver, &[(Slice::EMPTY, 1)]);
        }
        drop(receivers);
        if closes {
            to.close();
        }
        let mut count_aborted = || {
            let errors = senders.iter_mut().map(|it| it.send(Slice::EMPTY, 0).err());
            errors
                .filter(|&error| error == Some(Error::PeerAborted))
                .count()
        };
        rig.settle();
        assert_eq!(count_aborted(), if closes { 100 } else { 66 });
        rig.idle(300 * MILLISECOND);
        assert_eq!(count_aborted(), 100);
    }
}

#[test]
fn an_abort_does_not_wait_for_the_advertisement_of_a_receive_that_is_done() {
    for offloaded in [false, true] {
        let (rig, mut options) = (rig(offloaded), Options::default());
        options.closes_together = true;
        let [north, south] = ["north", "south"].map(|name| rig.host(name, 4, options));
        let [(mut sender, mut idle), (_other, mut busy)] =
            [(); 2].map(|()| rig.connect(&north.engine, &south.engine));
        rig.send(&mut sender, Slice::EMPTY, 0);
        rig.settle();
        (0..4).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
        let receive = rig.receive(&mut idle, &[(Slice::EMPTY, 0)]);
        rig.received(&mut idle, receive).unwrap();
        rig.receive(&mut busy, &[(Slice::EMPTY, 0)]);
        within(&rig, 200 * MILLISECOND, || {
            drop((idle, busy));
            south.engine.close();
        });
    }
}

#[test]
fn nothing_lands_for_a_failed_receiver_that_was_aborted_though_it_is_kept() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), MIB);
    let into = Arena::new(receiver.engine(), MIB);
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    receiver.abort_if_failed();
    rig.network.script(nth_writes(0..1, Fate::Hold));
    rig.send(&mut sender, from.all(), 0);
    rig.settle();
    sender.detach_on_drop();
    drop(sender);
    let error = rig.received(&mut receiver, receive).unwrap_err();
    receiver.abort_if_failed();
    let before = into.read(0..MIB);
    assert_eq!(rig.network.release(), 1);
    rig.settle();
    assert!(into.read(0..MIB) == before);
    assert_eq!(receiver.receive(&[(into.all(), 0)]), Err(error));
    assert!(!receiver.engine().is_closed());
}
