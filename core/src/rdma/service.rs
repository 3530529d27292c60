//! An engine's slow work, done outside its lock by threads that connect and by upkeep.

use alloc::collections::VecDeque;
use core::time::Duration;

use arrayvec::ArrayVec;

use super::board::Board;
use super::connection::{Connection, Role};
use super::driver::{Command, Job};
use super::heap::{self, List};
use super::incoming::{Acceptance, FlushQueue, Incoming};
use super::link::{Link, Seat};
use super::packet::{self, Packet};
use super::repeats::Repeats;
use super::route::{Itinerary, Route};
use super::router::Router;
use super::secrets::Secrets;
use super::wire::{Close, Connect, ConnectionId, Introduction, Message, VERSION};
use super::{Engine, Error, Event, ProtocolId};
use crate::platform::Platform;
use crate::rail::{Address, MAX_RAILS};
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, FallibleArc, Mutex, Ordering};

/// The most connects that wait for one listener's `accept`. Any more are refused.
const BACKLOG_MAX: usize = 4096;

/// The most events that wait to be asked for. Any more are dropped.
const EVENTS_MAX: usize = 64;

/// A pool that cannot grow can deadlock its engine, so after this long that is an error.
const STARVATION_MAX: Duration = Duration::from_secs(30);

/// A connect that waits for its listener.
pub(super) struct Waiting {
    pub(super) connect: Connect,
    /// How often accepting it has failed.
    pub(super) failures: u8,
}

pub(super) struct Backlog {
    pub(super) waiting: List<Waiting>,
    /// A connect could be neither kept nor refused, for want of memory. This orders nothing.
    pub(super) lost_one: AtomicBool,
    /// The terms of the last peer that could not connect, until `accept` has reported them.
    pub(super) objection: Mutex<Option<ProtocolId>>,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self {
            waiting: List::new(),
            lost_one: AtomicBool::new(false),
            objection: Mutex::new(None),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.waiting.with(|waiting| waiting.len())
    }

    pub(super) fn pop(&self) -> Option<Waiting> {
        self.waiting.with(VecDeque::pop_front)
    }
}

/// What [`Engine::upkeep`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Upkeep {
    /// The engine is in use: come back in about a millisecond.
    Busy,
    /// Nothing has happened since the last call. The next may wait longer, at the price of that
    /// much delay for a peer.
    Idle,
}

/// The atomics here count, and order nothing. It shares no cache line with what data calls read.
#[repr(align(64))]
pub(super) struct Service<P: Platform> {
    pub(super) router: Router<P>,
    pub(super) introduction: Introduction,
    pub(super) secrets: Secrets,
    repeats: Repeats,
    events: List<Event>,
    has_met_unequal_rails: AtomicBool,
    pub(super) addresses: ArrayVec<Address, MAX_RAILS>,
    /// Each with its token.
    pub(super) listeners: List<(u64, FallibleArc<Backlog>)>,
    next_serial: AtomicU64,
    pub(super) next_home: AtomicU32,
    pub(super) cache_hits: AtomicU64,
    pub(super) cache_misses: AtomicU64,
    /// When a pool that has not grown since will have been wanting for too long.
    starved_by: AtomicU64,
}

impl<P: Platform> Service<P> {
    pub(super) fn new(
        router: Router<P>,
        introduction: Introduction,
        addresses: ArrayVec<Address, MAX_RAILS>,
        platform: &P,
    ) -> Self {
        Self {
            router,
            introduction,
            secrets: Secrets::new(platform),
            repeats: Repeats::new(),
            events: List::new(),
            has_met_unequal_rails: AtomicBool::new(false),
            addresses,
            listeners: List::new(),
            // Another engine may have had our address, and its peers may still be sending.
            next_serial: AtomicU64::new(platform.random()),
            next_home: AtomicU32::new(0),
            cache_hits: AtomicU64::new(0),
            cache_misses: AtomicU64::new(0),
            starved_by: AtomicU64::new(u64::MAX),
        }
    }

    fn report(&self, event: Event) {
        if self.events.with(|events| events.len()) < EVENTS_MAX {
            _ = self.events.push(event);
        }
    }

    pub(super) fn compare_rails(&self, peer: &Introduction) {
        let (ours, theirs, host) = (self.addresses.len(), peer.rails.into(), peer.host);
        if ours != theirs && !self.has_met_unequal_rails.swap(true, Ordering::Relaxed) {
            self.report(Event::UnequalRails { ours, theirs, host });
        }
    }

    fn backlog(&self, token: u64) -> Option<FallibleArc<Backlog>> {
        self.listeners
            .with(|all| Some(all.iter().find(|(own, _)| *own == token)?.1.clone()))
    }
}

impl<P: Platform> Engine<P> {
    /// Does what data calls must not, and what nobody does when they stop: grows the pools, resolves
    /// addresses, fences, keeps time, frees closed connections, and drives the engine if it has been left alone.
    ///
    /// Call it from any thread, about once a millisecond. Without it a peer can wait for ever.
    ///
    /// # Errors
    ///
    /// A pool could not grow. Requests that need it are held back until a later call succeeds. If
    /// none has for 30 seconds, the engine is closed with that error.
    pub fn upkeep(&self) -> Result<Upkeep, Error> {
        let grew = self.restock();
        let busy = self.attend();
        self.check_rails();
        self.0.service.router.upkeep(busy);
        Ok(if grew? || busy {
            Upkeep::Busy
        } else {
            Upkeep::Idle
        })
    }

    /// The oldest event that has not been asked for.
    pub fn next_event(&self) -> Option<Event> {
        self.0.service.events.with(VecDeque::pop_front)
    }

    fn restock(&self) -> Result<bool, Error> {
        let (grew, starved_by) = (self.0.stocks.restock(), &self.0.service.starved_by);
        let Err(error) = grew else {
            starved_by.store(u64::MAX, Ordering::Relaxed);
            return grew;
        };
        let now = self.device().platform.now();
        if starved_by.fetch_min(now.plus(STARVATION_MAX).0, Ordering::Relaxed) < now.0 {
            self.0.close(error);
        }
        grew
    }

    /// Moves handshakes and closes on, without getting in the way of data calls. Returns whether
    /// the engine is in use.
    pub(super) fn attend(&self) -> bool {
        let busy = self.drive_if_idle();
        let mut served = false;
        while let Some(job) = self.0.mailbox.jobs.pop() {
            match job {
                Job::Resolve(packet) => self.resolve(packet),
                Job::Dismiss(receiver, route) => {
                    self.count_dropped();
                    _ = self.turn_away(receiver, route, Close::UNKNOWN);
                }
                Job::Drop(connection) => {
                    drop(connection);
                    self.0.service.router.note_dropped_connection();
                }
                Job::Repair => self.repair_rails(),
                Job::Report(event) => self.0.service.report(event),
            }
            served = true;
        }
        busy || served
    }

    fn resolve(&self, packet: Packet<P>) {
        let service = &self.0.service;
        match packet::decode::<P>(&packet) {
            Some((_, Message::Routing(routing))) => {
                let route = Itinerary::to_receiver(routing, self.rails())
                    .and_then(|itinerary| self.route(&itinerary));
                if route.is_ok() {
                    service.compare_rails(&routing.introduction);
                }
                return self.command(Command::Reroute(packet, route));
            }
            Some((token, Message::Connect(&connect))) if connect.version == VERSION => {
                self.enqueue(token, connect);
            }
            Some((token, Message::Objection(objection))) => match service.backlog(token) {
                Some(backlog) => *backlog.objection.lock() = Some(objection.terms),
                None => self.count_dropped(),
            },
            _ => self.count_dropped(),
        }
        self.0.stocks.packets.put(packet);
    }

    /// Puts `connect` in its listener's backlog, or refuses it.
    fn enqueue(&self, token: u64, connect: Connect) {
        let service = &self.0.service;
        let backlog = service.backlog(token);
        if service
            .repeats
            .check(token ^ connect.from.get(), backlog.is_some())
        {
            return self.count_dropped();
        }
        let Some(backlog) = backlog else {
            _ = self.refuse(&connect);
            return;
        };
        let waiting = Waiting {
            connect,
            failures: 0,
        };
        if backlog.len() < BACKLOG_MAX && backlog.waiting.push(waiting).is_ok() {
            // The listener may have closed since it was looked up.
            if service.backlog(token).is_none() {
                self.refuse_all(&backlog);
            }
        } else if self.refuse(&connect) == Err(Error::OutOfMemory) {
            backlog.lost_one.store(true, Ordering::Relaxed);
        }
    }

    /// The route back to whoever sent `connect`.
    pub(super) fn route_to_sender(
        &self,
        connect: &Connect,
    ) -> Result<FallibleArc<Route<P>>, Error> {
        self.route(&Itinerary::to_sender(connect, self.rails())?)
    }

    fn count_dropped(&self) {
        self.0.mailbox.dropped.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn refuse_all(&self, backlog: &Backlog) {
        while let Some(waiting) = backlog.pop() {
            _ = self.refuse(&waiting.connect);
        }
    }

    pub(super) fn refuse(&self, connect: &Connect) -> Result<(), Error> {
        self.count_dropped();
        let route = self.route_to_sender(connect)?;
        self.turn_away(ConnectionId(connect.from.get()), route, Close::REFUSED)
    }

    /// Sends a `Close` to a peer that we have no connection with.
    fn turn_away(
        &self,
        peer: ConnectionId,
        route: FallibleArc<Route<P>>,
        reason: u8,
    ) -> Result<(), Error> {
        let link = self.link(Some(peer), route)?;
        let flushes = heap::share(FlushQueue::new())?;
        let role = Role::Receiver(Incoming::new(flushes, Acceptance::default())?);
        self.install(Connection::refusal(link, role, reason))
    }

    /// A new end of a connection.
    pub(super) fn link(
        &self,
        peer: Option<ConnectionId>,
        route: FallibleArc<Route<P>>,
    ) -> Result<Link<P>, Error> {
        let serial = self.0.service.next_serial.fetch_add(1, Ordering::Relaxed);
        let board = heap::share(Board::new())?;
        Ok(Link::new(
            Seat::take(self.device())?,
            serial,
            peer,
            route,
            board,
        ))
    }

    pub(super) fn install(&self, connection: Connection<P>) -> Result<(), Error> {
        let peers = self.0.service.router.neighbours.count();
        self.command(Command::Install(heap::boxed(connection)?, peers));
        Ok(())
    }
}
