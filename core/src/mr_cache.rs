//! A cache of memory registrations, which holds each one exactly as long as it is in use.

use core::fmt;
use core::ops::Deref;

use self::index::{Index, Insertion, Span};
use crate::memory::Memory;
use crate::sync::{Arc, FallibleArc, try_share};

mod index;
#[cfg(test)]
mod tests;
mod tree;

/// Why [`MrCache::acquire`] gave no lease. The cache is as it was.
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

/// Aligned so that threads which lease different regions count on different cache lines.
#[repr(align(64))]
struct Region<R> {
    memory: Memory,
    registration: R,
}

type SharedRegion<R> = FallibleArc<Region<R>>;

/// Shares registrations `R` between all users of the same memory.
///
/// A range hits if it lies inside one registered range of the same kind and allocation, and both or
/// neither go through a dmabuf. Descriptors are not compared: each export of a buffer makes a new one.
///
/// A registration serves hits only while the lease that created it lives. After that its memory
/// may have been freed and mapped anew, so the remaining leases keep it to themselves.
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
        self.insert(memory, registration)
            .ok_or(AcquireError::OutOfMemory)
    }

    /// What to register for `memory`.
    #[inline(always)]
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

    fn insert(&self, memory: Memory, registration: R) -> Option<Lease<R>> {
        let region = try_share(Region {
            memory,
            registration,
        })?;
        let Some(index) = &self.index else {
            return Some(Lease::unlisted(region));
        };
        Some(match index.insert(Span::of(&memory), &region)? {
            Insertion::Added => Lease {
                listed_in: Some(Arc::clone(index)),
                region,
            },
            Insertion::CoveredBy(winner) => Lease::unlisted(winner),
        })
    }
}

impl<R> fmt::Debug for MrCache<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MrCache")
            .field("page_size", &self.page_size)
            .field("enabled", &self.index.is_some())
            .finish_non_exhaustive()
    }
}

/// Keeps a registration alive, even beyond its cache. The last lease drops it, with no lock held.
#[must_use = "dropping the lease releases the registration"]
pub struct Lease<R> {
    /// Set in the lease that created the region.
    listed_in: Option<Arc<Index<SharedRegion<R>>>>,
    region: SharedRegion<R>,
}

impl<R> Drop for Lease<R> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.listed_in.is_some() {
            self.unlist();
        }
    }
}

impl<R> Lease<R> {
    #[inline(never)]
    fn unlist(&mut self) {
        if let Some(index) = self.listed_in.take() {
            index.remove(Span::of(self.memory()));
        }
    }

    #[inline]
    fn unlisted(region: SharedRegion<R>) -> Self {
        Self {
            region,
            listed_in: None,
        }
    }

    /// What was really registered, which may be more than was asked for.
    #[inline]
    pub fn memory(&self) -> &Memory {
        &self.region.memory
    }
}

impl<R> Deref for Lease<R> {
    type Target = R;

    #[inline]
    fn deref(&self) -> &R {
        &self.region.registration
    }
}

impl<R: fmt::Debug> fmt::Debug for Lease<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("memory", self.memory())
            .field("registration", &**self)
            .finish_non_exhaustive()
    }
}
