//! Running out of things, and giving them back.

use std::time::Duration;

use multirail_core::rdma::{Device, Error, MAX_GROUP, MAX_RECEIVES, Options};
use multirail_core::sim::{Conditions, Usage};

use crate::rig::{Arena, Rig, Slice};

/// Fails the first request for a resource that `attempt` makes, then the second, and so on until
/// it succeeds. No failure may leak. Returns their number, and the success.
fn fail_each_in_turn<T>(rig: &Rig, mut attempt: impl FnMut() -> Result<T, Error>) -> (usize, T) {
    for failures in 0.. {
        rig.settle();
        let before = rig.network.usage();
        rig.network.fail_after(Some(failures));
        let result = attempt();
        let never_happened = rig.network.fail_after(None);
        match result {
            Ok(value) => {
                assert!(never_happened, "failure {failures} went unreported");
                return (failures, value);
            }
            Err(error) => assert!(
                matches!(error, Error::Rail { .. } | Error::OutOfMemory),
                "{error}"
            ),
        }
        rig.settle();
        assert_eq!(rig.network.usage(), before, "failure {failures} leaked");
    }
    unreachable!()
}

#[test]
fn opening_an_engine_undoes_itself_at_any_failure() {
    let rig = Rig::calm();
    let device = Device::new(rig.network.clone(), rig.network.nics(4), Options::default()).unwrap();
    let (failures, engine) = fail_each_in_turn(&rig, || device.open_engine());
    assert!(failures > 12);
    drop(engine);
    assert_eq!(rig.network.usage(), Usage::default());
}

#[test]
fn a_registration_that_fails_on_one_rail_is_rolled_back_on_the_others() {
    let rig = Rig::calm();
    let engine = rig.engine(4);
    let mut arena = Arena::new(&engine, 100);
    arena.deregister();
    assert_eq!(
        fail_each_in_turn(&rig, || arena.register(&engine, 0..100)).0,
        4
    );
}

#[test]
fn each_step_of_a_handshake_can_fail_and_be_retried() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(4), rig.engine(4));
    let mut listener = to.listen().unwrap();
    let (failures, mut connecting) = fail_each_in_turn(&rig, || from.connect(&listener.handle()));
    assert_eq!(failures, 4);
    let (failures, mut receiver) = fail_each_in_turn(&rig, || {
        loop {
            // No time passes, so that the sender makes no request that could take the failure.
            if let Some(receiver) = listener.accept()? {
                break Ok(receiver);
            }
        }
    });
    assert_eq!(failures, 4);
    rig.transfer(
        &mut rig.wait(|| connecting.poll()).unwrap(),
        &mut receiver,
        8,
    );
    // Otherwise the next connection would share this one's addresses, and have fewer steps to fail.
    drop(receiver);

    let (failures, _ends) = fail_each_in_turn(&rig, || {
        let mut connecting = from.connect(&listener.handle())?;
        let mut receiver = None;
        let sender = rig.wait(|| {
            if receiver.is_none() {
                // A failed accept is retried, so that a later attempt fails at the sender.
                receiver = listener
                    .accept()
                    .inspect_err(|_| drop(rig.wait(|| listener.accept())))?;
            }
            connecting.poll()
        })?;
        Ok((sender, receiver))
    });
    assert_eq!(failures, 4 + 4 + 8);
}

#[test]
fn a_sender_that_cannot_resolve_its_receiver_tells_it_so() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(4), rig.engine(4));
    let arena = Arena::new(&to, 8);
    let mut listener = to.listen().unwrap();
    let mut connecting = from.connect(&listener.handle()).unwrap();
    rig.settle();
    let mut receiver = (0..100).find_map(|_| listener.accept().unwrap()).unwrap();
    let request = rig.receive(&mut receiver, &[(arena.all(), 0)]);
    rig.network.fail_after(Some(0));
    assert!(matches!(
        rig.wait(|| connecting.poll()),
        Err(Error::Rail { .. })
    ));
    assert_eq!(
        rig.received(&mut receiver, request),
        Err(Error::PeerAborted)
    );
}

#[test]
fn connections_made_and_closed_leave_nothing_behind() {
    let rig = Rig::hostile(5);
    let (from, to) = (rig.engine(4), rig.engine(4));
    let before = rig.network.usage();
    for _ in 0..300 {
        let (mut sender, mut receiver) = rig.connect(&from, &to);
        rig.transfer(&mut sender, &mut receiver, 8);
    }
    rig.settle();
    assert_eq!(rig.network.usage(), before);
}

#[test]
fn connections_with_one_peer_share_its_addresses_until_the_last_has_closed() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(4), rig.engine(4));
    let peers = || {
        rig.settle();
        rig.network.usage().peers
    };
    let none = peers();
    // One connection for each home rail.
    let first: Vec<_> = (0..4).map(|_| rig.connect(&from, &to)).collect();
    let with_first = peers();
    assert_eq!(with_first - none, 4 * (8 + 4));
    let mut more: Vec<_> = (0..40).map(|_| rig.connect(&from, &to)).collect();
    assert_eq!(peers(), with_first);
    drop(first);
    assert_eq!(peers(), with_first);
    for (sender, receiver) in &mut more {
        rig.transfer(sender, receiver, 1 << 20);
    }
    drop(more);
    assert_eq!(peers(), none);
}

#[test]
fn a_range_inside_a_registered_one_is_not_registered_again() {
    for (cached, regions) in [(true, 0), (false, 4)] {
        let rig = Rig::calm();
        let mut options = Options::default();
        options.cache_registrations = cached;
        let engine = rig.engine_with(4, options);
        let arena = Arena::new(&engine, 100_000);
        let before = rig.network.usage().regions;
        let _inner = arena.register(&engine, 5000..6000).unwrap();
        assert_eq!(rig.network.usage().regions - before, regions);
    }
}

#[test]
fn a_cleared_registration_covers_nothing_until_it_is_reused() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), 100);
    let before = rig.network.usage().regions;
    let mut into = Arena::new(receiver.engine(), 100_000);
    let covers =
        |arena: &Arena, offset| arena.registration().slice(arena.address(offset), 1).is_ok();

    into.clear();
    assert_eq!(rig.network.usage().regions, before);
    assert!(!covers(&into, 0));

    into.reuse(0..100).unwrap();
    into.reuse(50_000..50_100).unwrap();
    assert_eq!(rig.network.usage().regions, before + 4);
    assert!(!covers(&into, 0) && covers(&into, 50_000));
    let receive = rig.receive(&mut receiver, &[(into.slice(50_000, 100), 0)]);
    let send = rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.sent(&mut sender, send), Ok(100));
    rig.received(&mut receiver, receive).unwrap();
    assert_eq!(into.read(50_000..50_100), from.read(0..100));

    assert!(matches!(into.reuse(7..7), Err(Error::BadRange { .. })));
    assert_eq!(rig.network.usage().regions, before);
    assert!(!covers(&into, 50_000));
}

#[test]
fn receives_wait_rather_than_risk_overrunning_the_completion_queue() {
    let mut conditions = Conditions::calm();
    conditions.limits.immediates = 20;
    conditions.limits.transmits = 32;
    conditions.limits.receives = 4;
    let rig = Rig::new(0, conditions);
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::new(sender.engine(), 8),
        Arena::new(receiver.engine(), 8),
    );
    let group = [(into.all(), 0); 4];
    let receives: Vec<_> = std::iter::from_fn(|| receiver.receive(&group).unwrap()).collect();
    // The last quarter is kept for other connections.
    assert_eq!(receives.len(), 3);
    for _ in 0..4 {
        rig.send(&mut sender, from.all(), 0);
    }
    rig.received(&mut receiver, receives[0]).unwrap();
    assert!(receiver.receive(&group).unwrap().is_some());
}

#[test]
fn upkeep_grows_the_pools_that_many_busy_connections_drain() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(1), rig.engine(1));
    let mut ends: Vec<_> = (0..40).map(|_| rig.connect(&from, &to)).collect();
    let before = rig.network.usage().page_bytes;
    let group = [(Slice::EMPTY, 0); MAX_GROUP];
    let receives: Vec<Vec<_>> = ends
        .iter_mut()
        .map(|(_, receiver)| {
            (0..MAX_RECEIVES)
                .map(|_| rig.receive(receiver, &group))
                .collect()
        })
        .collect();
    for ((sender, receiver), receives) in ends.iter_mut().zip(receives) {
        for _ in 0..MAX_RECEIVES * MAX_GROUP {
            rig.send(sender, Slice::EMPTY, 0);
        }
        assert!(
            receives
                .into_iter()
                .all(|receive| rig.received(receiver, receive) == Ok(vec![0; MAX_GROUP]))
        );
    }
    assert!(rig.network.usage().page_bytes > before);
}

#[test]
fn connections_that_run_ahead_cannot_shut_out_the_rest() {
    let mut conditions = Conditions::calm();
    conditions.limits.immediates = 100;
    let rig = Rig::new(0, conditions);
    let (from, to) = (rig.engine(1), rig.engine(1));
    let into = Arena::new(&to, 8);
    let mut ends: Vec<_> = (0..25).map(|_| rig.connect(&from, &to)).collect();
    for (_, receiver) in &mut ends {
        rig.receive(receiver, &[(into.all(), 0)]);
        while receiver.receive(&[(into.all(), 0)]).unwrap().is_some() {}
    }
    let (mut sender, mut receiver) = rig.connect(&from, &to);
    rig.transfer(&mut sender, &mut receiver, 9000);
}

#[test]
fn a_pool_that_cannot_grow_gives_an_error_rather_than_a_hang() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(4), rig.engine(4));
    let mut ends: Vec<_> = (0..129).map(|_| rig.connect(&from, &to)).collect();
    let source = Arena::new(&from, 1 << 14);
    rig.engines.borrow_mut().remove(0);
    let starve = |time| {
        rig.network.advance(time);
        rig.network.fail_after(Some(0));
        let outcome = from.upkeep();
        rig.network.fail_after(None);
        outcome
    };
    // Each advertisement that waits for a send holds one of the sender's packets.
    for index in 0..8 * ends.len() {
        // A group, so that it shares its advertisement with no other receive.
        rig.receive(&mut ends[index / 8].1, &[(Slice::EMPTY, 0); 2]);
        _ = starve(Duration::from_micros(10));
    }
    let (sender, _) = &mut ends[128];
    for _ in 0..29 {
        assert_eq!(sender.send(source.all(), 0), Ok(None));
        assert_eq!(starve(Duration::from_secs(1)), Err(Error::OutOfMemory));
    }
    _ = starve(Duration::from_secs(2));
    assert_eq!(sender.send(source.all(), 0), Err(Error::OutOfMemory));
}

#[test]
fn more_connects_than_the_mailbox_holds_are_all_accepted() {
    const CONNECTS: usize = 1100;
    let rig = Rig::calm();
    let (from, to) = (rig.engine(1), rig.engine(1));
    let mut listener = to.listen().unwrap();
    let mut connecting: Vec<_> = (0..CONNECTS)
        .map(|_| from.connect(&listener.handle()).unwrap())
        .collect();
    let mut receivers = Vec::new();
    while receivers.len() < CONNECTS {
        receivers.push(rig.until(|| listener.accept().unwrap()));
    }
    for connecting in &mut connecting {
        rig.until(|| connecting.poll().unwrap());
    }
}
