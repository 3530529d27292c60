//! All that this process holds and could leak.

use std::time::{Duration, Instant};
use std::{fmt, fs};

use crate::nic_usage::NicUsage;
use crate::traffic::{KIB, MIB, until};

/// What tables that follow the peak of traffic may keep, the provider's included.
const HEAP_SLACK: usize = MIB;
const RESIDENT_SLACK: usize = 12 * MIB;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Footprint {
    heap_bytes: usize,
    resident_bytes: usize,
    descriptors: usize,
    threads: usize,
    pub(crate) nics: NicUsage,
}

pub(crate) fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmRSS:").unwrap();
    rest.split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        * KIB
}

impl Footprint {
    pub(crate) fn now() -> Self {
        // SAFETY: both calls only look at the allocator's own state, under its locks.
        let heap = unsafe {
            libc::malloc_trim(0);
            libc::mallinfo()
        };
        let count = |folder| fs::read_dir(folder).unwrap().count();
        Self {
            heap_bytes: (heap.uordblks + heap.hblkhd) as usize,
            resident_bytes: resident_bytes(),
            descriptors: count("/proc/self/fd"),
            threads: count("/proc/self/task"),
            nics: NicUsage::now(),
        }
    }

    fn is_within(&self, earlier: &Self) -> bool {
        self.heap_bytes <= earlier.heap_bytes + HEAP_SLACK
            && self.resident_bytes <= earlier.resident_bytes + RESIDENT_SLACK
            && self.descriptors <= earlier.descriptors
            && self.threads <= earlier.threads
            && self.nics == earlier.nics
    }

    /// Waits for what is closing, and returns the footprint that is back within this one.
    #[track_caller]
    pub(crate) fn assert_restored(&self) -> Self {
        let (start, mut now) = (Instant::now(), *self);
        until(|| {
            now = Self::now();
            now.is_within(self) || start.elapsed() > Duration::from_secs(30)
        });
        assert!(now.is_within(self), "it had {self}\nand has {now}");
        now
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (heap, resident) = (self.heap_bytes / KIB, self.resident_bytes / KIB);
        write!(f, "heap {heap} KiB, resident {resident} KiB, ")?;
        write!(
            f,
            "{} descriptors, {} threads",
            self.descriptors, self.threads
        )?;
        if self.nics != NicUsage::default() {
            write!(f, ", {:?}", self.nics)?;
        }
        Ok(())
    }
}
