//! Registered memory that peers can reach, and the only code here that touches it.
//!
//! # Access rules
//!
//! 1. A region owns what keeps its memory mapped, and lets go of that only once it has been withdrawn.
//! 2. Meanwhile no reference to its bytes exists but to atomics. Each aligned word that lies wholly in it is
//!    accessed as a word, since the engine adds to counters so.
//! 3. A [`HostBytes`] is used only through its region, or under the lock that the withdrawal empties first.
//!
//! # Trusted
//!
//! Whoever has an agent's address, as with any peer's keys. It can sign a descriptor with other bounds.
//!
//! # Evidence
//!
//! The tests in `tests/safe/transfer.rs`, and for GPU memory in `ffi/tests/plugin/transfer_gpu.rs`.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, iter, ptr};

use super::memory;
use super::shared::Shared;
use crate::error::{Error, Side, TransferError};
use crate::lock::lock;
use crate::raw::{self, ExportOptions, MemoryKind};
use crate::request::Request;

const WORD: usize = size_of::<u64>();

impl Region {
    /// As [`Agent::register`](super::Agent::register).
    pub(super) fn of_owner<T: AsMut<[u8]> + Send + 'static>(
        shared: &Arc<Shared>,
        owner: T,
        page_bytes: usize,
    ) -> Result<Self, Refused<T>> {
        // The bytes may lie in the owner itself. A vector can be moved without claiming them anew, unlike a box.
        let mut owner = vec![owner];
        let bytes = owner[0].as_mut();
        let (start, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        // SAFETY: the bytes are borrowed from `owner`, which nothing touches until the region has gone.
        match unsafe { Self::of_range(shared, start, len, page_bytes) } {
            Ok(region) => Ok(region.keeping(owner)),
            Err(error) => Err(Refused {
                error,
                owner: owner.remove(0),
            }),
        }
    }

    /// # Safety
    ///
    /// As for [`Agent::register_raw`](super::Agent::register_raw).
    pub(super) unsafe fn of_range(
        shared: &Arc<Shared>,
        start: usize,
        len: usize,
        page_bytes: usize,
    ) -> Result<Region, Error> {
        for (what, bytes) in [("region", len), ("page", page_bytes)] {
            if bytes == 0 {
                return Err(Error::Argument(format!("a {what} has at least one byte")));
            }
        }
        let (memory, export) = memory::describe(start, len, shared.gpu)?;
        // SAFETY: the caller's promise, and rules 1 and 2.
        let registration = unsafe { shared.lease.engine.register(memory) };
        let registration =
            registration.map_err(|cause| memory::refusal(&memory, &export, cause))?;
        let mut options = ExportOptions::default();
        if let (MemoryKind::Cuda(ordinal), Some(gpu)) = (memory.kind, shared.gpu) {
            options.needs_flush = gpu.needs_flush(ordinal);
        }
        let host = (memory.kind == MemoryKind::Host).then_some(HostBytes { start, len });
        Ok(Region {
            for_waiters: ForWaiters(Arc::new(Mutex::new(host)), Arc::clone(shared)),
            lifetime: Arc::default(),
            raw: registration.export(options)?,
            owner: Mutex::new(Box::new(())),
            host,
            page_bytes,
            shared: Arc::clone(shared),
        })
    }

    /// Has it drop `owner` once it has been withdrawn.
    pub(super) fn keeping(mut self, owner: impl Send + 'static) -> Self {
        self.owner = Mutex::new(Box::new(owner));
        self
    }
}

/// The error of [`Agent::register`](super::Agent::register). `?` turns it into its [`Error`].
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the memory was refused.
    pub error: Error,
    /// Its owner, as it was given.
    pub owner: T,
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

/// Memory that an [`Agent`](super::Agent) has registered on every rail, for its own transfers and for any number of peers'.
///
/// Dropping it withdraws it. Only the transfers that name it fail, and once the drop returns nothing touches
/// the memory. That blocks for a round trip to each peer that has connected, or 250 ms if one hangs.
///
/// On rails that cannot fence, only closing the agent can stop such a peer. There the drop does that after 2
/// seconds, or at once if a peer has ever been lost or has left with writes in flight.
pub struct Region {
    // Declared in the order of rules 1 and 3.
    for_waiters: ForWaiters,
    /// It ends before any transfer fails for the withdrawal, which tells that from a peer's.
    lifetime: Arc<()>,
    raw: raw::Region,
    /// It is never locked, only made `Sync`.
    owner: Mutex<Box<dyn Any + Send>>,
    host: Option<HostBytes>,
    page_bytes: usize,
    shared: Arc<Shared>,
}

/// The bytes, for requests that may outlive their region.
struct ForWaiters(Arc<Mutex<Option<HostBytes>>>, Arc<Shared>);

impl Drop for ForWaiters {
    fn drop(&mut self) {
        *lock(&self.0) = None;
        self.1.lease.wake_requests();
    }
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl Region {
    pub(super) fn raw(&self) -> &raw::Region {
        &self.raw
    }

    pub(super) fn lifetime(&self) -> Weak<()> {
        Arc::downgrade(&self.lifetime)
    }

    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.raw.memory().len
    }

    /// How many bytes each of its pages has.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The ordinal of the GPU that it is on, unless it is in host memory.
    pub fn gpu(&self) -> Option<u32> {
        match self.raw.memory().kind {
            MemoryKind::Cuda(ordinal) => Some(ordinal),
            _ => None,
        }
    }

    /// What any peer passes to [`Peer::region`](super::Peer::region), 144 bytes.
    pub fn descriptor(&self) -> Vec<u8> {
        self.shared
            .address
            .describe(&self.raw.descriptor(), self.page_bytes)
    }

    /// Withdraws it, as dropping it does. Returns what was given to [`Agent::register`](super::Agent::register), if that was a `T`.
    pub fn withdraw<T: 'static>(self) -> Option<T> {
        drop((self.for_waiters, self.lifetime, self.raw));
        let owner = self.owner.into_inner().ok()?;
        owner.downcast::<Vec<T>>().ok()?.pop()
    }

    fn host(&self) -> Result<&HostBytes, Error> {
        let text = "the region is in GPU memory, which only the GPU can read and write";
        self.host
            .as_ref()
            .ok_or_else(|| Error::Argument(text.into()))
    }

    /// Copies out the bytes from `offset` on, in host memory. Any that a transfer is writing may be old or new.
    pub fn load(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        for (unit, within, part) in self.host()?.units(offset, into.len())? {
            match unit {
                Unit::Byte(byte) => into[part.start] = byte.load(Ordering::Relaxed),
                Unit::Word(word) => {
                    into[part].copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()[within])
                }
            }
        }
        Ok(())
    }

    /// Copies in `bytes` at `offset`, in host memory.
    pub fn store(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        for (unit, within, part) in self.host()?.units(offset, bytes.len())? {
            match (unit, bytes[part.clone()].try_into()) {
                (Unit::Byte(byte), _) => byte.store(bytes[part.start], Ordering::Relaxed),
                (Unit::Word(word), Ok(whole)) => {
                    word.store(u64::from_ne_bytes(whole), Ordering::Relaxed)
                }
                (Unit::Word(word), Err(_)) => {
                    // An exclusive or leaves the word's other bytes to whoever is writing them.
                    let old = word.load(Ordering::Relaxed);
                    let mut new = old.to_ne_bytes();
                    new[within].copy_from_slice(&bytes[part]);
                    word.fetch_xor(old ^ u64::from_ne_bytes(new), Ordering::Relaxed);
                }
            }
        }
        // The bytes may be a counter that is awaited.
        self.shared.lease.wake_requests();
        Ok(())
    }

    /// The value of the counter at `offset`, to which peers [add](super::Batch::signal). What those signals
    /// followed is in place.
    pub fn counter(&self, offset: usize) -> Result<u64, Error> {
        self.host()?.counter(offset)
    }

    /// Gives that value once it is `at_least` so much.
    pub fn counter_reaches(&self, offset: usize, at_least: u64) -> Request<u64> {
        let (bytes, shared) = (Arc::clone(&self.for_waiters.0), Arc::clone(&self.shared));
        let mut refusal = self.counter(offset).err();
        Request::new(&self.shared.lease, move || {
            refusal.take().map_or(Ok(()), Err)?;
            let is_open = shared.progress();
            let bytes = lock(&bytes);
            let value = bytes
                .as_ref()
                .ok_or(Error::Withdrawn(Side::Local))?
                .counter(offset)?;
            if value >= at_least {
                Ok(Some(value))
            } else {
                is_open.map(|()| None)
            }
        })
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}

/// A peer's region, as [`Peer::region`](super::Peer::region) has read it.
#[derive(Clone, Copy, Debug)]
pub struct RemoteRegion {
    pub(super) raw: raw::RemoteRegion,
    pub(super) page_bytes: usize,
}

#[expect(clippy::len_without_is_empty, reason = "a region is never empty")]
impl RemoteRegion {
    /// How many bytes it has.
    pub fn len(&self) -> usize {
        self.raw.size() as usize
    }

    /// How many bytes each of its pages has.
    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }
}

/// Checks that a region of `size` bytes has `len` from `offset` on.
pub(super) fn check_bounds(
    side: Side,
    size: usize,
    offset: usize,
    len: usize,
) -> Result<(), Error> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::OutOfBounds {
            side,
            offset,
            len,
            size,
        }),
    }
}

#[derive(Clone, Copy)]
struct HostBytes {
    start: usize,
    len: usize,
}

enum Unit<'a> {
    Byte(&'a AtomicU8),
    Word(&'a AtomicU64),
}

impl HostBytes {
    /// What holds the `len` bytes from `offset`: each unit, which of its bytes those are, and which of the `len`.
    fn units(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<impl Iterator<Item = (Unit<'_>, Range<usize>, Range<usize>)>, Error> {
        check_bounds(Side::Local, self.len, offset, len)?;
        let mut done = 0;
        Ok(iter::from_fn(move || {
            let (address, left) = (
                self.start + offset + done,
                Some(len - done).filter(|&it| it > 0)?,
            );
            let (skipped, word) = (address % WORD, address - address % WORD);
            let is_word = word >= self.start && word + WORD <= self.start + self.len;
            // SAFETY: either lies in the region, and the word is aligned. Rules 1 to 3.
            let (unit, count) = unsafe {
                match is_word {
                    true => (
                        Unit::Word(&*ptr::with_exposed_provenance(word)),
                        left.min(WORD - skipped),
                    ),
                    false => (Unit::Byte(&*ptr::with_exposed_provenance(address)), 1),
                }
            };
            done += count;
            Some((unit, skipped..skipped + count, done - count..done))
        }))
    }

    fn counter(&self, offset: usize) -> Result<u64, Error> {
        match self.units(offset, WORD)?.next() {
            Some((Unit::Word(word), Range { start: 0, .. }, _)) => Ok(word.load(Ordering::Acquire)),
            _ => Err(TransferError::BadCounter("its address is not a multiple of 8").into()),
        }
    }
}
