//! Makes an engine's routes, shares them among the connections with one peer, and frees them.

use arrayvec::ArrayVec;

use super::peer::PeerState;
use super::route::{Route, RouteKey, SharedRoute};
use super::table::SweptTable;
use crate::base::{Result, heap};
use crate::platform::{DirectoryOf, Platform};
use crate::rail::MAX_RAILS;
use crate::sync::{AtomicUsize, Ordering};

/// How many buckets one upkeep sweeps.
const BUCKETS_PER_UPKEEP: usize = 128;

/// With nothing going on and nothing closed lately, it stops at this many values that are in use.
const USED_PER_IDLE_UPKEEP: usize = 2;

/// No data call takes its locks.
pub(crate) struct RouteCache<P: Platform> {
    directories: ArrayVec<DirectoryOf<P>, MAX_RAILS>,
    /// Every route is here, so that no data call drops the last reference, which may block.
    routes: SweptTable<Route<P>>,
    peers: SweptTable<PeerState>,
    may_fail_over: bool,
    /// How many buckets have not been swept since a connection was last dropped. It orders nothing.
    unswept: AtomicUsize,
}

impl<P: Platform> RouteCache<P> {
    pub(crate) fn new(
        directories: ArrayVec<DirectoryOf<P>, MAX_RAILS>,
        hash_key: u64,
        may_fail_over: bool,
    ) -> Self {
        Self {
            directories,
            routes: SweptTable::new(hash_key),
            peers: SweptTable::new(hash_key),
            may_fail_over,
            unswept: AtomicUsize::new(0),
        }
    }

    /// The route by which the engine's NICs reach themselves. It shares no health with connections
    /// to the same engine, since no peer is told of its failures.
    pub(crate) fn loopback(&self, key: &RouteKey) -> Result<SharedRoute<P>> {
        let peer = heap::share(self.new_peer(key))?;
        heap::share(Route::resolve(key, &self.directories, peer)?)
    }

    /// The route for `key`. If it is new, its addresses are resolved while the result of `lock` is held.
    pub(crate) fn route<G>(
        &self,
        key: &RouteKey,
        lock: impl FnOnce() -> G,
    ) -> Result<SharedRoute<P>> {
        self.routes.get_or_insert(key, || {
            let peer = self
                .peers
                .get_or_insert(key.addresses(), || Ok(self.new_peer(key)))?;
            let _guard = lock();
            Route::resolve(key, &self.directories, peer)
        })
    }

    fn new_peer(&self, key: &RouteKey) -> PeerState {
        PeerState::new(key.host(), key.addresses().len(), self.may_fail_over)
    }

    pub(crate) fn peer_count(&self) -> usize {
        self.peers.len()
    }

    /// Shows each peer that has a route to `look`, which runs under a spin lock.
    pub(crate) fn for_each_peer(&self, look: impl FnMut(&PeerState)) {
        self.peers.for_each_used(look);
    }

    /// Has the next upkeeps look at every route.
    pub(crate) fn note_dropped_connection(&self) {
        self.unswept.store(self.routes.buckets(), Ordering::Relaxed);
    }

    /// Frees some routes and peers that are no longer in use.
    pub(crate) fn sweep(&self, is_in_use: bool) {
        let unswept = self.unswept.load(Ordering::Relaxed);
        self.unswept.store(
            unswept.saturating_sub(BUCKETS_PER_UPKEEP),
            Ordering::Relaxed,
        );
        let used_max = match is_in_use || unswept > 0 {
            true => BUCKETS_PER_UPKEEP,
            false => USED_PER_IDLE_UPKEEP,
        };
        self.routes.sweep(BUCKETS_PER_UPKEEP, used_max);
        self.peers.sweep(BUCKETS_PER_UPKEEP, USED_PER_IDLE_UPKEEP);
    }
}
