//! Registering memory with a domain, and the regions that result.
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

use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use allocator_api2::boxed::Box;
use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{self, Access, Remote};

use self::bound::Binding;
pub(crate) use self::bound::BoundRegions;
use self::keys::{Key, Keys};
use crate::error::{RailError, Result};
use crate::nic::Nic;
use crate::ofi::{self, Descriptor, Registration};

/// Registers memory with one libfabric domain, in the modes that its provider asks for.
#[derive(Debug)]
pub(crate) struct Registrar {
    pub(crate) domain: Arc<ofi::Domain>,
    pub(crate) nic: Nic,
    /// Set if the provider leaves keys to us.
    keys: Option<Arc<Keys>>,
    /// Set under `FI_MR_ENDPOINT`. The domain's only rail opens and closes it.
    pub(crate) bound: Option<BoundRegions>,
    /// Each registration holds this for reading.
    pause: RwLock<()>,
}

impl Registrar {
    pub(crate) fn new(domain: Arc<ofi::Domain>, nic: &Nic) -> Self {
        Self {
            domain,
            nic: nic.clone(),
            keys: nic.description().own_key_bytes.map(Keys::new),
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
        // Providers would take GPU memory for host memory, and touch it with the CPU.
        if memory.kind != MemoryKind::Host && !self.nic.description().gpu_memory {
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
        self.region(registration, own_key, memory.start)
    }

    /// Makes the region of `registration`, which begins at `start`, first binding it if the provider
    /// needs that.
    fn region(&self, registration: Registration, key: Option<Key>, start: usize) -> Result<Region> {
        let ((descriptor, remote_key), registration, binding) = match &self.bound {
            None => (registration.handles(), Some(registration), None),
            Some(regions) => {
                let (handles, binding) = regions.bind(registration)?;
                (handles, None, Some(binding))
            }
        };
        let exhausted = |_| RailError::new("register", libc::ENOMEM, "the heap is exhausted");
        let _owner = match (registration, binding, key) {
            (Some(registration), None, None) => Owner::Plain(registration),
            parts => Owner::Boxed(Box::try_new(parts).map_err(exhausted)?),
        };
        let uses_offsets = !self.nic.description().virtual_addresses;
        Ok(Region {
            descriptor,
            key: remote_key,
            origin: if uses_offsets { start } else { 0 },
            _owner,
        })
    }
}

/// Memory registered with a domain. Dropping it deregisters the memory.
#[derive(Debug)]
pub struct Region {
    pub(crate) descriptor: Descriptor,
    key: u64,
    /// The local address that peers call zero.
    origin: usize,
    _owner: Owner,
}

/// What must live as long as a region. A cache holds thousands of regions, so what only some
/// providers need is boxed.
#[derive(Debug)]
#[expect(dead_code, reason = "the fields are only dropped")]
enum Owner {
    Plain(Registration),
    /// The key comes last, so that it is free only once the registration is gone.
    Boxed(Box<(Option<Registration>, Option<Binding>, Option<Key>)>),
}

impl rail::Region for Region {
    fn remote(&self, address: usize) -> Remote {
        Remote {
            address: address.wrapping_sub(self.origin) as u64,
            key: self.key,
        }
    }
}
