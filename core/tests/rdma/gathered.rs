//! Lists whose segments share writes.

use std::ops::Range;

use multirail_core::rdma::{Error, ExportOptions, Segment, Transfer};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::party::{MIB, Party, Shared};
use crate::rig::{Arena, Rig, nth_writes};

const PAGE: usize = 16 << 10;

/// Every other page, so that a write that ran on would show.
fn page(number: usize) -> Range<usize> {
    2 * number * PAGE..(2 * number + 1) * PAGE
}

/// Puts the first `count` pages in the reverse order.
fn segments(from: &Shared, to: &Shared, count: usize) -> Vec<Segment> {
    let segment = |number| {
        let [here, there] = [number, count - 1 - number].map(|it| page(it).start as u64);
        Segment::new(from.region(), here, &to.remote, there, PAGE as u32).unwrap()
    };
    (0..count).map(segment).collect()
}

/// The length of each write of the list that `list` makes, in pages.
fn writes_of(
    conditions: Conditions,
    list: impl Fn([&Shared; 2], [&Shared; 3]) -> Vec<Segment>,
) -> Vec<usize> {
    let rig = Rig::new(0, conditions);
    let (mut from, to, link) = Party::pair(&rig, MIB);
    let mut options = ExportOptions::default();
    options.needs_flush = true;
    let hidden = Shared::with(to.engine(), Arena::new(to.engine(), MIB), options);
    let other = Shared::new(to.engine(), MIB);
    let second = Shared::new(from.engine(), MIB);
    let list = list([&from.data, &second], [&to.data, &other, &hidden]);
    let watch = rig.watch(|_| Fate::Deliver);
    from.run(&rig, &link, Transfer::put(&list)).unwrap();
    Vec::from_iter(watch.of(Kind::Write).iter().map(|it| it.len / PAGE))
}

#[test]
fn a_write_has_as_many_segments_and_bytes_as_the_rails_take() {
    for (most, write_bytes, expected) in [
        (4, MIB, &[4, 4, 1][..]),
        (2, MIB, &[2, 2, 2, 2, 1]),
        (1, MIB, &[1; 9]),
        (4, 3 * PAGE + 1, &[3; 3]),
    ] {
        let mut conditions = Conditions::calm();
        (conditions.write_segments, conditions.limits.write_bytes) = (most, write_bytes);
        let list = |[from, _]: [&Shared; 2], [to, ..]: [&Shared; 3]| segments(from, to, 9);
        assert_eq!(writes_of(conditions, list), expected);
    }
}

#[test]
fn a_write_gathers_no_more_than_256_kib() {
    let list = |[from, _]: [&Shared; 2], [to, ..]: [&Shared; 3]| {
        [7, 7, 3, 2]
            .map(|pages| from.segment(to, 0..pages * PAGE))
            .into()
    };
    assert_eq!(writes_of(Conditions::calm(), list), [14, 5]);
}

#[test]
fn another_region_an_empty_segment_or_a_read_back_ends_a_write() {
    let list = |[from, second]: [&Shared; 2], [to, other, hidden]: [&Shared; 3]| {
        let parts = [
            segments(from, to, 2),
            segments(from, other, 3),
            vec![from.segment(other, 0..0)],
            segments(from, other, 2),
            segments(second, other, 3),
            segments(second, hidden, 2),
        ];
        parts.concat()
    };
    assert_eq!(writes_of(Conditions::calm(), list), [2, 3, 2, 3, 1, 1]);
}

#[test]
fn a_write_that_fails_is_done_again_with_all_its_segments_and_touches_nothing_between() {
    for loss in Loss::ALL {
        let rig = Rig::calm();
        let (mut from, mut to, link) = Party::pair(&rig, MIB);
        for page in (0..8).map(page) {
            let gap = page.end..page.end + PAGE;
            rig.network.guard(from.data.addresses(gap.clone()));
            rig.network.guard(to.data.addresses(gap));
        }
        rig.network.script(nth_writes(1..2, Fate::Lose(loss)));
        let list = segments(&from.data, &to.data, 8);
        let put = Transfer::put(&list).with_signal(to.signal(0, 1));
        let id = from.queue.submit(&link, 0, put).unwrap();
        rig.until(|| {
            from.queue.progress();
            to.queue.progress();
            (to.counter(0) == 1).then_some(())
        });
        let has_page = |it| to.data.arena.read(page(7 - it)) == from.data.arena.read(page(it));
        assert!((0..8).all(has_page));
        assert_eq!(from.finish(&rig, id), Ok(()));
    }
}

#[test]
fn withdrawing_the_source_of_a_queued_write_lets_go_of_every_segment() {
    let rig = Rig::calm();
    let [mut from, to] = [1, 2].map(|name| Party::new(&rig.engine(4), name, MIB));
    let link = from.agent.link(&to.agent.handle()).unwrap();
    let list = segments(&from.data, &to.data, 8);
    let id = from.queue.submit(&link, 0, Transfer::put(&list)).unwrap();
    from.data.withdraw();
    rig.network.guard(from.data.addresses(0..MIB));
    assert_eq!(from.finish(&rig, id), Err(Error::RegionWithdrawn));
}
