use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::convert::Infallible;
use core::sync::atomic::{AtomicUsize, Ordering};

use proptest::prelude::*;
use static_assertions::assert_impl_all;

use super::*;
use crate::memory::MemoryKind;
use crate::testing::{on_flaky_threads, seeded};

assert_impl_all!(MrCache<u8>: Send, Sync);
assert_impl_all!(Lease<u8>: Send, Sync);

const PAGE: usize = 4096;
const DMABUF: DmaBuf = DmaBuf { fd: 3, offset: 0 };

fn host(start: usize, len: usize) -> Memory {
    Memory::new(start, len, MemoryKind::Host)
}

fn acquire<R: Send + Sync>(cache: &MrCache<R>, memory: Memory, on_miss: R) -> Lease<R> {
    cache
        .acquire(&memory, |_| Ok::<_, Infallible>(on_miss))
        .unwrap()
}

/// A registration that counts how many of its kind are alive.
struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(live: &'a AtomicUsize) -> Self {
        live.fetch_add(1, Ordering::Relaxed);
        Self(live)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        assert!(self.0.fetch_sub(1, Ordering::Relaxed) > 0);
    }
}

#[test]
fn small_buffers_that_share_a_page_outlive_the_first() {
    let (live, cache) = (AtomicUsize::new(0), MrCache::new(PAGE));
    let buffers = [PAGE + 8, PAGE + 200, 2 * PAGE - 50].map(|start| host(start, 100));
    let [first, second, across] =
        buffers.map(|buffer| acquire(&cache, buffer, Counted::new(&live)));
    drop(first);
    assert_eq!(*second.memory(), host(PAGE, PAGE));
    assert_eq!(*across.memory(), host(PAGE, 2 * PAGE));
    assert_eq!(live.load(Ordering::Relaxed), 2);
    drop(second);
    assert_eq!(live.load(Ordering::Relaxed), 1);
    drop(across);
    assert_eq!(live.load(Ordering::Relaxed), 0);
}

#[test]
fn every_part_of_a_huge_range_hits() {
    let cache = MrCache::new(PAGE);
    for (start, len) in [(3 << 35, 80 << 30), (PAGE, usize::MAX - 2 * PAGE + 1)] {
        let _whole = acquire(&cache, host(start, len), "whole");
        for offset in (0..len).step_by(len / 1000).chain([len - 1]) {
            assert_eq!(*acquire(&cache, host(start + offset, 1), "part"), "whole");
        }
        assert_eq!(*acquire(&cache, host(start - 1, 2), "astride"), "astride");
    }
}

#[test]
fn refuses_empty_and_overflowing_ranges() {
    let cache = MrCache::new(PAGE);
    for memory in [
        host(PAGE + 1, 0),
        host(usize::MAX, 2),
        host(usize::MAX - 9, 1),
    ] {
        let outcome = cache.acquire(&memory, |_| Ok::<_, Infallible>(()));
        assert_eq!(outcome.err(), Some(AcquireError::BadRange));
    }
}

#[test]
fn a_disabled_cache_registers_every_time() {
    let cache = MrCache::disabled(PAGE);
    let leases = [1, 2].map(|key| acquire(&cache, host(10, 10), key));
    assert_eq!((*leases[0], *leases[1]), (1, 2));
    assert_eq!(*leases[1].memory(), host(0, PAGE));
}

#[test]
fn the_loser_of_a_race_gets_the_winners_registration() {
    for cache in [MrCache::new(PAGE), MrCache::keeping_idle(PAGE, 1)] {
        let mut winner = None;
        // This would deadlock if a lock were held while registering.
        let loser = cache.acquire(&host(0, 1), |_| {
            winner = Some(acquire(&cache, host(0, 1), "winner"));
            Ok::<_, Infallible>("loser")
        });
        assert_eq!(*loser.unwrap(), "winner");
    }
}

#[test]
fn a_registration_may_use_the_cache_as_it_is_dropped() {
    struct Nested(#[expect(dead_code, reason = "only dropped")] Option<Lease<Nested>>);
    type Ending = fn(&MrCache<Nested>);
    let endings: [(_, Ending); 4] = [
        (MrCache::new(PAGE), |_| ()),
        (MrCache::keeping_idle(PAGE, 0), |_| ()),
        (MrCache::keeping_idle(PAGE, 2), MrCache::evict_idle),
        (MrCache::keeping_idle(PAGE, 2), |cache| {
            cache.invalidate(&host(0, 1))
        }),
    ];
    for (cache, end) in endings {
        let inner = acquire(&cache, host(0, 1), Nested(None));
        drop(acquire(&cache, host(0, 2 * PAGE), Nested(Some(inner))));
        end(&cache);
        assert!(cache.acquire(&host(0, 1), |_| Err("miss")).is_err());
    }
}

#[test]
fn a_lease_outlives_its_cache() {
    let live = AtomicUsize::new(0);
    let lease = acquire(&MrCache::new(PAGE), host(0, 1), Counted::new(&live));
    assert_eq!(live.load(Ordering::Relaxed), 1);
    drop(lease);
    assert_eq!(live.load(Ordering::Relaxed), 0);
}

#[test]
fn idle_registrations_go_with_their_cache_though_a_lease_remains() {
    let (live, cache) = (AtomicUsize::new(0), MrCache::keeping_idle(PAGE, 4));
    let [idle, first, last] =
        [0, 1, 2].map(|page| acquire(&cache, host(page * PAGE, 1), Counted::new(&live)));
    drop(idle);
    assert_eq!(live.load(Ordering::Relaxed), 3);
    drop(cache);
    assert_eq!(live.load(Ordering::Relaxed), 2);
    drop(first);
    assert_eq!(live.load(Ordering::Relaxed), 1);
    drop(last);
}

#[test]
fn an_invalidated_lease_does_not_release_its_successor() {
    let cache = MrCache::keeping_idle(PAGE, 0);
    let old = acquire(&cache, host(0, 1), "old");
    cache.invalidate(&host(0, 1));
    let _new = acquire(&cache, host(0, 1), "new");
    drop(old);
    assert_eq!(*acquire(&cache, host(0, 1), "newer"), "new");
}

#[test]
fn invalidation_reaches_exactly_the_registered_pages() {
    let cache = MrCache::keeping_idle(PAGE, 1);
    for (start, len, is_kept) in [
        (0, PAGE, true),
        (2 * PAGE, usize::MAX, true),
        (PAGE, 0, true),
        (usize::MAX, 9, true),
        (0, PAGE + 1, false),
        (2 * PAGE - 1, usize::MAX, false),
    ] {
        drop(acquire(&cache, host(PAGE + 8, 8), ()));
        cache.invalidate(&host(start, len));
        let hit = cache.acquire(&host(PAGE, 1), |_| Err("miss"));
        assert_eq!(hit.is_ok(), is_kept, "{len} bytes from {start}");
    }
}

#[test]
fn threads_on_overlapping_ranges_release_everything() {
    let (live, cache) = (AtomicUsize::new(0), MrCache::new(PAGE));
    on_flaky_threads(4, |thread| {
        for round in 0..20_000 {
            let memory = host(round % 7 * PAGE, (1 + (round + thread) % 9) * PAGE);
            let lease = acquire(&cache, memory, Counted::new(&live));
            assert!(lease.memory().contains(memory.start, memory.len));
        }
    });
    assert_eq!(live.load(Ordering::Relaxed), 0);
}

fn memory() -> impl Strategy<Value = Memory> {
    let kind =
        prop::sample::select(&[MemoryKind::Host, MemoryKind::Cuda(0), MemoryKind::Cuda(1)][..]);
    let len = prop_oneof![1..PAGE, 1..8 * PAGE, 1..100 * PAGE];
    (0..70 * PAGE, len, kind, any::<bool>(), 0..2u64).prop_map(
        |(start, len, kind, dmabuf, allocation)| Memory {
            allocation,
            dmabuf: dmabuf.then_some(DMABUF),
            ..Memory::new(start, len, kind)
        },
    )
}

fn serves(registered: &Memory, wanted: &Memory) -> bool {
    (registered.kind, registered.dmabuf) == (wanted.kind, wanted.dmabuf)
        && registered.allocation == wanted.allocation
        && registered.contains(wanted.start, wanted.len)
}

fn overlap(a: &Memory, b: &Memory) -> bool {
    (a.kind, a.allocation) == (b.kind, b.allocation)
        && a.start < b.start + b.len
        && b.start < a.start + a.len
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn agrees_with_a_list(
        steps in prop::collection::vec(
            (memory(), prop::option::weighted(0.6, any::<prop::sample::Index>())),
            0..200,
        ),
    ) {
        let (live, cache) = (AtomicUsize::new(0), MrCache::new(PAGE));
        // Each lease with the step that took it; a registration names the step that made it.
        let mut leases: Vec<(usize, Lease<(usize, Counted)>)> = Vec::new();
        for (step, (wanted, release)) in steps.into_iter().enumerate() {
            let lease = acquire(&cache, wanted, (step, Counted::new(&live)));
            let hits: Vec<usize> = leases
                .iter()
                .filter(|(taken, lease)| *taken == lease.0 && serves(lease.memory(), &wanted))
                .map(|(taken, _)| *taken)
                .collect();
            if hits.is_empty() {
                let unit = if wanted.dmabuf.is_some() { 1 } else { PAGE };
                let start = wanted.start / unit * unit;
                let len = (wanted.start + wanted.len).next_multiple_of(unit) - start;
                prop_assert_eq!((lease.0, *lease.memory()), (step, Memory { start, len, ..wanted }));
            } else {
                prop_assert!(hits.contains(&lease.0));
            }
            leases.push((step, lease));
            if let Some(pick) = release {
                drop(leases.swap_remove(pick.index(leases.len())));
            }
            let leased: BTreeSet<_> = leases.iter().map(|held| held.1.0).collect();
            prop_assert_eq!(live.load(Ordering::Relaxed), leased.len());
        }
    }

    #[test]
    fn keeping_idle_agrees_with_a_queue(
        idle_max in 0..8usize,
        steps in prop::collection::vec((0..40, memory(), any::<prop::sample::Index>()), 0..300),
    ) {
        // Each step has a count of its own, so it shows which registrations are alive.
        let live: Vec<_> = steps.iter().map(|_| AtomicUsize::new(0)).collect();
        let cache = MrCache::keeping_idle(PAGE, idle_max);
        let mut leases: Vec<Lease<(usize, Counted)>> = Vec::new();
        let (mut listed, mut idle) = (BTreeMap::<usize, Memory>::new(), Vec::new());
        for (step, (operation, wanted, pick)) in steps.into_iter().enumerate() {
            let mut keep = idle_max;
            match operation {
                0 => {
                    cache.evict_idle();
                    keep = 0;
                }
                1..4 => {
                    cache.invalidate(&wanted);
                    listed.retain(|_, memory| !overlap(memory, &wanted));
                    idle.retain(|made| listed.contains_key(made));
                }
                4..22 if !leases.is_empty() => {
                    let made = leases.swap_remove(pick.index(leases.len())).0;
                    if listed.contains_key(&made) && leases.iter().all(|lease| lease.0 != made) {
                        idle.push(made);
                    }
                }
                _ => {
                    // Random ranges alone would seldom hit.
                    let again = listed.values().nth(pick.index(2 * listed.len() + 1));
                    let wanted = again.copied().unwrap_or(wanted);
                    let lease = acquire(&cache, wanted, (step, Counted::new(&live[step])));
                    if listed.values().any(|memory| serves(memory, &wanted)) {
                        prop_assert!(listed.get(&lease.0).is_some_and(|it| serves(it, &wanted)));
                        idle.retain(|&made| made != lease.0);
                    } else {
                        prop_assert_eq!(lease.0, step);
                        listed.insert(step, *lease.memory());
                    }
                    leases.push(lease);
                }
            }
            for evicted in idle.drain(..idle.len().saturating_sub(keep)) {
                listed.remove(&evicted);
            }
            let alive = (0..=step).filter(|&made| live[made].load(Ordering::Relaxed) > 0);
            let expected = leases.iter().map(|lease| lease.0).chain(idle.iter().copied());
            prop_assert_eq!(BTreeSet::from_iter(alive), BTreeSet::from_iter(expected));
        }
    }
}
