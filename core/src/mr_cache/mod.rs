//! A cache of memory registrations, which holds each one exactly as long as it is in use.
//! For an owner who tells it of frees, it can also [keep idle ones](MrCache::keeping_idle).
//!
//! # Threads
//!
//! Each device has one cache. It is used by the threads that register and deregister memory, which
//! in the plugin are those on which NCCL calls `regMr` and `deregMr`. A data call never searches it.
//!
//! Every operation is **blocking**. A hit takes one shard's spin lock at a time, for one O(log n)
//! search. Adding or removing a range also takes one lock for the whole cache. A cache that keeps
//! idle registrations has only one lock, which each hit and each lease's drop takes for O(log n) steps.
//! Nothing is registered, deregistered, allocated or freed under a lock. There is no unsafe code.
//!
//! # Trusted
//!
//! The same addresses with the same kind and [`allocation`](Memory::allocation) are the same
//! memory, through any dmabuf. The cache does not watch the address space. The plugin derives a GPU
//! range's `allocation` from CUDA's buffer id of each mapping in it (its tests `stale_memory::*`).
//! Host memory has none, so it must stay mapped while it is registered. NCCL does not say when it
//! frees memory, so the plugin keeps no idle registration.
//!
//! # Evidence
//!
//! Models are in `loom-tests/tests/mr_cache.rs`, and tests beside this module.
//!
//! | Invariant | Evidence |
//! | --- | --- |
//! | A range hits exactly if a listed range of its kind and its allocation covers it. | tests `agrees_with_a_list`, `every_part_of_a_huge_range_hits`; model `overlapping_ranges_across_shards_race_a_release` |
//! | Racing misses leave one registration. | models `two_racing_misses_leave_one_registration`, `three_racing_misses_across_shards_leave_one_registration` |
//! | Unless idle ones are kept, no hit starts after the creator's lease is dropped. | model `a_hit_races_the_last_release` |
//! | A registration is dropped once: with its last lease, unless it is kept. | test `small_buffers_that_share_a_page_outlive_the_first`; the models above |
//! | The idle registrations are the most recently used, up to the limit. | test `keeping_idle_agrees_with_a_queue`; models `a_hit_races_an_eviction`, `racing_misses_leave_one_idle_registration` |
//! | What was invalidated never hits again, and is not kept. | the same test; model `an_invalidation_races_a_release_and_a_hit` |
//! | No lock is held while registering or deregistering. | tests `the_loser_of_a_race_gets_the_winners_registration`, `a_registration_may_use_the_cache_as_it_is_dropped` |
//! | Searches stay logarithmic however ranges overlap. | test `stays_balanced_and_agrees_with_a_set` |
//! | A failed insertion changes and leaks nothing. | `core/tests/fail_each_step.rs` |

use core::ops::Deref;

use crossbeam_utils::CachePadded;

use self::index::Index;
use self::lru::Lru;
use self::span::Span;
use crate::memory::{DmaBuf, Memory};
use crate::sync::{Arc, FallibleArc, try_share};

mod index;
mod lru;
mod span;
#[cfg(test)]
mod tests;
mod tree;

/// Why [`MrCache::acquire`] gave no lease. The cache is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AcquireError<E> {
    /// The range is empty, or it or its last page reaches the end of the address space.
    #[error("the range is empty or overflows the address space")]
    BadRange,
    /// The heap is exhausted.
    #[error("out of memory")]
    OutOfMemory,
    /// Registering failed.
    #[error(transparent)]
    Register(E),
}

struct Region<R> {
    memory: Memory,
    registration: R,
}

/// The padding keeps the reference counts of different regions on different cache lines.
type SharedRegion<R> = FallibleArc<CachePadded<Region<R>>>;

/// Where a cache lists its regions.
#[expect(
    clippy::large_enum_variant,
    reason = "a cache has one, and a box would slow each hit"
)]
enum Table<R> {
    /// A region is listed while its creator's lease lives.
    Index(Index<SharedRegion<R>>),
    /// A region is listed until it is evicted or invalidated.
    Lru(Lru<SharedRegion<R>>),
}

impl<R> Table<R> {
    #[cold]
    fn release(&self, region: &SharedRegion<R>) {
        let span = Span::of(&region.memory);
        match self {
            Self::Index(index) => index.remove(span),
            Self::Lru(lru) => lru.release(span, |listed| FallibleArc::ptr_eq(listed, region)),
        }
    }
}

/// Shares registrations `R` between all users of the same memory.
///
/// A range hits if it lies inside one registered range of the same kind and allocation, and both or
/// neither go through a dmabuf. Descriptors are not compared: each export of a buffer makes a new one.
///
/// A registration serves hits only while the lease that created it lives. After that its memory
/// may have been freed and mapped anew, so only the remaining leases go on using it.
/// [`keeping_idle`](Self::keeping_idle) lifts that limit.
///
/// ```
/// use core::convert::Infallible;
/// use multirail_core::memory::{Memory, MemoryKind};
/// use multirail_core::mr_cache::MrCache;
///
/// let cache = MrCache::new(4096);
/// let host = |start, len| Memory::new(start, len, MemoryKind::Host);
///
/// let first = cache.acquire(&host(0x1100, 100), |_| Ok::<_, Infallible>("key 1"))?;
/// assert_eq!(*first.memory(), host(0x1000, 4096));
///
/// let second = cache.acquire(&host(0x1800, 100), |_| Ok::<_, Infallible>("key 2"))?;
/// assert_eq!(*second, "key 1");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("MrCache(pages of {page_size}, enabled: {})", table.is_some())]
pub struct MrCache<R> {
    page_size: usize,
    /// `None` if the cache is switched off.
    table: Option<Arc<Table<R>>>,
}

impl<R: Send + Sync> MrCache<R> {
    /// An empty cache, which takes a little over 2 MiB.
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub fn new(page_size: usize) -> Self {
        Self::with_table(page_size, Some(Table::Index(Index::new())))
    }

    /// An empty cache that keeps up to `idle_max` registrations that have no lease, and evicts the
    /// one that has been idle longest. Dropping the cache drops them.
    ///
    /// Its owner must [`invalidate`](Self::invalidate) memory before freeing it. Otherwise new memory
    /// at the same addresses would get the registration of the old pages.
    ///
    /// ```
    /// use core::convert::Infallible;
    /// use multirail_core::memory::{Memory, MemoryKind};
    /// use multirail_core::mr_cache::MrCache;
    ///
    /// let cache = MrCache::keeping_idle(4096, 64);
    /// let tensor = Memory::new(0x10000, 8192, MemoryKind::Cuda(0));
    /// let acquire = |key| cache.acquire(&tensor, |_| Ok::<_, Infallible>(key));
    ///
    /// drop(acquire("key 1")?);
    /// assert_eq!(*acquire("key 2")?, "key 1");
    /// cache.invalidate(&tensor);
    /// assert_eq!(*acquire("key 3")?, "key 3");
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub fn keeping_idle(page_size: usize, idle_max: usize) -> Self {
        Self::with_table(page_size, Some(Table::Lru(Lru::new(idle_max))))
    }

    /// A cache that never hits. It still rounds ranges out to pages.
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub fn disabled(page_size: usize) -> Self {
        Self::with_table(page_size, None)
    }

    fn with_table(page_size: usize, table: Option<Table<R>>) -> Self {
        assert!(page_size.is_power_of_two(), "bad page size {page_size}");
        Self {
            page_size,
            table: table.map(Arc::new),
        }
    }

    /// Leases a registration that covers `memory`, calling `register` if there is none.
    ///
    /// `register` gets a plain range rounded out to pages, or a dmabuf range as it is, and runs
    /// with no lock held. If another thread covers the range meanwhile, its result is dropped.
    ///
    /// A hit does not allocate. It may spin while another thread searches or edits the same shard.
    ///
    /// # Errors
    ///
    /// See [`AcquireError`].
    #[inline(always)]
    pub fn acquire<E>(
        &self,
        memory: &Memory,
        register: impl FnOnce(&Memory) -> Result<R, E>,
    ) -> Result<Lease<R>, AcquireError<E>> {
        let Some(memory) = self.widen(memory) else {
            return Err(AcquireError::BadRange);
        };
        if let Some(Table::Index(index)) = self.table.as_deref()
            && let Some(region) = index.find(Span::of(&memory))
        {
            return Ok(Lease::unlisted(region));
        }
        self.acquire_unindexed(memory, register)
    }

    /// Tells a cache that [keeps idle registrations](Self::keeping_idle) that `memory` is about to be
    /// freed. Other caches ignore this.
    ///
    /// No registration of that kind and allocation that overlaps it will hit again, with or without
    /// a dmabuf. This drops the idle ones, except any that another thread is just releasing or
    /// evicting. The others go with their last lease.
    ///
    /// The memory must not be acquired again until it has been freed and allocated anew.
    pub fn invalidate(&self, memory: &Memory) {
        let len = memory.len.min(usize::MAX - memory.start);
        let Some(lru) = self.lru().filter(|_| len > 0) else {
            return;
        };
        // A span tells only whether there is a dmabuf, not which.
        for dmabuf in [None, Some(DmaBuf { fd: -1, offset: 0 })] {
            lru.invalidate(Span::of(&Memory {
                len,
                dmabuf,
                ..*memory
            }));
        }
    }

    /// Drops every idle registration, as when registering has failed for lack of keys or of
    /// memory that may be pinned.
    pub fn evict_idle(&self) {
        if let Some(lru) = self.lru() {
            lru.evict_idle();
        }
    }

    /// All of `acquire` but a hit in an index, which is inlined.
    #[cold]
    #[inline(never)]
    fn acquire_unindexed<E>(
        &self,
        memory: Memory,
        register: impl FnOnce(&Memory) -> Result<R, E>,
    ) -> Result<Lease<R>, AcquireError<E>> {
        let span = Span::of(&memory);
        let listed = |region| Lease {
            listed_in: self.table.clone(),
            region,
        };
        if let Some(region) = self.lru().and_then(|lru| lru.lease(span)) {
            return Ok(listed(region));
        }
        let registration = register(&memory).map_err(AcquireError::Register)?;
        let region = CachePadded::new(Region {
            memory,
            registration,
        });
        let region = try_share(region).ok_or(AcquireError::OutOfMemory)?;
        let winner = match self.table.as_deref() {
            Some(Table::Index(index)) => index
                .insert(span, &region)
                .map(|it| it.map(Lease::unlisted)),
            Some(Table::Lru(lru)) => lru.insert(span, &region).map(|it| it.map(listed)),
            None => Ok(None),
        };
        let winner = winner.map_err(|_| AcquireError::OutOfMemory)?;
        Ok(winner.unwrap_or_else(|| listed(region)))
    }

    /// What to register for `memory`.
    fn widen(&self, memory: &Memory) -> Option<Memory> {
        let slack = match memory.dmabuf {
            Some(_) => 0,
            None => self.page_size - 1,
        };
        let start = memory.start & !slack;
        let end = memory.start.checked_add(memory.len)?.checked_add(slack)? & !slack;
        (memory.len > 0).then_some(Memory {
            start,
            len: end - start,
            ..*memory
        })
    }
}

impl<R> MrCache<R> {
    fn lru(&self) -> Option<&Lru<SharedRegion<R>>> {
        match self.table.as_deref()? {
            Table::Lru(lru) => Some(lru),
            Table::Index(_) => None,
        }
    }
}

impl<R> Drop for MrCache<R> {
    fn drop(&mut self) {
        // Leases keep the table alive, but nobody could invalidate what is in it any more.
        if let Some(lru) = self.lru() {
            lru.stop_keeping();
        }
    }
}

/// Keeps a registration alive, even beyond its cache. The last lease drops it, with no lock held,
/// unless the cache [keeps it](MrCache::keeping_idle).
#[derive(derive_more::Debug)]
#[debug(bound(R: core::fmt::Debug))]
#[debug("Lease {{ memory: {:?}, registration: {:?}, .. }}", self.memory(), **self)]
#[must_use = "dropping the lease releases the registration"]
pub struct Lease<R> {
    /// The table to tell of this lease's end. An index hears only from the region's creator.
    listed_in: Option<Arc<Table<R>>>,
    region: SharedRegion<R>,
}

impl<R> Drop for Lease<R> {
    fn drop(&mut self) {
        if let Some(table) = &self.listed_in {
            table.release(&self.region);
        }
    }
}

impl<R> Lease<R> {
    fn unlisted(region: SharedRegion<R>) -> Self {
        Self {
            region,
            listed_in: None,
        }
    }

    /// What was really registered, which may be more than was asked for.
    pub fn memory(&self) -> &Memory {
        &self.region.memory
    }
}

impl<R> Deref for Lease<R> {
    type Target = R;

    fn deref(&self) -> &R {
        &self.region.registration
    }
}
