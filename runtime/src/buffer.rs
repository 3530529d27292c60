//! Registered memory that safe code can own.
//!
//! # Access rules
//!
//! 1. The buffers of one allocation never overlap, and a range that one gives up is never used again.
//! 2. An operation owns its buffer, and gives it back only once it has been reported done. One that
//!    fails, or is abandoned, drops it.
//! 3. An allocation is deregistered, which stops all that is in flight, before it is unmapped.
//! 4. An exported range is only ever seen as atomics.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{fmt, slice};

use memmap2::{MmapOptions, MmapRaw};

use crate::raw::{Engine, Memory, MemoryKind, Registration, Slice};
use crate::{Error, RemoteBuffer, TransferError};

struct Allocation {
    /// Declared first: rule 3.
    registration: Registration,
    pages: MmapRaw,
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
    pub(crate) fn new(engine: &Engine, len: usize) -> Result<Self, Error> {
        let mapped = MmapOptions::new().len(len.max(1)).map_anon();
        let pages = MmapRaw::from(mapped.map_err(|_| TransferError::OutOfMemory)?);
        let memory = Memory::new(
            pages.as_mut_ptr().expose_provenance(),
            pages.len(),
            MemoryKind::Host,
        );
        // SAFETY: rules 1 to 4.
        let registration = unsafe { engine.register(memory) }?;
        Ok(Self {
            allocation: Arc::new(Allocation {
                registration,
                pages,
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
        self.allocation.pages.as_mut_ptr().wrapping_add(self.offset)
    }

    /// Its first `len` bytes, for an operation that owns it.
    pub(crate) fn contents(&self) -> Result<Slice<'_>, TransferError> {
        self.allocation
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
/// Drop it after its connection. If its memory is freed first, that aborts the connection.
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
