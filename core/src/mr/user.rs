//! The user's registered memory, and the only code that touches it.
//!
//! # Access rules
//!
//! 1. A [`UserMemory`] gets memory only from [`UserMemory::cover`], whose caller keeps that mapped
//!    until it is cleared, and leaves alone each range that is in flight.
//! 2. [`UserMemory::clear`] returns only once no reference to its [`MrState`] remains.
//! 3. A [`Span`] or an [`ExportedMemory`] has such a reference, and lies within the registered range.
//!
//! So a `Span`'s bytes are mapped, and are the protocol's to use.
//!
//! # Evidence
//!
//! - Slices stay in their registration, and copies in their buffer: tests
//!   `bad_calls_are_refused_and_leave_the_connection_working` and
//!   `a_send_longer_than_its_receive_is_cut_and_both_sides_say_so`.
//! - The CPU leaves device memory alone: tests `the_nic_copies_an_eager_message_in_and_only_then_is_it_received`
//!   and `a_send_from_it_waits_for_its_advertisement`. In the plugin's tests it is not even mapped.
//! - Rule 2: the models in `loom-tests/tests/registration.rs`, and tests
//!   `nothing_lands_after_deregistering_or_closing_though_the_key_stays_valid`,
//!   `aborts_touch_nothing_afterwards_and_cost_bystanders_nothing`,
//!   `a_cleared_registration_covers_nothing_until_it_is_reused` and
//!   `reusing_a_registration_with_work_in_flight_is_an_abort`.
#![allow(unsafe_code)]

use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU64, Ordering};
use core::{ptr, slice};

use derive_where::derive_where;

use super::domains::Domains;
use super::state::{EngineLockToken, MrOwner, MrRef, MrState, QueuedMrRef};
use crate::base::{ConnectionId, Error, rarely};
use crate::memory::{Memory, MemoryKind};
use crate::platform::{Platform, RegionOf};
use crate::wire::Location;

/// An engine's address, which is its alone for as long as it has a registration.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct EngineId(pub(crate) usize);

/// A range of the user's memory, registered for one engine.
pub(crate) struct UserMemory<P: Platform> {
    owner: MrOwner<P>,
    /// The index of the connection that was last offered it, so that an abort need not ask them all.
    last_user: AtomicU16,
    memory: Memory,
    engine: EngineId,
}

impl<P: Platform> UserMemory<P> {
    /// One that covers no bytes yet.
    pub(crate) fn new(engine: EngineId) -> Result<Self, Error> {
        Ok(Self {
            owner: MrOwner::new()?,
            last_user: AtomicU16::new(0),
            memory: Memory::new(0, 0, MemoryKind::Host),
            engine,
        })
    }

    /// Registers `memory`, and returns whether the cache had it. This must have been cleared.
    ///
    /// # Safety
    ///
    /// Rule 1, and `domains` are the engine's.
    #[inline(always)]
    pub(crate) unsafe fn cover(
        &mut self,
        domains: &Domains<P>,
        memory: Memory,
    ) -> Result<bool, Error> {
        // SAFETY: the caller's contract.
        let (regions, is_hit) = unsafe { domains.lease(&memory) }?;
        let state = self.owner.get_mut().expect("it has been cleared");
        self.memory = memory;
        (state.regions, state.kind) = (Some(regions), memory.kind);
        Ok(is_hit)
    }

    /// Lets go of the memory. If work is in flight on it, `abort` must end that. It is given the
    /// index of the likeliest connection.
    pub(crate) fn clear(&mut self, abort: impl FnOnce(&mut MrOwner<P>, u16) -> &mut MrState<P>) {
        self.memory.len = 0;
        // Rule 2.
        let state = match self.owner.get_mut() {
            Some(state) => state,
            None => abort(&mut self.owner, *self.last_user.get_mut()),
        };
        state.regions = None;
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(crate) fn is_idle(&mut self) -> bool {
        self.owner.is_idle()
    }

    /// All of it, for peers to reach, unless it covers no bytes.
    pub(crate) fn export(&self, lock: &mut EngineLockToken) -> Option<ExportedMemory<P>> {
        (self.memory.len > 0).then(|| ExportedMemory {
            mr: lock.acquire(self.owner.as_mr_ref()),
            memory: self.memory,
        })
    }

    pub(crate) fn slice(&self, start: usize, len: usize) -> Result<Slice<'_, P>, Error> {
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

/// Registered bytes to send, receive into or flush.
#[derive_where(Clone, Copy)]
#[derive(derive_more::Debug)]
#[debug("Slice({len} bytes at {start:#x})")]
pub struct Slice<'a, P: Platform> {
    /// `None` exactly if `len` is 0.
    registration: Option<&'a UserMemory<P>>,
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
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Checks that it may be used on connection `id` of `engine`.
    pub(crate) fn check_for(&self, engine: EngineId, id: ConnectionId) -> Result<(), Error> {
        if let Some(registration) = self.registration {
            if registration.engine != engine {
                return rarely(Err(Error::ForeignRegistration));
            }
            (registration.last_user).store(id.index(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Puts the first `len_max` bytes in flight, if there are any.
    pub(crate) fn span(&self, len_max: u32, lock: &mut EngineLockToken) -> Option<Span<P>> {
        let registration = self.registration.filter(|_| len_max > 0)?;
        let len = self.len.min(len_max as usize) as u32;
        Some(Span {
            mr: lock.acquire(registration.owner.as_mr_ref()),
            start: self.start,
            len,
        })
    }

    /// As [`span`](Self::span), without the engine's lock.
    pub(crate) fn queued_span(&self, len_max: u32) -> Option<QueuedSpan<P>> {
        let registration = self.registration.filter(|_| len_max > 0)?;
        Some(QueuedSpan {
            mr: registration.owner.queue(),
            start: self.start,
            len: self.len.min(len_max as usize) as u32,
        })
    }

    /// The bytes, if the CPU may read them.
    pub(crate) fn host_bytes(&self) -> Option<&[u8]> {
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

/// A whole registration that is shared with peers, until it is [released](Self::release).
#[must_use]
pub(crate) struct ExportedMemory<P: Platform> {
    mr: MrRef<P>,
    memory: Memory,
}

impl<P: Platform> ExportedMemory<P> {
    /// How a peer names its first byte.
    pub(crate) fn location(&self) -> Location {
        Location::of(self.mr.regions(), self.memory.start)
    }

    pub(crate) fn mr(&self) -> &MrState<P> {
        &self.mr
    }

    fn address_of(&self, offset: u64, len: usize) -> Option<usize> {
        let start = self.memory.start.checked_add(offset.try_into().ok()?)?;
        (len > 0 && self.memory.contains(start, len)).then_some(start)
    }

    /// Puts `len` bytes from `offset` in flight, if there are any and it has them all.
    pub(crate) fn span(
        &self,
        offset: u64,
        len: u32,
        lock: &mut EngineLockToken,
    ) -> Option<Span<P>> {
        let start = self.address_of(offset, len as usize)?;
        let mr = lock.acquire(&self.mr);
        Some(Span { mr, start, len })
    }

    /// Whether an aligned 64-bit counter fits at `offset`.
    pub(crate) fn has_counter_at(&self, offset: u64) -> bool {
        self.address_of(offset, 8).is_some_and(|it| it % 8 == 0)
    }

    /// Adds to the counter at `offset`, and returns whether there is one that the CPU may touch.
    pub(crate) fn add_to_counter(&self, offset: u64, value: u64) -> bool {
        let may_add = self.memory.kind == MemoryKind::Host && self.has_counter_at(offset);
        if may_add {
            let counter = ptr::with_exposed_provenance_mut(self.memory.start + offset as usize);
            // SAFETY: it is aligned, and mapped by rules 1 to 3. Its owner accesses exported counters
            // only atomically. Whoever sees the sum also sees what this thread has seen land.
            unsafe { AtomicU64::from_ptr(counter) }.fetch_add(value, Ordering::Release);
        }
        may_add
    }

    pub(crate) fn release(self, lock: &mut EngineLockToken) {
        lock.release(Some(self.mr));
    }
}

/// A [`Span`] that is waiting for the engine's lock. It lets go when it is dropped.
pub(crate) struct QueuedSpan<P: Platform> {
    mr: QueuedMrRef<P>,
    start: usize,
    len: u32,
}

impl<P: Platform> QueuedSpan<P> {
    pub(crate) fn span(&self, lock: &mut EngineLockToken) -> Span<P> {
        Span {
            mr: lock.acquire(self.mr.as_mr_ref()),
            start: self.start,
            len: self.len,
        }
    }

    pub(crate) fn is_in(&self, mr: &MrState<P>) -> bool {
        self.mr.as_mr_ref().refers_to(mr)
    }
}

/// Some of the user's bytes, at least one, that are in flight until it is [released](Self::release).
#[must_use]
pub(crate) struct Span<P: Platform> {
    mr: MrRef<P>,
    start: usize,
    len: u32,
}

impl<P: Platform> Span<P> {
    pub(crate) fn start(&self) -> usize {
        self.start
    }

    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    pub(crate) fn regions(&self) -> &[RegionOf<P>] {
        self.mr.regions()
    }

    pub(crate) fn is_host(&self) -> bool {
        self.mr.kind == MemoryKind::Host
    }

    /// How a peer names its first byte.
    pub(crate) fn location(&self) -> Location {
        Location::of(self.regions(), self.start)
    }

    pub(crate) fn mr(&self) -> &MrState<P> {
        &self.mr
    }

    pub(crate) fn is_in(&self, mr: &MrState<P>) -> bool {
        self.mr.refers_to(mr)
    }

    /// The address of the `len` bytes from `offset`, which must lie in this span.
    pub(crate) fn address_of(&self, offset: u32, len: u32) -> usize {
        let end = u64::from(offset) + u64::from(len);
        assert!(len > 0 && end <= self.len.into(), "a part outside its span");
        self.start + offset as usize
    }

    /// Takes off its first `len` bytes, which are not all of them.
    pub(crate) fn split_front(&mut self, len: u32, lock: &mut EngineLockToken) -> Self {
        assert!(len > 0 && len < self.len, "a part outside its span");
        let (mr, start) = (self.mr_ref(lock), self.start);
        (self.start, self.len) = (start + len as usize, self.len - len);
        Self { mr, start, len }
    }

    /// Keeps the memory registered, and so mapped, until the result is released too.
    pub(crate) fn mr_ref(&self, lock: &mut EngineLockToken) -> MrRef<P> {
        lock.acquire(&self.mr)
    }

    /// Leaves its reference to the operation that has taken over its bytes.
    pub(crate) fn into_mr_ref(self) -> MrRef<P> {
        self.mr
    }

    pub(crate) fn release(span: Option<Self>, lock: &mut EngineLockToken) {
        lock.release(span.map(|span| span.mr));
    }

    /// Copies in as much of `payload` as fits and returns how much, or `None` for device memory.
    ///
    /// A GPU may be polling flags in these bytes, and trusts the data before each flag. So they
    /// are stored in ascending order, and every aligned word at once.
    pub(crate) fn fill(&self, payload: &[u8]) -> Option<u32> {
        if !self.is_host() {
            return None;
        }
        let payload = &payload[..payload.len().min(self.len as usize)];
        let (head, rest) = payload.split_at(payload.len().min(self.start.wrapping_neg() % 8));
        let (words, tail) = rest.as_chunks::<8>();
        if !head.is_empty() {
            // SAFETY: the bytes are in this span, which rules 1 to 3 make mapped and ours to write.
            unsafe { store_bytes(self.start, head) };
        }
        let aligned = self.start + head.len();
        for (index, &word) in words.iter().enumerate() {
            // SAFETY: as above, and `head` was cut so that the address is aligned.
            unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(aligned + 8 * index)) }
                .store(u64::from_ne_bytes(word), Ordering::Release);
        }
        if !tail.is_empty() {
            // SAFETY: as above.
            unsafe { store_bytes(aligned + 8 * words.len(), tail) };
        }
        Some(payload.len() as u32)
    }
}

/// # Safety
///
/// The bytes from `start` are the caller's to write.
#[inline(never)]
unsafe fn store_bytes(start: usize, bytes: &[u8]) {
    for (address, &byte) in (start..).zip(bytes) {
        // SAFETY: the caller's contract.
        unsafe { AtomicU8::from_ptr(ptr::with_exposed_provenance_mut(address)) }
            .store(byte, Ordering::Release);
    }
}
