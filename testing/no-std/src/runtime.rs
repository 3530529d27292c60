//! What `std` would otherwise supply.

use alloc::string::ToString;
use core::alloc::{GlobalAlloc, Layout};
use core::panic::PanicInfo;
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering};

unsafe extern "C" {
    /// In `main.c`. Reads `len` bytes of `text`.
    fn embedder_fail(text: *const u8, len: usize) -> !;
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let text = info.to_string();
    // SAFETY: the string has that many bytes.
    unsafe { embedder_fail(text.as_ptr(), text.len()) }
}

/// The toolchain's prebuilt `alloc` names this in its unwind tables.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {
    unreachable!("nothing unwinds");
}

const ARENA_BYTES: usize = 64 << 20;

static mut ARENA: [u8; ARENA_BYTES] = [0; ARENA_BYTES];

/// Hands out the arena from its start, and never reuses any.
struct Bump {
    used: AtomicUsize,
}

#[global_allocator]
static ALLOCATOR: Bump = Bump {
    used: AtomicUsize::new(0),
};

// SAFETY: each allocation gets a run of the arena to itself, with room to align it.
unsafe impl GlobalAlloc for Bump {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let len = layout.size() + (layout.align() - 1);
        let take = |used| (len <= ARENA_BYTES - used).then(|| used + len);
        let taken = self
            .used
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take);
        taken.map_or(ptr::null_mut(), |offset| {
            let run = (&raw mut ARENA).cast::<u8>().wrapping_add(offset);
            run.map_addr(|address| address.next_multiple_of(layout.align()))
        })
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}
