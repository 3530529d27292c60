//! The experiments' only unsafe code: posting to a rail, and calling CUDA.
//!
//! # Access rules
//!
//! 1. Memory that a NIC is given is never freed. The CPU reaches it only as atomics, or through CUDA's
//!    copies. So the experiments may change bytes that are in flight, which a rail's contract forbids.
//! 2. A [`Port`] drops its regions and peers only after its rail, or with nothing of its own in flight.
//! 3. A token is used again only after its operation was reported.
//! 4. The CUDA driver is given only places that are ours to fill.
#![allow(unsafe_code)]

mod cuda;
mod port;

use std::sync::atomic::AtomicU64;

pub(super) use self::cuda::{Cuda, GpuBuffer, Location};
pub(super) use self::port::{Card, Op, Port, Tally};
use super::memory::WORD_BYTES;

const PAGE_BYTES: usize = 4096;

/// Zeroes that start a page, and are never freed.
pub(super) fn allocate(words: usize) -> &'static [AtomicU64] {
    let zeroes = Box::<[AtomicU64]>::new_zeroed_slice(words + PAGE_BYTES / WORD_BYTES);
    // SAFETY: zeroes are atomic integers.
    let all = Box::leak(unsafe { zeroes.assume_init() });
    &all[all.as_ptr().align_offset(PAGE_BYTES)..][..words]
}
