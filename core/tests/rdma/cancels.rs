//! Cancelling one transfer.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{Error, Transfer};
use multirail_core::sim::{Conditions, Fate};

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
    let mut conditions = Conditions::calm();
    conditions.fences = false;
    let rig = Rig::new(0, conditions);
    let (mut from, to, link) = Party::pair(&rig, 8);
    rig.network.script(nth_writes(0..1, Fate::Hold));
    let (put, start) = (from.put((&link, 0), &to, 0..8, None), rig.network.now());
    from.queue.cancel(put);
    assert!(from.finish(&rig, put).is_err() && from.engine().is_closed());
    assert!((1900..2400).contains(&rig.network.now().since(start).as_millis()));
}
