//! Receives that their owner has recalled.

use multirail_core::rdma::Sizes;
use multirail_core::sim::Fate;

use crate::rig::{Arena, Rig};

const RECALL: u8 = 16;
const RETURNED: u32 = Sizes::RETURNED;

/// Recalls a group with these capacities and tags, posts one more buffer, and sends one message with
/// tag 0. Returns the group's sizes.
fn sizes_after_recall(rig: &Rig, group: &[(usize, i32)], len: usize, settles: bool) -> Vec<u32> {
    const STRIDE: usize = 1 << 16;
    let (mut sender, mut receiver) = rig.pair();
    let from = Arena::patterned(sender.engine(), len);
    let into = Arena::new(receiver.engine(), (1 + group.len()) * STRIDE);
    let slices = (1..).zip(group);
    let slices = slices.map(|(nth, &(room, tag))| (into.slice(nth * STRIDE, room), tag));
    let recalled = rig.receive(&mut receiver, &Vec::from_iter(slices));
    receiver.recall();
    if settles {
        rig.idle(std::time::Duration::from_millis(200));
        assert_eq!(receiver.test(recalled), Ok(None), "it is in nobody's way");
    }
    let later = rig.receive(&mut receiver, &[(into.slice(0, STRIDE), 0)]);

    let send = rig.send(&mut sender, from.all(), 0);
    assert_eq!(rig.sent(&mut sender, send), Ok(len));
    let sizes = rig.received(&mut receiver, recalled).unwrap().to_vec();
    let start = match sizes.iter().position(|&size| size != RETURNED) {
        Some(index) => (1 + index) * STRIDE,
        None => rig.received(&mut receiver, later).map(|_| 0).unwrap(),
    };
    assert_eq!(into.read(start..start + len), from.read(0..len));
    sizes
}

#[test]
fn a_recalled_receive_takes_a_send_that_fits_and_is_returned_for_one_that_does_not() {
    for (seed, len) in (0..40).zip([100, 20_000].into_iter().cycle()) {
        let sizes =
            |group: &[_], settles| sizes_after_recall(&Rig::hostile(seed), group, len, settles);
        assert_eq!(sizes(&[(len - 1, 0)], true), [RETURNED]);
        // Unless the network settles first, a small message may go eagerly.
        for settles in [true, false] {
            assert_eq!(sizes(&[(len, 0)], settles), [len as u32]);
            assert_eq!(sizes(&[(len, 1), (0, 2)], settles), [RETURNED; 2]);
            let group = [(len, 1), (len, 0), (len, 0)];
            assert_eq!(sizes(&group, settles), [RETURNED, len as u32, RETURNED]);
        }
    }
}

#[test]
fn a_recalled_group_keeps_its_message_if_the_sender_closes_before_it_hears_of_the_recall() {
    let rig = Rig::calm();
    let (mut sender, mut receiver) = rig.pair();
    let [from, into] = [sender.engine(), receiver.engine()].map(|it| Arena::new(it, 16));
    let group = rig.receive(
        &mut receiver,
        &[(into.slice(0, 8), 0), (into.slice(8, 8), 1)],
    );
    let send = rig.send(&mut sender, from.slice(0, 8), 1);
    rig.sent(&mut sender, send).unwrap();
    rig.network.script(|posting| match posting.message.first() {
        Some(&RECALL) => Fate::Hold,
        _ => Fate::Deliver,
    });
    receiver.recall();
    drop(sender);
    assert_eq!(rig.received(&mut receiver, group), Ok(vec![RETURNED, 8]));
}
