//! Cancelling one transfer.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, Options, Transfer};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind, Outage};

use crate::party::{MIB, Party};
use crate::rig::{Rig, nth_writes};

#[test]
fn with_a_live_peer_nothing_lands_after_a_cancel_has_ended_and_its_stream_goes_on() {
    let rig = Rig::hostile(3);
    let (mut from, mut to, link) = Party::pair(&rig, 30 * MIB);
    let started = from.put((&link, 0), &to, MIB..20 * MIB, Some(0));
    let queued = from.put((&link, 0), &to, 20 * MIB..30 * MIB, Some(0));
    let later = from.put((&link, 0), &to, 0..MIB, Some(1));
    for id in [queued, started, started] {
        from.queue.cancel(id);
    }
    assert_eq!(from.queue.test(queued), Err(Error::Cancelled));
    assert_eq!(from.finish(&rig, started), Err(Error::Cancelled));
    for party in [&from, &to] {
        rig.network.guard(party.data.addresses(MIB..30 * MIB));
    }
    assert_eq!(from.finish(&rig, later), Ok(()));
    to.await_counter(&rig, 1, 1);
    assert_eq!(to.counter(0), 0);
}

#[test]
fn with_a_peer_that_hangs_the_pages_come_back_in_bounded_time_and_other_peers_carry_on() {
    for is_get in [false, true] {
        let rig = Rig::calm();
        let (mut from, mut hung, link) = Party::pair(&rig, 2 * MIB);
        let mut other = Party::new(&rig.engine(4), 3, 2 * MIB);
        let to_other = from.open_link(&rig, &other);
        let paused = rig.pause(1);
        rig.network.script(|it| {
            if it.len > 8192 {
                Fate::Hold
            } else {
                Fate::Deliver
            }
        });
        let segments = [from.data.segment(&hung.data, 0..MIB)];
        let transfer = if is_get {
            Transfer::get(&segments)
        } else {
            Transfer::put(&segments)
        };
        let id = from
            .queue
            .submit(&link, 0, transfer.with_signal(hung.signal(0, 1)))
            .unwrap();
        let bystander = from.put((&to_other, 0), &other, MIB..2 * MIB, Some(0));
        rig.network.script(|_| Fate::Deliver);

        let start = rig.network.now();
        from.queue.cancel(id);
        assert_eq!(from.finish(&rig, id), Err(Error::Cancelled));
        assert!(rig.network.now().since(start) < Duration::from_millis(400));
        rig.network.guard(from.data.addresses(0..MIB));
        rig.network.release();
        assert_eq!(from.finish(&rig, bystander), Ok(()));
        other.await_counter(&rig, 0, 1);

        drop(paused);
        from.put((&link, 0), &hung, MIB..2 * MIB, Some(1));
        hung.await_counter(&rig, 1, 1);
        assert_eq!(hung.counter(0), 0);
    }
}

#[test]
fn a_transfer_that_has_ended_is_not_cancelled_and_nor_is_the_next_with_its_id() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let put = from.put((&link, 0), &to, 0..8, None);
    rig.settle();
    from.queue.cancel(put);
    assert_eq!(from.queue.test(put), Ok(true));
    from.queue.cancel(put);
    assert_eq!(from.put((&link, 0), &to, 0..8, None), put);
    assert_eq!(from.finish(&rig, put), Ok(()));
}

#[test]
fn on_rails_that_cannot_fence_a_stripe_that_hangs_costs_the_engine() {
    let rig = plain_rig();
    let (mut from, to, link) = Party::pair(&rig, 8);
    rig.network.script(nth_writes(0..1, Fate::Hold));
    let (put, start) = (from.put((&link, 0), &to, 0..8, None), rig.network.now());
    from.queue.cancel(put);
    assert!(from.finish(&rig, put).is_err() && from.engine().is_closed());
    assert!((1900..2400).contains(&rig.network.now().since(start).as_millis()));
}

#[test]
fn a_write_that_was_given_up_on_a_dead_rail_does_not_read_the_pages_of_a_cancelled_transfer() {
    for seed in 0..8 {
        let mut conditions = Conditions::calm();
        conditions.offloaded = true;
        let rig = Rig::new(seed, conditions);
        let hosts = ["a", "b"].map(|name| rig.host(name, 4, Options::default()));
        let [mut from, to] = [0, 1].map(|it| Party::new(&hosts[it].engine, it as u32, MIB));
        let link = from.open_link(&rig, &to);
        let (_paused, loss, fails_after) = (rig.pause(1), Loss::Requests, None);
        rig.cut(hosts.each_ref(), 2, Outage { loss, fails_after });
        let put = from.put((&link, 0), &to, 0..MIB, Some(0));
        rig.idle(Duration::from_secs(3));
        from.queue.cancel(put);
        assert_eq!(from.finish(&rig, put), Err(Error::Cancelled));
        rig.network.guard(from.data.addresses(0..MIB));
        rig.mend(hosts.each_ref(), 2);
        rig.idle(Duration::from_millis(100));
    }
}

fn plain_rig() -> Rig {
    let mut conditions = Conditions::calm();
    conditions.fences = false;
    Rig::new(0, conditions)
}

#[test]
fn a_cancel_has_its_whole_grace_though_its_link_has_long_been_busy() {
    let rig = plain_rig();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let slow = Fate::Delay(Duration::from_millis(1500));
    rig.network.script(move |it| {
        if it.kind == Kind::Write {
            slow
        } else {
            Fate::Deliver
        }
    });
    for _ in 0..4 {
        let put = from.put((&link, 0), &to, 0..8, None);
        from.queue.cancel(put);
        rig.idle(Duration::from_secs(1));
    }
    assert!(!from.engine().is_closed());
}

#[test]
fn a_link_whose_cancelled_transfers_can_reach_nothing_closes_in_good_order() {
    let rig = plain_rig();
    let (mut from, mut to, link) = Party::pair(&rig, 8);
    let signal = from.put((&link, 0), &to, 0..0, Some(0));
    from.queue.cancel(signal);
    drop(link);
    rig.settle();
    to.data.withdraw();
    assert!(!to.engine().is_closed());
}

#[test]
fn on_rails_that_cannot_fence_a_failed_get_lands_nothing_after_its_error() {
    let rig = plain_rig();
    let (mut from, to, link) = Party::pair(&rig, 8);
    rig.network.script(|it| {
        if it.kind == Kind::Read {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let segments = [from.data.segment(&to.data, 0..8)];
    let get = from
        .queue
        .submit(&link, 0, Transfer::get(&segments))
        .unwrap();
    drop(to.agent);
    assert!(from.finish(&rig, get).is_err());
    rig.network.guard(from.data.addresses(0..8));
    rig.network.release();
    rig.settle();
}
