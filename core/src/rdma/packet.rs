//! Registered buffers for the protocol's own messages.
#![allow(unsafe_code)]

use core::ptr::NonNull;

use super::device::Common;
use super::memory::{Regions, register_everywhere};
use super::remote_buffer::Location;
use super::wire::{self, Message};
use super::{Error, pool};
use crate::freelist::{Config, Entry, FreeList, Hooks};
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

/// Registers each block of packets on every rail, with this access.
pub(super) struct PacketHooks<P: Platform>(pub(super) Arc<Common<P>>, pub(super) Access);

impl<P: Platform> Hooks for PacketHooks<P> {
    type Item = usize;
    type Registration = Regions<P>;
    type Error = Error;

    fn register(&self, block: NonNull<[u8]>) -> Result<Regions<P>, Error> {
        let start = block.cast::<u8>().as_ptr().expose_provenance();
        let memory = Memory::new(start, block.len(), MemoryKind::Host);
        // SAFETY: the freelist keeps a block mapped for as long as its registration lives. Only the
        // beacon's is open to peers, and its bytes are never looked at.
        unsafe { register_everywhere::<P>(&self.0.domains, &memory, self.1) }
    }

    fn init(&self) -> Result<usize, Error> {
        Ok(0)
    }
}

/// A page that peers may write to, so that a probe needs nothing of this process.
pub(super) struct Beacon<P: Platform> {
    _page: FreeList<PacketHooks<P>, P>,
    pub(super) location: Location,
}

impl<P: Platform> Beacon<P> {
    pub(super) fn new(device: &Arc<Common<P>>) -> Result<Self, Error> {
        let hooks = PacketHooks(Arc::clone(device), Access::Remote);
        let config = Config::new(device.platform.page_size() / 2, 1);
        let page = pool::list(config, hooks, device.platform.clone())?;
        pool::grow(&page)?;
        let entry = page.take().expect("it has just grown");
        let location = Location::of(entry.registration(), entry.address());
        page.put(entry);
        Ok(Self {
            _page: page,
            location,
        })
    }
}
