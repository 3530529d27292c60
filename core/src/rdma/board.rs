//! Where an engine posts a connection's results, so that its owner reads them without the lock.
//!
//! # Access rules
//!
//! 1. The owner marks a request pending before the engine learns of it. The engine's lock, or the
//!    queue of flushes, orders the two.
//! 2. The engine then finishes it once: its other sizes first, and its first size with `Release`.
//! 3. The owner reads the first size with `Acquire`, and so sees the other sizes and the bytes
//!    that the engine copied. Only then may it use the request's place again.
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use super::{Error, MAX_RECEIVES, MAX_SENDS};
use crate::sync::{AtomicBool, AtomicU32, Mutex, Ordering};

/// Not a size, since messages are shorter than 2 GiB.
const PENDING: u32 = u32::MAX;

/// The state of one connection, and the sizes of its finished requests.
#[derive(Debug)]
pub struct Board {
    /// 0 until the handshake is over. It publishes nothing but itself.
    rails: AtomicU32,
    failed: AtomicBool,
    /// Locked by the engine once, before it sets `failed`, and by the owner only afterwards.
    error: Mutex<Option<Error>>,
    /// One for each send, or for each buffer of a receive. Then one for each flush.
    sizes: [AtomicU32; MAX_SENDS + MAX_RECEIVES],
}

impl Board {
    /// A board with room for the sizes of either end. A request has a run of them, named by its first.
    #[cfg_attr(loom, expect(clippy::new_without_default))]
    pub fn new() -> Self {
        Self {
            rails: AtomicU32::new(0),
            failed: AtomicBool::new(false),
            error: Mutex::new(None),
            sizes: core::array::from_fn(|_| AtomicU32::new(PENDING)),
        }
    }

    /// Engine: the handshake is over, and the ends share `rails` rails.
    pub fn open(&self, rails: usize) {
        self.rails.store(rails as u32, Ordering::Relaxed);
    }

    /// Engine: the connection has failed. Its last word.
    pub fn fail(&self, error: Error) {
        *self.error.lock() = Some(error);
        self.failed.store(true, Ordering::Release);
    }

    /// Owner: how many rails the connection has, once it is open.
    pub fn rails(&self) -> Result<Option<usize>, Error> {
        self.check()?;
        Ok(Some(self.rails.load(Ordering::Relaxed) as usize).filter(|&rails| rails > 0))
    }

    /// Owner: whether the connection has failed.
    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Owner: the error that failed the connection, if one has.
    #[inline(always)]
    pub fn check(&self) -> Result<(), Error> {
        if self.has_failed() {
            self.error()
        } else {
            Ok(())
        }
    }

    #[cold]
    fn error(&self) -> Result<(), Error> {
        self.error.lock().map_or(Ok(()), Err)
    }

    /// Owner: rule 1.
    #[inline]
    pub fn begin(&self, request: usize) {
        self.sizes[request].store(PENDING, Ordering::Relaxed);
    }

    /// Engine: rule 2.
    #[inline(always)]
    pub fn finish(&self, request: usize, first: u32, others: impl Iterator<Item = u32>) {
        for (index, size) in (1..).zip(others) {
            self.sizes[request + index].store(size, Ordering::Relaxed);
        }
        self.sizes[request].store(first, Ordering::Release);
    }

    /// Owner: rule 3. The first size of `request`, if it has finished.
    #[inline(always)]
    pub fn outcome(&self, request: usize) -> Option<u32> {
        Some(self.sizes[request].load(Ordering::Acquire)).filter(|&size| size != PENDING)
    }

    /// Owner: another size of a request that has finished.
    #[inline(always)]
    pub fn size(&self, request: usize, index: usize) -> u32 {
        self.sizes[request + index].load(Ordering::Relaxed)
    }
}
