//! An open NIC.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use libfabric_sys::bindgen as sys;
use multirail_core::memory::{Memory, MemoryKind};
use multirail_core::rail::{self, Access, RailError};

use crate::error::refusal;
use crate::keys::Keys;
use crate::lock;
use crate::nic::Nic;
use crate::ofi::{self, Attributes, Registration};
use crate::rail::Rail;
use crate::region::{BoundRegions, Region};

/// An open NIC. Its rails and regions keep what they need of it, so they may outlive it.
#[derive(Debug)]
pub struct Domain {
    pub(crate) nic: Nic,
    pub(crate) attributes: Attributes,
    pub(crate) queue_depth: usize,
    pub(crate) raw: Arc<ofi::Domain>,
    /// Written while a rail is opened, and read while memory is registered. Enabling the first
    /// endpoint makes the `efa` fabric close the domain's shared-memory half, which both use
    /// without a lock.
    pub(crate) opening: RwLock<()>,
    keys: Option<Arc<Keys>>,
    only_rail: Option<OnlyRail>,
}

/// Under `FI_MR_ENDPOINT` the one rail is opened at once, as nothing can be registered without it.
#[derive(Debug)]
struct OnlyRail {
    unclaimed: Mutex<Option<Rail>>,
    regions: Arc<BoundRegions>,
}

impl Domain {
    /// A good depth for each rail's completion queue.
    pub const DEFAULT_QUEUE_DEPTH: usize = 12288;
    /// The least that [`open`](Self::open) accepts.
    pub const MIN_QUEUE_DEPTH: usize = 16;

    /// Opens `nic`. Each of its rails will have a completion queue of `queue_depth` entries.
    pub fn open(nic: &Nic, queue_depth: usize) -> Result<Self, RailError> {
        if queue_depth < Self::MIN_QUEUE_DEPTH {
            let reason = "the completion queue is too shallow";
            return Err(refusal("open", sys::FI_EINVAL, reason));
        }
        Self::over(ofi::Domain::open(&nic.info)?, nic, queue_depth)
    }

    pub(crate) fn over(
        raw: Arc<ofi::Domain>,
        nic: &Nic,
        queue_depth: usize,
    ) -> Result<Self, RailError> {
        let attributes = nic.info.attributes();
        let mut domain = Self {
            nic: nic.clone(),
            attributes,
            queue_depth,
            raw,
            opening: RwLock::new(()),
            keys: attributes.own_key_bytes.map(Keys::new),
            only_rail: None,
        };
        if !nic.description().shares_regions {
            let rail = Rail::open(&domain)?;
            domain.only_rail = rail.bound_regions().map(|regions| OnlyRail {
                unclaimed: Mutex::new(Some(rail)),
                regions,
            });
        }
        Ok(domain)
    }

    /// The NIC that this was opened from.
    pub fn nic(&self) -> &Nic {
        &self.nic
    }
}

// SAFETY: regions and endpoints are made on the one libfabric domain. Where a region belongs to
// one endpoint, the domain has only that rail.
unsafe impl rail::Domain for Domain {
    type Region = Region;
    type Rail = Rail;

    unsafe fn register(&self, memory: &Memory, access: Access) -> Result<Region, RailError> {
        if memory.len == 0 || memory.start.checked_add(memory.len).is_none() {
            let reason = "the range is empty, or wraps around";
            return Err(refusal("register", sys::FI_EINVAL, reason));
        }
        // Providers would take it for host memory, and touch it with the CPU.
        if memory.kind != MemoryKind::Host && !self.nic.description().gpu_memory {
            let reason = "the NIC was not opened for GPU memory";
            return Err(refusal("register", sys::FI_EOPNOTSUPP, reason));
        }
        let own_key = self.keys.as_ref().map(Keys::take).transpose()?;
        let key = own_key.as_ref().map_or(0, |key| key.value);
        let _not_opening = self.opening.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise, which is about the range however it is reached.
        let register = |memory| unsafe { Registration::new(&self.raw, &memory, access, key) };
        let registration =
            register(*memory).or_else(|error| match (memory.kind, memory.dmabuf) {
                // Whether rdma-core and the NIC's driver take dmabufs shows only now, and NCCL gives
                // no second chance.
                (kind @ MemoryKind::Cuda(_), Some(_)) => {
                    register(Memory::new(memory.start, memory.len, kind)).map_err(|_| error)
                }
                _ => Err(error),
            })?;
        let origin = if self.attributes.virtual_addresses {
            0
        } else {
            memory.start
        };
        let bind_to = self.only_rail.as_ref().map(|only| &only.regions);
        Region::new(registration, origin, own_key, bind_to)
    }

    fn fabric(&self) -> &str {
        self.nic.description().dialect()
    }

    fn immediates_take_receives(&self) -> bool {
        self.nic.profile.immediates_consume_receives
    }

    fn open_rail(&self) -> Result<Rail, RailError> {
        let Some(only) = &self.only_rail else {
            return Rail::open(self);
        };
        let reason = "this provider ties memory to one endpoint, so a domain has only one rail";
        lock(&only.unclaimed)
            .take()
            .ok_or(refusal("open_rail", sys::FI_EBUSY, reason))
    }
}
