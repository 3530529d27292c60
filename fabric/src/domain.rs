//! An open NIC.
//!
//! # Invariants
//!
//! 1. All regions and rails of a [`Domain`] are made on one libfabric domain.
//! 2. Under `FI_MR_ENDPOINT`, where a region belongs to one endpoint, a domain has only one rail.
//!
//! # Evidence
//!
//! `ofi::tests::with_endpoint_regions_one_endpoint_does_everything_and_closes_last`, and `ofi::tests::engine`.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use multirail_core::memory::Memory;
use multirail_core::rail::{self, Access};

use crate::error::{RailError, Result};
use crate::mr::{Region, Registrar};
use crate::nic::Nic;
use crate::ofi::{self, Queues};
use crate::rail::Rail;
use crate::sync::lock;

/// An open NIC. Its rails and regions keep what they need of it, so they may outlive it.
#[derive(Debug)]
pub struct Domain {
    queue_depth: usize,
    /// Under `FI_MR_ENDPOINT`, the domain's one rail until it is claimed. It is opened at once, as
    /// nothing can be registered without it.
    only_rail: Mutex<Option<Rail>>,
    registrar: Registrar,
}

impl Domain {
    /// A good depth for each rail's completion queue.
    pub const DEFAULT_QUEUE_DEPTH: usize = Queues::DEFAULT_DEPTH;
    /// The least that [`open`](Self::open) accepts.
    pub const MIN_QUEUE_DEPTH: usize = 16;

    /// Opens `nic`. Each of its rails will have a completion queue of `queue_depth` entries.
    pub fn open(nic: &Nic, queue_depth: usize) -> Result<Self> {
        if queue_depth < Self::MIN_QUEUE_DEPTH {
            let reason = "the completion queue is too shallow";
            return Err(RailError::new("open", libc::EINVAL, reason));
        }
        let raw = ofi::Domain::open(&nic.info, nic.profile.threading)?;
        Self::over(raw, nic, queue_depth)
    }

    pub(crate) fn over(raw: Arc<ofi::Domain>, nic: &Nic, depth: usize) -> Result<Self> {
        let registrar = Registrar::new(raw, nic);
        let is_bound = !nic.description().shares_regions;
        let only_rail = is_bound.then(|| Rail::open(&registrar, depth));
        Ok(Self {
            queue_depth: depth,
            only_rail: Mutex::new(only_rail.transpose()?),
            registrar,
        })
    }
}

// SAFETY: invariants 1 and 2.
unsafe impl rail::Domain for Domain {
    type Region = Region;
    type Rail = Rail;

    unsafe fn register(&self, memory: &Memory, access: Access) -> Result<Region> {
        // SAFETY: the caller's promise.
        unsafe { self.registrar.register(memory, access) }
    }

    fn fabric(&self) -> &str {
        self.registrar.nic.description().wire_protocol()
    }

    fn immediates_take_receives(&self) -> bool {
        self.registrar.nic.description().immediates_consume_receives
    }

    fn open_rail(&self) -> Result<Rail> {
        if self.registrar.nic.description().shares_regions {
            return Rail::open(&self.registrar, self.queue_depth);
        }
        let reason = "this provider ties memory to one endpoint, so a domain has only one rail";
        let only_rail = lock(&self.only_rail).take();
        only_rail.ok_or(RailError::new("open_rail", libc::EBUSY, reason))
    }
}
