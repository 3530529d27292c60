//! A rail's operations by token, and the routes that they use.
//!
//! Both tables have all their capacity from the start, and use it from the front. So they never allocate,
//! and a rail that has had little in flight has touched little memory.

use alloc::vec::Vec;

use crate::base::rarely;
use crate::mr::{MrRef, Packet};
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::rail::Token;
use crate::transport::op::{Op, OpKind};

/// The end of the list of free tokens, and the index of no route.
const NONE: u16 = u16::MAX;

/// Which of a rail's limits an operation counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Transmit,
    /// A transmit that has been given up.
    Abandoned,
    Probe,
    Receive,
    TaggedReceive,
    Free,
}

/// What one token's operation owns.
pub(super) struct Entry<P: Platform> {
    pub(super) op: Op,
    pub(super) class: Class,
    /// How many ticks it has been in flight.
    pub(super) age: u8,
    /// Whether the rail has cancelled it, and may yet report it.
    pub(super) is_cancelled: bool,
    /// Whether a report of the rail's ends it. None ends one that is free or unfinished.
    may_end: bool,
    /// A transmit's index among the routes.
    route: u16,
    next_free: u16,
    pub(super) packet: Option<Packet<P>>,
    pub(super) mr: Option<MrRef<P>>,
}

pub(super) struct OpTable<P: Platform> {
    entries: Vec<Entry<P>>,
    first_free: u16,
    /// How many operations of each [`Class`] are in flight.
    counts: [usize; Class::Free as usize + 1],
    /// One reference to each route that transmits have used lately, so that none needs an atomic
    /// operation for its own. Each route [knows its index](Route::index_on) here.
    routes: Vec<SharedRoute<P>>,
    rail: usize,
}

impl<P: Platform> OpTable<P> {
    /// For so many operations on `rail`, of which so many are `transmits`.
    pub(super) fn new(rail: usize, tokens: usize, transmits: usize) -> Self {
        Self {
            entries: Vec::with_capacity(tokens),
            first_free: NONE,
            counts: [0; _],
            routes: Vec::with_capacity(2 * transmits),
            rail,
        }
    }

    pub(super) fn count(&self, class: Class) -> usize {
        self.counts[class as usize]
    }

    pub(super) fn get(&self, token: Token) -> Option<&Entry<P>> {
        self.entries.get(usize::from(token.0))
    }

    pub(super) fn get_mut(&mut self, token: Token) -> Option<&mut Entry<P>> {
        self.entries.get_mut(usize::from(token.0))
    }

    /// How many of the first tokens may be of these `classes`. An idle engine looks at none.
    pub(super) fn extent(&self, classes: &[Class]) -> usize {
        usize::from(classes.iter().any(|&it| self.count(it) > 0)) * self.entries.len()
    }

    /// The operations of these `classes`.
    pub(super) fn iter(&self, classes: &[Class]) -> impl Iterator<Item = &Entry<P>> {
        let entries = &self.entries[..self.extent(classes)];
        entries.iter().filter(|it| classes.contains(&it.class))
    }

    pub(super) fn iter_mut(&mut self, classes: &[Class]) -> impl Iterator<Item = &mut Entry<P>> {
        let extent = self.extent(classes);
        let entries = self.entries[..extent].iter_mut();
        entries.filter(|it| classes.contains(&it.class))
    }

    /// The route of a transmit that is in flight, or has only just ended.
    pub(super) fn route_of(&self, entry: &Entry<P>) -> Option<&SharedRoute<P>> {
        self.routes.get(usize::from(entry.route))
    }

    /// The operations of these `classes` that go to the peer of `route`.
    pub(super) fn to_peer(
        &self,
        classes: &[Class],
        route: &Route<P>,
    ) -> impl Iterator<Item = &Entry<P>> {
        let has_peer = |it: &&_| self.route_of(it).is_some_and(|it| it.has_same_peer(route));
        self.iter(classes).filter(has_peer)
    }

    /// The token of the operation that begins next. The caller keeps within the rail's limits.
    pub(super) fn next_token(&mut self) -> Token {
        if self.first_free == NONE {
            self.add_token();
        }
        Token(self.first_free)
    }

    #[cold]
    fn add_token(&mut self) {
        debug_assert!(self.entries.len() < self.entries.capacity());
        self.first_free = self.entries.len() as u16;
        self.entries.push(Entry {
            op: Op::FREE,
            class: Class::Free,
            age: 0,
            is_cancelled: false,
            may_end: false,
            route: NONE,
            next_free: NONE,
            packet: None,
            mr: None,
        });
    }

    /// Records the operation that the rail has accepted with the [next token](Self::next_token).
    #[inline(always)]
    pub(super) fn begin(
        &mut self,
        class: Class,
        op: Op,
        route: Option<&SharedRoute<P>>,
    ) -> &mut Entry<P> {
        let route = match route.map(|it| (it, it.index_on(self.rail))) {
            None => NONE,
            Some((_, Some(index))) => index,
            Some((route, None)) => self.add_route(route),
        };
        let entry = &mut self.entries[usize::from(self.first_free)];
        debug_assert!(entry.class == Class::Free, "a token has one operation");
        self.first_free = entry.next_free;
        self.counts[class as usize] += 1;
        (entry.op, entry.route) = (op, route);
        (entry.class, entry.age, entry.is_cancelled) = (class, 0, false);
        entry.may_end = true;
        entry
    }

    /// Frees `token`, and returns the class of its operation with the entry, which the caller must empty.
    #[inline(always)]
    pub(super) fn end(&mut self, token: Token) -> Option<(Class, &mut Entry<P>)> {
        let entry = self.entries.get_mut(usize::from(token.0));
        let Some(entry) = entry.filter(|it| it.may_end) else {
            return rarely(None);
        };
        entry.may_end = false;
        let class = core::mem::replace(&mut entry.class, Class::Free);
        self.counts[class as usize] -= 1;
        (entry.next_free, self.first_free) = (self.first_free, token.0);
        Some((class, entry))
    }

    /// Gives up the transmit or the tagged receive that has `token`, and returns what it was.
    pub(super) fn abandon(&mut self, token: Token) -> Option<Op> {
        let entry = self.entries.get_mut(usize::from(token.0))?;
        match entry.class {
            Class::Transmit => {
                self.counts[Class::Transmit as usize] -= 1;
                self.counts[Class::Abandoned as usize] += 1;
                entry.class = Class::Abandoned;
            }
            Class::TaggedReceive if !entry.op.kind.is_abandoned() => {}
            _ => return None,
        }
        let (op, is_rma) = (entry.op, entry.op.kind.is_rma());
        entry.op.kind = OpKind::Abandoned { is_rma };
        Some(op)
    }

    /// Keeps the operation that has `token` until the table is cleared, whatever else is reported of it.
    pub(super) fn keep_until_close(&mut self, token: Token) {
        if let Some(entry) = self.get_mut(token) {
            entry.may_end = false;
        }
    }

    #[cold]
    fn add_route(&mut self, route: &SharedRoute<P>) -> u16 {
        if self.routes.len() == self.routes.capacity() {
            self.release_routes();
        }
        let index = self.routes.len() as u16;
        route.set_index_on(self.rail, Some(index));
        self.routes.push(route.clone());
        index
    }

    /// Lets go of the routes that no transmit in flight has, so that their peers can be forgotten.
    pub(super) fn release_routes(&mut self) {
        let (extent, rail) = (self.extent(ROUTED), self.rail);
        let routed = |it: &&mut Entry<P>| ROUTED.contains(&it.class);
        self.routes
            .iter()
            .for_each(|it| it.set_index_on(rail, None));
        for entry in self.entries[..extent].iter_mut().filter(routed) {
            self.routes[usize::from(entry.route)].set_index_on(rail, Some(0));
        }
        let kept = self.routes.iter().filter(|it| it.index_on(rail).is_some());
        kept.zip(0..)
            .for_each(|(it, index)| it.set_index_on(rail, Some(index)));
        for entry in self.entries[..extent].iter_mut().filter(routed) {
            let index = self.routes[usize::from(entry.route)].index_on(rail);
            entry.route = index.expect("it has been kept");
        }
        self.routes.retain(|it| it.index_on(rail).is_some());
    }

    /// Forgets every operation, as the rail has closed, and returns their entries.
    pub(super) fn clear(&mut self) -> impl Iterator<Item = Entry<P>> {
        (self.first_free, self.counts) = (NONE, [0; _]);
        self.release_routes();
        self.entries.drain(..)
    }
}

/// The classes whose operations have a route.
pub(super) const ROUTED: &[Class] = &[Class::Transmit, Class::Abandoned, Class::Probe];
/// All transmits but probes.
pub(super) const TRANSMITS: &[Class] = &[Class::Transmit, Class::Abandoned];

#[cfg(all(test, feature = "sim", not(loom)))]
mod tests {
    use super::*;
    use crate::base::{BufferId, ConnectionId};
    use crate::sim::Network;

    #[test]
    fn an_unfinished_operation_keeps_its_token_though_it_is_reported_again() {
        let mut table = OpTable::<Network>::new(0, 2, 0);
        let op = Op::new(OpKind::TaggedRecv(BufferId::new(0, 0)), ConnectionId(1), 0);
        let [unfinished, other] = [(); 2].map(|()| {
            let token = table.next_token();
            table.begin(Class::TaggedReceive, op, None);
            token
        });
        table.keep_until_close(unfinished);
        assert!(table.end(unfinished).is_none());
        assert!(table.end(other).is_some() && table.end(other).is_none());
        assert_eq!(table.count(Class::TaggedReceive), 1);
        assert_eq!(table.next_token(), other);
    }
}
