//! A lock-free pool of small integers.
//!
//! One bit for each id says whether it is taken, and that bit alone decides. A second level, one
//! bit for each word of ids, lets a search skip words that were found full. It is only a hint:
//! before reporting exhaustion, a search looks at every word.
//!
//! # Threads
//!
//! No data call takes an id. The threads that connect and accept on one device share its pool of
//! connection ids, and an id is freed by whichever thread disposes of its connection. The threads
//! that register memory share a pool of keys for each NIC, but only where the provider leaves the
//! keys to us, which EFA does not.
//!
//! `take` is lock-free, `free` is wait-free, and neither allocates. There is no unsafe code.
//!
//! # Trusted
//!
//! A second free that comes after the id was taken again looks like the new holder's.
//!
//! # Evidence
//!
//! Models are in `loom-tests/tests/idpool.rs`, and tests beside this module.
//!
//! | Invariant | Evidence |
//! | --- | --- |
//! | An id has one holder, who sees what the last holder wrote. | model `three_threads_never_share_an_id` |
//! | Exhaustion is never reported while some id stays free. | models `an_id_that_is_free_throughout_is_found`, `exhaustion_races_free`; test `a_stale_hint_does_not_hide_an_id` |
//! | Once the pool is quiet, the lowest free id comes next. | model `a_word_freed_while_being_marked_full_is_still_preferred`; test `agrees_with_a_set` |
//! | Of two frees of one id, exactly one succeeds. | model `one_of_two_frees_is_a_double_free` |
//! | No id is ever lost. | model `spurious_failures_lose_no_id`; test `keeps_its_capacity_through_millions_of_cycles` |

use alloc::boxed::Box;

use crate::sync::{AtomicU64, Backoff, Ordering, try_replace};

#[cfg(test)]
mod tests;

/// Loom's words are tiny, so that a handful of ids fills several.
const WORD_BITS: u32 = if cfg!(loom) { 2 } else { u64::BITS };
const FULL: u64 = u64::MAX;

/// Why an [`IdPool`] refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Each id was found taken at some moment during the call.
    #[error("every id is taken")]
    Exhausted,
    /// The id is already free.
    #[error("id {0} is already free")]
    DoubleFree(u32),
    /// The pool has no such id.
    #[error("id {0} is out of range")]
    OutOfRange(u32),
}

/// Hands out the ids `0..count`, each to one holder at a time, lowest first.
///
/// What a holder did before freeing an id happens before that id is next taken, so ids can guard
/// the rows of a table.
///
/// ```
/// use multirail_core::idpool::{Error, IdPool};
///
/// let ids = IdPool::new(2);
/// assert_eq!([ids.take(), ids.take(), ids.take()], [Ok(0), Ok(1), Err(Error::Exhausted)]);
/// ids.free(0)?;
/// assert_eq!(ids.free(0), Err(Error::DoubleFree(0)));
/// assert_eq!(ids.take(), Ok(0));
/// # Ok::<(), Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("IdPool({count} ids)")]
pub struct IdPool {
    count: u32,
    taken: Box<[AtomicU64]>,
    /// Which words of `taken` to skip.
    full: Box<[AtomicU64]>,
}

/// A bitmap of `bits` zeroes. The spare bits are ones, so that no search finds them.
fn bitmap(bits: u32) -> Box<[AtomicU64]> {
    (0..bits.div_ceil(WORD_BITS))
        .map(|word| (bits - word * WORD_BITS).min(WORD_BITS))
        .map(|used| AtomicU64::new(FULL.unbounded_shl(used)))
        .collect()
}

#[inline]
fn word_and_mask(bitmap: &[AtomicU64], bit: u32) -> (&AtomicU64, u64) {
    (&bitmap[(bit / WORD_BITS) as usize], 1 << (bit % WORD_BITS))
}

impl IdPool {
    /// A pool in which all of `0..count` are free.
    pub fn new(count: u32) -> Self {
        Self {
            count,
            taken: bitmap(count),
            full: bitmap(count.div_ceil(WORD_BITS)),
        }
    }

    /// The number of ids, taken or not.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// Takes the lowest free id; while other threads are in the pool, a low one. Lock-free.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`], but never if some id was free throughout the call.
    #[inline]
    pub fn take(&self) -> Result<u32, Error> {
        for (group, full) in (0..).zip(&self.full) {
            let mut candidates = !full.load(Ordering::Relaxed);
            while candidates != 0 {
                let word = group * WORD_BITS + candidates.trailing_zeros();
                if let Some(id) = self.take_from(word) {
                    return Ok(id);
                }
                self.mark_full(word);
                candidates &= candidates - 1;
            }
        }
        self.take_without_hints()
    }

    /// Frees `id`. Wait-free.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] or [`Error::DoubleFree`]; the pool is then unchanged.
    #[inline]
    pub fn free(&self, id: u32) -> Result<(), Error> {
        if id >= self.count {
            return Err(Error::OutOfRange(id));
        }
        let (word, mask) = word_and_mask(&self.taken, id);
        // Release for `take_from`; Acquire to see the hint of a `mark_full` that came first.
        let before = word.fetch_and(!mask, Ordering::AcqRel);
        if before & mask == 0 {
            return Err(Error::DoubleFree(id));
        }
        if before == FULL {
            self.unmark_full(id / WORD_BITS);
        }
        Ok(())
    }

    #[inline]
    fn take_from(&self, word: u32) -> Option<u32> {
        let bits = &self.taken[word as usize];
        let backoff = Backoff::new();
        loop {
            let taken = bits.load(Ordering::Relaxed);
            if taken == FULL {
                return None;
            }
            let bit = taken.trailing_ones();
            // This Acquire pairs with the Release in `free`.
            if try_replace(bits, taken, taken | 1 << bit, Ordering::Acquire) {
                return Some(word * WORD_BITS + bit);
            }
            backoff.spin();
        }
    }

    #[cold]
    fn take_without_hints(&self) -> Result<u32, Error> {
        (0..self.count.div_ceil(WORD_BITS))
            .find_map(|word| self.take_from(word))
            .ok_or(Error::Exhausted)
    }

    #[cold]
    fn mark_full(&self, word: u32) {
        let (hints, mask) = word_and_mask(&self.full, word);
        hints.fetch_or(mask, Ordering::Relaxed);
        // A load would not do. If this write follows a racing `free`, it sees the freed bit. If it
        // comes first, its Release makes the hint visible to that `free`, which clears it.
        if self.taken[word as usize].fetch_or(0, Ordering::Release) != FULL {
            self.unmark_full(word);
        }
    }

    #[inline]
    fn unmark_full(&self, word: u32) {
        let (hints, mask) = word_and_mask(&self.full, word);
        if hints.load(Ordering::Relaxed) & mask != 0 {
            hints.fetch_and(!mask, Ordering::Relaxed);
        }
    }
}
