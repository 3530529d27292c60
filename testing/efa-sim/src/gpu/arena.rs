//! The addresses of GPU memory. Nothing backs them, so a CPU that touches one faults.
//!
//! The `SIGSEGV` handler passes on every fault that is not at a GPU address. It trusts that this
//! library is never unmapped under it, or under the NICs' thread.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::OnceLock;
use std::{mem, ptr};

use super::GPU_PAGE_BYTES;
use crate::rules::broken;

/// Valgrind maps little more.
const ARENA_BYTES: usize = 24 << 30;

static ARENA: OnceLock<Option<Range<usize>>> = OnceLock::new();
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

pub(super) fn addresses() -> Option<Range<usize>> {
    ARENA.get_or_init(reserve).clone()
}

/// Whether it is, or could become, GPU memory. This takes no lock.
pub(crate) fn is_gpu_address(address: usize) -> bool {
    matches!(ARENA.get(), Some(Some(arena)) if arena.contains(&address))
}

/// Lets the CPU touch these `pages`, or no longer. Its bytes there are not the GPU's.
pub(super) fn open_to_cpu(pages: Range<usize>, is_open: bool) {
    let rights = if is_open {
        libc::PROT_READ | libc::PROT_WRITE
    } else {
        libc::PROT_NONE
    };
    if is_gpu_address(pages.start) && is_gpu_address(pages.end - 1) {
        // SAFETY: they lie in the arena, which holds nothing of ours.
        unsafe {
            libc::mprotect(
                ptr::without_provenance_mut(pages.start),
                pages.len(),
                rights,
            )
        };
    }
}

fn reserve() -> Option<Range<usize>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: it maps new addresses only.
    let start = unsafe { libc::mmap(ptr::null_mut(), ARENA_BYTES, libc::PROT_NONE, flags, -1, 0) };
    (start != libc::MAP_FAILED).then(|| {
        EARLIER_HANDLER.get_or_init(watch_faults);
        start.addr().next_multiple_of(GPU_PAGE_BYTES)..start.addr() + ARENA_BYTES
    })
}

/// Returns the handler that it replaces.
fn watch_faults() -> libc::sigaction {
    // SAFETY: zeroes make an empty action, and the library that holds `on_fault` stays mapped.
    unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
        ours.sa_sigaction = on_fault as *const () as usize;
        ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGSEGV, &ours, &mut earlier);
        earlier
    }
}

extern "C" fn on_fault(signal: c_int, fault: *mut libc::siginfo_t, state: *mut c_void) {
    type Handler = extern "C" fn(c_int);
    type InformedHandler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the kernel passes this. It has an address, unless a process sent the signal.
    if unsafe { (*fault).si_code > 0 && is_gpu_address((*fault).si_addr().addr()) } {
        broken(17, "the CPU touched GPU memory");
    }
    // Until the earlier handler is recorded, returning makes the access fault again.
    let Some(earlier) = EARLIER_HANDLER.get() else {
        return;
    };
    // SAFETY: that action was in force before, and its flags give its function's type.
    unsafe {
        match earlier.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, earlier, ptr::null_mut());
                libc::raise(signal);
            }
            handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, InformedHandler>(handler)(signal, fault, state);
            }
            handler => mem::transmute::<usize, Handler>(handler)(signal),
        }
    }
}
