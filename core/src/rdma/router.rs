//! Makes an engine's routes, shares them among the connections with one peer, and frees them.

use core::hash::Hash;

use arrayvec::ArrayVec;
use siphasher::sip128::{Hasher128, SipHasher13};

use super::Error;
use super::heap::{self, List};
use super::neighbour::Neighbours;
use super::route::{Itinerary, Route};
use crate::platform::{DirectoryOf, Platform};
use crate::rail::MAX_RAILS;
use crate::sync::{AtomicUsize, FallibleArc, Mutex, Ordering};

/// How many routes can be found again. One that has lost its place is resolved anew.
const LATEST: usize = if cfg!(loom) { 2 } else { 256 };

/// How many routes one upkeep looks at, to see whether they are still in use.
const ROUTES_PER_UPKEEP: usize = 64;

/// With nothing going on and nothing closed lately, it stops sooner: at so many that are in use.
const LIVE_ROUTES_PER_IDLE_UPKEEP: usize = 2;

/// A route, and the keyed hash of its itinerary.
type Named<P> = (u128, FallibleArc<Route<P>>);

/// Lock order: `all`, then one of `latest`. No route is freed under either.
pub(super) struct Router<P: Platform> {
    directories: ArrayVec<DirectoryOf<P>, MAX_RAILS>,
    pub(super) neighbours: Neighbours,
    key: u64,
    /// Every route, so that the data path never drops the last reference, which may block.
    all: List<Named<P>>,
    /// By name, some of those again.
    latest: [Mutex<Option<Named<P>>>; LATEST],
    /// How many have not been looked at since a connection was last dropped. It orders nothing.
    unswept: AtomicUsize,
}

impl<P: Platform> Router<P> {
    pub(super) fn new(
        directories: ArrayVec<DirectoryOf<P>, MAX_RAILS>,
        key: u64,
        may_fail_over: bool,
    ) -> Self {
        Self {
            directories,
            neighbours: Neighbours::new(key, may_fail_over),
            key,
            all: List::new(),
            latest: core::array::from_fn(|_| Mutex::new(None)),
            unswept: AtomicUsize::new(0),
        }
    }

    /// A route that is shared with nobody, and that its owner frees.
    pub(super) fn resolve(&self, itinerary: &Itinerary) -> Result<Route<P>, Error> {
        Route::resolve(itinerary, &self.directories, &self.neighbours)
    }

    /// A route for a connection: the one that another with this itinerary has, or else a new one.
    /// What `lock` returns is held while addresses are resolved.
    pub(super) fn route<G>(
        &self,
        itinerary: &Itinerary,
        lock: impl FnOnce() -> G,
    ) -> Result<FallibleArc<Route<P>>, Error> {
        let mut hasher = SipHasher13::new_with_keys(self.key, 0);
        itinerary.hash(&mut hasher);
        let name = hasher.finish128().as_u128();
        if let Some((known, route)) = &*self.place_of(name).lock()
            && *known == name
        {
            return Ok(route.clone());
        }
        // Sweeping faster than resolving bounds the garbage, however rare upkeep is.
        self.sweep(2, 2);
        let guard = lock();
        let route = self.resolve(itinerary);
        drop(guard);
        let route = heap::share(route?)?;
        self.all.push((name, route.clone()))?;
        *self.place_of(name).lock() = Some((name, route.clone()));
        Ok(route)
    }

    fn place_of(&self, name: u128) -> &Mutex<Option<Named<P>>> {
        &self.latest[name as usize % LATEST]
    }

    /// Has the next upkeeps look at every route.
    pub(super) fn note_dropped_connection(&self) {
        let routes = self.all.with(|all| all.len());
        self.unswept.store(routes, Ordering::Relaxed);
    }

    /// Frees some routes and neighbours that are no longer in use.
    pub(super) fn upkeep(&self, is_busy: bool) {
        let unswept = self.unswept.load(Ordering::Relaxed);
        (self.unswept).store(unswept.saturating_sub(ROUTES_PER_UPKEEP), Ordering::Relaxed);
        let live_max = match is_busy || unswept > 0 {
            true => ROUTES_PER_UPKEEP,
            false => LIVE_ROUTES_PER_IDLE_UPKEEP,
        };
        self.sweep(ROUTES_PER_UPKEEP, live_max);
        self.neighbours.sweep();
    }

    fn sweep(&self, count_max: usize, mut live_max: usize) {
        for _ in 0..count_max.min(self.all.with(|all| all.len())) {
            let unused = self.all.with(|all| {
                if self.withdraw_if_unused(all.front()?) {
                    return all.pop_front();
                }
                all.rotate_left(1);
                None
            });
            live_max -= usize::from(unused.is_none());
            if live_max == 0 {
                break;
            }
        }
    }

    /// Returns whether `all` is left with the only reference.
    fn withdraw_if_unused(&self, (name, route): &Named<P>) -> bool {
        let references = || FallibleArc::strong_count(route);
        if references() == 2 {
            let mut place = self.place_of(*name).lock();
            place.take_if(|(_, latest)| FallibleArc::ptr_eq(latest, route) && references() == 2);
        }
        references() == 1
    }
}
