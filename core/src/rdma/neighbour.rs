//! What all of an engine's connections with one peer share: the health of the rails between them,
//! and what has been reported of it.

use core::hash::{Hash, Hasher};

use siphasher::sip::SipHasher13;

use super::health::Health;
use super::heap::{self, List};
use super::{Error, HostName};
use crate::rail::Address;
use crate::sync::{AtomicU32, AtomicU64, FallibleArc, Ordering};
use crate::time::Instant;
use crate::try_lock::TryLock;

const BUCKETS: usize = if cfg!(loom) { 2 } else { 256 };

/// Its atomics order nothing. Only the holder of the engine's lock takes its own, so that is always free.
pub(super) struct Neighbour {
    /// Follows `health`, for the data path.
    shunned: AtomicU32,
    health: TryLock<Health>,
    /// Whether traffic moves off a rail that fails, rather than fail with it.
    pub(super) fails_over: bool,
    pub(super) host: HostName,
    /// The tag of a recent receive from it. A negative one is no rank.
    rank: AtomicU32,
    failure_claims: AtomicU32,
    /// By the driver's clock, and written only by the driver.
    stall_reported_at: AtomicU64,
}

impl Neighbour {
    pub(super) fn new(
        host: HostName,
        rails: usize,
        may_fail_over: bool,
    ) -> Result<FallibleArc<Self>, Error> {
        let fails_over = may_fail_over && rails > 1;
        heap::share(Self {
            shunned: AtomicU32::new(0),
            health: TryLock::new(Health::new(rails, fails_over)),
            fails_over,
            host,
            rank: AtomicU32::new(u32::MAX),
            failure_claims: AtomicU32::new(0),
            stall_reported_at: AtomicU64::new(0),
        })
    }

    pub(super) fn note_rank(&self, tag: i32) {
        self.rank.store(tag.cast_unsigned(), Ordering::Relaxed);
    }

    pub(super) fn rank(&self) -> Option<u32> {
        self.rank
            .load(Ordering::Relaxed)
            .cast_signed()
            .try_into()
            .ok()
    }

    pub(super) fn failure_claims(&self) -> u32 {
        self.failure_claims.load(Ordering::Relaxed)
    }

    /// Makes a claim, unless there has been one since there were `before`.
    pub(super) fn claim_failure(&self, before: u32) -> bool {
        (self.failure_claims).fetch_max(before.saturating_add(1), Ordering::Relaxed) == before
    }

    /// Whether to report a stall that began at `since`: not if another was while it lasted.
    pub(super) fn claim_stall(&self, since: Instant, now: Instant) -> bool {
        let is_news = self.stall_reported_at.load(Ordering::Relaxed) <= since.0;
        if is_news {
            self.stall_reported_at.store(now.0, Ordering::Relaxed);
        }
        is_news
    }

    /// The rails not to use, a bit for each.
    #[inline(always)]
    pub(super) fn shunned(&self) -> u8 {
        self.shunned.load(Ordering::Relaxed) as u8
    }

    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Health) -> T) -> T {
        let mut health = self.health.try_lock().expect("only the driver locks it");
        let result = action(&mut health);
        self.shunned
            .store(health.shunned().into(), Ordering::Relaxed);
        result
    }
}

/// An engine's neighbours, by a keyed hash of their addresses.
pub(super) struct Neighbours {
    buckets: [List<(u64, FallibleArc<Neighbour>)>; BUCKETS],
    next_to_sweep: AtomicU32,
    count: AtomicU32,
    key: u64,
    may_fail_over: bool,
}

impl Neighbours {
    pub(super) fn new(key: u64, may_fail_over: bool) -> Self {
        Self {
            buckets: core::array::from_fn(|_| List::new()),
            next_to_sweep: AtomicU32::new(0),
            count: AtomicU32::new(0),
            key,
            may_fail_over,
        }
    }

    /// The one with these stable endpoints. Two threads that race may each get their own, which
    /// costs only some probes.
    pub(super) fn at(
        &self,
        addresses: &[Address],
        host: HostName,
    ) -> Result<FallibleArc<Neighbour>, Error> {
        let mut hasher = SipHasher13::new_with_keys(self.key, 0);
        addresses.hash(&mut hasher);
        let name = hasher.finish();
        let bucket = name as usize % BUCKETS;
        self.sweep_one_of(bucket);
        let known = self.buckets[bucket]
            .with(|all| Some(all.iter().find(|(own, _)| *own == name)?.1.clone()));
        if let Some(known) = known {
            return Ok(known);
        }
        let neighbour = Neighbour::new(host, addresses.len(), self.may_fail_over)?;
        self.buckets[bucket].push((name, neighbour.clone()))?;
        self.count.fetch_add(1, Ordering::Relaxed);
        Ok(neighbour)
    }

    pub(super) fn count(&self) -> usize {
        self.count.load(Ordering::Relaxed) as usize
    }

    /// Shows each that is in use to `look`, which runs under a spin lock.
    pub(super) fn for_each(&self, mut look: impl FnMut(&Neighbour)) {
        for bucket in &self.buckets {
            bucket.with(|all| {
                let used = all
                    .iter()
                    .filter(|(_, it)| FallibleArc::strong_count(it) > 1);
                used.for_each(|(_, neighbour)| look(neighbour));
            });
        }
    }

    /// Forgets a neighbour that nothing refers to, if the next bucket has one.
    pub(super) fn sweep(&self) {
        self.sweep_one_of(self.next_to_sweep.fetch_add(1, Ordering::Relaxed) as usize % BUCKETS);
    }

    fn sweep_one_of(&self, bucket: usize) {
        let unused = self.buckets[bucket].with(|all| {
            let position = all
                .iter()
                .position(|(_, neighbour)| FallibleArc::strong_count(neighbour) == 1);
            all.swap_remove_back(position?)
        });
        (self.count).fetch_sub(unused.is_some().into(), Ordering::Relaxed);
    }
}
