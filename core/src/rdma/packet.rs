//! Registered buffers for the protocol's own messages.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::Error;
use super::device::Common;
use super::memory::{Regions, register_everywhere};
use super::wire::{self, Message};
use crate::freelist::{Entry, Hooks};
use crate::memory::{Memory, MemoryKind};
use crate::platform::Platform;
use crate::rail::Access;
use crate::sync::Arc;

/// A buffer of [`wire::PACKET_BYTES`], and the length of the message in it.
pub(super) type Packet<P> = Entry<usize, Regions<P>>;

/// Reads the message in `packet`.
#[inline(always)]
pub(super) fn decode<P: Platform>(packet: &Packet<P>) -> Option<(u64, Message<'_>)> {
    wire::decode(packet.bytes().get(..**packet)?)
}

/// Registers each block of packets on every rail.
pub(super) struct PacketHooks<P: Platform>(pub(super) Arc<Common<P>>);

impl<P: Platform> Hooks for PacketHooks<P> {
    type Item = usize;
    type Registration = Regions<P>;
    type Error = Error;

    fn register(&self, block: NonNull<[u8]>) -> Result<Regions<P>, Error> {
        let start = block.cast::<u8>().as_ptr().expose_provenance();
        let memory = Memory::new(start, block.len(), MemoryKind::Host);
        // SAFETY: the freelist keeps a block mapped for as long as its registration lives.
        unsafe { register_everywhere::<P>(&self.0.domains, &memory, Access::Local) }
    }

    fn init(&self) -> Result<usize, Error> {
        Ok(0)
    }
}
