//! With `LD_PRELOAD`, a monotonic clock that moves only when the main thread reads it.
//!
//! What that thread does then depends neither on the machine's speed nor on its load. The clock is
//! behind the kernel's, so timed waits end at once, and background threads go on working.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

const SECOND_NS: i64 = 1_000_000_000;
const STEP_NS: i64 = 1000;

static NOW_NS: AtomicI64 = AtomicI64::new(SECOND_NS);

/// Takes the place of the C library's.
///
/// # Safety
///
/// `time` can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> c_int {
    if clock != libc::CLOCK_MONOTONIC {
        // SAFETY: the caller's promise.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, clock, time) } as c_int;
    }
    // SAFETY: neither call takes an argument or can fail.
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
    let now = NOW_NS.fetch_add(if is_main { STEP_NS } else { 0 }, Relaxed);
    // SAFETY: the caller's promise.
    unsafe { ((*time).tv_sec, (*time).tv_nsec) = (now / SECOND_NS, now % SECOND_NS) };
    0
}
