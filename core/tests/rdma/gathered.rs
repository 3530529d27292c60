//! Lists whose segments share writes.

use std::ops::Range;

use multirail_core::rdma::{Error, ExportOptions, Segment, Transfer};
use multirail_core::sim::faults::Loss;
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::party::{MIB, Party, Shared};
use crate::rig::{Arena, Rig, nth_writes};

const PAGE: usize = 16 << 10;

/// Every other page, so that a write that ran on would show.
fn pages(count: usize) -> Vec<Range<usize>> {
    Vec::from_iter((0..count).map(|it| 2 * it * PAGE..(2 * it + 1) * PAGE))
}

fn segments(from: &Shared, to: &Shared, ranges: &[Range<usize>]) -> Vec<Segment> {
    Vec::from_iter(ranges.iter().map(|it| from.segment(to, it.clone())))
}

/// The length of each write of the list that `list` makes, in pages.
fn writes_of(
    conditions: Conditions,
    list: impl Fn(&Shared, [&Shared; 3]) -> Vec<Segment>,
) -> Vec<usize> {
    let rig = Rig::new(0, conditions);
    let (mut from, to, link) = Party::pair(&rig, MIB);
    let mut options = ExportOptions::default();
    options.needs_flush = true;
    let hidden = Shared::with(to.engine(), Arena::new(to.engine(), MIB), options);
    let other = Shared::new(to.engine(), MIB);
    let list = list(&from.data, [&to.data, &other, &hidden]);
    let watch = rig.watch(|_| Fate::Deliver);
    from.run(&rig, &link, Transfer::put(&list)).unwrap();
    Vec::from_iter(watch.of(Kind::Write).iter().map(|it| it.len / PAGE))
}

#[test]
fn a_write_has_as_many_pieces_and_bytes_as_the_rails_take() {
    for (pieces, write_bytes, expected) in [
        (4, MIB, &[4, 4, 1][..]),
        (2, MIB, &[2, 2, 2, 2, 1]),
        (1, MIB, &[1; 9]),
        (4, 3 * PAGE + 1, &[3; 3]),
    ] {
        let mut conditions = Conditions::calm();
        (conditions.write_pieces, conditions.limits.write_bytes) = (pieces, write_bytes);
        let list = |from: &Shared, [to, ..]: [&Shared; 3]| segments(from, to, &pages(9));
        assert_eq!(writes_of(conditions, list), expected);
    }
}

#[test]
fn another_region_an_empty_segment_or_a_read_back_ends_a_write() {
    let list = |from: &Shared, [to, other, hidden]: [&Shared; 3]| {
        let parts = [
            segments(from, to, &pages(2)),
            segments(from, other, &pages(3)),
            vec![from.segment(other, 0..0)],
            segments(from, other, &pages(2)),
            segments(from, hidden, &pages(2)),
        ];
        parts.concat()
    };
    assert_eq!(writes_of(Conditions::calm(), list), [2, 3, 2, 1, 1]);
}

#[test]
fn a_write_that_fails_is_done_again_with_all_its_pieces_and_touches_nothing_between() {
    for loss in Loss::ALL {
        let rig = Rig::calm();
        let (mut from, mut to, link) = Party::pair(&rig, MIB);
        for page in pages(8) {
            let gap = page.end..page.end + PAGE;
            rig.network.guard(from.data.addresses(gap.clone()));
            rig.network.guard(to.data.addresses(gap));
        }
        rig.network.script(nth_writes(1..2, Fate::Lose(loss)));
        let list = segments(&from.data, &to.data, &pages(8));
        let put = Transfer::put(&list).with_signal(to.signal(0, 1));
        let id = from.queue.submit(&link, 0, put).unwrap();
        rig.until(|| {
            from.queue.progress();
            to.queue.progress();
            (to.counter(0) == 1).then_some(())
        });
        assert!(pages(8).into_iter().all(|it| to.has_same(&from, it)));
        assert_eq!(from.finish(&rig, id), Ok(()));
    }
}

#[test]
fn withdrawing_the_source_of_a_queued_write_lets_go_of_every_piece() {
    let rig = Rig::calm();
    let [mut from, to] = [1, 2].map(|name| Party::new(&rig.engine(4), name, MIB));
    let link = from.agent.link(&to.agent.handle()).unwrap();
    let list = segments(&from.data, &to.data, &pages(8));
    let id = from.queue.submit(&link, 0, Transfer::put(&list)).unwrap();
    from.data.withdraw();
    rig.network.guard(from.data.addresses(0..MIB));
    assert_eq!(from.finish(&rig, id), Err(Error::RegionWithdrawn));
}
