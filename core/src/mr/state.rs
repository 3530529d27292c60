//! Counts the work in flight on a registration, with no atomic read-modify-write per message.
//!
//! # Access rules
//!
//! 1. `refs` counts the [`MrRef`]s. It is written only through an [`EngineLockToken`], and so only
//!    under the engine's lock. A reference that is dropped instead of released stays counted for ever.
//! 2. `queued` counts the [`QueuedMrRef`]s, which any thread may make and drop.
//! 3. A reference of either kind is made only from a borrow of the [`MrOwner`], or of another
//!    reference. A queued one is made only from the owner.
//! 4. The owner changes or frees its [`MrState`] only once it has read 0 from `queued`, and then from
//!    `refs`. Each count falls with `Release` and is read with `Acquire`. So the owner sees a reference
//!    that was made from a queued one, and all that was done through any.
//!
//! # Evidence
//!
//! The models in `loom-tests/tests/registration.rs` race each kind of reference with a registration's
//! drop. A reference that is never released fails any test, since that drop then panics.
#![allow(unsafe_code)]

use core::ops::Deref;
use core::ptr::{self, NonNull};

use super::domains::Regions;
use crate::base::Result;
use crate::base::heap::{self, Box};
use crate::memory::MemoryKind;
use crate::mr_cache::Lease;
use crate::platform::{Platform, RegionOf};
use crate::sync::{AtomicUsize, Ordering};

/// What work in flight needs of a registration.
pub(crate) struct MrState<P: Platform> {
    /// Set whenever it has references.
    pub(super) regions: Option<Lease<Regions<P>>>,
    pub(super) kind: MemoryKind,
    refs: AtomicUsize,
    queued: AtomicUsize,
}

impl<P: Platform> MrState<P> {
    pub(super) fn regions(&self) -> &[RegionOf<P>] {
        self.regions.as_deref().map_or(&[], |regions| regions)
    }

    /// How many references there are, of both kinds. Under the engine's lock it can only fall.
    pub(crate) fn refs(&self) -> usize {
        self.queued.load(Ordering::Relaxed) + self.refs.load(Ordering::Relaxed)
    }
}

/// Keeps a [`MrState`] until it is [released](EngineLockToken::release).
#[must_use = "a reference that is not released keeps its registration for ever"]
pub(crate) struct MrRef<P: Platform>(NonNull<MrState<P>>);

// SAFETY: it is a shared reference, and a platform's regions are `Send` and `Sync`.
unsafe impl<P: Platform> Send for MrRef<P> {}
// SAFETY: as above.
unsafe impl<P: Platform> Sync for MrRef<P> {}

impl<P: Platform> MrRef<P> {
    pub(crate) fn refers_to(&self, state: &MrState<P>) -> bool {
        ptr::eq(self.0.as_ptr(), state)
    }
}

impl<P: Platform> Deref for MrRef<P> {
    type Target = MrState<P>;

    fn deref(&self) -> &MrState<P> {
        // SAFETY: it is counted, or is the owner's own, so by rule 4 it has not been freed.
        unsafe { self.0.as_ref() }
    }
}

/// Proof that the engine's lock is held, which making and releasing an [`MrRef`] need.
pub(crate) struct EngineLockToken(());

impl EngineLockToken {
    /// # Safety
    ///
    /// It is kept behind one engine's lock, and given only references to that engine's registrations.
    pub(crate) unsafe fn new() -> Self {
        Self(())
    }

    /// Another reference to what `mr` refers to.
    pub(super) fn acquire<P: Platform>(&mut self, mr: &MrRef<P>) -> MrRef<P> {
        let refs = &mr.refs;
        refs.store(refs.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        MrRef(mr.0)
    }

    pub(crate) fn release<P: Platform>(&mut self, mr: Option<MrRef<P>>) {
        if let Some(MrRef(state)) = mr {
            // SAFETY: it is counted until this store, and nothing but the count is borrowed.
            let refs = unsafe { &(*state.as_ptr()).refs };
            refs.store(refs.load(Ordering::Relaxed) - 1, Ordering::Release);
        }
    }
}

/// Keeps a [`MrState`] for a caller that may not have the engine's lock.
pub(crate) struct QueuedMrRef<P: Platform>(MrRef<P>);

impl<P: Platform> QueuedMrRef<P> {
    pub(crate) fn as_mr_ref(&self) -> &MrRef<P> {
        &self.0
    }
}

impl<P: Platform> Drop for QueuedMrRef<P> {
    fn drop(&mut self) {
        // SAFETY: as in `release`.
        unsafe { &(*self.0.0.as_ptr()).queued }.fetch_sub(1, Ordering::Release);
    }
}

/// A registration's own [`MrState`]. Dropping it while references remain leaks the state.
pub(crate) struct MrOwner<P: Platform>(MrRef<P>);

impl<P: Platform> MrOwner<P> {
    pub(crate) fn new() -> Result<Self> {
        let state = heap::boxed(MrState {
            regions: None,
            kind: MemoryKind::Host,
            refs: AtomicUsize::new(0),
            queued: AtomicUsize::new(0),
        })?;
        Ok(Self(MrRef(Box::leak(state).into())))
    }

    pub(crate) fn as_mr_ref(&self) -> &MrRef<P> {
        &self.0
    }

    pub(crate) fn queue(&self) -> QueuedMrRef<P> {
        self.0.queued.fetch_add(1, Ordering::Relaxed);
        QueuedMrRef(MrRef(self.0.0))
    }

    /// Whether no reference remains. By rule 3, none can be made while it is borrowed.
    pub(crate) fn is_idle(&mut self) -> bool {
        self.0.queued.load(Ordering::Acquire) == 0 && self.0.refs.load(Ordering::Acquire) == 0
    }

    /// The state, if no reference remains.
    pub(crate) fn get_mut(&mut self) -> Option<&mut MrState<P>> {
        if !self.is_idle() {
            return None;
        }
        // SAFETY: by rules 3 and 4, nothing else refers to it for as long as it is borrowed.
        Some(unsafe { self.0.0.as_mut() })
    }
}

impl<P: Platform> Drop for MrOwner<P> {
    fn drop(&mut self) {
        if self.is_idle() {
            // SAFETY: it came from a box in `new`, and by rule 4 nothing else refers to it.
            drop(unsafe { Box::from_raw(self.0.0.as_ptr()) });
        }
    }
}
