//! Where an engine stores a connection's results, so that its owner reads them without the lock.
//!
//! # Access rules
//!
//! 1. The owner marks a request pending before the engine learns of it. The engine's lock, or the
//!    queue of flushes, orders the two.
//! 2. The engine then finishes it once: its other sizes first, and its first size with `Release`.
//! 3. The owner reads the first size with `Acquire`, and so sees the other sizes and the bytes
//!    that the engine copied. Only then may it use the request's id again.
//!
//! # Evidence
//!
//! The models in `loom-tests/tests/request_status.rs`, and for a whole engine
//! `buffers_are_the_users_again_as_soon_as_upkeep_has_finished_their_requests`.
#![cfg_attr(not(loom), allow(unreachable_pub, reason = "the loom models use it"))]

use crate::base::{Error, MAX_RECEIVES, MAX_SENDS};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Mutex, Ordering};

/// Not a size, since messages are shorter than 2 GiB.
const PENDING: u32 = u32::MAX;

/// The state of one connection, and the sizes of its finished requests.
#[derive(Debug)]
pub struct RequestStatus {
    /// For each half of the private data, `half:32 | rails:32`, or 0 until the handshake is over. Each
    /// publishes nothing but itself.
    opened: [AtomicU64; 2],
    failed: AtomicBool,
    /// Locked by the engine once, before it sets `failed`, and by the owner only afterwards.
    error: Mutex<Option<Error>>,
    /// One for each send, or for each buffer of a receive. Then one for each flush.
    sizes: [AtomicU32; MAX_SENDS + MAX_RECEIVES],
}

impl RequestStatus {
    /// It has room for the sizes of either end. A request has a run of them, named by its first.
    #[cfg_attr(loom, expect(clippy::new_without_default))]
    pub fn new() -> Self {
        Self {
            opened: [AtomicU64::new(0), AtomicU64::new(0)],
            failed: AtomicBool::new(false),
            error: Mutex::new(None),
            sizes: core::array::from_fn(|_| AtomicU32::new(PENDING)),
        }
    }

    /// Engine: the handshake is over. The ends share `rails` rails, and the peer gave `private_data`.
    pub fn open(&self, rails: usize, private_data: u64) {
        for (word, half) in self.opened.iter().zip([private_data >> 32, private_data]) {
            word.store(half << 32 | rails as u64, Ordering::Relaxed);
        }
    }

    /// Engine: the connection has failed, and no request finishes after this.
    pub fn fail(&self, error: Error) {
        *self.error.lock() = Some(error);
        self.failed.store(true, Ordering::Release);
    }

    /// Owner: what [`open`](Self::open) was given, once it has been called.
    pub fn opened(&self) -> Result<Option<(usize, u64)>, Error> {
        self.check()?;
        let [high, low] = self.opened.each_ref().map(|it| it.load(Ordering::Relaxed));
        let opened = (low as u32 as usize, high >> 32 << 32 | low >> 32);
        Ok((high != 0 && low != 0).then_some(opened))
    }

    /// Owner: whether the connection has failed.
    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Owner: the error that failed the connection, if one has.
    pub fn check(&self) -> Result<(), Error> {
        match self.has_failed() {
            true => self.error(),
            false => Ok(()),
        }
    }

    #[cold]
    fn error(&self) -> Result<(), Error> {
        self.error.lock().map_or(Ok(()), Err)
    }

    /// Owner: rule 1.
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
    pub fn outcome(&self, request: usize) -> Option<u32> {
        Some(self.sizes[request].load(Ordering::Acquire)).filter(|&size| size != PENDING)
    }

    /// Owner: another size of a request that has finished.
    pub fn size(&self, request: usize, index: usize) -> u32 {
        self.sizes[request + index].load(Ordering::Relaxed)
    }
}
