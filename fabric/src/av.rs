//! A rail's address vector, with the reference counts that providers do not keep.
//!
//! # Invariants
//!
//! 1. The provider sees an address once, however often it is resolved.
//! 2. The address vector is used only under the lock and while the table is open, and the rail
//!    closes the table before its endpoints.
//! 3. The first address of each [address handle](Profile::address_handle) is never removed.
//! 4. The provider sees only addresses of its own length and family.
//! 5. An address is removed only after its last [`Peer`] is dropped.
//!
//! # Evidence
//!
//! `addresses::*` and `av::tests`. For invariant 3, on simulated EFA,
//! `addresses::a_peer_that_was_dropped_can_still_write`.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use allocator_api2::boxed::Box;
use multirail_core::rail::{self, Address};

use crate::error::{RailError, Result};
use crate::ofi::{AddressFamily, FiAddr, Queues};
use crate::provider::{Path, Profile};
use crate::sync::lock;

/// The addresses that a rail can reach. Once the rail is closed, addresses resolve to `FI_ADDR_NOTAVAIL`.
#[derive(Clone, Debug)]
pub struct AddressTable(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    own_address: Address,
    profile: Profile,
    /// `None` once the rail is closed.
    contents: Mutex<Option<Contents>>,
}

#[derive(Debug)]
struct Contents {
    queues: Arc<Queues>,
    addrs: HashMap<Address, FiAddr>,
    entries: HashMap<FiAddr, Entry>,
    /// The address handles that have an address here.
    handles: HashSet<[u8; 16]>,
}

#[derive(Debug)]
struct Entry {
    address: Address,
    /// How many [`Peer`]s have the address.
    peers: usize,
}

/// An endpoint that a rail can reach for as long as this lives.
#[derive(Debug)]
pub struct Peer {
    pub(crate) addr: FiAddr,
    /// Whether the peer is the rail's own message endpoint.
    pub(crate) is_own: bool,
    /// Set where the provider has sockets. It is boxed, as every connection has several peers.
    pub(crate) path: Option<Box<Path>>,
    table: AddressTable,
}

impl AddressTable {
    /// The table of the address vector in `queues`, whose message endpoint has `own_address`.
    ///
    /// # Safety
    ///
    /// [`close`](Self::close) is called before the first endpoint bound to `queues` is closed.
    pub(crate) unsafe fn new(profile: &Profile, queues: Arc<Queues>, own_address: Address) -> Self {
        Self(Arc::new(Shared {
            own_address,
            profile: profile.clone(),
            contents: Mutex::new(Some(Contents {
                queues,
                addrs: HashMap::new(),
                entries: HashMap::new(),
                handles: HashSet::new(),
            })),
        }))
    }

    pub(crate) fn close(&self) {
        *lock(&self.0.contents) = None;
    }

    /// Whether `address` has the form of our own. Providers do not check that.
    fn is_well_formed(&self, address: &Address) -> bool {
        let (ours, theirs) = (self.0.own_address.as_bytes(), address.as_bytes());
        let family = ..size_of::<libc::sa_family_t>();
        match self.0.profile.nic.family {
            AddressFamily::Native => theirs.len() == ours.len(),
            AddressFamily::Ipv4 | AddressFamily::Ipv6 => {
                theirs.len() == ours.len() && theirs.get(family) == ours.get(family)
            }
            AddressFamily::Text => {
                let scheme = ours.split_inclusive(|&byte| byte == b':').next();
                theirs.ends_with(&[0]) && scheme.is_some_and(|scheme| theirs.starts_with(scheme))
            }
        }
    }
}

impl rail::Directory for AddressTable {
    type Peer = Peer;

    fn resolve(&self, address: &Address) -> Result<Peer> {
        if !self.is_well_formed(address) {
            let reason = "the peer's address is garbled, or belongs to another provider or family";
            return Err(RailError::new("resolve", libc::EINVAL, reason));
        }
        let (profile, own_address) = (&self.0.profile, &self.0.own_address);
        let path = Path::between(profile, own_address, address).map(Box::try_new);
        let path = path.transpose().map_err(out_of_memory)?;
        let addr = match &mut *lock(&self.0.contents) {
            Some(contents) => contents.acquire(address, profile)?,
            None => FiAddr::NONE,
        };
        Ok(Peer {
            addr,
            is_own: address == own_address,
            path,
            table: self.clone(),
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let Some(contents) = &mut *lock(&self.table.0.contents) {
            contents.release(self.addr, &self.table.0.profile);
        }
    }
}

impl Contents {
    fn acquire(&mut self, address: &Address, profile: &Profile) -> Result<FiAddr> {
        if let Some(&addr) = self.addrs.get(address) {
            self.entries.entry(addr).and_modify(|it| it.peers += 1);
            return Ok(addr);
        }
        let handle = profile.address_handle(address);
        self.entries.try_reserve(1).map_err(out_of_memory)?;
        self.addrs.try_reserve(1).map_err(out_of_memory)?;
        (self.handles.try_reserve(handle.is_some().into())).map_err(out_of_memory)?;
        // SAFETY: invariant 2.
        let addr = unsafe { self.queues.insert_address(address) }?;
        if self.entries.contains_key(&addr) {
            // With two entries for one `FiAddr`, dropping either would take it from the other.
            let reason = "the peer's address is a garbled copy of another";
            return Err(RailError::new("resolve", libc::EINVAL, reason));
        }
        // Invariant 3 is kept by a reference that nobody releases.
        let peers = 1 + usize::from(handle.is_some_and(|handle| self.handles.insert(handle)));
        let address = *address;
        self.addrs.insert(address, addr);
        self.entries.insert(addr, Entry { address, peers });
        Ok(addr)
    }

    fn release(&mut self, addr: FiAddr, profile: &Profile) {
        let Some(Entry { address, peers }) = self.entries.get_mut(&addr) else {
            return;
        };
        *peers -= 1;
        if *peers > 0 || !profile.removes_addresses {
            return;
        }
        // SAFETY: invariant 2. Every operation keeps its peer alive, and this was the last.
        match unsafe { self.queues.remove_address(addr) } {
            Ok(()) => {
                self.addrs.remove(address);
                self.entries.remove(&addr);
            }
            Err(error) => multirail_telemetry::warn!("Keeping the address {address:?}: {error}"),
        }
    }
}

fn out_of_memory<E>(_: E) -> RailError {
    let reason = "there is no memory for another peer";
    RailError::new("resolve", libc::ENOMEM, reason)
}

#[cfg(test)]
mod tests {
    use multirail_core::rail::{Directory as _, Domain as _, Rail as _};

    use super::*;
    use crate::Domain;
    use crate::harness::loopback;

    #[test]
    fn an_address_stays_inserted_until_its_last_peer_goes() {
        let domain = Domain::open(&loopback(), Domain::DEFAULT_QUEUE_DEPTH).unwrap();
        let rail = domain.open_rail().unwrap();
        let directory = rail.directory();
        let entries = || lock(&directory.0.contents).as_ref().unwrap().entries.len();

        let [first, second] = [(); 2].map(|()| directory.resolve(&rail.address()).unwrap());
        let addr = first.addr;
        assert_eq!((second.addr, entries()), (addr, 1));
        drop(first);
        assert_ne!(
            directory.resolve(&rail.landing_address()).unwrap().addr,
            addr
        );
        assert_eq!(entries(), 1);
        drop(second);
        assert_eq!(entries(), 0);
        assert_eq!(
            directory.resolve(&rail.landing_address()).unwrap().addr,
            addr
        );
    }
}
