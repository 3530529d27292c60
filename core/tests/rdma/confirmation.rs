//! On rails like `tcp`'s, NCCL's small sends wait for their delivery only where they could fail over.

use std::time::Duration;

use multirail_core::platform::Platform;
use multirail_core::rdma::Options;
use multirail_core::sim::Fate;

use crate::failover::{ERRORS, SILENCE, within};
use crate::rig::{Arena, Host, Receiver, Rig, Sender};

const SECOND: Duration = Duration::from_secs(1);

fn pair(rig: &Rig, rails: usize) -> ([Host; 2], Sender, Receiver) {
    let mut options = Options::default();
    options.confirms_sends = false;
    let hosts = ["north", "south"].map(|name| rig.host(name, rails, options));
    let (sender, receiver) = rig.connect(&hosts[0].engine, &hosts[1].engine);
    (hosts, sender, receiver)
}

#[test]
fn only_failover_has_each_small_send_confirmed() {
    for (rails, expected) in [(1, 0), (2, 20)] {
        let rig = Rig::calm();
        let (_, mut sender, mut receiver) = pair(&rig, rails);
        let watch = rig.watch(|_| Fate::Deliver);
        (0..10).for_each(|_| rig.transfer(&mut sender, &mut receiver, 100));
        assert_eq!(watch.confirmed(), expected);
    }
}

#[test]
fn by_default_every_send_is_confirmed() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.connect(&rig.engine(1), &rig.engine(1));
    let watch = rig.watch(|_| Fate::Deliver);
    (0..10).for_each(|_| rig.transfer(&mut sender, &mut receiver, 100));
    assert_eq!(watch.confirmed(), 10);
}

#[test]
fn a_closing_engine_waits_a_second_for_sends_that_were_not_confirmed() {
    for (delay, expected) in [(SECOND / 2, SECOND / 2), (60 * SECOND, SECOND)] {
        let rig = Rig::calm();
        let ([north, _], mut sender, mut receiver) = pair(&rig, 1);
        rig.transfer(&mut sender, &mut receiver, 100);
        rig.watch(move |_| Fate::Delay(delay));
        let start = rig.network.now();
        drop(sender);
        north.engine.close();
        let time = rig.network.now().since(start);
        assert!(time.abs_diff(expected) < SECOND / 5, "{time:?}");
    }
}

#[test]
fn a_connection_that_has_been_idle_closes_at_once_though_its_peer_is_silent() {
    let rig = Rig::calm();
    let ([north, south], mut sender, mut receiver) = pair(&rig, 1);
    rig.transfer(&mut sender, &mut receiver, 100);
    let watch = rig.watch(|_| Fate::Deliver);
    rig.idle(SECOND);
    assert_eq!(watch.confirmed(), 1);
    rig.cut([&north, &south], 0, SILENCE);
    drop(sender);
    within(&rig, SECOND / 5, || north.engine.close());
}

#[test]
fn a_send_that_was_done_and_lost_fails_both_ends() {
    let rig = Rig::calm();
    let ([north, south], mut sender, mut receiver) = pair(&rig, 1);
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 100));
    let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
    rig.settle();
    rig.cut([&north, &south], 0, ERRORS);
    let send = rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.sent(&mut sender, send), Ok(100));
    assert!(rig.received(&mut receiver, receive).is_err());
    assert!(sender.send(from.all(), 0).is_err());
}

#[test]
fn a_send_that_a_brief_reset_has_lost_fails_its_receive_and_then_the_sender() {
    for (len, is_eager) in [(100, false), (100, true), (0, false)] {
        let rig = Rig::calm();
        let ([north, south], mut sender, mut receiver) = pair(&rig, 1);
        let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 100));
        let mut receive = || rig.receive(&mut receiver, &[(into.all(), 0)]);
        let early = (!is_eager).then(&mut receive);
        rig.settle();
        rig.network.cut(north.nics[0], south.nics[0], ERRORS);
        let send = rig.send(&mut sender, from.slice(0, len), 0);
        rig.network.advance(SECOND / 1000);
        rig.mend([&north, &south], 0);
        let receive = early.unwrap_or_else(receive);
        assert_eq!(rig.sent(&mut sender, send), Ok(len));
        let error = within(&rig, SECOND, || rig.received(&mut receiver, receive)).unwrap_err();
        assert!(error.to_string().contains("has lost a message"), "{error}");
        rig.settle();
        assert!(sender.send(from.all(), 0).is_err());
    }
}
