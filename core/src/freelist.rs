//! A lock-free pool of items, each with a buffer in registered pages.
//!
//! The pool grows in blocks. A block's pages hold only buffers; links and items live on the heap,
//! out of a NIC's reach. Free entries form a stack whose head is one word: the index of the top
//! entry and a count of changes, which is what defeats ABA.
//!
//! # Access rules
//!
//! 1. A node is either on the stack, or owned by one [`Entry`], or part of a block still being
//!    added. Its owner alone touches its item and buffer, and writes its link.
//! 2. A node's link may be *read* by any thread at any time, so a block that was added lives as
//!    long as the list.
//! 3. Pushing is a Release and reading the head an Acquire. That hands over the item, the buffer
//!    and the directory's record of the block.
//! 4. A block with an entry still out is never freed.
#![allow(unsafe_code)]

use core::fmt;
use core::marker::PhantomData;
use core::ptr::NonNull;

use self::block::{Node, OwnedBlock};
use self::config::Geometry;
pub use self::config::{Config, ConfigError};
use self::directory::Directory;
pub use self::entry::Entry;
use crate::memory::Pages;
use crate::sync::{AtomicU64, AtomicUsize, Backoff, Ordering, try_replace};

mod block;
mod config;
mod directory;
mod entry;
mod redzones;
#[cfg(test)]
mod tests;

/// The bits of the head that hold an index. The other 40 count changes.
const INDEX_BITS: u32 = 24;
/// The index of no node.
const END: u32 = (1 << INDEX_BITS) - 1;

/// What a [`FreeList`] asks of its owner as it grows and when it is dropped.
pub trait Hooks {
    /// What each entry holds besides its buffer.
    type Item;
    /// What all entries of a block share. It is dropped before the block's pages are unmapped.
    type Registration;
    /// Why a hook failed.
    type Error;

    /// Registers a new block's pages, once. If buffers have no bytes, `block` is empty.
    ///
    /// # Errors
    ///
    /// An error abandons the growth.
    fn register(&self, block: NonNull<[u8]>) -> Result<Self::Registration, Self::Error>;

    /// Makes a new entry's item, once. It keeps its state from one taker to the next.
    ///
    /// # Errors
    ///
    /// An error abandons the growth.
    fn init(&self) -> Result<Self::Item, Self::Error>;

    /// Called once on each item just before it is dropped, while its block is still registered.
    fn fini(&self, _item: &mut Self::Item) {}
}

/// Why a [`FreeList`] did not grow. It is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GrowError<E> {
    /// The list has all the entries it may have.
    #[error("the freelist is at its cap")]
    AtCap,
    /// There are no more pages, or the heap is exhausted.
    #[error("out of memory")]
    OutOfMemory,
    /// One of the [`Hooks`] failed.
    #[error(transparent)]
    Hook(E),
}

/// The entries of a list with hooks `H`.
pub type EntryOf<H> = Entry<<H as Hooks>::Item, <H as Hooks>::Registration>;
type NodeOf<H> = Node<<H as Hooks>::Item, <H as Hooks>::Registration>;

/// A pool of [`Entry`]s that any thread may take from, put back to or grow.
///
/// Dropping the list frees each block whose entries have all been put back, and leaks the others.
///
/// ```
/// use core::{convert::Infallible, ptr::NonNull};
/// use multirail_core::freelist::{Config, FreeList, Hooks};
/// use multirail_core::memory::HeapPages;
///
/// struct Nic;
///
/// impl Hooks for Nic {
///     type Item = u32; // how often the buffer was used
///     type Registration = usize; // how many bytes were registered
///     type Error = Infallible;
///
///     fn register(&self, block: NonNull<[u8]>) -> Result<usize, Infallible> {
///         Ok(block.len())
///     }
///
///     fn init(&self) -> Result<u32, Infallible> {
///         Ok(0)
///     }
/// }
///
/// let list = FreeList::new(Config::new(1024, 3), Nic, HeapPages::new(4096))?;
/// assert!(list.take().is_none());
/// assert_eq!(list.grow()?, 4); // the page has room for one more
///
/// let mut entry = list.take().unwrap();
/// entry.bytes_mut()[..5].copy_from_slice(b"hello");
/// *entry += 1;
/// assert_eq!(*entry.registration(), 4096);
/// list.put(entry);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct FreeList<H: Hooks, P: Pages> {
    head: AtomicU64,
    capacity: AtomicUsize,
    /// The first node of each block.
    blocks: Directory<NodeOf<H>>,
    geometry: Geometry,
    id: u64,
    hooks: H,
    pages: P,
    /// The list owns items and registrations, and may cross threads only if its entries may.
    _entries: PhantomData<EntryOf<H>>,
}

// SAFETY: by rule 1 sharing the list moves items between threads and never shares them. Any thread
// may use the hooks and pages, and make, read or drop a registration.
unsafe impl<H, P> Sync for FreeList<H, P>
where
    H: Hooks<Item: Send, Registration: Send + Sync> + Sync,
    P: Pages + Sync,
{
}

/// The head that follows `head` once `top` is on top.
#[inline]
fn changed(head: u64, top: u32) -> u64 {
    (head | u64::from(END)).wrapping_add(1) | u64::from(top)
}

#[inline]
fn top(head: u64) -> u32 {
    head as u32 & END
}

/// Unlike its address, a list's id is not inherited by a later list.
fn unique_id() -> u64 {
    // Not from `sync`: it orders nothing, and loom's atomics cannot be statics.
    static NEXT: core::sync::atomic::AtomicU64 = core::sync::atomic::AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<H: Hooks, P: Pages> FreeList<H, P> {
    /// An empty list. Allocates nothing.
    ///
    /// # Errors
    ///
    /// If no block can be laid out as `config` asks.
    pub fn new(config: Config, hooks: H, pages: P) -> Result<Self, ConfigError> {
        Ok(Self {
            head: AtomicU64::new(END.into()),
            capacity: AtomicUsize::new(0),
            blocks: Directory::new(),
            geometry: Geometry::new(config, pages.page_size())?,
            id: unique_id(),
            hooks,
            pages,
            _entries: PhantomData,
        })
    }

    /// Takes the entry that was put back last, or `None` if all are out. Lock-free; never grows.
    #[inline]
    pub fn take(&self) -> Option<EntryOf<H>> {
        let backoff = Backoff::new();
        loop {
            let head = self.head.load(Ordering::Acquire);
            // SAFETY: the index comes from the head, by rule 3.
            let node = unsafe { self.node(top(head)) }?;
            // SAFETY: rule 2. If the link is stale then the head has changed, and the swap fails.
            let next = unsafe { node.as_ref() }.next.load(Ordering::Relaxed);
            // Relaxed: success means that the head is still the one we acquired.
            if try_replace(&self.head, head, changed(head, next), Ordering::Relaxed) {
                // SAFETY: we took the node off the stack, so by rule 1 it is ours.
                let entry = unsafe { Entry::new(node) };
                redzones::allow(entry.buffer());
                return Some(entry);
            }
            backoff.spin();
        }
    }

    /// Puts `entry` back, with its item and bytes as they are. Lock-free.
    ///
    /// # Panics
    ///
    /// If `entry` came from another list.
    #[inline]
    pub fn put(&self, entry: EntryOf<H>) {
        assert!(
            entry.block().list_id == self.id,
            "the entry belongs to another freelist"
        );
        redzones::forbid(entry.buffer());
        let node = entry.node();
        self.push(node.index, node);
    }

    /// Adds a block and returns how many entries that made. Holds no lock, so it delays nobody.
    ///
    /// # Errors
    ///
    /// See [`GrowError`]. A thread that loses a race for the last block frees the one it made.
    pub fn grow(&self) -> Result<usize, GrowError<H::Error>> {
        let mut number = self.geometry.blocks_for(self.capacity());
        let mut entries = self.geometry.entries_in(number).ok_or(GrowError::AtCap)?;
        let mut block = OwnedBlock::new(self, entries)?;
        while !self.blocks.fill(number, block.first_node())? {
            number += 1;
            entries = self.geometry.entries_in(number).ok_or(GrowError::AtCap)?;
        }
        let first = self.geometry.first_index(number);
        let last = block.link(first, entries);
        // Counted first, so that no thread holds more entries than `capacity` admits to.
        self.capacity.fetch_add(entries, Ordering::Relaxed);
        self.push(first, last);
        core::mem::forget(block);
        Ok(entries)
    }

    /// How many entries there are, taken or not.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The hooks that the list was made with.
    pub fn hooks(&self) -> &H {
        &self.hooks
    }

    /// Pushes a chain of nodes that the caller owns.
    #[inline]
    fn push(&self, first: u32, last: &NodeOf<H>) {
        let backoff = Backoff::new();
        loop {
            let head = self.head.load(Ordering::Relaxed);
            last.next.store(top(head), Ordering::Relaxed);
            if try_replace(&self.head, head, changed(head, first), Ordering::Release) {
                return;
            }
            backoff.spin();
        }
    }

    /// # Safety
    ///
    /// `index` is `END`, or that of a node whose first push happened before this call.
    #[inline]
    unsafe fn node(&self, index: u32) -> Option<NonNull<NodeOf<H>>> {
        if index == END {
            return None;
        }
        let (block, offset) = self.geometry.split_index(index);
        // SAFETY: a block is in the directory before any of its nodes is pushed.
        Some(unsafe { self.blocks.get(block).add(offset) })
    }
}

impl<H: Hooks, P: Pages> Drop for FreeList<H, P> {
    fn drop(&mut self) {
        let mut index = top(self.head.load(Ordering::Relaxed));
        // SAFETY: `&mut self` comes after every push, and by rule 2 the nodes are alive.
        while let Some(node) = unsafe { self.node(index).map(|node| node.as_ref()) } {
            node.block().count_returned();
            index = node.next.load(Ordering::Relaxed);
        }
        for number in 0..self.geometry.blocks_for(self.capacity()) {
            // SAFETY: blocks are numbered without gaps, and each is counted in `capacity`.
            let first = unsafe { self.blocks.get(number).as_ref() };
            if Some(first.block().returned()) == self.geometry.entries_in(number) {
                // SAFETY: the block is ours and has no entry out, so rule 4 lets it go.
                drop(unsafe { OwnedBlock::reclaim(self, first.block) });
            }
        }
    }
}

impl<H: Hooks, P: Pages> fmt::Debug for FreeList<H, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FreeList")
            .field("capacity", &self.capacity())
            .field("geometry", &self.geometry)
            .finish_non_exhaustive()
    }
}
