//! A platform for a machine that has only a heap.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering};

use multirail_core::memory::{HeapPages, Pages};
use multirail_core::platform::Platform;
use multirail_core::time::Instant;

use crate::loopback::Nic;

pub(crate) const PAGES: HeapPages = HeapPages::new(4096);

unsafe extern "C" {
    /// In `main.c`.
    safe fn embedder_random() -> u64;
}

#[derive(Clone)]
pub(crate) struct Machine;

// SAFETY: `HeapPages` keeps the contract.
unsafe impl Pages for Machine {
    fn page_size(&self) -> usize {
        PAGES.page_size()
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        PAGES.map(len)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller's contract.
        unsafe { PAGES.unmap(start, len) };
    }
}

impl Platform for Machine {
    type Domain = Nic;

    /// With no timer, each reading counts as a microsecond.
    fn now(&self) -> Instant {
        static NANOSECONDS: AtomicU64 = AtomicU64::new(0);
        Instant(NANOSECONDS.fetch_add(1000, Ordering::Relaxed))
    }

    fn random(&self) -> u64 {
        embedder_random()
    }

    fn pause(&self) {
        core::hint::spin_loop();
    }
}
