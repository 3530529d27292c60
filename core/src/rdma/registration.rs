//! Registers the user's memory with an engine.
#![allow(unsafe_code)]

use super::engine::Engine;
use crate::base::{Error, rarely};
use crate::memory::Memory;
use crate::mr::{Slice, UserMemory};
use crate::platform::Platform;
use crate::sync::Ordering;

/// Memory that an engine's connections may send from and receive into.
///
/// Dropping it with work in flight is an abort: the connections concerned fail, and once the drop
/// returns no byte of the memory is read or written again.
#[derive(derive_more::Debug)]
#[debug("Registration({:?})", self.memory())]
pub struct Registration<P: Platform> {
    pub(super) memory: UserMemory<P>,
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
    /// may only be accessed atomically. In a [region](Registration::export), that holds for counters. Its other
    /// bytes are in flight while a transfer names them, whether that is ours or a peer's.
    ///
    /// Peers are trusted to write only where they were invited to.
    #[inline(never)]
    pub unsafe fn register(&self, memory: Memory) -> Result<Registration<P>, Error> {
        let mut registration = Registration {
            memory: UserMemory::new(self.id())?,
            engine: self.clone(),
        };
        // SAFETY: the caller's contract.
        unsafe { registration.reuse(memory) }?;
        Ok(registration)
    }
}

impl<P: Platform> Registration<P> {
    /// Lets go of its memory just as dropping it would. It then covers no bytes.
    pub fn clear(&mut self) {
        self.memory
            .clear(|mr, last_user| self.engine.abort_work_on(mr, last_user));
    }

    /// [Clears](Self::clear) it, and has it cover `memory` instead. A hit in the cache then
    /// allocates nothing. After an error it covers no bytes.
    ///
    /// # Safety
    ///
    /// As for [`Engine::register`], where being cleared counts as being dropped.
    #[inline(always)]
    pub unsafe fn reuse(&mut self, memory: Memory) -> Result<(), Error> {
        if self.memory().len > 0 {
            rarely(&mut *self).clear();
        }
        let engine = &self.engine.0;
        // SAFETY: the caller's contract, and dropping a registration clears it.
        let count = match unsafe { self.memory.cover(&engine.device.domains, memory) }? {
            true => &engine.control.cache_hits,
            false => &engine.control.cache_misses,
        };
        count.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Whether it is for the connections of `engine`.
    pub fn is_for(&self, engine: &Engine<P>) -> bool {
        self.engine.id() == engine.id()
    }

    /// The engine that made it, which it keeps in memory even once that has closed.
    pub fn engine(&self) -> &Engine<P> {
        &self.engine
    }

    /// The range that was asked for.
    pub fn memory(&self) -> &Memory {
        self.memory.memory()
    }

    /// Whether no work is in flight on it, so that dropping it would abort nothing.
    pub fn is_idle(&mut self) -> bool {
        self.memory.is_idle()
    }

    /// The `len` bytes at address `start`. If there are none, `start` may be anything.
    pub fn slice(&self, start: usize, len: usize) -> Result<Slice<'_, P>, Error> {
        self.memory.slice(start, len)
    }
}

impl<P: Platform> Drop for Registration<P> {
    fn drop(&mut self) {
        self.clear();
    }
}
