//! The stack of free entries. The access rules are those of the parent module.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::block::{BlockSource, NodeOf};
use super::config::{Config, ConfigError, END, GrowError, Hooks};
use super::directory::Directory;
use super::entry::Entry;
use super::redzones;
use crate::memory::Pages;
use crate::sync::{AtomicU64, AtomicUsize, Backoff, Ordering, try_replace};

/// The entries of a list with hooks `H`.
pub type EntryOf<H> = Entry<<H as Hooks>::Item, <H as Hooks>::Registration>;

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
#[derive(derive_more::Debug)]
#[debug("FreeList({} entries, {:?})", self.capacity(), source.geometry)]
pub struct FreeList<H: Hooks, P: Pages> {
    head: AtomicU64,
    capacity: AtomicUsize,
    /// The first node of each block.
    blocks: Directory<NodeOf<H>>,
    source: BlockSource<H, P>,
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
fn changed(head: u64, top: u32) -> u64 {
    (head | u64::from(END)).wrapping_add(1) | u64::from(top)
}

fn top(head: u64) -> u32 {
    head as u32 & END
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
            source: BlockSource::new(config, hooks, pages)?,
            _entries: PhantomData,
        })
    }

    /// Takes the entry that was put back last, or `None` if all are out. Lock-free; never grows.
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
                redzones::set_access(entry.buffer(), true);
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
    pub fn put(&self, entry: EntryOf<H>) {
        self.assert_owns(&entry);
        let node = entry.node();
        redzones::set_access(entry.buffer(), false);
        self.push(node.index, node);
    }

    /// Adds a block and returns how many entries that made. Holds no lock, so it delays nobody.
    ///
    /// # Errors
    ///
    /// See [`GrowError`]. A thread that loses a race for the last block frees the one it made.
    pub fn grow(&self) -> Result<usize, GrowError<H::Error>> {
        let geometry = &self.source.geometry;
        let mut number = geometry.blocks_for(self.capacity());
        let mut entries = geometry.entries_in(number).ok_or(GrowError::AtCap)?;
        let mut block = self.source.make(entries)?;
        while !self.blocks.fill(number, block.first_node())? {
            number += 1;
            entries = geometry.entries_in(number).ok_or(GrowError::AtCap)?;
        }
        let first = geometry.first_index(number);
        let last = block.link(first, entries);
        // Counted first, so that no thread holds more entries than `capacity` reports.
        self.capacity.fetch_add(entries, Ordering::Relaxed);
        self.push(first, last);
        core::mem::forget(block);
        Ok(entries)
    }

    /// How many entries there are, taken or not.
    pub fn capacity(&self) -> usize {
        self.capacity.load(Ordering::Relaxed)
    }

    /// The hooks that the list was made with.
    pub fn hooks(&self) -> &H {
        &self.source.hooks
    }

    pub(super) fn assert_owns(&self, entry: &EntryOf<H>) {
        let is_ours = entry.node().block().list_id == self.source.list_id;
        assert!(is_ours, "the entry belongs to another freelist");
    }

    /// Pushes a chain of nodes that the caller owns.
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
    unsafe fn node(&self, index: u32) -> Option<NonNull<NodeOf<H>>> {
        if index == END {
            return None;
        }
        let (block, offset) = self.source.geometry.split_index(index);
        // SAFETY: a block is in the directory before any of its nodes is pushed.
        Some(unsafe { self.blocks.get(block).add(offset) })
    }
}

impl<H: Hooks, P: Pages> Drop for FreeList<H, P> {
    fn drop(&mut self) {
        let mut index = top(self.head.load(Ordering::Relaxed));
        // SAFETY: `&mut self` comes after every push, and by rule 2 the nodes are alive.
        while let Some(node) = unsafe { self.node(index).map(|node| node.as_ref()) } {
            node.block().returned.update(|count| count + 1);
            index = node.next.load(Ordering::Relaxed);
        }
        for number in 0..self.source.geometry.blocks_for(self.capacity()) {
            // SAFETY: blocks are numbered without gaps, and each is counted in `capacity`.
            let first = unsafe { self.blocks.get(number).as_ref() };
            if Some(first.block().returned.get()) == self.source.geometry.entries_in(number) {
                // SAFETY: the block is ours and has no entry out, so rule 4 lets it go.
                drop(unsafe { self.source.reclaim(first.block) });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::freelist::config::INDEX_BITS;

    #[test]
    fn the_change_count_wraps_without_touching_the_index() {
        assert_eq!(changed(u64::MAX, 5), 5);
        assert_eq!(changed(7, END), 1 << INDEX_BITS | u64::from(END));
    }
}
