//! An entry that goes back to its list by itself.

use core::ops::{Deref, DerefMut};

use super::config::Hooks;
use super::list::{EntryOf, FreeList};
use crate::memory::Pages;

/// Holds an [`Entry`](super::Entry), and puts it back when dropped, as by `?` or a panic.
///
/// `L` is any pointer to the list: a reference, or an `Arc` for a guard that moves into a task.
///
/// A NIC that has the buffer's address must be done with it before the guard is dropped. Where that
/// cannot be promised, keep the bare entry from [`into_entry`](Self::into_entry) with the operation.
///
/// ```
/// # use core::{convert::Infallible, ptr::NonNull};
/// use multirail_core::freelist::{Config, FreeList, Guard};
/// # use multirail_core::{freelist::Hooks, memory::HeapPages};
/// # struct Nic;
/// # impl Hooks for Nic {
/// #     type Item = ();
/// #     type Registration = ();
/// #     type Error = Infallible;
/// #     fn register(&self, _: NonNull<[u8]>) -> Result<(), Infallible> { Ok(()) }
/// #     fn init(&self) -> Result<(), Infallible> { Ok(()) }
/// # }
///
/// let list = FreeList::new(Config::new(4096, 1), Nic, HeapPages::new(4096))?;
/// assert_eq!(list.grow()?, 1);
///
/// let mut guard = Guard::take(&list).unwrap();
/// guard.bytes_mut()[0] = 7;
/// assert!(Guard::take(&list).is_none());
/// drop(guard);
/// assert_eq!(Guard::take(&list).unwrap().bytes()[0], 7);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(derive_more::Debug)]
#[debug(bound(H::Item: core::fmt::Debug))]
#[debug("Guard({:?})", **self)]
#[must_use = "dropping the guard puts the entry back"]
pub struct Guard<H: Hooks, P: Pages, L: Deref<Target = FreeList<H, P>>> {
    /// `None` only as the guard is consumed.
    entry: Option<EntryOf<H>>,
    list: L,
}

impl<H: Hooks, P: Pages, L: Deref<Target = FreeList<H, P>>> Guard<H, P, L> {
    /// As [`FreeList::take`].
    pub fn take(list: L) -> Option<Self> {
        let entry = Some(list.take()?);
        Some(Self { entry, list })
    }

    /// Guards an entry that was taken from `list`.
    ///
    /// # Panics
    ///
    /// If `entry` came from another list.
    pub fn new(list: L, entry: EntryOf<H>) -> Self {
        list.assert_owns(&entry);
        let entry = Some(entry);
        Self { entry, list }
    }

    /// Gives up the entry without putting it back.
    pub fn into_entry(mut self) -> EntryOf<H> {
        self.entry.take().expect("a guard has its entry")
    }
}

impl<H: Hooks, P: Pages, L: Deref<Target = FreeList<H, P>>> Deref for Guard<H, P, L> {
    type Target = EntryOf<H>;

    fn deref(&self) -> &EntryOf<H> {
        self.entry.as_ref().expect("a guard has its entry")
    }
}

impl<H: Hooks, P: Pages, L: Deref<Target = FreeList<H, P>>> DerefMut for Guard<H, P, L> {
    fn deref_mut(&mut self) -> &mut EntryOf<H> {
        self.entry.as_mut().expect("a guard has its entry")
    }
}

impl<H: Hooks, P: Pages, L: Deref<Target = FreeList<H, P>>> Drop for Guard<H, P, L> {
    fn drop(&mut self) {
        if let Some(entry) = self.entry.take() {
            self.list.put(entry);
        }
    }
}
