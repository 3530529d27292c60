//! Linux, as the core's platform.
//!
//! # Access rules
//!
//! Pages are anonymous private mappings that hold nothing else. An RDMA provider may keep registered
//! pages from a forked child, and the child then loses nothing of its own.
//!
//! # Evidence
//!
//! The plugin's test `a_fork_in_mid_transfer_harms_neither_parent_nor_child`.
#![allow(unsafe_code)]

use std::ptr::{self, NonNull};

use multirail_core::memory::Pages;
use multirail_core::platform::Platform;
use multirail_core::rdma::HostName;
use multirail_core::time::Instant;

/// This host: anonymous pages, libfabric's NICs, the monotonic clock and the kernel's entropy.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct System;

// SAFETY: an anonymous private mapping is zeroed, page-aligned and nobody else's.
unsafe impl Pages for System {
    fn page_size(&self) -> usize {
        // SAFETY: it only reads a constant of the process.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
        );
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller gives back a whole mapping that it no longer uses.
        unsafe { libc::munmap(start.as_ptr().cast(), len) };
    }
}

impl Platform for System {
    type Domain = multirail_fabric::Domain;

    #[inline]
    fn now(&self) -> Instant {
        let mut time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 0,
        };
        // SAFETY: `time` is valid to write. The call stays in user space, and this clock exists.
        unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
        Instant(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    fn random(&self) -> u64 {
        getrandom::u64().expect("the kernel provides entropy")
    }

    fn pause(&self) {
        std::thread::yield_now();
    }
}

/// The most memory that this process may lock, unless there is no limit.
pub(crate) fn locked_bytes_max() -> Option<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is valid to write.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &raw mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

/// Has `handler` run when the process exits, before the destructors of libraries loaded earlier.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a plain function. If its library is unloaded, glibc runs it then.
    unsafe { libc::atexit(handler) };
}

/// An id that every process and container on this host shares, and no other host.
pub(crate) fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default()
}

pub(crate) fn full_host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default()
}

/// What peers are to call this host.
pub(crate) fn host_name() -> HostName {
    HostName::new(full_host_name().trim())
}
