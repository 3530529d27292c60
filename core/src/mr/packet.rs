//! Registered buffers for the protocols' own messages.
//!
//! A block is registered on every rail or on none, and only for local access: see the test
//! `opening_an_engine_undoes_itself_at_any_failure`.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::domains::{Domains, Regions};
use super::pool;
use crate::base::{Error, Result};
use crate::freelist::{Entry, Hooks};
use crate::memory::{Memory, MemoryKind};
use crate::platform::Platform;
use crate::rail::Access;
use crate::sync::Arc;
use crate::wire::{self, Message};

/// A buffer of [`wire::PACKET_BYTES`]. It derefs to the length of the message in it.
pub(crate) type Packet<P> = Entry<usize, Regions<P>>;

/// The data path's end of an engine's pool of packets.
pub(crate) type Packets<P> = pool::Pool<PacketHooks<P>, P>;

/// The message in `packet`, which was encoded here or has been [decoded](decode).
pub(crate) fn contents<P: Platform>(packet: &Packet<P>) -> &[u8] {
    &packet.bytes()[..**packet]
}

/// Returns whom the message in `packet` is for, and what it says.
#[inline(always)]
pub(crate) fn decode<P: Platform>(packet: &Packet<P>) -> Option<(u64, Message<'_>)> {
    wire::decode(packet.bytes().get(..**packet)?)
}

/// Registers each block of a freelist on every rail.
pub(crate) struct PacketHooks<P: Platform>(Arc<Domains<P>>, Access);

impl<P: Platform> PacketHooks<P> {
    pub(crate) fn new(domains: &Arc<Domains<P>>, access: Access) -> Self {
        Self(Arc::clone(domains), access)
    }
}

impl<P: Platform> Hooks for PacketHooks<P> {
    type Item = usize;
    type Registration = Regions<P>;
    type Error = Error;

    fn register(&self, block: NonNull<[u8]>) -> Result<Regions<P>> {
        let start = block.cast::<u8>().as_ptr().expose_provenance();
        let memory = Memory::new(start, block.len(), MemoryKind::Host);
        // SAFETY: the freelist keeps a block mapped for as long as its registration lives. Only
        // those of rings are open to peers, and the rules of that module allow for it.
        unsafe { self.0.register(&memory, self.1) }
    }

    fn init(&self) -> Result<usize> {
        Ok(0)
    }
}
