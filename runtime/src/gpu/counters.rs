//! Adds to the 64-bit counters that signals name, in memory that CUDA allocated.
//!
//! EFA has no atomics, so the CPU reads a counter through GDRCopy and writes the sum back. Any window
//! may hold counters, and an add must make no system call, so memory is mapped as it is registered.
//!
//! # Access rules
//!
//! 1. A counter on a GPU, and its copy, are added to only under the counter's lock in [`LOCKS`].
//! 2. A copy is either the counter's value or zero, so it may be zeroed at any time.
//! 3. A counter in host memory gets an atomic add, while its region is exported and so is mapped.
//!
//! # Evidence
//!
//! `adds_to_one_counter_are_exact_through_several_groups_and_threads`, among the plugin's `rma` tests.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{io, ptr};

use crossbeam_utils::CachePadded;
use multirail_core::rdma::{Counters, Error};
use spin::mutex::SpinMutex;

use super::driver::Allocation;
use super::gdrcopy::{GdrCopy, Mapping};
use crate::lock::lock;

const WORD_BYTES: usize = size_of::<u64>();

/// A lock is chosen by the low bits of a counter's address. Those are the same in every mapping of
/// its page, and NCCL maps a buffer anew for each communicator.
static LOCKS: [CachePadded<SpinMutex<()>>; 64] =
    [const { CachePadded::new(SpinMutex::new(())) }; _];

/// One allocation, mapped once for all the regions in it.
#[derive(Debug)]
struct Mapped {
    allocation: Allocation,
    mapping: Mapping,
    /// A copy of each word, once some are known never to be reset. It saves the read over PCIe.
    copies: OnceLock<Box<[AtomicU64]>>,
}

impl Mapped {
    fn share(allocation: &Allocation) -> io::Result<Arc<Self>> {
        static ALL: Mutex<Vec<Weak<Mapped>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|it| it.strong_count() > 0);
        let mut live = all.iter().filter_map(Weak::upgrade);
        if let Some(known) = live.find(|it| it.allocation == *allocation) {
            return Ok(known);
        }
        let library = GdrCopy::get().map_err(io::Error::other)?;
        let mapped = Arc::new(Self {
            mapping: library.map(&allocation.addresses)?,
            allocation: allocation.clone(),
            copies: OnceLock::new(),
        });
        all.push(Arc::downgrade(&mapped));
        Ok(mapped)
    }

    /// Starts to keep copies of the counters at `addresses`, whatever was known of them before.
    fn keep_copies(&self, addresses: &Range<usize>) {
        let own = &self.allocation.addresses;
        let words = own.len().div_ceil(WORD_BYTES);
        // SAFETY: zeroes are atomic integers. Made thus, only the pages that are used take memory.
        let zeroes = || unsafe { Box::new_zeroed_slice(words).assume_init() };
        let copies = self.copies.get_or_init(zeroes);
        let (start, end) = (addresses.start.max(own.start), addresses.end.min(own.end));
        for copy in &copies[self.word(start)..self.word(end)] {
            copy.store(0, Ordering::Relaxed);
        }
    }

    fn try_add(&self, address: usize, value: u64, is_never_reset: bool) -> io::Result<bool> {
        let gpu = self.allocation.gpu.unwrap_or(0) as usize;
        let Some(_exclusive) = LOCKS[(address / WORD_BYTES + 8 * gpu) % LOCKS.len()].try_lock()
        else {
            return Ok(false);
        };
        let copy = self.copies.get().map(|copies| &copies[self.word(address)]);
        let known = copy.filter(|_| is_never_reset);
        let sum = match known.map_or(0, |it| it.load(Ordering::Relaxed)) {
            0 => self.mapping.read(address)?,
            known => known,
        }
        .wrapping_add(value);
        self.mapping.write(address, sum)?;
        if let Some(copy) = copy {
            copy.store(sum, Ordering::Relaxed);
        }
        Ok(true)
    }

    fn word(&self, address: usize) -> usize {
        (address - self.allocation.addresses.start) / WORD_BYTES
    }
}

/// The counters of one region. Its clones share their mappings, and the last to be dropped unmaps.
#[derive(Clone, Debug)]
pub(crate) struct GpuCounters {
    start: usize,
    /// The end of each allocation, in order, with its mapping unless it is in host memory.
    parts: Vec<(usize, Option<Arc<Mapped>>)>,
    is_never_reset: bool,
}

impl GpuCounters {
    /// Maps those of `allocations` that are on a GPU. Together they cover `addresses`, which are the
    /// region's. `is_never_reset` says that nothing but signals will change the counters.
    pub(crate) fn new(
        addresses: &Range<usize>,
        allocations: &[Allocation],
        is_never_reset: bool,
    ) -> io::Result<Self> {
        let part = |allocation: &Allocation| {
            let mapped = allocation
                .gpu
                .map(|_| Mapped::share(allocation))
                .transpose()?;
            if let (Some(mapped), true) = (&mapped, is_never_reset) {
                mapped.keep_copies(addresses);
            }
            Ok((allocation.addresses.end, mapped))
        };
        Ok(Self {
            start: addresses.start,
            parts: allocations.iter().map(part).collect::<io::Result<_>>()?,
            is_never_reset,
        })
    }
}

impl Counters for GpuCounters {
    fn try_add(&mut self, offset: u64, value: u64) -> Result<bool, Error> {
        let address = self.start + offset as usize;
        let part = self.parts.partition_point(|&(end, _)| end <= address);
        let Some(mapped) = &self.parts[part].1 else {
            let counter = ptr::with_exposed_provenance_mut(address);
            // SAFETY: rule 3. The engine has checked that the counter is aligned, and in the region.
            unsafe { AtomicU64::from_ptr(counter) }.fetch_add(value, Ordering::Release);
            return Ok(true);
        };
        (mapped.try_add(address, value, self.is_never_reset))
            .map_err(|_| Error::BadCounter("GDRCopy could not reach it"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_in_a_windows_host_allocation_is_added_to_without_gdrcopy() {
        let words = [const { AtomicU64::new(5) }; 4];
        let start = words.as_ptr().expose_provenance();
        let allocations = [0, 16].map(|offset| Allocation {
            id: offset as u64,
            addresses: start + offset..start + offset + 16,
            gpu: None,
        });
        let mut counters = GpuCounters::new(&(start + 8..start + 32), &allocations, true).unwrap();
        assert_eq!(counters.try_add(0, 1), Ok(true));
        assert_eq!(counters.try_add(16, u64::MAX), Ok(true));
        assert_eq!(words.map(AtomicU64::into_inner), [5, 6, 5, 4]);
    }
}
