//! What the protocol asks of its surroundings: pages, time and entropy.

use std::alloc::{GlobalAlloc, Layout, System};
use std::hash::{BuildHasher, RandomState};
use std::ptr::NonNull;

use multirail_core::memory::Pages;
use multirail_core::platform::Platform;
use multirail_core::time::Instant;

use crate::loopback::Nic;

const PAGE_BYTES: usize = 4096;

#[derive(Clone)]
pub(crate) struct Host {
    started: std::time::Instant,
}

impl Host {
    pub(crate) fn new() -> Self {
        Self {
            started: std::time::Instant::now(),
        }
    }
}

// SAFETY: the system's allocator gives zeroed memory, aligned as asked, to us alone.
unsafe impl Pages for Host {
    fn page_size(&self) -> usize {
        PAGE_BYTES
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        let layout = Layout::from_size_align(len.max(PAGE_BYTES), PAGE_BYTES).ok()?;
        // SAFETY: the layout is not empty.
        NonNull::new(unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        let layout = Layout::from_size_align(len.max(PAGE_BYTES), PAGE_BYTES);
        // SAFETY: `map` allocated `start` with this layout.
        unsafe { System.dealloc(start.as_ptr(), layout.expect("`map` accepted it")) };
    }
}

impl Platform for Host {
    type Domain = Nic;

    fn now(&self) -> Instant {
        Instant(self.started.elapsed().as_nanos() as u64)
    }

    fn random(&self) -> u64 {
        RandomState::new().hash_one(())
    }

    fn pause(&self) {
        std::thread::yield_now();
    }
}
