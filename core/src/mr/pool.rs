//! An engine's freelists, from which the data path takes and which other threads grow.

use core::marker::PhantomData;
use core::ptr::NonNull;

use arrayvec::ArrayVec;

use crate::base::{Error, Result};
use crate::freelist::{Config, EntryOf, FreeList, GrowError, Hooks};
use crate::memory::Pages;
use crate::sync::{Arc, AtomicBool, Ordering};

/// How many entries a [`Pool`] holds back, to work on while its list is being grown.
const RESERVE: usize = if cfg!(loom) { 1 } else { 32 };

/// How many it caches in all. While it has more than the reserve, it needs no atomic operation.
const CACHED_MAX: usize = 96;

/// A pool that runs out doubles, but gains no more than this many entries at once.
const GROWTH_MAX: usize = if cfg!(loom) { 1 } else { 512 };

/// Hooks for entries that are plain values.
pub(crate) struct Plain<T>(PhantomData<fn() -> T>);

impl<T: Default, P: Pages + Clone> SharedPool<Plain<T>, P> {
    /// A pool that starts with at least so many `entries`, in blocks of `per_block`.
    pub(crate) fn plain(entries: usize, per_block: usize, pages: &P) -> Result<Arc<Self>> {
        let config = Config::new(0, per_block);
        Self::new(config, entries, Plain(PhantomData), pages.clone())
    }
}

impl<T: Default> Hooks for Plain<T> {
    type Item = T;
    type Registration = ();
    type Error = Error;

    fn register(&self, _: NonNull<[u8]>) -> Result {
        Ok(())
    }

    fn init(&self) -> Result<T> {
        Ok(T::default())
    }
}

/// A freelist, and a way for the data path to ask that it be grown.
pub(crate) struct SharedPool<H: Hooks, P: Pages> {
    list: FreeList<H, P>,
    /// Only a hint: if it is lost, the next failed take sets it again.
    ran_out: AtomicBool,
}

impl<H: Hooks<Error = Error>, P: Pages> SharedPool<H, P> {
    /// A pool of at least `entries`.
    pub(crate) fn new(config: Config, entries: usize, hooks: H, pages: P) -> Result<Arc<Self>> {
        let (list, ran_out) = (list(config, hooks, pages)?, AtomicBool::new(false));
        grow_to(&list, entries + RESERVE)?;
        Ok(Arc::new(Self { list, ran_out }))
    }

    /// Grows the list if the data path found it empty, and returns whether it did.
    pub(crate) fn grow_if_empty(&self) -> Result<bool> {
        let ran_out = self.ran_out.swap(false, Ordering::Relaxed);
        if ran_out {
            // After a failure, a take sets the flag again if the list is still empty.
            let capacity = self.list.capacity();
            grow_to(&self.list, capacity + capacity.min(GROWTH_MAX))
                .inspect_err(|_| self.take().into_iter().for_each(|entry| self.put(entry)))?;
        }
        Ok(ran_out)
    }

    #[cold]
    fn take(&self) -> Option<EntryOf<H>> {
        let entry = self.list.take();
        if entry.is_none() {
            self.ran_out.store(true, Ordering::Relaxed);
        }
        entry
    }

    #[cold]
    pub(crate) fn put(&self, entry: EntryOf<H>) {
        self.list.put(entry);
    }
}

pub(super) fn list<H: Hooks, P: Pages>(
    config: Config,
    hooks: H,
    pages: P,
) -> Result<FreeList<H, P>> {
    FreeList::new(config, hooks, pages).map_err(|_| Error::Unsupported("the platform's page size"))
}

pub(super) fn grow_to<H: Hooks<Error = Error>, P: Pages>(
    list: &FreeList<H, P>,
    entries: usize,
) -> Result {
    while list.capacity() < entries {
        list.grow().map_err(|error| match error {
            GrowError::Hook(error) => error,
            _ => Error::OutOfMemory,
        })?;
    }
    Ok(())
}

/// The data path's end of a [`SharedPool`].
pub(crate) struct Pool<H: Hooks, P: Pages> {
    shared: Arc<SharedPool<H, P>>,
    cached: ArrayVec<EntryOf<H>, CACHED_MAX>,
}

impl<H: Hooks<Error = Error>, P: Pages> Pool<H, P> {
    pub(crate) fn new(shared: &Arc<SharedPool<H, P>>) -> Self {
        let cached = (0..RESERVE).map_while(|_| shared.list.take()).collect();
        let shared = Arc::clone(shared);
        Self { shared, cached }
    }

    pub(crate) fn shared(&self) -> Arc<SharedPool<H, P>> {
        Arc::clone(&self.shared)
    }

    pub(crate) fn take(&mut self) -> Option<EntryOf<H>> {
        match self.cached.len() > RESERVE {
            true => self.cached.pop(),
            false => self.shared.take().or_else(|| self.cached.pop()),
        }
    }

    /// Takes an entry unless that would eat into the reserve.
    pub(crate) fn take_spare(&mut self) -> Option<EntryOf<H>> {
        if self.cached.len() > RESERVE {
            return self.cached.pop();
        }
        self.shared.take()
    }

    pub(crate) fn put(&mut self, entry: EntryOf<H>) {
        if let Err(full) = self.cached.try_push(entry) {
            self.shared.put(full.element());
        }
    }
}

impl<H: Hooks, P: Pages> Drop for Pool<H, P> {
    fn drop(&mut self) {
        for entry in self.cached.drain(..) {
            self.shared.list.put(entry);
        }
    }
}
