//! Outages that come at the worst moment, or that only one end can see.

use std::time::Duration;

use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Fate, Kind, Outage};

use crate::failover::{ERRORS, SILENCE, hosts, news, rig, within};
use crate::rig::{Arena, Slice};

const MIB: usize = 1 << 20;
const MILLISECOND: Duration = Duration::from_millis(1);

#[test]
fn nothing_is_lost_when_every_rail_reports_errors_for_under_two_seconds() {
    use Loss::{Replies, Requests};
    for losses in [[Replies; 4], [Requests, Replies, Requests, Requests]] {
        for (offloaded, error_ms) in [(true, 0), (true, 10), (true, 100), (false, 10)] {
            let rig = rig(offloaded);
            let [north, south] = hosts(&rig);
            let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            let from = Arena::patterned(&north.engine, MIB);
            let into = Arena::new(&south.engine, MIB);
            // Use a one-sided write, since a receipt would soon complete a send whose bytes have
            // landed.
            let remote = receiver.export(into.all()).unwrap();
            for (rail, loss) in losses.into_iter().enumerate() {
                let fails_after = Some(error_ms * MILLISECOND);
                rig.cut([&north, &south], rail, Outage { loss, fails_after });
            }
            let write = rig.wait(|| sender.write(from.all(), &remote, 0)).unwrap();
            for _ in 0..1800 {
                rig.stride(MILLISECOND);
            }
            (0..4).for_each(|rail| rig.mend([&north, &south], rail));
            assert_eq!(rig.sent(&mut sender, write), Ok(MIB));
            assert!(into.read(0..MIB) == from.read(0..MIB));
        }
    }
}

#[test]
fn a_brief_silence_takes_nothing_from_those_two_seconds() {
    for pause_ms in (200..=1200).step_by(200) {
        let rig = rig(false);
        let [north, south] = hosts(&rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, MIB));
        let remote = receiver.export(into.all()).unwrap();
        (0..4).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
        let write = rig.wait(|| sender.write(from.all(), &remote, 0)).unwrap();
        // A second of silence goes unjudged, as if it were a pause.
        rig.idle(pause_ms * MILLISECOND);
        for rail in 0..4 {
            rig.mend([&north, &south], rail);
            rig.cut([&north, &south], rail, ERRORS);
        }
        rig.idle(1700 * MILLISECOND);
        (0..4).for_each(|rail| rig.mend([&north, &south], rail));
        assert_eq!(rig.sent(&mut sender, write), Ok(MIB), "{pause_ms}");
    }
}

#[test]
fn a_send_that_has_arrived_ends_well_though_rails_die_and_its_receiver_exits() {
    for (fails_after, dead_rails) in [(None, 1), (None, 3), (Some(100 * MILLISECOND), 1)] {
        for offloaded in [false, true] {
            let rig = rig(offloaded);
            let [north, south] = hosts(&rig);
            let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
            let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 4096));
            let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
            rig.settle();
            for rail in 0..dead_rails {
                let (ours, theirs) = (north.nics[rail], south.nics[rail]);
                let lose = |loss| Outage { loss, fails_after };
                rig.network.cut(ours, theirs, lose(Loss::Replies));
                rig.network.cut(theirs, ours, lose(Loss::Requests));
            }
            let send = rig.send(&mut sender, from.all(), 0);
            rig.received(&mut receiver, receive).unwrap();
            drop(receiver);
            within(&rig, 101 * MILLISECOND, || south.engine.close());
            let sent = within(&rig, 500 * MILLISECOND, || rig.sent(&mut sender, send));
            assert_eq!(sent, Ok(4096));
            drop(from);
            assert!(!north.engine.is_closed());
        }
    }
}

#[test]
fn a_rail_that_is_dead_only_from_the_receiver_is_never_said_to_be_back() {
    for outage in [ERRORS, SILENCE] {
        let rig = rig(true);
        let [north, south] = hosts(&rig);
        let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
        // The first failure is brief. The second would bring a warning at both ends.
        for dead_ms in [1500, 100_000] {
            rig.network.cut(south.nics[0], north.nics[0], outage);
            rig.transfer(&mut sender, &mut receiver, MIB);
            rig.idle(dead_ms * MILLISECOND);
            rig.transfer(&mut sender, &mut receiver, MIB);
            assert_eq!(news(&north), [""; 0]);
            rig.mend([&north, &south], 0);
            rig.idle(2000 * MILLISECOND);
        }
        assert!(news(&south)[0].starts_with("rail 0 to north is down"));
    }
}

#[test]
fn a_very_slow_rail_is_named_once() {
    let rig = rig(true);
    let [north, south] = hosts(&rig);
    let (mut sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    rig.network.script(|it| match (it.kind, it.nic) {
        (Kind::Write, 2) => Fate::Delay(60 * MILLISECOND),
        (Kind::Write, _) => Fate::Delay(3 * MILLISECOND),
        _ => Fate::Deliver,
    });
    let [from, into] = [&north, &south].map(|host| Arena::new(&host.engine, 9000));
    for _ in 0..6000 {
        let receive = rig.receive(&mut receiver, &[(into.all(), 0)]);
        let send = rig.send(&mut sender, from.all(), 0);
        while sender.test(send).unwrap().is_none() {
            rig.stride(MILLISECOND);
        }
        rig.received(&mut receiver, receive).unwrap();
    }
    let warning = "rail 2 is far slower than the others, which take over its traffic";
    assert_eq!(news(&north), [warning]);
}

#[test]
fn a_data_call_leaves_asking_after_a_silent_host_to_upkeep() {
    let rig = rig(false);
    let [north, south] = hosts(&rig);
    let (_sender, mut receiver) = rig.connect(&north.engine, &south.engine);
    let receive = rig.receive(&mut receiver, &[(Slice::EMPTY, 0)]);
    (0..4).for_each(|rail| rig.cut([&north, &south], rail, SILENCE));
    let at_first = rig.network.blocking_calls();
    rig.until(|| {
        let before = rig.network.blocking_calls();
        let outcome = receiver.test(receive);
        assert_eq!(rig.network.blocking_calls(), before);
        outcome.err()
    });
    assert!(rig.network.blocking_calls() > at_first);
}
