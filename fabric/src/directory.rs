//! A rail's address vector, with the reference counts that providers do not keep.
//!
//! # Invariants
//!
//! 1. The provider sees an address once, however often it is resolved.
//! 2. The address vector is used only under the lock and while the book is open, and the rail
//!    closes the book before its endpoints.
//! 3. On EFA, the first address of each GID is never removed. The last to go would destroy the
//!    address handle, without which our NIC fails that NIC's writes and probes.
#![allow(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use allocator_api2::boxed::Box;
use libfabric_sys::bindgen as sys;
use multirail_core::rail::{self, Address, RailError};

use crate::error::refusal;
use crate::lock;
use crate::lookout::Lookout;
use crate::nic::{AddressFamily, Nic};
use crate::ofi::{AddressVector, Slot, tcp};

/// A [`Rail`](crate::Rail)'s address book. Once the rail is closed, its peers lead nowhere.
#[derive(Clone, Debug)]
pub struct Directory(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    own_address: Address,
    family: AddressFamily,
    forgets_addresses: bool,
    listens_on_tcp: bool,
    book: Mutex<Option<Book>>,
}

#[derive(Debug)]
struct Book {
    vector: Arc<AddressVector>,
    slots: HashMap<Address, Slot>,
    entries: HashMap<Slot, Entry>,
    /// On EFA, the GIDs that have an address here.
    gids: Option<HashSet<[u8; 16]>>,
}

#[derive(Debug)]
struct Entry {
    address: Address,
    peers: usize,
}

/// An endpoint that a rail can reach for as long as this lives.
#[derive(Debug)]
pub struct Peer {
    pub(crate) slot: Slot,
    /// Whether it is the rail's own stable endpoint.
    pub(crate) is_own: bool,
    /// Set on `tcp`. Boxed, as every connection has several peers.
    pub(crate) listener: Option<Box<Listener>>,
    directory: Directory,
}

/// Where a peer takes `tcp` connections.
#[derive(Debug)]
pub(crate) struct Listener {
    pub(crate) address: SocketAddr,
    /// Set while its host is being asked after.
    pub(crate) lookout: Mutex<Option<Lookout>>,
}

impl Directory {
    /// # Safety
    ///
    /// [`close`](Self::close) is called before the first endpoint bound to `vector` is closed.
    pub(crate) unsafe fn new(nic: &Nic, vector: Arc<AddressVector>, own_address: Address) -> Self {
        let book = Book {
            vector,
            entries: HashMap::new(),
            slots: HashMap::new(),
            gids: nic.description().is_efa().then(HashSet::new),
        };
        Self(Arc::new(Shared {
            own_address,
            family: nic.description().family,
            forgets_addresses: nic.profile.forgets_addresses,
            listens_on_tcp: nic.profile.listens_on_tcp,
            book: Mutex::new(Some(book)),
        }))
    }

    pub(crate) fn close(&self) {
        *lock(&self.0.book) = None;
    }

    /// Whether `address` has the form of our own. Providers take that on trust.
    fn is_well_formed(&self, address: &Address) -> bool {
        let (ours, theirs) = (self.0.own_address.as_bytes(), address.as_bytes());
        let family = ..size_of::<libc::sa_family_t>();
        match self.0.family {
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

impl rail::Directory for Directory {
    type Peer = Peer;

    fn resolve(&self, address: &Address) -> Result<Peer, RailError> {
        if !self.is_well_formed(address) {
            let reason = "the peer's address is garbled, or belongs to another provider or family";
            return Err(refusal("resolve", sys::FI_EINVAL, reason));
        }
        let listener = (tcp::socket_address(address).filter(|_| self.0.listens_on_tcp))
            .map(|address| {
                let lookout = Mutex::new(None);
                Box::try_new(Listener { address, lookout }).map_err(|_| out_of_memory())
            })
            .transpose()?;
        let slot = match &mut *lock(&self.0.book) {
            Some(book) => book.acquire(address)?,
            None => Slot::NONE,
        };
        Ok(Peer {
            slot,
            is_own: *address == self.0.own_address,
            listener,
            directory: self.clone(),
        })
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let shared = &self.directory.0;
        if let Some(book) = &mut *lock(&shared.book) {
            book.release(self.slot, shared.forgets_addresses);
        }
    }
}

impl Book {
    fn acquire(&mut self, address: &Address) -> Result<Slot, RailError> {
        if let Some(&slot) = self.slots.get(address) {
            self.entries
                .entry(slot)
                .and_modify(|entry| entry.peers += 1);
            return Ok(slot);
        }
        (self.entries.try_reserve(1).and(self.slots.try_reserve(1)))
            .and(
                self.gids
                    .as_mut()
                    .map_or(Ok(()), |gids| gids.try_reserve(1)),
            )
            .map_err(|_| out_of_memory())?;
        // SAFETY: invariant 2.
        let slot = unsafe { self.vector.insert(address) }?;
        if self.entries.contains_key(&slot) {
            // With two entries for one slot, dropping either would take it from the other.
            let reason = "the peer's address is a garbled copy of another";
            return Err(refusal("resolve", sys::FI_EINVAL, reason));
        }
        let gid = self.gids.as_mut().zip(address.as_bytes().first_chunk());
        // Invariant 3, by a reference that nobody releases.
        let peers = 1 + usize::from(gid.is_some_and(|(gids, gid)| gids.insert(*gid)));
        let address = *address;
        self.slots.insert(address, slot);
        self.entries.insert(slot, Entry { address, peers });
        Ok(slot)
    }

    fn release(&mut self, slot: Slot, forget: bool) {
        let Some(Entry { address, peers }) = self.entries.get_mut(&slot) else {
            return;
        };
        *peers -= 1;
        if *peers > 0 || !forget {
            return;
        }
        // SAFETY: invariant 2. Every operation keeps its peer alive, and this was the last.
        match unsafe { self.vector.remove(slot) } {
            Ok(()) => {
                self.slots.remove(address);
                self.entries.remove(&slot);
            }
            Err(error) => multirail_telemetry::warn!("Keeping the address {address:?}: {error}"),
        }
    }
}

fn out_of_memory() -> RailError {
    refusal(
        "resolve",
        sys::FI_ENOMEM,
        "there is no memory for another peer",
    )
}

#[cfg(test)]
mod tests {
    use multirail_core::rail::{Directory as _, Domain as _, Rail as _};

    use super::*;
    use crate::Domain;
    use crate::harness::loopback;

    #[test]
    fn an_address_keeps_its_slot_until_its_last_peer_goes() {
        let domain = Domain::open(&loopback(), Domain::DEFAULT_QUEUE_DEPTH).unwrap();
        let rail = domain.open_rail().unwrap();
        let directory = rail.directory();
        let entries = || lock(&directory.0.book).as_ref().unwrap().entries.len();

        let [first, second] = [(); 2].map(|()| directory.resolve(&rail.address()).unwrap());
        let slot = first.slot;
        assert_eq!((second.slot, entries()), (slot, 1));
        drop(first);
        assert_ne!(
            directory.resolve(&rail.landing_address()).unwrap().slot,
            slot
        );
        assert_eq!(entries(), 1);
        drop(second);
        assert_eq!(entries(), 0);
        assert_eq!(
            directory.resolve(&rail.landing_address()).unwrap().slot,
            slot
        );
    }
}
