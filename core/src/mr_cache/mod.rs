//! A cache of memory registrations, which holds each one exactly as long as it is in use.
//!
//! # Threads
//!
//! Each device has one cache. It is used by the threads that register and deregister memory, which
//! in the plugin are those on which NCCL calls `regMr` and `deregMr`. A data call never searches it.
//!
//! Every operation is **blocking**. A hit takes one shard's spin lock at a time, for one O(log n)
//! search. Adding or removing a range also takes one lock for the whole cache. Nothing is
//! registered, deregistered, allocated or freed under a lock. There is no unsafe code.
//!
//! # Trusted
//!
//! The same addresses with the same kind and [`allocation`](Memory::allocation) are the same
//! memory, through any dmabuf. The cache does not watch the address space. The plugin derives a GPU
//! range's `allocation` from CUDA's buffer id of each mapping in it (its tests `stale_memory::*`).
//! Host memory has none, so it must stay mapped while it is registered.
//!
//! # Evidence
//!
//! Models are in `loom-tests/tests/mr_cache.rs`, and tests beside this module.
//!
//! | Invariant | Evidence |
//! | --- | --- |
//! | A range hits exactly if a listed range of its kind and its allocation covers it. | tests `agrees_with_a_list`, `every_part_of_a_huge_range_hits`; model `overlapping_ranges_across_shards_race_a_release` |
//! | Racing misses leave one registration. | models `two_racing_misses_leave_one_registration`, `three_racing_misses_across_shards_leave_one_registration` |
//! | No hit starts after the creator's lease is dropped. | model `a_hit_races_the_last_release` |
//! | A registration is dropped once, with its last lease. | test `small_buffers_that_share_a_page_outlive_the_first`; the models above |
//! | No lock is held while registering or deregistering. | tests `the_loser_of_a_race_gets_the_winners_registration`, `a_registration_may_use_the_cache_as_it_is_dropped` |
//! | Searches stay logarithmic however ranges overlap. | test `stays_balanced_and_agrees_with_a_set` |
//! | A failed insertion changes and leaks nothing. | `core/tests/fail_each_step.rs` |

use core::ops::Deref;

use crossbeam_utils::CachePadded;

use self::index::{Index, Span};
use crate::memory::Memory;
use crate::sync::{Arc, FallibleArc, try_share};

mod index;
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

/// Shares registrations `R` between all users of the same memory.
///
/// A range hits if it lies inside one registered range of the same kind and allocation, and both or
/// neither go through a dmabuf. Descriptors are not compared: each export of a buffer makes a new one.
///
/// A registration serves hits only while the lease that created it lives. After that its memory
/// may have been freed and mapped anew, so only the remaining leases go on using it.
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
#[debug("MrCache(pages of {page_size}, enabled: {})", index.is_some())]
pub struct MrCache<R> {
    page_size: usize,
    /// `None` if the cache is switched off.
    index: Option<Arc<Index<SharedRegion<R>>>>,
}

impl<R: Send + Sync> MrCache<R> {
    /// An empty cache, which takes a little over 2 MiB.
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub fn new(page_size: usize) -> Self {
        Self {
            index: Some(Arc::new(Index::new())),
            ..Self::disabled(page_size)
        }
    }

    /// A cache that never hits. It still rounds ranges out to pages.
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub fn disabled(page_size: usize) -> Self {
        assert!(page_size.is_power_of_two(), "bad page size {page_size}");
        Self {
            page_size,
            index: None,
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
        let span = Span::of(&memory);
        if let Some(region) = self.index.as_ref().and_then(|index| index.find(span)) {
            return Ok(Lease::unlisted(region));
        }
        self.miss(memory, register)
    }

    #[cold]
    #[inline(never)]
    fn miss<E>(
        &self,
        memory: Memory,
        register: impl FnOnce(&Memory) -> Result<R, E>,
    ) -> Result<Lease<R>, AcquireError<E>> {
        let registration = register(&memory).map_err(AcquireError::Register)?;
        let region = CachePadded::new(Region {
            memory,
            registration,
        });
        let region = try_share(region).ok_or(AcquireError::OutOfMemory)?;
        let Some(index) = &self.index else {
            return Ok(Lease::unlisted(region));
        };
        match index.insert(Span::of(&memory), &region) {
            Ok(None) => Ok(Lease {
                listed_in: Some(Arc::clone(index)),
                region,
            }),
            Ok(Some(winner)) => Ok(Lease::unlisted(winner)),
            Err(_) => Err(AcquireError::OutOfMemory),
        }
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

/// Keeps a registration alive, even beyond its cache. The last lease drops it, with no lock held.
#[derive(derive_more::Debug)]
#[debug(bound(R: core::fmt::Debug))]
#[debug("Lease {{ memory: {:?}, registration: {:?}, .. }}", self.memory(), **self)]
#[must_use = "dropping the lease releases the registration"]
pub struct Lease<R> {
    /// The index that lists the region. Only the lease that created the region has it.
    listed_in: Option<Arc<Index<SharedRegion<R>>>>,
    region: SharedRegion<R>,
}

impl<R> Drop for Lease<R> {
    fn drop(&mut self) {
        if let Some(index) = &self.listed_in {
            index.remove(Span::of(self.memory()));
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
