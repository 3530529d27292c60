//! Registering memory with a domain.
//!
//! # Invariants
//!
//! 1. A provider is shown only ranges that do not wrap around, and GPU memory only if the NIC was
//!    opened for it. The caller promises that the memory is mapped.
//! 2. No registration runs while a rail enables its first endpoint.
//!
//! # Evidence
//!
//! `memory::*`, and `ofi::tests::gpu_memory_is_registered_*`.
#![allow(unsafe_code)]

mod bound;
mod keys;
mod region;

use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::Access;

pub(crate) use self::bound::BoundRegions;
use self::keys::Keys;
pub use self::region::Region;
use crate::error::{RailError, Result};
use crate::nic::Nic;
use crate::ofi::{self, Registration};

/// Registers memory with one libfabric domain, in the modes that its provider asks for.
#[derive(Debug)]
pub(crate) struct Registrar {
    pub(crate) domain: Arc<ofi::Domain>,
    takes_gpu_memory: bool,
    /// Peers name memory by its offset in the region, not by its address.
    uses_offsets: bool,
    /// Set if the provider leaves keys to us.
    keys: Option<Arc<Keys>>,
    /// Set under `FI_MR_ENDPOINT`. The domain's only rail opens and closes it.
    pub(crate) bound: Option<BoundRegions>,
    /// Each registration holds this for reading.
    pause: RwLock<()>,
}

impl Registrar {
    pub(crate) fn new(domain: Arc<ofi::Domain>, nic: &Nic) -> Self {
        let attributes = nic.info.attributes();
        Self {
            domain,
            takes_gpu_memory: nic.description().gpu_memory,
            uses_offsets: !attributes.virtual_addresses,
            keys: attributes.own_key_bytes.map(Keys::new),
            bound: (!nic.description().shares_regions).then(BoundRegions::default),
            pause: RwLock::new(()),
        }
    }

    /// Keeps registrations out until the guard is dropped.
    pub(crate) fn pause(&self) -> RwLockWriteGuard<'_, ()> {
        self.pause.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Registers `memory`.
    ///
    /// # Safety
    ///
    /// As for [`Domain::register`](multirail_core::rail::Domain::register).
    pub(crate) unsafe fn register(&self, memory: &Memory, access: Access) -> Result<Region> {
        if memory.len == 0 || memory.start.checked_add(memory.len).is_none() {
            let reason = "the range is empty, or wraps around";
            return Err(RailError::new("register", libc::EINVAL, reason));
        }
        // Providers would take it for host memory, and touch it with the CPU.
        if memory.kind != MemoryKind::Host && !self.takes_gpu_memory {
            let reason = "the NIC was not opened for GPU memory";
            return Err(RailError::new("register", libc::EOPNOTSUPP, reason));
        }
        let own_key = self.keys.as_ref().map(Keys::take).transpose()?;
        let key = own_key.as_ref().map_or(0, |key| key.value);
        let _not_paused = self.pause.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise, which is about the range however it is reached.
        let register = |memory| unsafe { Registration::new(&self.domain, &memory, access, key) };
        let registration = match (register(*memory), memory.kind, memory.dmabuf) {
            // Whether rdma-core and the NIC's driver take dmabufs shows only now. NCCL does not try
            // again, so we fall back to the address ourselves.
            (Err(error), kind @ MemoryKind::Cuda(_), Some(_)) => {
                register(Memory::new(memory.start, memory.len, kind)).map_err(|_| error)?
            }
            (outcome, ..) => outcome?,
        };
        let origin = if self.uses_offsets { memory.start } else { 0 };
        Region::new(own_key, registration, origin, self.bound.as_ref())
    }
}
