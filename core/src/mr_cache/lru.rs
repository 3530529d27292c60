//! Lists each range until it is invalidated, or is the least recently used of too many idle ones.
//!
//! One lock covers the ranges, their counts of leases and the order of the idle ones, so no hit can
//! fall between the steps of an eviction. Nothing is allocated or dropped under it.

use allocator_api2::{alloc::AllocError, boxed::Box};

use super::span::Span;
use super::tree::{Node, Tree};
use crate::sync::Mutex;

const OLDER: usize = 0;
const NEWER: usize = 1;

struct Listing<V> {
    span: Span,
    value: V,
    /// The range is idle while this is 0.
    leases: usize,
    /// The idle ranges before and after this one, if it is idle.
    neighbours: [Option<Span>; 2],
}

/// A range that is no longer listed, to be dropped once the lock is open.
type Unlisted<V> = Box<Node<Listing<V>>>;

struct State<V> {
    listings: Tree<Listing<V>>,
    /// The oldest and the newest idle range.
    ends: [Option<Span>; 2],
    idle: usize,
    idle_max: usize,
}

pub(super) struct Lru<V>(Mutex<State<V>>);

impl<V: Clone> Lru<V> {
    pub(super) fn new(idle_max: usize) -> Self {
        Self(Mutex::new(State {
            listings: Tree::EMPTY,
            ends: [None; 2],
            idle: 0,
            idle_max,
        }))
    }

    /// Counts a lease of a range that covers `span`, and returns that range's value.
    pub(super) fn lease(&self, span: Span) -> Option<V> {
        self.0.lock().lease(span)
    }

    /// Lists `span` with one lease, unless a listed range covers it: then this is [`Self::lease`].
    pub(super) fn insert(&self, span: Span, value: &V) -> Result<Option<V>, AllocError> {
        let listing = Listing {
            span,
            value: value.clone(),
            leases: 1,
            neighbours: [None; 2],
        };
        let node = Node::try_new(span.bounds(), listing)?;
        // Declared after `node`, so unlocked before an unused one is freed.
        let mut state = self.0.lock();
        let winner = state.lease(span);
        if winner.is_none() {
            state.listings.insert(node);
        }
        Ok(winner)
    }

    /// Ends a lease of `span`. If that was invalidated, its successor may be listed, so `is_leased`
    /// must recognize the value.
    pub(super) fn release(&self, span: Span, is_leased: impl FnOnce(&V) -> bool) {
        let mut state = self.0.lock();
        let listing = state.listings.get_mut(span.bounds());
        let Some(listing) = listing.filter(|listing| is_leased(&listing.value)) else {
            return;
        };
        listing.leases -= 1;
        if listing.leases == 0 {
            state.push_idle(span);
        }
        let evicted = (state.idle > state.idle_max).then(|| state.unlist_oldest());
        drop(state);
        drop(evicted);
    }

    /// Unlists every range that overlaps `span`, idle or not.
    pub(super) fn invalidate(&self, span: Span) {
        self.drop_each(|state| {
            let overlapping = state.listings.find_overlapping(span.bounds())?.span;
            state.unlist(overlapping)
        });
    }

    pub(super) fn evict_idle(&self) {
        self.drop_each(State::unlist_oldest);
    }

    /// Keeps no idle range, now or later.
    pub(super) fn stop_keeping(&self) {
        self.0.lock().idle_max = 0;
        self.evict_idle();
    }

    fn drop_each(&self, unlist: impl Fn(&mut State<V>) -> Option<Unlisted<V>>) {
        loop {
            let unlisted = unlist(&mut self.0.lock());
            if unlisted.is_none() {
                return;
            }
        }
    }
}

impl<V: Clone> State<V> {
    fn listing(&mut self, span: Span) -> &mut Listing<V> {
        (self.listings.get_mut(span.bounds())).expect("the span is a listed range's own")
    }

    fn lease(&mut self, span: Span) -> Option<V> {
        let covering = self.listings.find_covering(span.bounds())?.span;
        self.remove_if_idle(covering);
        let listing = self.listing(covering);
        listing.leases += 1;
        Some(listing.value.clone())
    }

    fn unlist(&mut self, span: Span) -> Option<Unlisted<V>> {
        self.remove_if_idle(span);
        self.listings.remove(span.bounds())
    }

    fn unlist_oldest(&mut self) -> Option<Unlisted<V>> {
        self.unlist(self.ends[OLDER]?)
    }

    fn push_idle(&mut self, span: Span) {
        self.join(self.ends[NEWER], Some(span));
        self.join(Some(span), None);
        self.idle += 1;
    }

    fn remove_if_idle(&mut self, span: Span) {
        let listing = self.listing(span);
        if listing.leases == 0 {
            let [older, newer] = listing.neighbours;
            self.join(older, newer);
            self.idle -= 1;
        }
    }

    /// Makes two idle ranges neighbours. `None` is an end of their list.
    fn join(&mut self, older: Option<Span>, newer: Option<Span>) {
        match older {
            Some(older) => self.listing(older).neighbours[NEWER] = newer,
            None => self.ends[OLDER] = newer,
        }
        match newer {
            Some(newer) => self.listing(newer).neighbours[OLDER] = older,
            None => self.ends[NEWER] = older,
        }
    }
}
