//! The user's registered memory, and the only code that touches it.
//!
//! # Access rules
//!
//! 1. A [`Pinned`] is made only by [`Engine::register`], whose caller keeps the memory mapped
//!    until the [`Registration`] is dropped, and leaves alone each range that is in flight.
//! 2. Dropping a `Registration` returns only once it holds the last reference to its `Pinned`.
//! 3. A [`Span`] holds such a reference, and lies within the registered range.
//!
//! So a `Span`'s bytes are mapped, and are the protocol's to use.
#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use core::{fmt, ptr, slice};

use arrayvec::ArrayVec;

use super::{Engine, Error, Protocol, heap, rarely};
use crate::memory::{Memory, MemoryKind};
use crate::mr_cache::{AcquireError, Lease};
use crate::platform::{Platform, RegionOf};
use crate::rail::{Access, Domain, MAX_RAILS};
use crate::sync::FallibleArc;

/// One range, registered on every rail of a device.
pub(super) type Regions<P> = ArrayVec<RegionOf<P>, MAX_RAILS>;

/// Registers `memory` on all of `domains`, or on none.
///
/// # Safety
///
/// As for [`Domain::register`].
#[inline(never)]
pub(super) unsafe fn register_everywhere<P: Platform>(
    domains: &[P::Domain],
    memory: &Memory,
    access: Access,
) -> Result<Regions<P>, Error> {
    let register = |(rail, domain): (usize, &P::Domain)| {
        // SAFETY: the caller's contract.
        unsafe { domain.register(memory, access) }.map_err(Error::on_rail(rail))
    };
    domains.iter().enumerate().map(register).collect()
}

/// A registration's regions. Its reference count is the work in flight on it.
pub(super) struct Pinned<P: Platform> {
    regions: Lease<Regions<P>>,
    kind: MemoryKind,
}

impl<P: Platform> Pinned<P> {
    /// Whether dropping it would deregister the memory.
    pub(super) fn is_last_user_of_its_regions(&self) -> bool {
        self.regions.is_last()
    }
}

/// Memory that an engine's connections may send from and receive into.
///
/// Dropping it with work in flight is an abort: the connections concerned fail, and once the drop
/// returns no byte of the memory is read or written again.
pub struct Registration<P: Platform> {
    listing: Option<Lease<Regions<P>>>,
    pinned: FallibleArc<Pinned<P>>,
    memory: Memory,
    engine: Engine<P>,
}

impl<P: Platform> Engine<P> {
    /// Registers `memory` on every rail, or finds it in the device's cache.
    ///
    /// # Safety
    ///
    /// The memory is readable and writable, and stays so until the registration is dropped. While
    /// a [`Slice`] of it is being sent, written or flushed nothing else may write those bytes, and while it is being
    /// received or read into nothing else may read or write them, except as a device polls for flags. That
    /// lasts until the request is reported done, or the registration is dropped.
    ///
    /// Bytes that are [exported](super::Receiver::export) are shared with the peer from then on, and
    /// may only be accessed atomically.
    ///
    /// Peers are trusted to write only where they were invited to.
    #[inline]
    pub unsafe fn register(&self, memory: Memory) -> Result<Registration<P>, Error> {
        let device = self.device();
        // Under SENDRECV nobody reaches it by its key, unless a flush does.
        let access = match (device.options.protocol, device.options.flush_by_read) {
            (Protocol::SendRecv, false) => Access::Local,
            _ => Access::Remote,
        };
        let mut outcome = &self.0.service.cache_hits;
        let regions = device.cache.acquire(&memory, |pages| {
            outcome = &self.0.service.cache_misses;
            // SAFETY: the pages that hold mapped memory are mapped.
            unsafe { register_everywhere::<P>(&device.domains, pages, access) }
        });
        let mut regions = regions.map_err(|error| match error {
            AcquireError::Register(error) => error,
            AcquireError::OutOfMemory => Error::OutOfMemory,
            _ => Error::BadRange {
                start: memory.start,
                len: memory.len,
            },
        })?;
        outcome.fetch_add(1, Ordering::Relaxed);
        let listing = regions.take_listing();
        let pinned = heap::share(Pinned {
            regions,
            kind: memory.kind,
        })?;
        Ok(Registration {
            listing,
            pinned,
            memory,
            engine: self.clone(),
        })
    }
}

impl<P: Platform> Registration<P> {
    /// The range that was asked for.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Whether no work is in flight on it, so that dropping it would abort nothing.
    pub fn is_idle(&mut self) -> bool {
        FallibleArc::get_mut(&mut self.pinned).is_some()
    }

    /// The `len` bytes at address `start`. If there are none, `start` may be anything.
    #[inline(always)]
    pub fn slice(&self, start: usize, len: usize) -> Result<Slice<'_, P>, Error> {
        if len == 0 {
            Ok(Slice::EMPTY)
        } else if self.memory.contains(start, len) {
            Ok(Slice {
                registration: Some(self),
                start,
                len,
            })
        } else {
            rarely(Err(Error::OutsideRegistration { start, len }))
        }
    }
}

impl<P: Platform> Drop for Registration<P> {
    fn drop(&mut self) {
        // First, as an abort may count on the regions closing, which a hit would prevent.
        self.listing = None;
        // Rule 2. `get_mut` also acquires what each other holder did before it let go.
        if !self.is_idle() {
            self.engine.abort_work_on(&mut self.pinned);
        }
    }
}

impl<P: Platform> fmt::Debug for Registration<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registration").field(&self.memory).finish()
    }
}

/// Registered bytes to send, receive into or flush.
pub struct Slice<'a, P: Platform> {
    /// `None` exactly if `len` is 0.
    registration: Option<&'a Registration<P>>,
    start: usize,
    len: usize,
}

impl<P: Platform> Slice<'_, P> {
    /// No bytes, which need no registration.
    pub const EMPTY: Self = Self {
        registration: None,
        start: 0,
        len: 0,
    };

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub(super) fn check_engine(&self, engine: &Engine<P>) -> Result<(), Error> {
        match self.registration {
            Some(registration) if !registration.engine.is(engine) => {
                rarely(Err(Error::ForeignRegistration))
            }
            _ => Ok(()),
        }
    }

    /// Pins the first `len_max` bytes, if there are any.
    #[inline(always)]
    pub(super) fn pin(&self, len_max: u32) -> Option<Span<P>> {
        let registration = self.registration.filter(|_| len_max > 0)?;
        let len = self.len.min(len_max as usize) as u32;
        Some(Span {
            pinned: FallibleArc::clone(&registration.pinned),
            start: self.start,
            len,
        })
    }

    /// The bytes, if the CPU may read them.
    #[inline]
    pub(super) fn host_bytes(&self) -> Option<&[u8]> {
        match self.registration {
            None => Some(&[]),
            Some(registration) if registration.memory.kind == MemoryKind::Host => {
                let start = ptr::with_exposed_provenance(self.start);
                // SAFETY: the slice borrows its registration and lies in it, so by rule 1 the
                // bytes are mapped, and nothing writes them while they are being sent.
                Some(unsafe { slice::from_raw_parts(start, self.len) })
            }
            Some(_) => None,
        }
    }
}

impl<P: Platform> Clone for Slice<'_, P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P: Platform> Copy for Slice<'_, P> {}

impl<P: Platform> fmt::Debug for Slice<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Slice({} bytes at {:#x})", self.len, self.start)
    }
}

/// Some of the user's bytes, at least one, that are in flight.
pub(super) struct Span<P: Platform> {
    pinned: FallibleArc<Pinned<P>>,
    start: usize,
    len: u32,
}

impl<P: Platform> Span<P> {
    #[inline]
    pub(super) fn start(&self) -> usize {
        self.start
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(super) fn regions(&self) -> &[RegionOf<P>] {
        &self.pinned.regions
    }

    #[inline]
    pub(super) fn is_host(&self) -> bool {
        self.pinned.kind == MemoryKind::Host
    }

    pub(super) fn shares_registration(&self, other: &Self) -> bool {
        self.is_in(&other.pinned)
    }

    pub(super) fn is_in(&self, pinned: &Pinned<P>) -> bool {
        ptr::eq(&*self.pinned, pinned)
    }

    /// The address of the `len` bytes from `offset`, which must lie in this span.
    #[inline(always)]
    pub(super) fn address_of(&self, offset: u32, len: u32) -> usize {
        assert!(
            len > 0 && u64::from(offset) + u64::from(len) <= self.len.into(),
            "a part outside its span"
        );
        self.start + offset as usize
    }

    /// Keeps the memory registered, and so mapped, for as long as the result lives.
    #[inline(always)]
    pub(super) fn hold(&self) -> FallibleArc<Pinned<P>> {
        FallibleArc::clone(&self.pinned)
    }

    /// Copies in as much of `payload` as fits and returns how much, or `None` for device memory.
    ///
    /// A GPU may be polling flags in these bytes, and trusts the data before each flag. So they
    /// are stored in ascending order, and every aligned word at once.
    pub(super) fn fill(&self, payload: &[u8]) -> Option<u32> {
        if !self.is_host() {
            return None;
        }
        let payload = &payload[..payload.len().min(self.len as usize)];
        let (head, rest) = payload.split_at(payload.len().min(self.start.wrapping_neg() % 8));
        let (words, tail) = rest.as_chunks::<8>();
        let store_bytes = |start: usize, bytes: &[u8]| {
            for (address, &byte) in (start..).zip(bytes) {
                // SAFETY: in this span, which rules 1 to 3 make mapped and ours to write.
                unsafe { AtomicU8::from_ptr(ptr::with_exposed_provenance_mut(address)) }
                    .store(byte, Ordering::Release);
            }
        };
        store_bytes(self.start, head);
        let aligned = self.start + head.len();
        for (index, &word) in words.iter().enumerate() {
            // SAFETY: as above, and `head` was cut so that the address is aligned.
            unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(aligned + 8 * index)) }
                .store(u64::from_ne_bytes(word), Ordering::Release);
        }
        store_bytes(aligned + 8 * words.len(), tail);
        Some(payload.len() as u32)
    }
}
