//! Registered memory that safe code can own.
//!
//! # Access rules
//!
//! 1. The buffers of one allocation never overlap, and a range that one gives up is never used again.
//! 2. An operation owns its buffer, and gives it back only once it has been reported done. One that
//!    is abandoned drops it. So does one that fails, unless its connection has been aborted first.
//! 3. An allocation is deregistered before it is unmapped, so nothing is in flight on it by then.
//! 4. An exported range is only ever seen as atomics.
//!
//! # Trusted
//!
//! Peers run this protocol. One that calls libfabric itself can write anywhere in a registration whose
//! key it has been given.
//!
//! # Evidence
//!
//! | Invariant | Tests, in `tests/safe/` |
//! | --- | --- |
//! | A buffer cannot be reached while an operation has it. | the `compile_fail` example on [`Buffer`] |
//! | Dropping or forgetting a request frees nothing in flight. | `a_forgotten_request_keeps_its_buffer_for_the_transfer`, `dropping_everything_in_mid_transfer_spares_the_other_connections` |
//! | A failed operation's buffer comes back only once nothing touches it. | `errors::*` |
//! | The parts of a split buffer never overlap. | `the_parts_of_a_split_buffer_keep_their_bytes_and_lengths` |
//! | An exported buffer stays mapped until its connection is over. | `one_sided_operations_reach_an_export_whose_owner_does_nothing` |
//! | A `RemoteBuffer` cannot be edited to reach other bytes. | the core's `a_description_whose_bounds_were_edited_is_refused` |
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Weak};
use std::{fmt, slice};

use memmap2::{MmapOptions, MmapRaw};
use multirail_core::rdma::RemoteBuffer;

use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::raw::{Memory, MemoryKind, Registration, Slice};

struct Mapping {
    /// Declared first: rule 3.
    registration: Registration,
    pages: MmapRaw,
}

struct Allocation {
    /// `None` only while this is being dropped.
    mapping: Option<Mapping>,
    lease: Weak<EngineLease>,
}

impl Allocation {
    fn mapping(&self) -> &Mapping {
        self.mapping.as_ref().expect("it is not being dropped")
    }
}

impl Drop for Allocation {
    /// Deregistering memory that is exported, or that a dropped sender is still writing from, is an
    /// abort and may close the engine. We own the memory, so the upkeep thread frees it once it is
    /// idle.
    fn drop(&mut self) {
        let mut mapping = self.mapping.take();
        let mut is_in_use = move || {
            mapping.take_if(|mapping| mapping.registration.is_idle());
            mapping.is_some()
        };
        if is_in_use()
            && let Some(lease) = self.lease.upgrade()
        {
            lease.on_upkeep(is_in_use);
        }
    }
}

/// Registered bytes, made by [`Endpoint::buffer`](crate::Endpoint::buffer).
///
/// Like a `Vec` that cannot grow, it has a length and a capacity, and derefs to its first `len`
/// bytes. Sends, writes and reads move those. A receive may fill the whole capacity.
///
/// It cannot be reached while it is in flight:
///
/// ```compile_fail,E0382
/// # fn scribble(sender: multirail::Sender, mut buffer: multirail::Buffer) {
/// std::mem::forget(sender.send(buffer, 0));
/// buffer[0] = 1;
/// # }
/// ```
pub struct Buffer {
    allocation: Arc<Allocation>,
    offset: usize,
    len: usize,
    capacity: usize,
}

impl Buffer {
    pub(crate) fn new(lease: &Arc<EngineLease>, len: usize) -> Result<Self, Error> {
        let mapped = MmapOptions::new().len(len.max(1)).map_anon();
        let pages = MmapRaw::from(mapped.map_err(|_| TransferError::OutOfMemory)?);
        let memory = Memory::new(
            pages.as_mut_ptr().expose_provenance(),
            pages.len(),
            MemoryKind::Host,
        );
        // SAFETY: rules 1 to 4.
        let registration = unsafe { lease.engine.register(memory) }
            .map_err(|cause| Error::registering(len, cause))?;
        Ok(Self {
            allocation: Arc::new(Allocation {
                mapping: Some(Mapping {
                    registration,
                    pages,
                }),
                lease: Arc::downgrade(lease),
            }),
            offset: 0,
            len,
            capacity: len,
        })
    }

    /// The most bytes that it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets its length. Bytes that come back into view hold what they last did.
    ///
    /// # Panics
    ///
    /// If `len` is more than the capacity.
    pub fn set_len(&mut self, len: usize) {
        assert!(
            len <= self.capacity,
            "a length of {len} in a buffer of {}",
            self.capacity
        );
        self.len = len;
    }

    /// Keeps the first `at` bytes of its capacity, and returns a buffer of the rest. The two share
    /// one registration, and can be in flight apart.
    ///
    /// # Panics
    ///
    /// If `at` is more than the capacity.
    #[must_use]
    pub fn split_off(&mut self, at: usize) -> Self {
        assert!(
            at <= self.capacity,
            "a split at {at} in a buffer of {}",
            self.capacity
        );
        let rest = Self {
            allocation: Arc::clone(&self.allocation),
            offset: self.offset + at,
            len: self.len.saturating_sub(at),
            capacity: self.capacity - at,
        };
        (self.len, self.capacity) = (self.len.min(at), at);
        rest
    }

    fn start(&self) -> *mut u8 {
        self.allocation
            .mapping()
            .pages
            .as_mut_ptr()
            .wrapping_add(self.offset)
    }

    /// Its first `len` bytes, for an operation that owns it.
    pub(crate) fn contents(&self) -> Result<Slice<'_>, TransferError> {
        self.allocation
            .mapping()
            .registration
            .slice(self.start().addr(), self.len)
    }

    /// Its length. Unlike going through `Deref`, this makes no reference to bytes in flight.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped and initialised, and by rules 1 and 2 it is this buffer's alone.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish()
    }
}

/// A buffer that a peer may read and write at any time, made by
/// [`Receiver::export`](crate::Receiver::export). It derefs to its bytes, as atomics.
///
/// A write may land more than once before its writer sees it done, so do not change bytes just
/// because a flag in here has been set. If this is dropped first, the memory lasts as long as the
/// connection.
#[derive(Debug)]
pub struct Exported {
    buffer: Buffer,
    remote: RemoteBuffer,
}

impl Exported {
    pub(crate) fn new(buffer: Buffer, remote: RemoteBuffer) -> Self {
        Self { buffer, remote }
    }

    /// What the peer needs in order to reach it.
    pub fn remote(&self) -> RemoteBuffer {
        self.remote
    }

    /// Copies out the bytes from `offset` on. Any that the peer is writing may be old or new.
    ///
    /// # Panics
    ///
    /// If they are not all in the buffer.
    pub fn load(&self, offset: usize, into: &mut [u8]) {
        let shared = &self[offset..][..into.len()];
        into.iter_mut()
            .zip(shared)
            .for_each(|(byte, shared)| *byte = shared.load(Ordering::Relaxed));
    }

    /// Copies in `bytes` at `offset`.
    ///
    /// # Panics
    ///
    /// If they do not fit.
    pub fn store(&self, offset: usize, bytes: &[u8]) {
        let shared = &self[offset..][..bytes.len()];
        shared
            .iter()
            .zip(bytes)
            .for_each(|(shared, &byte)| shared.store(byte, Ordering::Relaxed));
    }
}

impl Deref for Exported {
    type Target = [AtomicU8];

    fn deref(&self) -> &[AtomicU8] {
        // SAFETY: the range is mapped and initialised, and by rules 1 and 4 has no other view.
        unsafe { slice::from_raw_parts(self.buffer.start().cast(), self.buffer.len) }
    }
}
