//! How links open, fail and close, and what they count.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{
    Error, Event, MAX_NOTIFICATION_BYTES, Options, Tally, Transfer, TransferId,
};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::party::{MIB, Party};
use crate::rig::{CLOSE, NOTICE, Rig, nth_writes};

#[test]
fn a_link_sends_nothing_until_its_first_transfer_and_the_target_makes_no_call() {
    let rig = Rig::calm();
    let [mut from, to] = [1, 2].map(|name| Party::new(&rig.engine(4), name, MIB));
    let watch = rig.watch(|_| Fate::Deliver);
    let link = from.agent.link(&to.agent.handle()).unwrap();
    rig.idle(Duration::from_secs(70));
    assert!(watch.of(Kind::Send).is_empty() && from.engine().next_event().is_none());

    let put = from.put((&link, 0), &to, 0..MIB, Some(0));
    assert_eq!(from.finish(&rig, put), Ok(()));
    rig.settle();
    assert!(to.counter(0) == 1 && to.has_same(&from, 0..MIB));
}

#[test]
fn an_agent_can_link_to_itself_and_test_alone_moves_that() {
    let rig = Rig::calm();
    let [mut party, other] = [(); 2].map(|()| Party::new(&rig.engine(4), 1, 8));
    let link = party.agent.link(&party.agent.handle()).unwrap();
    let signal = Transfer::put(&[]).with_signal(party.signal(0, u64::MAX));
    party.run(&rig, &link, signal).unwrap();
    let _paused = rig.pause(0);
    party.run(&rig, &link, signal).unwrap();
    assert_eq!((party.counter(0), other.counter(0)), (u64::MAX - 1, 0));
}

#[test]
fn a_dead_peer_fails_its_transfers_and_a_new_link_reaches_its_replacement() {
    let rig = Rig::calm();
    let mut from = Party::new(&rig.engine(4), 1, MIB);
    let host = rig.host("doomed", 4, Options::default());
    let (dead, mut alive) = (
        Party::new(&host.engine, 2, MIB),
        Party::new(&rig.engine(4), 3, MIB),
    );
    let (lost, other) = (from.open_link(&rig, &dead), from.open_link(&rig, &alive));
    host.nics.iter().for_each(|&nic| rig.network.kill(nic));
    let _paused = rig.pause(1);

    let puts = [0, 1].map(|stream| from.put((&lost, stream), &dead, 0..MIB, Some(0)));
    from.put((&other, 0), &alive, 0..MIB, Some(0));
    alive.await_counter(&rig, 0, 1);
    for put in puts {
        let error = from.finish(&rig, put).unwrap_err();
        assert!(
            error.to_string().contains("the peer on doomed was lost"),
            "{error}"
        );
        assert_eq!(lost.check(), Err(error));
        assert_eq!(from.queue.submit(&lost, 0, Transfer::put(&[])), Err(error));
    }
    drop(lost);
    from.open_link(&rig, &Party::new(&rig.engine(4), 2, 8));
}

#[test]
fn dropping_a_link_aborts_its_transfers_and_leaves_their_memory_alone() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 2 * MIB);
    let other = from.open_link(&rig, &to);
    rig.network.script(nth_writes(0..8, Fate::Hold));
    let aborted = from.put((&link, 0), &to, 0..MIB, Some(0));
    let bystander = from.put((&other, 0), &to, MIB..2 * MIB, Some(1));
    drop(link);
    rig.network.guard(from.data.addresses(0..MIB));
    rig.network.release();
    assert_eq!(from.finish(&rig, aborted), Err(Error::Aborted));
    assert_eq!(from.finish(&rig, bystander), Ok(()));
    to.await_counter(&rig, 1, 1);
    assert_eq!(to.counter(0), 0);
}

#[test]
fn one_thread_closes_both_ends_in_turn_and_waits_for_neither() {
    let rig = Rig::calm();
    let (from, mut to, link) = Party::pair(&rig, 8);
    let back = to.open_link(&rig, &from);
    let start = rig.network.now();
    drop((link, from.agent, back, to.agent));
    assert_eq!(rig.network.now(), start);
}

#[test]
fn links_that_have_closed_leave_no_connection_at_the_target() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let aborted = from.open_link(&rig, &to);
    from.put((&aborted, 0), &to, 0..8, Some(0));
    drop((link, aborted));
    rig.idle(Duration::from_secs(2));
    assert_eq!(
        [&from, &to].map(|it| it.engine().metrics().connections),
        [0, 0]
    );
}

#[test]
fn a_late_write_of_an_aborted_link_does_not_land_after_its_successors_signal() {
    for is_close_late in [false, true] {
        let rig = Rig::calm();
        let (mut from, mut to, link) = Party::pair(&rig, 8);
        let mut lose = nth_writes(0..1, Fate::Lose(Loss::Late));
        rig.network.script(move |it| match it.message.first() {
            Some(&CLOSE) if is_close_late => Fate::Hold,
            _ => lose(it),
        });
        from.put((&link, 0), &to, 0..8, None);
        drop(link);
        // All this takes less than the late write's millisecond.
        let next = from.agent.link(&to.agent.handle()).unwrap();
        from.put((&next, 0), &to, 0..8, Some(0));
        while to.counter(0) == 0 {
            rig.stride(Duration::from_micros(5));
        }
        rig.network.guard(to.data.addresses(0..8));
        rig.settle();
        to.await_counter(&rig, 0, 1);
    }
}

#[test]
fn a_transfer_that_is_done_is_applied_though_its_link_or_engine_is_then_aborted() {
    for (rail, closes_engine) in (0..4).flat_map(|rail| [(rail, false), (rail, true)]) {
        let rig = Rig::calm();
        let (mut from, mut to, _) = Party::pair(&rig, MIB);
        // Links take turns at their home rail.
        let link = (0..=rail)
            .map(|_| from.open_link(&rig, &to))
            .last()
            .unwrap();
        let paused = rig.pause(1);
        let done = from.put((&link, 0), &to, 0..MIB, Some(0));
        from.finish(&rig, done).unwrap();
        from.put((&link, 1), &to, 0..8, None);
        rig.network.script(|it| {
            if it.len == 9 {
                Fate::Hold
            } else {
                Fate::Deliver
            }
        });
        from.put((&link, 1), &to, 0..9, None);
        if closes_engine {
            from.engine().close()
        } else {
            drop(link)
        }
        rig.settle();
        drop(paused);
        to.await_counter(&rig, 0, 1);
    }
}

#[test]
fn a_target_finds_out_in_the_end_that_its_idle_initiator_has_died() {
    let rig = Rig::calm();
    let host = rig.host("doomed", 4, Options::default());
    let (mut from, mut to) = (
        Party::new(&host.engine, 1, 8),
        Party::new(&rig.engine(4), 2, 8),
    );
    let _link = from.open_link(&rig, &to);
    host.nics.iter().for_each(|&nic| rig.network.kill(nic));
    let _paused = rig.pause(0);
    rig.idle(Duration::from_secs(1));
    assert_eq!(to.engine().metrics().connections, 1);
    rig.until(|| {
        to.queue.progress();
        (to.engine().metrics().connections == 0).then_some(())
    });
}

#[test]
fn the_credit_of_aborted_links_comes_back() {
    let mut conditions = Conditions::calm();
    conditions.limits.immediates = 100;
    let rig = Rig::new(0, conditions);
    let [mut from, to] = [1, 2].map(|name| Party::new(&rig.engine(4), name, 8));
    for _ in 0..20 {
        let link = from.open_link(&rig, &to);
        let watch = rig.watch(nth_writes(0..1, Fate::Delay(Duration::from_millis(1))));
        from.put((&link, 0), &to, 0..8, Some(0));
        let sent = watch.of(Kind::Send);
        assert!(
            sent.iter().any(|it| it.message[0] == NOTICE),
            "the signal waits for its put"
        );
        drop(link);
        rig.idle(Duration::from_millis(200));
    }
}

#[test]
fn a_queue_that_is_dropped_leaves_its_transfers_running_and_its_successor_alone() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, MIB);
    rig.network.script(nth_writes(4..8, Fate::Hold));
    from.put((&link, 0), &to, 0..MIB, Some(0));
    for _ in 0..2 {
        from.queue = from.engine().open_queue().unwrap();
    }
    let held = from.put((&link, 1), &to, 0..MIB, None);
    to.await_counter(&rig, 0, 1);
    rig.settle();
    assert_eq!(from.queue.test(held), Ok(false));
}

#[test]
fn bad_calls_are_refused_and_leave_the_link_working() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    let (len, limit) = (MAX_NOTIFICATION_BYTES + 1, MAX_NOTIFICATION_BYTES);
    let outcome = from.run(
        &rig,
        &link,
        Transfer::put(&[]).with_notification(&vec![0; len]),
    );
    assert_eq!(outcome, Err(Error::MessageTooLong { len, limit }));
    assert_eq!(
        to.run(&rig, &link, Transfer::put(&[])),
        Err(Error::ForeignLink)
    );
    let put = from.put((&link, u16::MAX), &to, 0..8, None);
    assert_eq!(from.finish(&rig, put), Ok(()));
    for id in [put, TransferId(u32::MAX)] {
        assert_eq!(from.queue.test(id), Err(Error::UnknownRequest));
    }
    let tagged = rig.tagged_engine();
    assert_eq!(
        tagged.open_agent(0).err(),
        Some(Error::NeedsRdma("an agent"))
    );
    let mismatch = from.agent.link(&tagged.listen().unwrap().handle());
    assert!(matches!(mismatch, Err(Error::Mismatch { .. })));
}

#[test]
fn agents_and_listeners_refuse_each_others_connects() {
    let rig = Rig::calm();
    let (mut from, to, _) = Party::pair(&rig, 8);
    let (listener, gone) = (
        to.engine().listen().unwrap(),
        to.engine().open_agent(0).unwrap().handle(),
    );
    for handle in [listener.handle(), gone] {
        let link = from.agent.link(&handle).unwrap();
        let outcome = from.run(&rig, &link, Transfer::put(&[]).with_notification(b"?"));
        assert_eq!(outcome, Err(Error::Refused));
    }
    let mut connecting = from.engine().connect(&to.agent.handle()).unwrap();
    assert_eq!(rig.wait(|| connecting.poll()).err(), Some(Error::Refused));
}

#[test]
fn both_ends_count_puts_gets_and_signals() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, MIB);
    let put = from.put((&link, 0), &to, 0..MIB, Some(0));
    from.finish(&rig, put).unwrap();
    from.run(
        &rig,
        &link,
        Transfer::get(&[from.data.segment(&to.data, 0..1000)]),
    )
    .unwrap();
    drop(link);
    rig.idle(Duration::from_millis(200));
    let [ours, theirs] = [&from, &to].map(|it| it.engine().metrics());
    assert_eq!(
        (
            ours.counts.one_sided,
            ours.counts.sends,
            theirs.counts.signals
        ),
        (3, 3, 2)
    );
    let sum = |tallies: Vec<Tally>| tallies.iter().map(|it| it.bytes as usize).sum::<usize>();
    assert_eq!(
        sum(ours.rails.iter().map(|it| it.counts.sent).collect()),
        MIB
    );
    assert_eq!(
        sum(ours.rails.iter().map(|it| it.counts.received).collect()),
        1000
    );
    for (ours, theirs) in ours.rails.iter().zip(&theirs.rails) {
        assert_eq!(
            (ours.counts.sent, ours.counts.received),
            (theirs.counts.received, theirs.counts.sent)
        );
    }
}

#[test]
fn a_stall_is_reported_at_both_ends_with_its_cause() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    rig.network.script(|it| {
        if it.len == 8 {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    from.put((&link, 0), &to, 0..8, Some(0));
    rig.idle(Duration::from_secs(65));
    for (party, words) in [
        (
            &from,
            [
                "one-sided transfer 1 with",
                "on rail 0 was never acknowledged",
            ],
        ),
        (
            &to,
            ["signal 2 from", "a write that it follows has not arrived"],
        ),
    ] {
        let Some(Event::Stall(stall)) = party.engine().next_event() else {
            panic!("no stall was reported");
        };
        assert!(
            words.iter().all(|it| stall.to_string().contains(it)),
            "{stall}"
        );
    }
}
