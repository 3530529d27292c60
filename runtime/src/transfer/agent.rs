//! One named party to transfers.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use memmap2::MmapMut;
use multirail_core::rdma::Handle;

use super::address::{Address, Notification};
use super::peer::Peer;
use super::region::{Refused, Region};
use super::shared::Shared;
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::gpu::GpuDirect;
use crate::lock::lock;
use crate::request::Request;

/// A named party to transfers, on every rail of one device. [`Runtime::agent`](crate::Runtime::agent) opens it.
///
/// Whoever has its [address](Self::address) can notify it, and with a descriptor can write and read that
/// region. It need make no call for that.
///
/// Clones are the same agent, and any thread may use it. It closes once they, and its peers, regions and
/// requests, have been dropped.
#[derive(Clone)]
pub struct Agent {
    peers: Arc<Mutex<HashMap<String, Named>>>,
    shared: Arc<Shared>,
}

/// How many replaced agents of one name are remembered.
const REPLACED_MAX: usize = 16;

/// The peer of a name, and the agents that had that name before it, newest first.
struct Named {
    peer: Peer,
    replaced: Vec<Handle>,
}

impl Agent {
    pub(crate) fn open(
        name: &str,
        gpu: Option<GpuDirect>,
        lease: impl FnOnce() -> Result<Arc<EngineLease>, Error>,
    ) -> Result<Self, Error> {
        Address::check_name(name)?;
        Ok(Self {
            peers: Arc::default(),
            shared: Shared::open(lease()?, name, gpu)?,
        })
    }

    /// What its peers know it as.
    pub fn name(&self) -> &str {
        &self.shared.address.name
    }

    /// What another agent passes to [`add_peer`](Self::add_peer), up to 256 bytes. Keep it from strangers.
    pub fn address(&self) -> Vec<u8> {
        self.shared.address_bytes.clone()
    }

    /// The peer with `address`, which is connected at its first transfer.
    ///
    /// Adding one again gives the same peer, or a new connection if that has failed. Another agent of the same
    /// name, such as a restarted one, replaces it, and the old one's transfers are cancelled, later ones too.
    ///
    /// The last 16 agents to be replaced under a name are refused until it is [removed](Self::remove_peer).
    /// Otherwise the answer to a late notification would evict its sender's successor.
    pub fn add_peer(&self, address: &[u8]) -> Result<Peer, Error> {
        let (address, mut peers) = (Address::from_bytes(address)?, lock(&self.peers));
        let mut replaced = Vec::new();
        if let Some(known) = peers.get(&address.name) {
            if known.replaced.contains(&address.handle) {
                return Err(Error::Address("another agent of its name has replaced it"));
            } else if *known.peer.address() != address {
                replaced.push(known.peer.address().handle);
            } else if !known.peer.has_failed() {
                return Ok(known.peer.clone());
            }
            replaced.extend(&known.replaced);
            replaced.truncate(REPLACED_MAX);
        }
        let peer = Peer::new(&self.shared, address)?;
        let named = Named {
            peer: peer.clone(),
            replaced,
        };
        let old = peers.insert(peer.name().to_owned(), named);
        drop(peers);
        old.inspect(|it| it.peer.retire());
        Ok(peer)
    }

    /// The peer that was last added under `name`.
    pub fn peer(&self, name: &str) -> Option<Peer> {
        lock(&self.peers).get(name).map(|it| it.peer.clone())
    }

    /// Forgets the peer called `name`, and cancels its transfers, later ones too. Returns whether there was one.
    pub fn remove_peer(&self, name: &str) -> bool {
        let removed = lock(&self.peers).remove(name);
        removed.inspect(|it| it.peer.retire()).is_some()
    }

    /// Makes a region of the host memory that `owner` has, such as a `Vec<u8>`.
    /// [`Region::withdraw`] gives the owner back, and so does an error.
    ///
    /// [`Batch::pages`](super::Batch::pages) counts in pages of `page_bytes`. Ranges and counters ignore that size.
    pub fn register<T: AsMut<[u8]> + Send + 'static>(
        &self,
        owner: T,
        page_bytes: usize,
    ) -> Result<Region, Refused<T>> {
        Region::of_owner(&self.shared, owner, page_bytes)
    }

    /// Makes a region of the `len` bytes at address `start`, in host memory or a GPU's. It finds out which, and
    /// makes the dmabuf. `keep_alive` is dropped once the region has been withdrawn.
    ///
    /// A NIC waits for no CUDA stream, so the work that fills a page must have ended before its transfer starts.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until then. Peers may write it at any time, so no Rust reference to host
    /// memory may be in use while a transfer names those bytes.
    #[allow(unsafe_code)]
    pub unsafe fn register_raw(
        &self,
        start: usize,
        len: usize,
        page_bytes: usize,
        keep_alive: impl Send + 'static,
    ) -> Result<Region, Error> {
        // SAFETY: the caller's promise, and the region gets `keep_alive` at once.
        let region = unsafe { Region::of_range(&self.shared, start, len, page_bytes) }?;
        Ok(region.keeping(keep_alive))
    }

    /// A region of `len` zeroed bytes of host memory.
    pub fn allocate(&self, len: usize, page_bytes: usize) -> Result<Region, Error> {
        let memory = MmapMut::map_anon(len).map_err(|_| TransferError::OutOfMemory)?;
        Ok(self.register(memory, page_bytes)?)
    }

    /// The next notification, from any peer. Those of one peer come in the order in which they were sent.
    /// Dropping the request loses none.
    ///
    /// Once 1 MiB of them are unread, their senders' transfers wait.
    pub fn notification(&self) -> Request<Notification> {
        let agent = self.clone();
        Request::new(&self.shared.lease, move || agent.try_notification())
    }

    /// The same, if one has come.
    pub fn try_notification(&self) -> Result<Option<Notification>, Error> {
        if let Some(notification) = self.shared.take_notification() {
            return Ok(Some(notification));
        }
        self.shared.progress()?;
        Ok(self.shared.take_notification())
    }

    /// Makes `notification` the next again, for a binding whose caller was interrupted before it had it.
    #[doc(hidden)]
    pub fn put_back(&self, notification: Notification) {
        self.shared.put_back(notification);
    }
}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(&self.name()).finish()
    }
}
