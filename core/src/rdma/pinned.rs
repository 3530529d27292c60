//! Counts the work in flight on a registration, with no atomic read-modify-write per message.
//!
//! # Access rules
//!
//! 1. `holds` counts the [`Hold`]s. It is written only through a [`Custody`], and so only under the
//!    engine's lock. A hold that is dropped instead of released stays counted for ever.
//! 2. `queued` counts the [`QueuedHold`]s, which any thread may make and drop.
//! 3. A hold of either kind is made only from a borrow of the [`Owner`], or of another hold. A
//!    queued one is made only from the first.
//! 4. The owner changes or frees its [`Pinned`] only once it has read 0 from `queued`, and then from `holds`.
//!    Each count falls with `Release` and is read with `Acquire`. So a hold that was made from a
//!    queued one is seen, and so is all that was done with any.
#![allow(unsafe_code)]

use core::ops::Deref;
use core::ptr::{self, NonNull};

use super::Error;
use super::heap::{self, Box};
use super::memory::Regions;
use crate::memory::MemoryKind;
use crate::mr_cache::Lease;
use crate::platform::Platform;
use crate::sync::{AtomicUsize, Ordering};

/// What work in flight needs of a registration.
pub(super) struct Pinned<P: Platform> {
    /// Set whenever it is held.
    pub(super) regions: Option<Lease<Regions<P>>>,
    pub(super) kind: MemoryKind,
    holds: AtomicUsize,
    queued: AtomicUsize,
}

impl<P: Platform> Pinned<P> {
    /// How many holds there are, of both kinds. Under the engine's lock it can only fall.
    pub(super) fn holds(&self) -> usize {
        self.queued.load(Ordering::Relaxed) + self.holds.load(Ordering::Relaxed)
    }
}

/// Keeps a [`Pinned`] until it is [released](Custody::release).
#[must_use = "a hold that is not released keeps its registration for ever"]
pub(super) struct Hold<P: Platform>(NonNull<Pinned<P>>);

// SAFETY: it is a shared reference, and a platform's regions are `Send` and `Sync`.
unsafe impl<P: Platform> Send for Hold<P> {}
// SAFETY: as above.
unsafe impl<P: Platform> Sync for Hold<P> {}

impl<P: Platform> Hold<P> {
    pub(super) fn is_on(&self, pinned: &Pinned<P>) -> bool {
        ptr::eq(self.0.as_ptr(), pinned)
    }
}

impl<P: Platform> Deref for Hold<P> {
    type Target = Pinned<P>;

    #[inline(always)]
    fn deref(&self) -> &Pinned<P> {
        // SAFETY: it is counted, or is the owner's own, so by rule 4 it has not been freed.
        unsafe { self.0.as_ref() }
    }
}

/// The right to make and release holds.
pub(super) struct Custody(());

impl Custody {
    /// # Safety
    ///
    /// It is kept behind one engine's lock, and given only holds on that engine's registrations.
    pub(super) unsafe fn new() -> Self {
        Self(())
    }

    /// Another hold on what `held` keeps.
    #[inline(always)]
    pub(super) fn hold<P: Platform>(&mut self, held: &Hold<P>) -> Hold<P> {
        let holds = &held.holds;
        holds.store(holds.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        Hold(held.0)
    }

    #[inline(always)]
    pub(super) fn release<P: Platform>(&mut self, hold: Option<Hold<P>>) {
        if let Some(Hold(pinned)) = hold {
            // SAFETY: it is counted until this store, and nothing but the count is borrowed.
            let holds = unsafe { &(*pinned.as_ptr()).holds };
            holds.store(holds.load(Ordering::Relaxed) - 1, Ordering::Release);
        }
    }
}

/// Keeps a [`Pinned`] for a caller that may not have the engine's lock.
pub(super) struct QueuedHold<P: Platform>(Hold<P>);

impl<P: Platform> QueuedHold<P> {
    pub(super) fn as_hold(&self) -> &Hold<P> {
        &self.0
    }
}

impl<P: Platform> Drop for QueuedHold<P> {
    fn drop(&mut self) {
        // SAFETY: as in `release`.
        unsafe { &(*self.0.0.as_ptr()).queued }.fetch_sub(1, Ordering::Release);
    }
}

/// A registration's own [`Pinned`]. If it is dropped while that is held, that is leaked.
pub(super) struct Owner<P: Platform>(Hold<P>);

impl<P: Platform> Owner<P> {
    pub(super) fn new() -> Result<Self, Error> {
        let pinned = heap::boxed(Pinned {
            regions: None,
            kind: MemoryKind::Host,
            holds: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
        })?;
        Ok(Self(Hold(Box::leak(pinned).into())))
    }

    #[inline(always)]
    pub(super) fn as_hold(&self) -> &Hold<P> {
        &self.0
    }

    pub(super) fn queue(&self) -> QueuedHold<P> {
        self.0.queued.fetch_add(1, Ordering::Relaxed);
        QueuedHold(Hold(self.0.0))
    }

    /// Whether nothing holds it. By rule 3, nothing then can for as long as it is borrowed.
    #[inline]
    pub(super) fn is_idle(&mut self) -> bool {
        self.0.queued.load(Ordering::Acquire) == 0 && self.0.holds.load(Ordering::Acquire) == 0
    }

    /// What it owns, if nothing holds that.
    #[inline]
    pub(super) fn get_mut(&mut self) -> Option<&mut Pinned<P>> {
        if !self.is_idle() {
            return None;
        }
        // SAFETY: by rules 3 and 4, nothing else refers to it for as long as it is borrowed.
        Some(unsafe { self.0.0.as_mut() })
    }
}

impl<P: Platform> Drop for Owner<P> {
    #[inline]
    fn drop(&mut self) {
        if self.is_idle() {
            // SAFETY: it came from a box in `new`, and by rule 4 nothing else refers to it.
            drop(unsafe { Box::from_raw(self.0.0.as_ptr()) });
        }
    }
}
