//! Models of the registration cache. Under loom it has two shards.
#![cfg(loom)]

use std::convert::Infallible;
use std::sync::Arc;

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::mr_cache::{Lease, MrCache};
use multirail_loom_tests::{Bound, Outcomes, Payload, Shared, explore};

const PAGE: usize = 4096;

/// Dropping it writes the key, so loom reports a use that is not ordered before that.
struct Registration {
    key: Payload,
    _alive: Arc<()>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.key.bump();
    }
}

struct Device {
    cache: MrCache<Registration>,
    alive: Arc<()>,
}

impl Device {
    fn new() -> Shared<Self> {
        Self::with(MrCache::new(PAGE))
    }

    fn keeping_one() -> Shared<Self> {
        Self::with(MrCache::keeping_idle(PAGE, 1))
    }

    fn with(cache: MrCache<Registration>) -> Shared<Self> {
        Shared::new(Self {
            cache,
            alive: Arc::new(()),
        })
    }

    /// Leases `pages`, registering them under `key` on a miss.
    fn lease(&self, pages: std::ops::Range<usize>, key: usize) -> Lease<Registration> {
        let memory = Memory::new(pages.start * PAGE, pages.len() * PAGE, MemoryKind::Host);
        let register = |_: &Memory| {
            Ok::<_, Infallible>(Registration {
                key: Payload::new(key),
                _alive: Arc::clone(&self.alive),
            })
        };
        let lease = self.cache.acquire(&memory, register).unwrap();
        assert!(lease.memory().contains(memory.start, memory.len));
        lease
    }

    fn registrations(&self) -> usize {
        Arc::strong_count(&self.alive) - 1
    }
}

#[test]
fn two_racing_misses_leave_one_registration() {
    explore(Bound::Exhaustive, || {
        let device = Device::new();
        let other = device.spawn(|device| device.lease(0..1, 10));
        let leases = [device.lease(0..1, 20), other.join()];
        assert_eq!(leases[0].key.get(), leases[1].key.get());
        assert_eq!(device.registrations(), 1);
        drop(leases);
        assert_eq!(device.registrations(), 0);
    });
}

#[test]
fn three_racing_misses_across_shards_leave_one_registration() {
    explore(Bound::Preemptions(3), || {
        let device = Device::new();
        let [a, b] = [10, 20].map(|key| device.spawn(move |device| device.lease(3..5, key)));
        let leases = [device.lease(3..5, 30), a.join(), b.join()];
        assert!(
            leases
                .iter()
                .all(|lease| lease.key.get() == leases[0].key.get())
        );
        assert_eq!(device.registrations(), 1);
    });
}

#[test]
fn a_hit_races_the_last_release() {
    explore(Bound::Preemptions(5), || {
        let device = Device::new();
        let creator = device.lease(0..1, 10);
        let other = device.spawn(|device| device.lease(0..1, 20).key.get());
        drop(creator);
        assert_ne!(device.lease(0..1, 30).key.get(), 10);
        assert!([10, 20, 30].contains(&other.join()));
        assert_eq!(device.registrations(), 0);
    });
}

#[test]
fn overlapping_ranges_across_shards_race_a_release() {
    explore(Bound::Preemptions(3), || {
        let device = Device::new();
        // Four pages make a cell, and cells 0 and 1 hash to different shards.
        let creator = device.lease(2..6, 10);
        let inside = device.spawn(|device| device.lease(4..5, 20));
        let astride = device.spawn(|device| device.lease(3..7, 30));
        drop(creator);
        let (inside, astride) = (inside.join(), astride.join());
        assert_eq!(astride.key.get(), 30);
        assert_eq!(
            device.registrations(),
            if inside.key.get() == 30 { 1 } else { 2 }
        );
        for page in [3, 6] {
            assert_eq!(device.lease(page..page + 1, 40).key.get(), 30);
        }
        assert_eq!(device.lease(2..3, 50).key.get(), 50);
    });
}

#[test]
fn racing_misses_leave_one_idle_registration() {
    explore(Bound::Exhaustive, || {
        let device = Device::keeping_one();
        let other = device.spawn(|device| device.lease(0..1, 10).key.get());
        let key = device.lease(0..1, 20).key.get();
        assert_eq!((other.join(), device.registrations()), (key, 1));
        // Only one whose leases were all counted out is idle.
        device.cache.evict_idle();
        assert_eq!(device.registrations(), 0);
    });
}

#[test]
fn a_hit_races_an_eviction() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Exhaustive, || {
        let device = Device::keeping_one();
        drop(device.lease(0..1, 10));
        let newer = device.lease(1..2, 20);
        let other = device.spawn(|device| device.lease(0..1, 30));
        drop(newer);
        let lease = other.join();
        let key = lease.key.get();
        OUTCOMES.note(if key == 10 { "hit" } else { "evicted" });
        assert_eq!(device.registrations(), 2);
        drop(lease);
        assert_eq!(device.registrations(), 1);
        assert_eq!(device.lease(0..1, 40).key.get(), key);
    });
    OUTCOMES.assert_were(["hit", "evicted"]);
}

#[test]
fn an_invalidation_races_a_release_and_a_hit() {
    static OUTCOMES: Outcomes = Outcomes::new();
    explore(Bound::Preemptions(3), || {
        let device = Device::keeping_one();
        let creator = device.lease(0..2, 10);
        let releaser = device.spawn(|_| drop(creator));
        // Only the first page is freed, so the second may still be acquired.
        let neighbour = device.spawn(|device| device.lease(1..2, 20).key.get());
        (device.cache).invalidate(&Memory::new(0, PAGE, MemoryKind::Host));
        let successor = device.lease(0..2, 30);
        assert_eq!(successor.key.get(), 30);
        releaser.join();
        let (outcome, idle) = match neighbour.join() {
            10 => ("before", 0),
            20 => ("between", 1),
            _ => ("after", 0),
        };
        OUTCOMES.note(outcome);
        assert_eq!(device.registrations(), 1 + idle);
        device.cache.evict_idle();
        assert_eq!(device.lease(0..2, 40).key.get(), 30);
    });
    OUTCOMES.assert_were(["before", "between", "after"]);
}
