//! Who can reach a region, and what withdrawing one does.

use std::collections::BTreeSet;
use std::time::Duration;

use multirail_core::memory::MemoryKind;
use multirail_core::platform::Platform;
use multirail_core::rdma::{
    Error, ExportOptions, HandleError, MAX_REGIONS, RemoteRegion, Segment, Signal, Transfer,
};
use multirail_core::sim::{Conditions, Fate, Kind};

use crate::party::{MIB, Party, Shared};
use crate::rig::{Arena, Rig, nth_writes};

#[test]
fn one_descriptor_serves_every_peer() {
    let rig = Rig::hostile(1);
    let mut to = Party::new(&rig.engine(4), 0, 3 * MIB);
    for (index, rails) in [4, 2, 1].into_iter().enumerate() {
        let mut from = Party::new(&rig.engine(rails), 1 + index as u32, 3 * MIB);
        let (link, range) = (from.open_link(&rig, &to), index * MIB..(index + 1) * MIB);
        let put = from.put((&link, 0), &to, range.clone(), Some(0));
        from.finish(&rig, put).unwrap();
        to.await_counter(&rig, 0, 1 + index as u64);
        assert!(to.has_same(&from, range));
    }
}

#[test]
fn a_withdrawal_that_peers_answer_needs_no_fence_and_fails_only_the_transfers_that_name_it() {
    for fences in [true, false] {
        let mut conditions = Conditions::calm();
        conditions.fences = fences;
        let rig = Rig::new(0, conditions);
        let (mut from, mut to, link) = Party::pair(&rig, 20 * MIB);
        let mut doomed = Shared::new(to.engine(), 20 * MIB);
        let watch = rig.watch(nth_writes(0..4, Fate::Delay(Duration::from_millis(5))));
        let segments = [from.data.segment(&doomed, 0..20 * MIB)];
        let transfer = Transfer::put(&segments).with_signal(to.signal(0, 1));
        let failing = from.queue.submit(&link, 0, transfer).unwrap();
        let bystander = from.put((&link, 0), &to, 0..MIB, Some(1));

        rig.with_upkeep(|| doomed.withdraw());
        rig.network.guard(doomed.addresses(0..20 * MIB));
        assert_eq!(from.finish(&rig, bystander), Ok(()));
        to.await_counter(&rig, 1, 1);
        // Whatever it had started was allowed to land.
        let outcome = from.finish(&rig, failing);
        assert_eq!(to.counter(0), u64::from(outcome.is_ok()));
        assert_eq!(from.run(&rig, &link, transfer), Err(Error::RegionWithdrawn));
        assert_eq!(
            from.run(&rig, &link, Transfer::get(&segments)),
            Err(Error::RegionWithdrawn)
        );
        let targets = BTreeSet::from_iter(watch.of(Kind::Write).iter().map(|it| it.to));
        assert!(targets.len() == 4 && !to.engine().is_closed());
        rig.network.unguard(doomed.addresses(0..20 * MIB));
    }
}

#[test]
fn a_peer_that_does_not_answer_is_fenced_and_its_signal_is_not_applied_without_its_data() {
    let rig = Rig::calm();
    let (mut from, mut to, link) = Party::pair(&rig, MIB);
    let mut doomed = Shared::new(to.engine(), MIB);
    rig.network.script(nth_writes(1..2, Fate::Hold));
    let segments = [from.data.segment(&doomed, 0..MIB)];
    let transfer = Transfer::put(&segments).with_signal(to.signal(0, 1));
    let failing = from.queue.submit(&link, 0, transfer).unwrap();
    let bystander = from.put((&link, 0), &to, 0..MIB, Some(1));

    let start = rig.network.now();
    doomed.withdraw();
    assert!(rig.network.now().since(start) < Duration::from_millis(300));
    rig.network.guard(doomed.addresses(0..MIB));
    rig.network.release();
    assert_eq!(from.finish(&rig, failing), Err(Error::RegionWithdrawn));
    assert_eq!(from.finish(&rig, bystander), Ok(()));
    to.await_counter(&rig, 1, 1);
    assert!(to.counter(0) == 0 && to.has_same(&from, 0..MIB));
}

#[test]
fn a_run_of_withdrawals_waits_for_a_silent_peer_once() {
    let rig = Rig::calm();
    let (_from, to, _link) = Party::pair(&rig, 8);
    let regions = Vec::from_iter((0..130).map(|_| Shared::new(to.engine(), 8)));
    let start = rig.network.now();
    drop(regions);
    assert!(rig.network.now().since(start) < Duration::from_millis(300));
}

#[test]
fn an_engine_answers_its_own_withdrawal_with_no_other_thread() {
    let rig = Rig::calm();
    let mut party = Party::new(&rig.engine(4), 1, 8);
    let link = party.agent.link(&party.agent.handle()).unwrap();
    party
        .run(&rig, &link, Transfer::put(&[]).with_notification(b""))
        .unwrap();
    let start = rig.network.now();
    party.data.withdraw();
    assert!(rig.network.now().since(start) < Duration::from_millis(1));
}

#[test]
fn a_peer_whose_engine_closes_while_idle_costs_no_fence() {
    let mut conditions = Conditions::calm();
    conditions.fences = false;
    let rig = Rig::new(0, conditions);
    let (from, mut to, _link) = Party::pair(&rig, 8);
    from.engine().close();
    to.data.withdraw();
    assert!(!to.engine().is_closed());
}

#[test]
fn on_rails_that_cannot_fence_a_silent_peer_costs_the_engine() {
    let mut conditions = Conditions::calm();
    conditions.fences = false;
    let rig = Rig::new(0, conditions);
    let (_from, mut to, _link) = Party::pair(&rig, 8);
    to.data.withdraw();
    assert!(to.engine().is_closed());
}

#[test]
fn withdrawing_our_own_region_stops_its_operations_and_no_others() {
    for is_get in [false, true] {
        let rig = Rig::calm();
        let (mut from, mut to, link) = Party::pair(&rig, 20 * MIB);
        let mut doomed = Shared::new(from.engine(), 20 * MIB);
        rig.network.script(|it| {
            if it.len > 8192 {
                Fate::Hold
            } else {
                Fate::Deliver
            }
        });
        let segments = [doomed.segment(&to.data, MIB..20 * MIB)];
        let transfer = if is_get {
            Transfer::get(&segments)
        } else {
            Transfer::put(&segments)
        };
        let failing = from
            .queue
            .submit(&link, 0, transfer.with_signal(to.signal(0, 1)));
        let bystander = from.put((&link, 1), &to, 0..MIB, Some(1));

        doomed.withdraw();
        rig.network.guard(doomed.addresses(0..20 * MIB));
        rig.network.script(|_| Fate::Deliver);
        rig.network.release();
        assert_eq!(
            from.finish(&rig, failing.unwrap()),
            Err(Error::RegionWithdrawn)
        );
        assert_eq!(from.finish(&rig, bystander), Ok(()));
        to.await_counter(&rig, 1, 1);
        assert_eq!(from.run(&rig, &link, transfer), Err(Error::RegionWithdrawn));
        assert_eq!(to.counter(0), 0);
    }
}

#[test]
fn a_stale_descriptor_never_reaches_the_region_that_took_its_place() {
    let rig = Rig::calm();
    let [mut from, to] = [1, 2].map(|name| Party::new(&rig.engine(4), name, 8));
    let arena = Arena::new(to.engine(), 8);
    let export = || {
        arena
            .register(to.engine(), 0..8)
            .unwrap()
            .export(ExportOptions::default())
    };
    let stale = export().unwrap().descriptor();
    let successor = export().unwrap();
    let link = from.open_link(&rig, &to);

    let segments = [Segment::new(from.data.region(), 0, &stale, 0, 8).unwrap()];
    let signal = Transfer::put(&[]).with_signal(Signal::new(&stale, 0, 1).unwrap());
    for transfer in [Transfer::put(&segments), signal] {
        assert_eq!(from.run(&rig, &link, transfer), Err(Error::RegionWithdrawn));
    }
    rig.settle();
    assert_eq!(arena.read(0..8), [0; 8]);
    let segments = [Segment::new(from.data.region(), 0, &successor.descriptor(), 0, 8).unwrap()];
    assert_eq!(from.run(&rig, &link, Transfer::put(&segments)), Ok(()));
}

#[test]
fn a_peer_whose_link_was_closed_under_it_cannot_reach_a_region_that_is_withdrawn_later() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, MIB);
    rig.network.script(nth_writes(0..4, Fate::Hold));
    from.put((&link, 0), &to, 0..MIB, None);
    let Party {
        mut data, agent, ..
    } = to;
    drop(agent);
    data.withdraw();
    rig.network.guard(data.addresses(0..MIB));
    assert_eq!(rig.network.release(), 4);
    rig.settle();
}

#[test]
fn an_engine_has_a_limit_of_regions_and_peers_hear_of_them_all() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 8);
    let mut regions = Vec::from_iter((2..MAX_REGIONS).map(|_| Shared::new(to.engine(), 8)));
    let one_more = to.data.arena.register(to.engine(), 0..8).unwrap();
    let refused = one_more.export(ExportOptions::default());
    assert_eq!(refused.err(), Some(Error::TooManyRegions(MAX_REGIONS)));

    rig.with_upkeep(|| regions[500].withdraw());
    for (index, outcome) in [
        (0, Ok(())),
        (500, Err(Error::RegionWithdrawn)),
        (1021, Ok(())),
    ] {
        let segments = [from.data.segment(&regions[index], 0..8)];
        assert_eq!(from.run(&rig, &link, Transfer::put(&segments)), outcome);
    }
}

#[test]
fn wrong_bounds_regions_and_counters_are_named_and_nothing_moves() {
    let rig = Rig::calm();
    let (mut from, to, link) = Party::pair(&rig, 100);
    let watch = rig.watch(|_| Fate::Deliver);
    for offset in [91, 100, u64::MAX - 9, u64::MAX] {
        let (len, size) = (10, 100);
        let outside = Some(Error::OutsideRegion { offset, len, size });
        assert_eq!(
            Segment::new(from.data.region(), offset, &to.data.remote, 0, 10).err(),
            outside
        );
        assert_eq!(
            Segment::new(from.data.region(), 0, &to.data.remote, offset, 10).err(),
            outside
        );
    }
    let gpu = Arena::of_kind(to.engine(), 8, MemoryKind::Cuda(0));
    let gpu = Shared::with(to.engine(), gpu, ExportOptions::default());
    for (region, offset, cause) in [
        (&to.data.remote, 96, "lie outside a region of 100"),
        (&to.data.remote, 4, "not a multiple of 8"),
        (&gpu.remote, 0, "cannot reach that device memory"),
    ] {
        let error = Signal::new(region, offset, 1).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    for (segment, error) in [
        (from.data.segment(&from.data, 0..8), Error::ForeignRegion),
        (to.data.segment(&to.data, 0..8), Error::ForeignRegistration),
    ] {
        assert_eq!(from.run(&rig, &link, Transfer::put(&[segment])), Err(error));
    }
    assert!(watch.of(Kind::Write).is_empty() && link.check().is_ok());

    let mut bytes = to.data.remote.to_bytes();
    bytes[20] ^= 1;
    assert_eq!(RemoteRegion::from_bytes(&bytes), Err(HandleError::Garbled));
    let handle = to.agent.handle().to_bytes();
    assert_eq!(RemoteRegion::from_bytes(&handle), Err(HandleError::Foreign));
}
