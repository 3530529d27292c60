//! The handle to a taken node. The access rules are those of the parent module.

use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use super::block::Node;

/// An item and its buffer, taken from a [`FreeList`](super::FreeList). It is one pointer.
///
/// An entry stays valid even if its list is dropped. One that is never put back leaks its block,
/// which a [`Guard`](super::Guard) prevents.
#[derive(derive_more::Debug)]
#[debug(bound(T: core::fmt::Debug))]
#[debug("Entry {{ item: {:?}, buffer: {:?}, .. }}", **self, self.buffer())]
#[must_use = "an entry that is not put back leaks its block"]
pub struct Entry<T, R> {
    node: NonNull<Node<T, R>>,
}

// SAFETY: an entry owns its item and buffer (rule 1), and shares its block's registration.
unsafe impl<T: Send, R: Send + Sync> Send for Entry<T, R> {}
// SAFETY: a shared entry gives out only shared references.
unsafe impl<T: Sync, R: Sync> Sync for Entry<T, R> {}

impl<T, R> Entry<T, R> {
    /// # Safety
    ///
    /// The caller has just taken `node` off its list's stack.
    pub(super) unsafe fn new(node: NonNull<Node<T, R>>) -> Self {
        Self { node }
    }

    pub(super) fn node(&self) -> &Node<T, R> {
        // SAFETY: rule 4.
        unsafe { self.node.as_ref() }
    }

    pub(super) fn buffer(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.node().buffer, self.node().block().buffer_bytes)
    }

    /// The buffer: zeroes at first, and then whatever its last user left.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: it is ours by rule 1, mapped by rule 4, and `Pages` initialized it.
        unsafe { self.buffer().as_ref() }
    }

    /// The buffer, to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the entry is borrowed exclusively.
        unsafe { self.buffer().as_mut() }
    }

    /// The buffer's address, with its provenance exposed.
    ///
    /// This makes no reference to the bytes, so it may be called while a NIC is writing them.
    /// Whoever lets a NIC do so must keep the entry, and leave its bytes alone, until that ends.
    pub fn address(&self) -> usize {
        self.node().buffer.as_ptr().expose_provenance()
    }

    /// The registration of the pages that hold the buffer.
    pub fn registration(&self) -> &R {
        &self.node().block().registration
    }
}

impl<T, R> Deref for Entry<T, R> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: rule 1.
        self.node().item.with(|item| unsafe { &*item })
    }
}

impl<T, R> DerefMut for Entry<T, R> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: rule 1, and the entry is borrowed exclusively.
        self.node().item.with_mut(|item| unsafe { &mut *item })
    }
}
