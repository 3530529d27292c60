//! Tentative connects, of which the sender's owner chooses one.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::{self, ConnectOptions, Error, Options};
use multirail_core::sim::{Fate, Network};

use crate::rig::{Engine, READY, Rig, Slice};

type Listener = rdma::Listener<Network>;
type Connecting = rdma::Connecting<Network>;

/// Each end gives `number` as its private data, the listener inverted.
fn start(from: &Engine, to: &Engine, number: u64) -> (Connecting, Listener) {
    let (listener, mut options) = (to.listen_with(!number).unwrap(), ConnectOptions::default());
    (options.is_tentative, options.private_data) = (true, number);
    let connecting = from.connect_with(&listener.handle(), options).unwrap();
    (connecting, listener)
}

/// A connect whose listener has answered, and which has not been polled.
fn answered(rig: &Rig, from: &Engine, to: &Engine) -> (Connecting, Listener) {
    let (connecting, mut listener) = start(from, to, 0);
    for _ in 0..3 {
        assert!(listener.accept().unwrap().is_none());
        rig.settle();
    }
    (connecting, listener)
}

#[test]
fn both_ends_keep_the_same_one_of_eight_and_the_rest_are_refused() {
    for seed in 0..100 {
        let (rig, mut random) = (Rig::hostile(seed), fastrand::Rng::with_seed(seed));
        let (from, to) = (rig.engine(4), rig.engine(4));
        let (mut connects, mut listeners): (Vec<_>, Vec<_>) =
            (0..8).map(|number| start(&from, &to, number)).unzip();
        let (mut sender, mut receiver) = (None, None);
        rig.until(|| {
            let turn = random.usize(..8);
            if random.bool() && sender.is_none() {
                sender = connects[turn].poll().unwrap();
            } else if receiver.is_none() {
                receiver = listeners[turn].accept().unwrap();
            }
            (sender.is_some() && receiver.is_some()).then_some(())
        });
        let (mut sender, mut receiver) = (sender.unwrap(), receiver.unwrap());
        let winner = receiver.peer_private_data();
        assert_eq!(sender.peer_private_data(), !winner, "seed {seed}");

        drop(listeners);
        connects.remove(winner as usize);
        rig.until(|| connects.iter().all(Connecting::has_failed).then_some(()));
        for mut loser in connects {
            assert_eq!(loser.poll().err(), Some(Error::Refused), "seed {seed}");
        }
        rig.transfer(&mut sender, &mut receiver, 100_000);
        rig.idle(Duration::from_millis(200));
        for metrics in [from.metrics(), to.metrics()] {
            assert_eq!((metrics.connections, metrics.counts.failures), (1, 0));
        }
    }
}

#[test]
fn a_sender_may_take_as_long_as_it_likes_to_choose() {
    let rig = Rig::calm();
    let (mut connecting, mut listener) = answered(&rig, &rig.engine(4), &rig.engine(4));
    rig.idle(Duration::from_secs(100));
    assert!(listener.accept().unwrap().is_none());
    let mut sender = connecting.poll().unwrap().unwrap();
    rig.transfer(&mut sender, &mut rig.wait(|| listener.accept()).unwrap(), 8);
}

#[test]
fn accept_fails_if_the_sender_gives_up_before_or_after_the_answer() {
    let rig = Rig::calm();
    let (from, to) = (rig.engine(4), rig.engine(4));
    let (connecting, mut listener) = answered(&rig, &from, &to);
    drop(connecting);
    let error = rig.wait(|| listener.accept()).err();
    assert_eq!(error, Some(Error::PeerAborted));

    let (connecting, mut listener) = start(&from, &to, 0);
    rig.settle();
    drop(connecting);
    rig.settle();
    let start = rig.network.now();
    let error = rig.wait(|| listener.accept()).err();
    assert_eq!(error, Some(Error::PeerClosed));
    assert!(rig.network.now().since(start) < Duration::from_secs(1));
}

#[test]
fn both_ends_give_up_on_a_peer_that_is_lost_before_the_choice() {
    let rig = crate::failover::rig(true);
    let [from, to] = ["a", "b"].map(|name| rig.host(name, 1, Options::default()));
    let (connecting, mut listener) = answered(&rig, &from.engine, &to.engine);
    rig.cut([&from, &to], 0, crate::failover::SILENCE);
    let start = rig.network.now();
    let error = rig.wait(|| listener.accept()).unwrap_err();
    assert!(matches!(error, Error::Lost { .. }), "{error}");
    rig.until(|| connecting.has_failed().then_some(()));
    assert!(rig.network.now().since(start) < Duration::from_secs(30));
}

#[test]
fn a_close_that_overtakes_the_ready_still_opens_the_connection() {
    let rig = Rig::calm();
    let (mut connecting, mut listener) = answered(&rig, &rig.engine(4), &rig.engine(4));
    rig.watch(|posting| match posting.message[0] {
        READY => Fate::Hold,
        _ => Fate::Deliver,
    });
    drop(connecting.poll().unwrap().unwrap());
    let mut receiver = rig.wait(|| listener.accept()).unwrap();
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    assert_eq!(rig.received(&mut receiver, receive), Err(Error::PeerClosed));
}

#[test]
fn a_ready_that_its_rail_fails_takes_another() {
    let rig = crate::failover::rig(true);
    let (mut connecting, mut listener) = answered(&rig, &rig.engine(4), &rig.engine(4));
    let mut has_failed_one = false;
    let watch = rig.watch(move |posting| match posting.message.first() {
        Some(&READY) if !std::mem::replace(&mut has_failed_one, true) => Fate::Fail,
        _ => Fate::Deliver,
    });
    let mut sender = connecting.poll().unwrap().unwrap();
    rig.transfer(&mut sender, &mut rig.wait(|| listener.accept()).unwrap(), 8);
    let sends = watch.of(multirail_core::sim::Kind::Send);
    assert_eq!(sends.iter().filter(|it| it.message[0] == READY).count(), 2);
}
