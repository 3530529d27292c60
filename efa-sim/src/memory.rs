//! The client's memory, as a NIC reaches it: at any time, and from another thread.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::rules::broken;

/// Bytes that the client has lent to the provider.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: usize,
    len: usize,
}

impl Span {
    /// # Safety
    ///
    /// Whenever libfabric's contract lets a provider read or write these bytes, they are either
    /// fit for that or unmapped. The device touches them at no other time.
    pub(crate) unsafe fn new(address: usize, len: usize) -> Self {
        Self { address, len }
    }

    pub(crate) fn address(self) -> usize {
        self.address
    }

    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes at `address`, if they all lie in this span.
    pub(crate) fn within(self, address: usize, len: usize) -> Option<Self> {
        let end = address.checked_sub(self.address)?.checked_add(len)?;
        (end <= self.len).then_some(Self { address, len })
    }

    /// What this span has of the offsets in `part`.
    pub(crate) fn part(self, part: Range<usize>) -> Self {
        let (start, end) = (part.start.min(self.len), part.end.min(self.len));
        Self {
            address: self.address + start,
            len: end.saturating_sub(start),
        }
    }

    pub(crate) fn is_mapped(self) -> bool {
        // SAFETY: it has no preconditions.
        let slack = self.address % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page = ptr::without_provenance_mut(self.address - slack);
        // SAFETY: with this flag, Linux only checks that the range is mapped.
        unsafe { libc::msync(page, self.len.saturating_add(slack), libc::MS_ASYNC) == 0 }
    }

    fn start(self) -> *mut u8 {
        if self.len > 0 && !self.is_mapped() {
            broken(16, "memory was unmapped under a live operation");
        }
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(crate) fn read(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        // SAFETY: the promise made to `new`, and `start` has found the bytes mapped.
        unsafe { self.start().copy_to(bytes.as_mut_ptr(), self.len) };
        bytes
    }

    /// Writes as much of `bytes` as fits, in no particular order.
    pub(crate) fn write(self, bytes: &[u8]) {
        let len = bytes.len().min(self.len);
        // SAFETY: as in `read`.
        unsafe { self.start().copy_from(bytes.as_ptr(), len) };
    }

    /// Likewise, but whoever sees one byte also sees all those before it.
    pub(crate) fn write_in_order(self, bytes: &[u8]) {
        let start = self.start();
        for (offset, &byte) in bytes.iter().enumerate().take(self.len) {
            // SAFETY: as in `read`.
            unsafe { AtomicU8::from_ptr(start.add(offset)) }.store(byte, Ordering::Release);
        }
    }
}
