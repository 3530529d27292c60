//! The memory that an engine opens to its peers: advertisement rings, and the target of probes.
//!
//! # Access rules
//!
//! 1. A peer's NIC may write a ring at any time. So the CPU reads it only by atomic loads, and never writes it.
//! 2. A ring serves one connection, and stays registered until its engine is dropped. So a late write meets
//!    neither another connection's entry nor other memory.
//!
//! The loads order nothing, since an entry validates itself.
//!
//! # Evidence
//!
//! The models in `loom-tests/tests/ring.rs`, and the tests in `core/tests/rdma/ring.rs`.
#![allow(unsafe_code)]

use alloc::vec::Vec;
use core::ptr;
use core::sync::atomic::AtomicU64;

use super::domains::Domains;
use super::packet::{Packet, PacketHooks};
use super::pool;
use crate::base::Result;
use crate::freelist::{Config, FreeList};
use crate::platform::Platform;
use crate::rail::Access;
use crate::sync::{Arc, AtomicBool, Ordering};
use crate::wire::{Location, RING_ENTRIES, RING_STRIDE, RING_WORDS, RingEntry};

/// The most rings of one engine. Connections that want one after that keep to messages.
const RINGS_MAX: usize = 2048;
const RINGS_PER_BLOCK: usize = 32;

/// The rings that no connection has had. Its flags order nothing.
pub(crate) struct RingPool<P: Platform> {
    list: FreeList<PacketHooks<P>, P>,
    ran_out: AtomicBool,
    cannot_grow: AtomicBool,
}

impl<P: Platform> RingPool<P> {
    /// Grows it if the data path has found it empty. Rings are optional, so after a failure it does not try again.
    pub(crate) fn grow_if_empty(&self) {
        if self.ran_out.swap(false, Ordering::Relaxed) && self.list.grow().is_err() {
            self.cannot_grow.store(true, Ordering::Relaxed);
        }
    }
}

/// Names one of an engine's rings.
#[derive(Clone, Copy)]
pub(crate) struct RingId(u16);

/// The data path's end of a [`RingPool`].
pub(crate) struct Rings<P: Platform> {
    pool: Arc<RingPool<P>>,
    /// By id, with capacity for all from the start.
    taken: Vec<Packet<P>>,
    probe_target: Location,
}

impl<P: Platform> Rings<P> {
    pub(crate) fn new(domains: &Arc<Domains<P>>, platform: &P) -> Result<Self> {
        let config = Config::new(RING_ENTRIES * RING_STRIDE, RINGS_PER_BLOCK);
        let config = config.aligned(RING_STRIDE).capped(RINGS_MAX);
        let hooks = PacketHooks::new(domains, Access::Remote);
        let list = pool::list(config, hooks, platform.clone())?;
        pool::grow_to(&list, 1)?;
        let first = list.take().expect("it has just grown");
        let probe_target = location_of::<P>(&first);
        list.put(first);
        Ok(Self {
            pool: Arc::new(RingPool {
                list,
                ran_out: AtomicBool::new(false),
                cannot_grow: AtomicBool::new(false),
            }),
            taken: Vec::with_capacity(RINGS_MAX),
            probe_target,
        })
    }

    pub(crate) fn pool(&self) -> Arc<RingPool<P>> {
        Arc::clone(&self.pool)
    }

    /// Where peers may write no bytes. The NIC answers such a probe while this process is paused.
    pub(crate) fn probe_target(&self) -> Location {
        self.probe_target
    }

    /// A ring that has never been written, if there is one just now.
    pub(crate) fn take(&mut self) -> Option<RingId> {
        let Some(ring) = self.pool.list.take() else {
            let may_grow = !self.pool.cannot_grow.load(Ordering::Relaxed);
            self.pool.ran_out.store(may_grow, Ordering::Relaxed);
            return None;
        };
        self.taken.push(ring);
        Some(RingId(self.taken.len() as u16 - 1))
    }

    pub(crate) fn location(&self, ring: RingId) -> Location {
        location_of::<P>(&self.taken[usize::from(ring.0)])
    }

    /// Reads the advertisement of receive `number` for connection `to`, and returns whether all of it is in `ring`.
    pub(crate) fn read(&self, ring: RingId, to: u64, number: u64, into: &mut RingEntry) -> bool {
        let offset = number as usize % RING_ENTRIES * RING_STRIDE;
        let address = self.taken[usize::from(ring.0)].address() + offset;
        // SAFETY: the entry lies in a buffer that we own, and is aligned as that is. Rule 1.
        let words = unsafe { &*ptr::with_exposed_provenance::<[AtomicU64; RING_WORDS]>(address) };
        into.read(|index| words[index].load(Ordering::Relaxed), to, number)
    }
}

impl<P: Platform> Drop for Rings<P> {
    fn drop(&mut self) {
        self.taken.drain(..).for_each(|it| self.pool.list.put(it));
    }
}

fn location_of<P: Platform>(ring: &Packet<P>) -> Location {
    Location::of(ring.registration(), ring.address())
}
