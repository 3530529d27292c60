//! Making and freeing blocks. The access rules are those of the parent module.

use alloc::vec::Vec;
use core::cell::Cell;
use core::ptr::NonNull;

use allocator_api2::boxed::Box;

use super::config::{Config, ConfigError, END, Geometry, GrowError, Hooks};
use super::redzones;
use crate::memory::Pages;
use crate::sync::{AtomicU32, Ordering, UnsafeCell};

pub(super) type NodeOf<H> = Node<<H as Hooks>::Item, <H as Hooks>::Registration>;
type BlockOf<H> = Block<<H as Hooks>::Item, <H as Hooks>::Registration>;

/// All of an entry but its buffer.
pub(super) struct Node<T, R> {
    /// While the node is on the stack, the index of the one below.
    pub(super) next: AtomicU32,
    pub(super) index: u32,
    pub(super) buffer: NonNull<u8>,
    pub(super) block: NonNull<Block<T, R>>,
    pub(super) item: UnsafeCell<T>,
}

impl<T, R> Node<T, R> {
    pub(super) fn block(&self) -> &Block<T, R> {
        // SAFETY: a block owns its nodes, and is changed only before any of them is pushed.
        unsafe { self.block.as_ref() }
    }
}

/// What the nodes of a block share. Fields drop in order: items before the registration.
pub(super) struct Block<T, R> {
    nodes: Vec<Node<T, R>>,
    pub(super) registration: R,
    pub(super) list_id: u64,
    pub(super) buffer_bytes: usize,
    pages: NonNull<[u8]>,
    /// How many nodes were on the stack when the list was dropped. Only that thread touches it.
    pub(super) returned: Cell<usize>,
}

/// Pages that are unmapped on drop. Empty if buffers have no bytes.
struct Mapping<'a, P: Pages> {
    source: &'a P,
    bytes: NonNull<[u8]>,
}

impl<'a, P: Pages> Mapping<'a, P> {
    fn new(source: &'a P, len: usize) -> Option<Self> {
        let start = match len {
            0 => NonNull::new(core::ptr::without_provenance_mut(source.page_size())),
            _ => source.map(len),
        };
        let bytes = NonNull::slice_from_raw_parts(start?, len);
        Some(Self { source, bytes })
    }
}

impl<P: Pages> Drop for Mapping<'_, P> {
    fn drop(&mut self) {
        if !self.bytes.is_empty() {
            // SAFETY: they came from `source`, and the block that used them is gone.
            unsafe { self.source.unmap(self.bytes.cast(), self.bytes.len()) };
        }
    }
}

/// What the blocks of one list are made from.
pub(super) struct BlockSource<H, P> {
    pub(super) geometry: Geometry,
    /// Unlike its address, a list's id is not inherited by a later list.
    pub(super) list_id: u64,
    pub(super) hooks: H,
    pages: P,
}

impl<H: Hooks, P: Pages> BlockSource<H, P> {
    pub(super) fn new(config: Config, hooks: H, pages: P) -> Result<Self, ConfigError> {
        // This atomic is not from `sync`: it orders nothing, and loom's cannot be statics.
        static NEXT_ID: core::sync::atomic::AtomicU64 = core::sync::atomic::AtomicU64::new(0);
        Ok(Self {
            geometry: Geometry::new(config, pages.page_size())?,
            list_id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            hooks,
            pages,
        })
    }

    /// Maps, registers and initializes a block of `entries`, which is at least one.
    pub(super) fn make(&self, entries: usize) -> Result<OwnedBlock<'_, H, P>, GrowError<H::Error>> {
        let (geometry, hooks) = (&self.geometry, &self.hooks);
        let mut nodes = Vec::new();
        nodes
            .try_reserve_exact(entries)
            .map_err(|_| GrowError::OutOfMemory)?;
        let mapping = Mapping::new(&self.pages, geometry.block_bytes(entries))
            .ok_or(GrowError::OutOfMemory)?;
        let block = Box::try_new(Block {
            nodes,
            registration: hooks.register(mapping.bytes).map_err(GrowError::Hook)?,
            list_id: self.list_id,
            buffer_bytes: geometry.buffer_bytes,
            pages: mapping.bytes,
            returned: Cell::new(0),
        })
        .map_err(|_| GrowError::OutOfMemory)?;
        let mut owned = OwnedBlock {
            block: NonNull::from(Box::leak(block)),
            hooks,
            mapping,
        };
        redzones::set_access(owned.mapping.bytes, false);
        for offset in 0..entries {
            let pages = owned.mapping.bytes.cast::<u8>();
            let node = Node {
                next: AtomicU32::new(END),
                index: END,
                // SAFETY: the mapping was sized for `entries` buffers.
                buffer: unsafe { pages.add(geometry.buffer_start(offset)) },
                block: owned.block,
                item: UnsafeCell::new(hooks.init().map_err(GrowError::Hook)?),
            };
            owned.nodes().push(node);
        }
        Ok(owned)
    }

    /// # Safety
    ///
    /// `block` came from this source's `make` and was then forgotten, and nothing will use it again.
    pub(super) unsafe fn reclaim(&self, block: NonNull<BlockOf<H>>) -> OwnedBlock<'_, H, P> {
        OwnedBlock {
            block,
            hooks: &self.hooks,
            mapping: Mapping {
                source: &self.pages,
                // SAFETY: the caller's promise.
                bytes: unsafe { block.as_ref() }.pages,
            },
        }
    }
}

/// A block that nothing else can reach. Dropping it undoes as much as was done to make it.
pub(super) struct OwnedBlock<'a, H: Hooks, P: Pages> {
    block: NonNull<BlockOf<H>>,
    hooks: &'a H,
    mapping: Mapping<'a, P>,
}

impl<H: Hooks, P: Pages> OwnedBlock<'_, H, P> {
    /// A pointer from which all the nodes can be reached.
    pub(super) fn first_node(&mut self) -> NonNull<NodeOf<H>> {
        NonNull::new(self.nodes().as_mut_ptr()).expect("a vector's pointer is not null")
    }

    /// Numbers the nodes from `first_index` and chains the first `entries`. Returns the last of
    /// those. Any others were made for a longer block than the cap turned out to allow.
    pub(super) fn link(&mut self, first_index: u32, entries: usize) -> &NodeOf<H> {
        let chain = &mut self.nodes()[..entries];
        for (index, node) in (first_index..).zip(&mut *chain) {
            node.index = index;
            node.next.store(index + 1, Ordering::Relaxed);
        }
        &chain[entries - 1]
    }

    fn nodes(&mut self) -> &mut Vec<NodeOf<H>> {
        // SAFETY: the block is alive, and no other thread has reached it or ever will again.
        unsafe { &mut self.block.as_mut().nodes }
    }
}

impl<H: Hooks, P: Pages> Drop for OwnedBlock<'_, H, P> {
    fn drop(&mut self) {
        redzones::set_access(self.mapping.bytes, true);
        // SAFETY: it was leaked from a box in `make`, and we are its only owner.
        let block = unsafe { Box::from_raw(self.block.as_ptr()) };
        for node in &block.nodes {
            // SAFETY: no entry of this block is out.
            node.item
                .with_mut(|item| self.hooks.fini(unsafe { &mut *item }));
        }
        // The block drops here, and only then `self.mapping`.
    }
}
