//! Makes an engine's routes, shares them among the connections with one peer, and frees them.

use arrayvec::ArrayVec;
use core::hash::Hash;
use hashbrown::HashTable;
use siphasher::sip128::{Hasher128, SipHasher13};

use super::peer::PeerState;
use super::route::{Route, RouteKey, SharedRoute};
use crate::base::{Result, heap};
use crate::platform::{DirectoryOf, Platform};
use crate::rail::MAX_RAILS;
use crate::sync::{AtomicUsize, FallibleArc, Mutex, Ordering};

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
            let new_peer = || Ok(self.new_peer(key));
            let peer = self.peers.get_or_insert(key.addresses(), new_peer)?;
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
        let left = unswept.saturating_sub(BUCKETS_PER_UPKEEP);
        self.unswept.store(left, Ordering::Relaxed);
        let used_max = match is_in_use || unswept > 0 {
            true => BUCKETS_PER_UPKEEP,
            false => USED_PER_IDLE_UPKEEP,
        };
        self.routes.sweep(BUCKETS_PER_UPKEEP, used_max);
        self.peers.sweep(BUCKETS_PER_UPKEEP, USED_PER_IDLE_UPKEEP);
    }
}

/// How many buckets each insertion sweeps. That bounds the unused values, however rare upkeep is.
const BUCKETS_PER_INSERT: usize = 4;

struct Buckets<T> {
    /// Each value with the keyed hash of its key, which stands for the key.
    values: HashTable<(u128, FallibleArc<T>)>,
    next_to_sweep: usize,
}

/// Shared values, of which a sweep removes those that nothing else refers to.
///
/// No value is made or dropped under its spin lock, since either may block.
struct SweptTable<T> {
    buckets: Mutex<Buckets<T>>,
    hash_key: u64,
}

impl<T> SweptTable<T> {
    fn new(hash_key: u64) -> Self {
        let buckets = Mutex::new(Buckets {
            values: HashTable::new(),
            next_to_sweep: 0,
        });
        Self { buckets, hash_key }
    }

    /// The value for `key`, or else a new one. Threads that race may each make their own.
    fn get_or_insert(
        &self,
        key: &impl Hash,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<FallibleArc<T>> {
        let mut hasher = SipHasher13::new_with_keys(self.hash_key, 0);
        key.hash(&mut hasher);
        let hash = hasher.finish128().as_u128();
        let has_hash = |it: &(u128, _)| it.0 == hash;
        if let Some((_, value)) = self.buckets.lock().values.find(hash as u64, has_hash) {
            return Ok(value.clone());
        }
        self.sweep(BUCKETS_PER_INSERT, BUCKETS_PER_INSERT);
        let value = heap::share(make()?)?;
        let values = &mut self.buckets.lock().values;
        let hash_of = |it: &(u128, _)| it.0 as u64;
        values.try_reserve(1, hash_of).map_err(heap::exhausted)?;
        values.insert_unique(hash as u64, (hash, value.clone()), hash_of);
        Ok(value)
    }

    fn len(&self) -> usize {
        self.buckets.lock().values.len()
    }

    fn buckets(&self) -> usize {
        self.buckets.lock().values.num_buckets()
    }

    /// Shows each value that is in use to `look`, which runs under the lock.
    fn for_each_used(&self, mut look: impl FnMut(&T)) {
        let buckets = self.buckets.lock();
        let used = buckets.values.iter().filter(|(_, value)| is_used(value));
        used.for_each(|(_, value)| look(value));
    }

    /// Drops the unused values in the next `buckets`. It stops early at the `used_max`-th that is in use.
    fn sweep(&self, buckets: usize, mut used_max: usize) {
        let mut buckets = buckets.min(self.buckets());
        while let Some(unused) = self.take_unused(&mut buckets, &mut used_max) {
            drop(unused);
        }
    }

    fn take_unused(
        &self,
        buckets_left: &mut usize,
        used_left: &mut usize,
    ) -> Option<FallibleArc<T>> {
        let Buckets {
            values,
            next_to_sweep,
        } = &mut *self.buckets.lock();
        while *buckets_left > 0 && *used_left > 0 {
            *buckets_left -= 1;
            *next_to_sweep = (*next_to_sweep + 1) % values.num_buckets();
            match values.get_bucket_entry(*next_to_sweep) {
                Ok(entry) if is_used(&entry.get().1) => *used_left -= 1,
                Ok(entry) => return Some(entry.remove().0.1),
                Err(_) => {}
            }
        }
        None
    }
}

fn is_used<T>(value: &FallibleArc<T>) -> bool {
    FallibleArc::strong_count(value) > 1
}
