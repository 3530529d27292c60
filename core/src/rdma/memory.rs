//! The user's registered memory, and the only code that touches it.
//!
//! # Access rules
//!
//! 1. A [`Registration`] gets memory only from [`Registration::reuse`], whose caller keeps that
//!    mapped until it is cleared or dropped, and leaves alone each range that is in flight.
//! 2. Either returns only once nothing holds its [`Pinned`].
//! 3. A [`Span`] has such a hold, and lies within the registered range.
//!
//! So a `Span`'s bytes are mapped, and are the protocol's to use.
#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use core::{fmt, ptr, slice};

use arrayvec::ArrayVec;

use super::pinned::{Custody, Hold, Owner, Pinned, QueuedHold};
use super::service::Service;
use super::wire::ConnectionId;
use super::{Engine, Error, Protocol, rarely};
use crate::memory::{Memory, MemoryKind};
use crate::mr_cache::{AcquireError, Lease};
use crate::platform::{Platform, RegionOf};
use crate::rail::{Access, Domain, MAX_RAILS};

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

/// Memory that an engine's connections may send from and receive into.
///
/// Dropping it with work in flight is an abort: the connections concerned fail, and once the drop
/// returns no byte of the memory is read or written again.
pub struct Registration<P: Platform> {
    pinned: Owner<P>,
    /// The index of the connection that was last offered it, so that an abort need not search.
    last_user: AtomicU16,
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
    /// lasts until the request is reported done, or its sender, receiver or registration is dropped.
    ///
    /// Device memory that names its [`allocation`](Memory::allocation) may be freed sooner, once
    /// nothing is in flight on it or exported from it, if the registration is then only dropped.
    ///
    /// Bytes that are [exported](super::Receiver::export) are shared with the peer from then on, and
    /// may only be accessed atomically.
    ///
    /// Peers are trusted to write only where they were invited to.
    #[inline(never)]
    pub unsafe fn register(&self, memory: Memory) -> Result<Registration<P>, Error> {
        let mut registration = Registration {
            pinned: Owner::new()?,
            last_user: AtomicU16::new(0),
            memory: Memory { len: 0, ..memory },
            engine: self.clone(),
        };
        // SAFETY: the caller's contract.
        unsafe { registration.reuse(memory) }?;
        Ok(registration)
    }

    /// # Safety
    ///
    /// The memory stays mapped for as long as the result lives.
    #[inline(always)]
    unsafe fn lease(&self, memory: &Memory) -> Result<Lease<Regions<P>>, Error> {
        let device = self.device();
        let mut is_hit = true;
        let regions = device.cache.acquire(memory, |pages| {
            is_hit = false;
            // Under SENDRECV nobody reaches it by its key, unless a flush does.
            let access = match (device.options.protocol, device.options.flush_by_read) {
                (Protocol::SendRecv, false) => Access::Local,
                _ => Access::Remote,
            };
            // SAFETY: the pages that hold mapped memory are mapped.
            unsafe { register_everywhere::<P>(&device.domains, pages, access) }
        });
        let regions = regions.map_err(|error| match rarely(error) {
            AcquireError::Register(error) => error,
            AcquireError::OutOfMemory => Error::OutOfMemory,
            _ => Error::BadRange {
                start: memory.start,
                len: memory.len,
            },
        })?;
        let Service {
            cache_hits,
            cache_misses,
            ..
        } = &self.0.service;
        (if is_hit { cache_hits } else { cache_misses }).fetch_add(1, Ordering::Relaxed);
        Ok(regions)
    }
}

impl<P: Platform> Registration<P> {
    /// Lets go of its memory just as dropping it would. It then covers no bytes.
    #[inline(always)]
    pub fn clear(&mut self) {
        self.memory.len = 0;
        // Rule 2.
        let pinned = match self.pinned.get_mut() {
            Some(pinned) => pinned,
            None => (self.engine).abort_work_on(&mut self.pinned, *self.last_user.get_mut()),
        };
        pinned.regions = None;
    }

    /// [Clears](Self::clear) it, and has it cover `memory` instead. A hit in the cache then
    /// allocates nothing. After an error it covers no bytes.
    ///
    /// # Safety
    ///
    /// As for [`Engine::register`], where being cleared counts as being dropped.
    #[inline(always)]
    pub unsafe fn reuse(&mut self, memory: Memory) -> Result<(), Error> {
        if self.memory.len > 0 {
            rarely(&mut *self).clear();
        }
        // SAFETY: the caller's contract.
        let regions = unsafe { self.engine.lease(&memory) }?;
        let pinned = self.pinned.get_mut().expect("it covers no bytes");
        self.memory = memory;
        (pinned.regions, pinned.kind) = (Some(regions), memory.kind);
        Ok(())
    }

    /// Whether it is for the connections of `engine`.
    #[inline(always)]
    pub fn is_for(&self, engine: &Engine<P>) -> bool {
        self.engine.is(engine)
    }

    /// The engine that made it, which it keeps in memory even once that has closed.
    #[inline(always)]
    pub fn engine(&self) -> &Engine<P> {
        &self.engine
    }

    /// The range that was asked for.
    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Whether no work is in flight on it, so that dropping it would abort nothing.
    #[inline(always)]
    pub fn is_idle(&mut self) -> bool {
        self.pinned.is_idle()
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
        self.clear();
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

    /// Checks that it may be used on connection `id` of `engine`.
    #[inline(always)]
    pub(super) fn check_for(&self, engine: &Engine<P>, id: ConnectionId) -> Result<(), Error> {
        if let Some(registration) = self.registration {
            if !registration.is_for(engine) {
                return rarely(Err(Error::ForeignRegistration));
            }
            (registration.last_user).store(id.index(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Pins the first `len_max` bytes, if there are any.
    #[inline(always)]
    pub(super) fn pin(&self, len_max: u32, custody: &mut Custody) -> Option<Span<P>> {
        let registration = self.registration.filter(|_| len_max > 0)?;
        let len = self.len.min(len_max as usize) as u32;
        Some(Span {
            hold: custody.hold(registration.pinned.as_hold()),
            start: self.start,
            len,
        })
    }

    /// Likewise, without the engine's lock.
    pub(super) fn queue(&self, len_max: u32) -> Option<QueuedSpan<P>> {
        let registration = self.registration.filter(|_| len_max > 0)?;
        Some(QueuedSpan {
            hold: registration.pinned.queue(),
            start: self.start,
            len: self.len.min(len_max as usize) as u32,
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

/// A [`Span`] that is waiting for the engine's lock. It lets go when it is dropped.
pub(super) struct QueuedSpan<P: Platform> {
    hold: QueuedHold<P>,
    start: usize,
    len: u32,
}

impl<P: Platform> QueuedSpan<P> {
    pub(super) fn pin(&self, custody: &mut Custody) -> Span<P> {
        Span {
            hold: custody.hold(self.hold.as_hold()),
            start: self.start,
            len: self.len,
        }
    }

    pub(super) fn is_in(&self, pinned: &Pinned<P>) -> bool {
        self.hold.as_hold().is_on(pinned)
    }
}

/// Some of the user's bytes, at least one, that are in flight until it is [released](Self::release).
#[must_use]
pub(super) struct Span<P: Platform> {
    hold: Hold<P>,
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
        self.hold.regions.as_deref().map_or(&[], |regions| regions)
    }

    #[inline]
    pub(super) fn is_host(&self) -> bool {
        self.hold.kind == MemoryKind::Host
    }

    pub(super) fn shares_registration(&self, other: &Self) -> bool {
        self.is_in(&other.hold)
    }

    pub(super) fn is_in(&self, pinned: &Pinned<P>) -> bool {
        self.hold.is_on(pinned)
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

    /// Keeps the memory registered, and so mapped, until the result is released too.
    #[inline(always)]
    pub(super) fn hold(&self, custody: &mut Custody) -> Hold<P> {
        custody.hold(&self.hold)
    }

    #[inline(always)]
    pub(super) fn release(span: Option<Self>, custody: &mut Custody) {
        custody.release(span.map(|span| span.hold));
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
