//! What a list asks of its owner, and why growth fails.

use core::ptr::NonNull;

/// What a [`FreeList`](super::FreeList) asks of its owner as it grows and when it is dropped.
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

/// Why a [`FreeList`](super::FreeList) did not grow. The list is unchanged.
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
