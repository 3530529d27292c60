//! Keeps a write past `ulimit -f` from killing the process.
//!
//! The kernel sends `SIGXFSZ` to a thread that writes past `RLIMIT_FSIZE`, even to an anonymous file,
//! and by default that ends the process. What the signal does is the application's to choose, so it
//! is only blocked, in this thread and for the time of the write.
#![allow(unsafe_code)]

use std::mem;
use std::ptr::null_mut;

/// Runs `write`, in which writing past the limit on a file's size is only an error.
pub fn without_sigxfsz<T>(write: impl FnOnce() -> T) -> T {
    let _blocked = Blocked::new();
    write()
}

struct Blocked {
    signal: libc::sigset_t,
    previous_mask: libc::sigset_t,
}

impl Blocked {
    fn new() -> Self {
        // SAFETY: a zeroed set is valid, and the pointers are to locals.
        unsafe {
            let (mut signal, mut previous_mask) = mem::zeroed();
            libc::sigaddset(&raw mut signal, libc::SIGXFSZ);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signal, &raw mut previous_mask);
            Self {
                signal,
                previous_mask,
            }
        }
    }
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the pointers are to fields and a temporary. With no time to wait, it only takes
        // the signal if that is pending.
        unsafe {
            libc::sigtimedwait(&raw const self.signal, null_mut(), &mem::zeroed());
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const self.previous_mask, null_mut());
        }
    }
}
