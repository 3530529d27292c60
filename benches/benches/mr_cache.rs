//! Lease a registration and release it. Two threads never ask for the same region.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::hint::black_box;
use std::sync::{Arc, Mutex};

use criterion::Criterion;
use crossbeam_skiplist::SkipMap;
use multirail_benches::{on_one_and_two_threads, run};
use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::mr_cache::{Lease, MrCache};

const PAGE: usize = 4096;
const REGION_BYTES: usize = 1 << 20;

fn region(index: usize) -> Memory {
    let start = 0x7f00_0000_0000 + index * (REGION_BYTES + PAGE);
    Memory::new(start, REGION_BYTES, MemoryKind::Host)
}

fn lease(cache: &MrCache<()>, memory: Memory) -> Lease<()> {
    cache.acquire(&memory, |_| Ok::<_, Infallible>(())).unwrap()
}

/// Measures hits among `regions`, of which the threads cycle through `used`.
///
/// The alternatives look only at the nearest earlier start, which is enough where nothing overlaps.
fn hits(criterion: &mut Criterion, regions: usize, used: usize) {
    let cache = MrCache::new(PAGE);
    let _creators: Vec<_> = (0..regions)
        .map(|index| lease(&cache, region(index)))
        .collect();
    let entries = || {
        (0..regions)
            .map(region)
            .map(|memory| (memory.start, Arc::new(memory)))
    };
    let tree = Mutex::new(entries().collect::<BTreeMap<_, _>>());
    let skiplist: SkipMap<_, _> = entries().collect();

    // A large prime stride visits a thread's regions in an order that defeats prefetching.
    let share = used / 2;
    let pick =
        |thread: usize, n: usize| region((thread * share + n * 7919 % share) * (regions / used));
    let orders: [Vec<_>; 2] = [0, 1].map(|thread| (0..8192).map(|n| pick(thread, n)).collect());
    let wanted = |thread: usize, n: usize| orders[thread][n % 8192];

    let name = |alternative| format!("mr_cache/hit {used} of {regions}/{alternative}");
    on_one_and_two_threads(criterion, &name("ours"), |thread, n| {
        let hit = cache.acquire(&wanted(thread, n), |_| Err("a miss"));
        drop(black_box(hit.unwrap()));
    });
    on_one_and_two_threads(criterion, &name("mutex"), |thread, n| {
        let Memory { start, len, .. } = wanted(thread, n);
        let hit = Arc::clone(tree.lock().unwrap().range(..=start).next_back().unwrap().1);
        assert!(black_box(hit).contains(start, len));
    });
    on_one_and_two_threads(criterion, &name("crossbeam-skiplist"), |thread, n| {
        let Memory { start, len, .. } = wanted(thread, n);
        let hit = skiplist.upper_bound(std::ops::Bound::Included(&start));
        assert!(black_box(hit.unwrap()).value().contains(start, len));
    });
}

/// Measures a miss and its release, with a registration that costs nothing.
fn misses(criterion: &mut Criterion, name: &str, resident: impl Fn(usize) -> Memory) {
    let cache = MrCache::new(PAGE);
    let _creators: Vec<_> = (0..10_000)
        .map(|index| lease(&cache, resident(index)))
        .collect();
    on_one_and_two_threads(
        criterion,
        &format!("mr_cache/miss among 10000 {name}"),
        |thread, n| {
            let start = (1 + thread * 4096 + n % 4096) * 3 * PAGE;
            drop(black_box(lease(
                &cache,
                Memory::new(start, 2 * PAGE, MemoryKind::Host),
            )));
        },
    );
}

fn main() {
    run(|criterion| {
        for (regions, used) in [(16, 16), (10_000, 16), (10_000, 10_000)] {
            hits(criterion, regions, used);
        }
        misses(criterion, "alike", region);
        misses(criterion, "of 4 KiB to 2 GiB", |index| {
            Memory::new((index + 1) << 32, PAGE << (index % 20), MemoryKind::Host)
        });
    });
}
