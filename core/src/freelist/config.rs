//! What an owner gives a list, and the sizes of blocks and the numbers of entries that follow.

use core::ptr::NonNull;

use super::redzones;

/// The bits of a list's head that hold an index. The other 40 count changes.
pub(super) const INDEX_BITS: u32 = 24;
/// The index of no node.
pub(super) const END: u32 = (1 << INDEX_BITS) - 1;

/// What a [`FreeList`](super::FreeList) holds, and how it grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    buffer_bytes: usize,
    entries_per_block: usize,
    alignment: usize,
    max_entries: usize,
}

impl Config {
    /// Buffers of `buffer_bytes`, which may be zero, aligned to 8 bytes.
    ///
    /// A block has the fewest pages that hold `entries_per_block`, and as many entries as fit them.
    pub const fn new(buffer_bytes: usize, entries_per_block: usize) -> Self {
        Self {
            buffer_bytes,
            entries_per_block,
            alignment: 8,
            max_entries: usize::MAX,
        }
    }

    /// Aligns each buffer to `alignment`, a power of two no larger than a page.
    pub const fn aligned(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// Stops growth at exactly `max_entries`. Any list stops somewhere between 4 and 16 million.
    pub const fn capped(self, max_entries: usize) -> Self {
        Self {
            max_entries,
            ..self
        }
    }
}

/// What is wrong with a [`Config`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    /// The alignment is not a power of two, or exceeds a page.
    #[error("the alignment is not a power of two up to the page size")]
    BadAlignment,
    /// A block would have no entries.
    #[error("a block needs at least one entry")]
    EmptyBlock,
    /// A block would have too many bytes or entries.
    #[error("a block would be too large")]
    BlockTooLarge,
}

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

/// A [`Config`] worked out for a page size.
///
/// An entry's index is its block's number followed by `offset_bits` for its place in the block.
#[derive(Debug)]
pub(super) struct Geometry {
    pub(super) buffer_bytes: usize,
    stride_bytes: usize,
    page_bytes: usize,
    entries_per_block: usize,
    max_entries: usize,
    offset_bits: u32,
}

impl Geometry {
    pub(super) fn new(config: Config, page_bytes: usize) -> Result<Self, ConfigError> {
        if !config.alignment.is_power_of_two() || config.alignment > page_bytes {
            return Err(ConfigError::BadAlignment);
        }
        if config.entries_per_block == 0 {
            return Err(ConfigError::EmptyBlock);
        }
        Self::fit(config, page_bytes).ok_or(ConfigError::BlockTooLarge)
    }

    fn fit(config: Config, page_bytes: usize) -> Option<Self> {
        let stride_bytes = match config.buffer_bytes {
            0 => 0,
            bytes => bytes
                .checked_add(redzones::gap_bytes())?
                .checked_next_multiple_of(config.alignment)?,
        };
        let block_bytes = stride_bytes
            .checked_mul(config.entries_per_block)?
            .checked_next_multiple_of(page_bytes)?;
        isize::try_from(block_bytes).ok()?;
        let entries_per_block = block_bytes
            .checked_div(stride_bytes)
            .unwrap_or(config.entries_per_block);
        let offset_bits = entries_per_block.checked_next_power_of_two()?.ilog2();
        // Rounding down leaves out the block that would hold `END`.
        let max_blocks = (offset_bits < INDEX_BITS).then(|| END as usize >> offset_bits)?;
        Some(Self {
            buffer_bytes: config.buffer_bytes,
            stride_bytes,
            page_bytes,
            entries_per_block,
            max_entries: config.max_entries.min(max_blocks * entries_per_block),
            offset_bits,
        })
    }

    /// How many blocks it takes to hold `entries`.
    pub(super) fn blocks_for(&self, entries: usize) -> usize {
        entries.div_ceil(self.entries_per_block)
    }

    /// How many entries block `number` has, or `None` past the cap. Only the last can be short.
    pub(super) fn entries_in(&self, number: usize) -> Option<usize> {
        let before = number * self.entries_per_block;
        (before < self.max_entries).then(|| self.entries_per_block.min(self.max_entries - before))
    }

    /// The size of the pages that hold `entries` buffers.
    pub(super) fn block_bytes(&self, entries: usize) -> usize {
        self.buffer_start(entries).next_multiple_of(self.page_bytes)
    }

    /// Where in its block's pages a buffer starts.
    pub(super) fn buffer_start(&self, offset: usize) -> usize {
        offset * self.stride_bytes
    }

    pub(super) fn first_index(&self, number: usize) -> u32 {
        (number << self.offset_bits) as u32
    }

    /// An entry's block number, and its offset in that block.
    pub(super) fn split_index(&self, index: u32) -> (usize, usize) {
        let number = index >> self.offset_bits;
        let offset = index - (number << self.offset_bits);
        (number as usize, offset as usize)
    }
}
