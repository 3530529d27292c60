//! Ranges of memory, and where whole pages come from.
#![allow(unsafe_code)]

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use core::ptr::NonNull;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory, which the CPU may read and write.
    Host,
    /// Memory of the CUDA device with this ordinal. The CPU never touches it.
    Cuda(u32),
}

/// The dmabuf through which a NIC reaches a range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaBuf {
    /// The dmabuf's descriptor. It need only stay open while the range is being registered.
    pub fd: i32,
    /// Where in the dmabuf the range starts.
    pub offset: u64,
}

/// A range of memory to register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Memory {
    /// The address of the first byte.
    pub start: usize,
    /// The number of bytes.
    pub len: usize,
    /// Where the bytes live.
    pub kind: MemoryKind,
    /// Set if the range is to be registered through a dmabuf.
    pub dmabuf: Option<DmaBuf>,
    /// Identifies the allocation behind these addresses, since addresses are reused. Two ranges
    /// share a registration only if this is equal. Leave it 0 if no registration outlives its memory.
    pub allocation: u64,
}

impl Memory {
    /// A range that is registered by its address.
    pub const fn new(start: usize, len: usize, kind: MemoryKind) -> Self {
        Self {
            start,
            len,
            kind,
            dmabuf: None,
            allocation: 0,
        }
    }

    /// The same range, registered through `dmabuf`.
    #[must_use]
    pub const fn with_dmabuf(self, dmabuf: DmaBuf) -> Self {
        Self {
            dmabuf: Some(dmabuf),
            ..self
        }
    }

    /// Whether all `len` bytes from `start` lie in this range.
    pub const fn contains(&self, start: usize, len: usize) -> bool {
        start >= self.start && len <= self.len && start - self.start <= self.len - len
    }
}

/// A source of whole pages.
///
/// Registered pages may be withheld from a forked child, so they must hold nothing else.
///
/// # Safety
///
/// `page_size` is a power of two that never changes. `map` returns `len` zeroed bytes, aligned to
/// a page, that any thread may use and nothing else does until they are given to `unmap`, even if
/// the source is dropped first.
pub unsafe trait Pages {
    /// The size of a page in bytes.
    fn page_size(&self) -> usize;

    /// Maps `len` bytes, a positive multiple of the page size, or returns `None` if out of memory.
    fn map(&self, len: usize) -> Option<NonNull<u8>>;

    /// Takes back what `map` returned.
    ///
    /// # Safety
    ///
    /// `start` came from `self.map(len)`, and is not used again.
    unsafe fn unmap(&self, start: NonNull<u8>, len: usize);
}

/// Pages from the global allocator, for memory that no real NIC will pin.
///
/// It is as blocking as that allocator. It never asks for zero bytes, and frees with the layout
/// that it allocated with. The freelist's tests run on it.
#[derive(Clone, Copy, Debug)]
pub struct HeapPages {
    page_size: usize,
}

impl HeapPages {
    /// A source of pages of `page_size` bytes.
    ///
    /// # Panics
    ///
    /// If `page_size` is not a power of two.
    pub const fn new(page_size: usize) -> Self {
        assert!(page_size.is_power_of_two(), "bad page size");
        Self { page_size }
    }

    fn layout(self, len: usize) -> Option<Layout> {
        Layout::from_size_align(len, self.page_size)
            .ok()
            .filter(|_| len > 0)
    }
}

// SAFETY: the allocator returns zeroed memory, aligned as asked, that is ours until deallocated.
unsafe impl Pages for HeapPages {
    fn page_size(&self) -> usize {
        self.page_size
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        // SAFETY: the layout is not empty.
        NonNull::new(unsafe { alloc_zeroed(self.layout(len)?) })
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        let layout = self.layout(len).expect("`map` accepted this length");
        // SAFETY: `map` allocated `start` with this layout.
        unsafe { dealloc(start.as_ptr(), layout) };
    }
}
