//! Making and closing connections.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::Error;
use multirail_core::sim::{Fate, Kind};

use crate::rig::{Arena, CONNECT, EAGER, Rig, Slice};

#[test]
fn one_thread_opens_many_connections_to_itself_through_refusals() {
    let rig = Rig::hostile(3);
    let engine = rig.engine(4);
    let mut random = fastrand::Rng::with_seed(3);
    rig.network.refuse(1000);
    let mut ends: Vec<_> = (0..256)
        .map(|_| {
            let listener = engine.listen().unwrap();
            (
                engine.connect(&listener.handle()).unwrap(),
                listener,
                None,
                None,
            )
        })
        .collect();
    let pages = rig.network.usage().page_bytes;
    rig.until(|| {
        let (connecting, listener, sender, receiver) = &mut ends[random.usize(..256)];
        if sender.is_none() && random.bool() {
            *sender = connecting.poll().unwrap();
        } else if receiver.is_none() {
            *receiver = listener.accept().unwrap();
        }
        ends.iter()
            .all(|(_, _, sender, receiver)| sender.is_some() && receiver.is_some())
            .then_some(())
    });
    rig.settle();
    assert_eq!(rig.network.usage().page_bytes, pages, "retries took memory");
    for (_, _, sender, receiver) in &mut ends {
        rig.transfer(sender.as_mut().unwrap(), receiver.as_mut().unwrap(), 100);
    }
    // 4 loopback addresses, and for each home rail 4 addresses one way and 8 the other.
    assert_eq!(rig.network.usage().peers, 4 + 4 * 12);
}

#[test]
fn one_listener_accepts_more_at_once_than_the_mailbox_holds() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(2), rig.engine(2));
    let mut listener = to.listen().unwrap();
    let mut connecting: Vec<_> = (0..1000)
        .map(|_| from.connect(&listener.handle()).unwrap())
        .collect();
    let (mut busy_sender, mut busy_receiver) = rig.connect(&from, &to);
    let _receivers: Vec<_> = (0..1000)
        .map(|_| rig.wait(|| listener.accept()).unwrap())
        .collect();
    assert!(
        connecting
            .iter_mut()
            .all(|connecting| rig.wait(|| connecting.poll()).is_ok())
    );
    rig.transfer(&mut busy_sender, &mut busy_receiver, 8);
}

#[test]
fn a_closed_listener_refuses_both_waiting_and_later_connects() {
    let rig = Rig::calm();
    let (from, listener) = (rig.engine(4), rig.engine(4).listen().unwrap());
    let handle = listener.handle();
    let mut waiting = from.connect(&handle).unwrap();
    rig.settle();
    drop(listener);
    let mut later = from.connect(&handle).unwrap();
    assert_eq!(rig.wait(|| waiting.poll()).err(), Some(Error::Refused));
    assert_eq!(rig.wait(|| later.poll()).err(), Some(Error::Refused));
}

#[test]
fn a_connect_to_a_closed_engine_fails() {
    let rig = Rig::calm();
    let to = rig.engine(1);
    let mut listener = to.listen().unwrap();
    to.close();
    let mut connecting = rig.engine(1).connect(&listener.handle()).unwrap();
    assert!(matches!(
        rig.wait(|| connecting.poll()),
        Err(Error::Unreachable { cause: Some(_), .. })
    ));
    assert_eq!(listener.accept().err(), Some(Error::EngineClosed));
}

#[test]
fn a_connect_that_the_rail_never_takes_times_out() {
    let rig = crate::failover::rig(true);
    let listener = rig.engine(1).listen().unwrap();
    rig.network.refuse(usize::MAX);
    let mut connecting = rig.engine(1).connect(&listener.handle()).unwrap();
    rig.idle(Duration::from_secs(19));
    assert!(matches!(connecting.poll(), Ok(None)));
    rig.idle(Duration::from_secs(3));
    assert!(matches!(
        connecting.poll(),
        Err(Error::Unreachable { cause: None, .. })
    ));
}

#[test]
fn a_listener_may_take_as_long_as_it_likes_to_accept() {
    let rig = Rig::calm();
    let mut listener = rig.engine(1).listen().unwrap();
    let mut connecting = rig.engine(1).connect(&listener.handle()).unwrap();
    rig.settle();
    rig.network.advance(Duration::from_secs(3600));
    rig.settle();
    let mut receiver = rig.wait(|| listener.accept()).unwrap();
    rig.transfer(
        &mut rig.wait(|| connecting.poll()).unwrap(),
        &mut receiver,
        8,
    );
}

#[test]
fn a_receiver_hears_that_its_sender_gave_up_before_the_accept() {
    let rig = Rig::calm();
    let mut listener = rig.engine(4).listen().unwrap();
    let connecting = rig.engine(4).connect(&listener.handle()).unwrap();
    rig.settle();
    drop(connecting);
    rig.settle();
    let mut receiver = rig.wait(|| listener.accept()).unwrap();
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.settle();
    assert_eq!(rig.received(&mut receiver, receive), Err(Error::PeerClosed));
}

#[test]
fn what_was_sent_arrives_though_the_senders_engine_closes_at_once() {
    for seed in 0..50 {
        let rig = Rig::hostile(seed);
        let (mut sender, mut receiver) = rig.pair();
        rig.engines.borrow_mut().remove(0);
        let len = if seed % 2 == 0 { 1 << 20 } else { 8 };
        let (from, into) = (
            Arena::patterned(sender.engine(), len),
            Arena::new(receiver.engine(), len),
        );
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        let send = rig.send(&mut sender, from.all(), 0);
        rig.sent(&mut sender, send).unwrap();
        let expected = from.read(0..len);
        drop((from, sender));
        assert_eq!(rig.received(&mut receiver, receive), Ok(vec![len as u32]));
        assert!(into.read(0..len) == expected);
    }
}

#[test]
fn a_send_completes_though_the_receivers_engine_closes_at_once() {
    for seed in 0..50 {
        let rig = Rig::hostile(seed);
        let (mut sender, mut receiver) = rig.pair();
        rig.engines.borrow_mut().remove(1);
        let len = if seed % 2 == 0 { 1 << 20 } else { 8 };
        let (from, into) = (
            Arena::patterned(sender.engine(), len),
            Arena::new(receiver.engine(), len),
        );
        let mut send = (len == 8).then(|| rig.send(&mut sender, from.all(), 0));
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        rig.until(|| {
            send = send.or_else(|| sender.send(from.all(), 0).unwrap());
            receiver.test(receive).unwrap()
        });
        drop((into, receiver));
        assert_eq!(rig.sent(&mut sender, send.unwrap()), Ok(len), "seed {seed}");
    }
}

#[test]
fn requests_that_a_closed_peer_will_never_meet_fail() {
    let rig = Rig::calm();
    let (sender, mut receiver) = rig.pair();
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    drop(sender);
    assert_eq!(rig.received(&mut receiver, receive), Err(Error::PeerClosed));

    let (mut sender, receiver) = rig.pair();
    let eager = rig.send(&mut sender, Slice::EMPTY, 0);
    drop(receiver);
    assert_eq!(rig.sent(&mut sender, eager), Err(Error::PeerClosed));

    let (mut sender, receiver) = rig.pair();
    let from = Arena::new(sender.engine(), 1 << 20);
    drop(receiver);
    assert_eq!(
        rig.wait(|| sender.send(from.all(), 0)),
        Err(Error::PeerClosed)
    );
}

#[test]
fn closing_an_idle_connection_disturbs_no_endpoint() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, to) = (sender.engine().clone(), receiver.engine().clone());
    let watch = rig.watch(|_| Fate::Deliver);
    rig.transfer(&mut sender, &mut receiver, 1 << 20);
    drop(rig.connect(&from, &to));
    rig.transfer(&mut sender, &mut receiver, 1 << 20);
    let targets: std::collections::BTreeSet<_> =
        watch.of(Kind::Write).iter().map(|write| write.to).collect();
    assert_eq!(targets.len(), 4);
}

#[test]
fn a_closing_engine_waits_for_the_advertisements_that_eager_sends_need() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let send = rig.send(&mut sender, Slice::EMPTY, 0);
    rig.settle();
    rig.network.script(|_| Fate::Delay(Duration::from_secs(1)));
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    assert!(receiver.test(receive).unwrap().is_some());
    let engine = receiver.engine().clone();
    drop(receiver);
    engine.close();
    assert_eq!(rig.sent(&mut sender, send), Ok(0));
}

#[test]
fn it_does_not_wait_for_those_of_an_aborted_connection() {
    let rig = Rig::calm();
    let (_sender, mut receiver) = rig.pair();
    rig.network.script(|_| Fate::Hold);
    rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    let (engine, start) = (receiver.engine().clone(), rig.network.now());
    drop(receiver);
    engine.close();
    assert!(rig.network.now().since(start) < Duration::from_millis(200));
}

#[test]
fn an_eager_send_whose_acknowledgement_is_lost_to_a_close_succeeds() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let watch = rig.watch(|posting| {
        if posting.message[0] == EAGER {
            Fate::Hold
        } else {
            Fate::Deliver
        }
    });
    let send = rig.send(&mut sender, Slice::EMPTY, 0);
    // A copy arrives, and the original then finds the endpoint closed.
    let eager = &watch.of(Kind::Send)[0];
    rig.network.inject(&eager.to, &eager.message);
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.received(&mut receiver, receive).unwrap();
    let engine = receiver.engine().clone();
    drop(receiver);
    engine.close();
    rig.network.release();
    assert_eq!(rig.sent(&mut sender, send), Ok(0));
}

#[test]
fn an_accept_is_not_held_up_by_data_calls_that_have_stopped() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let mut listener = receiver.engine().listen().unwrap();
    let _connecting = sender.engine().connect(&listener.handle()).unwrap();
    let watch = rig.watch(|_| Fate::Deliver);
    // The connect goes out with the sender's first call, after the receiver's last.
    rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    rig.send(&mut sender, Slice::EMPTY, 0);
    let mut polls = 0;
    while listener.accept().unwrap().is_none() {
        rig.network.advance(Duration::from_micros(1));
        polls += 1;
    }
    assert_eq!(
        watch
            .of(Kind::Send)
            .iter()
            .filter(|send| send.message[0] == CONNECT)
            .count(),
        1
    );
    assert!(polls < 10, "it took the engine after {polls} microseconds");
}

#[test]
fn only_busy_data_calls_put_a_connect_off_and_for_no_more_than_64_polls() {
    for (polls_per_millisecond, expected) in [(100, 1), (1000, 64)] {
        let rig = Rig::calm();
        let (sender, mut receiver) = rig.pair();
        let (engine, listener) = (receiver.engine().clone(), sender.engine().listen().unwrap());
        let request = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
        let mut poll = || assert_eq!(receiver.test(request), Ok(None));
        (0..polls_per_millisecond).for_each(|_| poll());
        rig.stride(Duration::from_millis(1));
        let mut polls_for_a_connect = || {
            let watch = rig.watch(|_| Fate::Deliver);
            let _connecting = engine.connect(&listener.handle()).unwrap();
            let has_left = |_: &_| {
                poll();
                (watch.of(Kind::Send).iter()).any(|send| send.message[0] == CONNECT)
            };
            (1..100).find(has_left)
        };
        assert!(polls_for_a_connect().is_some_and(|polls| polls <= expected));
        assert_eq!(polls_for_a_connect(), Some(expected));
    }
}
