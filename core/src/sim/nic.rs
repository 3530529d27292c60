//! A network as a [`Platform`], and its NICs as [`Domain`]s.
#![allow(unsafe_code)]

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ptr::NonNull;
use core::time::Duration;

use super::conditions::Conditions;
use super::network::Network;
use super::rail::{SimRail, SimRegion};
use super::world::{NicId, Queues, RailState};
use crate::memory::{HeapPages, Memory, Pages};
use crate::platform::Platform;
use crate::rail::{Access, Domain, RailError};
use crate::time::Instant;

impl Platform for Network {
    type Domain = Nic;

    fn now(&self) -> Instant {
        Instant(self.0.lock().now.as_nanos() as u64)
    }

    fn random(&self) -> u64 {
        self.0.lock().random.u64(..)
    }

    fn pause(&self) {
        self.advance(Duration::from_micros(20));
        // It is taken out, as it may pause too.
        let others = self.0.lock().on_pause.take();
        if let Some(mut others) = others {
            others();
            self.0.lock().on_pause = Some(others);
        }
    }
}

// SAFETY: `HeapPages` keeps the contract, and this only counts.
unsafe impl Pages for Network {
    fn page_size(&self) -> usize {
        self.0.lock().conditions.page_bytes
    }

    fn map(&self, len: usize) -> Option<NonNull<u8>> {
        self.0.lock().request_resource("map").ok()?;
        let start = HeapPages::new(self.page_size()).map(len)?;
        self.0.lock().mapped_bytes += len;
        Some(start)
    }

    unsafe fn unmap(&self, start: NonNull<u8>, len: usize) {
        self.0.lock().mapped_bytes -= len;
        // SAFETY: the caller's contract.
        unsafe { HeapPages::new(self.page_size()).unmap(start, len) };
    }
}

/// A simulated NIC.
#[derive(Debug)]
pub struct Nic {
    network: Network,
    id: NicId,
}

impl Network {
    /// The NICs of a new device. Each reaches only other devices' NICs of the same index.
    pub fn nics(&self, count: usize) -> Vec<Nic> {
        let nic = |index| {
            let (network, serial) = (self.clone(), self.0.lock().next_serial());
            let id = NicId { serial, index };
            Nic { network, id }
        };
        (0..count).map(nic).collect()
    }
}

impl Nic {
    /// Its name.
    pub fn id(&self) -> NicId {
        self.id
    }
}

// SAFETY: regions and rails record their NIC, and each post checks that the two match.
unsafe impl Domain for Nic {
    type Region = SimRegion;
    type Rail = SimRail;

    unsafe fn register(&self, memory: &Memory, access: Access) -> Result<SimRegion, RailError> {
        let mut world = self.network.0.lock();
        world.request_resource("register")?;
        assert!(
            memory.dmabuf.is_some()
                || (memory.start | memory.len).is_multiple_of(world.conditions.page_bytes),
            "a registration that is not of whole pages"
        );
        let (network, key) = (self.network.clone(), world.next_serial());
        world.regions.insert(key, (self.id, *memory, access));
        Ok(SimRegion { network, key })
    }

    fn open_rail(&self) -> Result<SimRail, RailError> {
        let mut world = self.network.0.lock();
        world.request_resource("open")?;
        let Conditions { limits, tagged, .. } = world.conditions;
        let (network, rail) = (self.network.clone(), world.rails.len());
        let has_initiator = world.conditions.offloaded && world.conditions.fences;
        let state = RailState {
            nic: self.id,
            message_endpoint: world.open_endpoint(rail),
            rma_target: world.open_endpoint(rail),
            initiator: has_initiator.then(|| world.open_endpoint(rail)),
            queues: Queues::default(),
            not_ready: Vec::new(),
            tokens_in_use: alloc::vec![false; limits.transmits + limits.receives + tagged.receives],
            address_vector: BTreeMap::new(),
        };
        world.rails.push(state);
        Ok(SimRail { network, rail })
    }
}
