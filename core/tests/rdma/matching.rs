//! Which send meets which buffer, when eager messages mix with groups.

use std::collections::VecDeque;

use multirail_core::sim::{Fate, Kind};

use crate::rig::{Arena, EAGER, Rig};

#[test]
fn early_sends_meet_the_right_buffers_of_later_groups_in_every_order() {
    let (a, b, c) = (0, 1, 2);
    let len = |tag: usize| 10 * (tag + 1);
    for (seed, order) in [
        [a, b, c],
        [a, c, b],
        [b, a, c],
        [b, c, a],
        [c, a, b],
        [c, b, a],
    ]
    .into_iter()
    .cycle()
    .take(60)
    .enumerate()
    {
        let rig = Rig::hostile(seed as u64);
        let (mut sender, mut receiver) = rig.pair();
        let (from, into) = (
            Arena::patterned(sender.engine(), 300),
            Arena::new(receiver.engine(), 300),
        );
        let mut sends = [None; 3];
        let mut offer_all = || {
            for tag in order {
                sends[tag] = sends[tag].or_else(|| {
                    sender
                        .send(from.slice(100 * tag, len(tag)), tag as i32)
                        .unwrap()
                });
            }
        };
        offer_all();
        for tags in [&[a, c][..], &[b]] {
            let group: Vec<_> = tags
                .iter()
                .map(|&tag| (into.slice(100 * tag, 100), tag as i32))
                .collect();
            let receive = rig.receive(&mut receiver, &group);
            let sizes = rig.until(|| {
                offer_all();
                receiver.test(receive).unwrap()
            });
            assert!(
                sizes
                    .iter()
                    .map(|&size| size as usize)
                    .eq(tags.iter().map(|&tag| len(tag)))
            );
        }
        for tag in order {
            assert_eq!(rig.sent(&mut sender, sends[tag].unwrap()), Ok(len(tag)));
            assert_eq!(
                into.read(100 * tag..100 * tag + len(tag)),
                from.read(100 * tag..100 * tag + len(tag))
            );
        }
    }
}

#[test]
fn a_send_waits_until_the_oldest_receive_has_its_tag() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let (from, into) = (
        Arena::patterned(sender.engine(), 2),
        Arena::new(receiver.engine(), 2),
    );
    rig.receive(&mut receiver, &[(into.slice(0, 1), 5)]);
    let second = rig.receive(&mut receiver, &[(into.slice(1, 1), -7)]);
    rig.settle();
    assert_eq!(sender.send(from.slice(1, 1), -7), Ok(None));
    rig.send(&mut sender, from.slice(0, 1), 5);
    rig.send(&mut sender, from.slice(1, 1), -7);
    rig.received(&mut receiver, second).unwrap();
    assert_eq!(into.read(0..2), from.read(0..2));
}

#[test]
fn eager_sends_stop_at_their_credit() {
    let rig = Rig::calm();
    let (mut sender, _receiver) = rig.pair();
    let from = Arena::new(sender.engine(), 8193);
    let watch = rig.watch(|_| Fate::Deliver);
    assert_eq!(sender.send(from.all(), 0), Ok(None));
    for _ in 0..100 {
        sender.send(from.slice(0, 8192), 0).unwrap();
        rig.step();
    }
    assert_eq!(
        watch
            .of(Kind::Send)
            .iter()
            .filter(|send| send.message[0] == EAGER)
            .count(),
        16
    );
}

/// Eager and written messages are numbered apart, so a long run of one kind must not confuse the
/// other. The runs sweep the sizes of both windows, 1024, and the 16-bit wrap.
#[test]
fn bursts_of_small_sends_survive_any_run_of_large_ones_between_them() {
    const BURST: usize = 12;
    // Large enough not to go eagerly.
    const LARGE: usize = 8200;
    let around = |centre: usize| centre - BURST - 1..=centre + 1;
    let runs = (0..=66).chain(around(1024)).chain([(1 << 16) - BURST / 2]);
    for run in runs {
        let rig = Rig::hostile(run as u64);
        let (mut sender, mut receiver) = rig.pair();
        let (from, into) = (
            Arena::patterned(sender.engine(), LARGE + 256),
            Arena::new(receiver.engine(), 16 * LARGE),
        );
        let total = 2 * BURST + run;
        let len = |number: usize| {
            if (BURST..BURST + run).contains(&number) {
                LARGE
            } else {
                64
            }
        };
        let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
        let (mut offered, mut posted, mut checked) = (0, 0, 0);
        while checked < total || !sends.is_empty() {
            let before = (checked, offered, sends.len());
            let mut steps = 0;
            rig.until(|| {
                steps += 1;
                while offered < total
                    && let Some(send) = sender
                        .send(from.slice(offered % 251, len(offered)), 0)
                        .unwrap()
                {
                    sends.push_back(send);
                    offered += 1;
                }
                // A small message's receive waits for its send, unless that is out of credit.
                while posted < total
                    && posted < checked + 16
                    && (len(posted) == LARGE || posted < offered || steps > 500)
                {
                    let Some(receive) = receiver
                        .receive(&[(into.slice(posted % 16 * LARGE, LARGE), 0)])
                        .unwrap()
                    else {
                        break;
                    };
                    receives.push_back(receive);
                    posted += 1;
                }
                while sends
                    .front()
                    .is_some_and(|&send| sender.test(send).unwrap().is_some())
                {
                    sends.pop_front();
                }
                while let Some(sizes) = receives
                    .front()
                    .and_then(|&receive| receiver.test(receive).unwrap())
                {
                    let (at, source) = (checked % 16 * LARGE, checked % 251);
                    assert_eq!(
                        *sizes,
                        [len(checked) as u32],
                        "message {checked} of a run of {run}"
                    );
                    assert!(
                        into.read(at..at + len(checked))
                            == from.read(source..source + len(checked))
                    );
                    receives.pop_front();
                    checked += 1;
                }
                ((checked, offered, sends.len()) != before).then_some(())
            });
        }
    }
}
