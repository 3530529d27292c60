//! An engine's freelists, from which the data path takes and which other threads grow.

use core::marker::PhantomData;
use core::ptr::NonNull;

use arrayvec::ArrayVec;

use super::{Error, rarely};
use crate::freelist::{Config, Entry, FreeList, GrowError, Hooks};
use crate::memory::Pages;
use crate::sync::{Arc, AtomicBool, Ordering};

/// How many entries a [`Pool`] holds back, to work on while its list is being grown.
const RESERVE: usize = if cfg!(loom) { 1 } else { 32 };

/// How many it keeps at hand in all. Between the two, it needs no atomic operation.
const AT_HAND_MAX: usize = 96;

type EntryOf<H> = Entry<<H as Hooks>::Item, <H as Hooks>::Registration>;

/// Hooks for entries that are plain values.
pub(super) struct Plain<T>(PhantomData<fn() -> T>);

impl<T> Plain<T> {
    pub(super) const HOOKS: Self = Self(PhantomData);
}

impl<T: Default> Hooks for Plain<T> {
    type Item = T;
    type Registration = ();
    type Error = Error;

    fn register(&self, _: NonNull<[u8]>) -> Result<(), Error> {
        Ok(())
    }

    fn init(&self) -> Result<T, Error> {
        Ok(T::default())
    }
}

/// A freelist, and a way for the data path to ask that it be grown.
pub(super) struct Stock<H: Hooks, P: Pages> {
    list: FreeList<H, P>,
    /// Only a hint: if it is lost, the next failed take sets it again.
    ran_out: AtomicBool,
}

impl<H: Hooks<Error = Error>, P: Pages> Stock<H, P> {
    /// A stock of at least `entries`.
    pub(super) fn new(
        config: Config,
        entries: usize,
        hooks: H,
        pages: P,
    ) -> Result<Arc<Self>, Error> {
        let list = list(config, hooks, pages)?;
        let stock = Self {
            list,
            ran_out: AtomicBool::new(false),
        };
        while stock.list.capacity() < entries + RESERVE {
            stock.grow()?;
        }
        Ok(Arc::new(stock))
    }

    /// Grows the list if the data path found it empty, and returns whether it did.
    pub(super) fn restock(&self) -> Result<bool, Error> {
        let ran_out = self.ran_out.swap(false, Ordering::Relaxed);
        if ran_out {
            // If that fails it is tried again, for as long as the list stays empty.
            self.grow()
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
    pub(super) fn put(&self, entry: EntryOf<H>) {
        self.list.put(entry);
    }

    fn grow(&self) -> Result<usize, Error> {
        grow(&self.list)
    }
}

pub(super) fn list<H: Hooks, P: Pages>(
    config: Config,
    hooks: H,
    pages: P,
) -> Result<FreeList<H, P>, Error> {
    FreeList::new(config, hooks, pages).map_err(|_| Error::Unsupported("the platform's page size"))
}

pub(super) fn grow<H: Hooks<Error = Error>, P: Pages>(
    list: &FreeList<H, P>,
) -> Result<usize, Error> {
    list.grow().map_err(|error| match error {
        GrowError::Hook(error) => error,
        _ => Error::OutOfMemory,
    })
}

/// The data path's end of a [`Stock`].
pub(super) struct Pool<H: Hooks, P: Pages> {
    stock: Arc<Stock<H, P>>,
    at_hand: ArrayVec<EntryOf<H>, AT_HAND_MAX>,
}

impl<H: Hooks<Error = Error>, P: Pages> Pool<H, P> {
    pub(super) fn new(stock: &Arc<Stock<H, P>>) -> Self {
        let at_hand = (0..RESERVE).map_while(|_| stock.list.take()).collect();
        Self {
            stock: Arc::clone(stock),
            at_hand,
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<EntryOf<H>> {
        match self.take_spare() {
            None => rarely(&mut self.at_hand).pop(),
            spare => spare,
        }
    }

    /// Takes an entry unless that would eat into the reserve.
    #[inline(always)]
    pub(super) fn take_spare(&mut self) -> Option<EntryOf<H>> {
        if self.at_hand.len() > RESERVE {
            return self.at_hand.pop();
        }
        self.stock.take()
    }

    #[inline(always)]
    pub(super) fn put(&mut self, entry: EntryOf<H>) {
        if let Err(full) = self.at_hand.try_push(entry) {
            self.stock.put(full.element());
        }
    }
}

impl<H: Hooks, P: Pages> Drop for Pool<H, P> {
    fn drop(&mut self) {
        for entry in self.at_hand.drain(..) {
            self.stock.list.put(entry);
        }
    }
}
