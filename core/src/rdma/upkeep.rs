//! An engine's slow work, done outside its lock by upkeep and by threads that connect.

use super::backlog::Waiting;
use super::engine::Engine;
use crate::base::timeouts::{POOL_GROWTH, RAIL_CHECK, TICK};
use crate::base::{ConnectionId, Error, VERSION};
use crate::conn::{Conn, ConnectionIndex};
use crate::engine::{Command, Connection, Job};
use crate::mr::{Packet, decode};
use crate::path::{RouteKey, SharedRoute};
use crate::platform::Platform;
use crate::stats::Event;
use crate::sync::Ordering;
use crate::wire::{Close, Connect, EngineInfo, Message};

/// What [`Engine::upkeep`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Upkeep {
    /// The engine is in use: come back in about a millisecond.
    Busy,
    /// Nothing has happened since the last call. The next may wait longer, at the price of that
    /// much delay for a peer.
    Idle,
    /// As `Idle`, but it has links from peers or exported buffers. Their signals wait for the next call,
    /// and so do their writes and reads unless the NICs [are offloaded](crate::rail::Capabilities::is_offloaded).
    /// While those go on, its [activity](Engine::activity) changes about every 50 ms.
    Target,
}

impl<P: Platform> Engine<P> {
    /// Does what data calls must not, and what nobody does when they stop: grows the pools, resolves
    /// addresses, fences, keeps time, frees closed connections, and drives the engine if it is idle.
    ///
    /// Call it from any thread, about once a millisecond. Without it a peer can wait for ever.
    ///
    /// # Errors
    ///
    /// A pool could not grow. Requests that need it are held back until a later call succeeds. If
    /// none has for 30 seconds, the engine is closed with that error.
    pub fn upkeep(&self) -> Result<Upkeep, Error> {
        let has_grown = self.grow_pools();
        let found = self.run_jobs();
        self.check_rails();
        self.0.control.routes.sweep(found != Upkeep::Idle);
        Ok(if has_grown? { Upkeep::Busy } else { found })
    }

    /// A count, which wraps, of the times that something has happened on it. While that stays the same,
    /// and some thread drives the engine, testing a request again would find nothing new.
    pub fn activity(&self) -> u32 {
        self.0.mailbox.activity()
    }

    /// Runs `calls`, which the thread that does upkeep makes on the owner's behalf. Upkeep does not take
    /// them for a sign that the owner is driving the engine.
    pub fn during_upkeep(&self, calls: impl FnOnce()) {
        self.0.activity.ignore(calls);
    }

    /// Whether its owner has used it since its last [`upkeep`](Self::upkeep), or handed it work. This
    /// polls no rail, so it is cheap to ask of many idle engines.
    pub fn wants_upkeep(&self) -> bool {
        self.0.activity.has_new_calls() || self.0.mailbox.commands.is_ready()
    }

    /// The oldest event that has not been asked for.
    pub fn next_event(&self) -> Option<Event> {
        self.0.control.events.pop()
    }

    fn grow_pools(&self) -> Result<bool, Error> {
        self.0.rings.iter().for_each(|it| it.grow_if_empty());
        let (packets, requests) = (self.0.packets.grow_if_empty(), self.0.pools.grow_if_empty());
        let has_grown = packets.and_then(|it| Ok(it | requests?));
        let starved_at = &self.0.control.starved_at;
        let Err(error) = has_grown else {
            starved_at.store(u64::MAX, Ordering::Relaxed);
            return has_grown;
        };
        let now = self.0.device.platform.now();
        if starved_at.fetch_min(now.plus(POOL_GROWTH).0, Ordering::Relaxed) < now.0 {
            self.0.close(error);
        }
        has_grown
    }

    /// Has the rails check themselves, if that is due and the engine's lock is free.
    fn check_rails(&self) {
        let (now, check_at) = (self.0.device.platform.now(), &self.0.control.check_at);
        if now.0 >= check_at.load(Ordering::Relaxed) {
            match self.0.try_lock().map(|mut driver| driver.check_rails()) {
                Some(Ok(())) => check_at.store(now.plus(RAIL_CHECK).0, Ordering::Relaxed),
                Some(Err(error)) => self.0.close(error),
                None => {}
            }
        }
    }

    /// Drives the engine, unless data calls are being made. If they are, it is busy.
    fn drive_if_idle(&self) -> Upkeep {
        let (now, tick_at) = (self.0.device.platform.now(), &self.0.control.tick_at);
        if self.0.activity.is_idle(now, &self.0.mailbox.is_busy)
            && let Some(mut driver) = self.0.try_lock()
        {
            return match driver.progress_fully() {
                true => Upkeep::Busy,
                false if driver.is_target() => Upkeep::Target,
                false => Upkeep::Idle,
            };
        }
        // Data calls do not read the clock. If the queue is full, another tick will come.
        if now.0 >= tick_at.load(Ordering::Relaxed) {
            tick_at.store(now.plus(TICK).0, Ordering::Relaxed);
            drop(self.0.mailbox.commands.push(Command::Tick));
        }
        Upkeep::Busy
    }

    /// Moves handshakes, closes and repairs on, without getting in the way of data calls.
    pub(super) fn run_jobs(&self) -> Upkeep {
        let mut found = self.drive_if_idle();
        if self.0.mailbox.claim_repair() {
            let outcome = self.0.lock().repair_rails();
            outcome.unwrap_or_else(|error| self.0.close(error));
            found = Upkeep::Busy;
        }
        while let Some(job) = self.0.mailbox.jobs.pop() {
            match job {
                Job::Resolve(packet) => self.resolve(packet),
                Job::Refuse(receiver, route) => {
                    _ = self.send_close(receiver, Ok(route), Close::UNKNOWN)
                }
                Job::Drop(connection) => {
                    drop(connection);
                    self.0.control.routes.note_dropped_connection();
                }
                Job::Report(event) => _ = self.0.control.events.push(event),
            }
            found = Upkeep::Busy;
        }
        found
    }

    fn resolve(&self, packet: Packet<P>) {
        let (listeners, mailbox) = (&self.0.control.listeners, &self.0.mailbox);
        match decode::<P>(&packet) {
            Some((_, Message::Routing(routing, regions))) => {
                let route = RouteKey::to_receiver(routing, regions, self.rails())
                    .and_then(|key| self.route(&key));
                if route.is_ok() {
                    self.compare_rails(&routing.engine);
                }
                return self.command(Command::Routing(packet, route));
            }
            Some((token, Message::Connect(connect))) if connect.version == VERSION => {
                self.queue_connect(token, connect)
            }
            Some((token, Message::Reject(reject))) => match listeners.find(token) {
                Some(backlog) => backlog.note_reject(reject.protocol),
                None => mailbox.count_dropped(),
            },
            _ => mailbox.count_dropped(),
        }
        self.0.packets.put(packet);
    }

    /// Puts `connect` in its listener's backlog, or refuses it.
    fn queue_connect(&self, token: u64, &connect: &Connect) {
        let listeners = &self.0.control.listeners;
        let backlog = listeners.find(token);
        if listeners.is_repeat(token, &connect, backlog.is_some()) {
            return self.0.mailbox.count_dropped();
        }
        let waiting = Waiting {
            connect,
            failures: 0,
        };
        let is_taken = match &backlog {
            Some(it) if it.is_agent != (connect.is_link != 0) => false,
            Some(it) if it.is_agent => self.accept_link(token, &connect).is_ok(),
            Some(it) => it.push(waiting),
            None => false,
        };
        if !is_taken
            && self.refuse(&connect) == Err(Error::OutOfMemory)
            && let Some(backlog) = backlog
        {
            backlog.note_lost_connect();
        }
    }

    fn accept_link(&self, agent: u64, connect: &Connect) -> Result<(), Error> {
        let mut conn = self.new_conn(self.route_to_sender(connect)?, 0)?;
        self.compare_rails(&connect.engine);
        conn.accept(connect);
        self.install(Connection::target(conn, agent, connect.needs_fence != 0)?);
        Ok(())
    }

    pub(super) fn refuse(&self, connect: &Connect) -> Result<(), Error> {
        let sender = ConnectionId(connect.from.get());
        self.send_close(sender, self.route_to_sender(connect), Close::REFUSED)
    }

    /// Drops a message from a peer that we have no connection with, and answers it with a `Close`.
    fn send_close(
        &self,
        to: ConnectionId,
        route: Result<SharedRoute<P>, Error>,
        reason: u8,
    ) -> Result<(), Error> {
        self.0.mailbox.count_dropped();
        let mut conn = self.new_conn(route?, 0)?;
        conn.refuse(to, reason);
        self.install(self.new_receiver(conn)?);
        Ok(())
    }

    // What both ends of a handshake need

    pub(super) fn route(&self, key: &RouteKey) -> Result<SharedRoute<P>, Error> {
        let lock = || (!self.0.limits.resolves_concurrently).then(|| self.0.lock());
        self.0.control.routes.route(key, lock)
    }

    pub(super) fn route_to_sender(&self, connect: &Connect) -> Result<SharedRoute<P>, Error> {
        self.route(&RouteKey::to_sender(connect, self.rails())?)
    }

    /// Reports the first peer that has another number of rails.
    pub(super) fn compare_rails(&self, peer: &EngineInfo) {
        let (ours, theirs, host) = (self.rails(), peer.rails.into(), peer.host);
        let control = &self.0.control;
        if ours != theirs && !control.has_met_unequal_rails.swap(true, Ordering::Relaxed) {
            _ = control
                .events
                .push(Event::UnequalRails { ours, theirs, host });
        }
    }

    pub(super) fn new_receiver(&self, conn: Conn<P>) -> Result<Connection<P>, Error> {
        let secret = self.0.control.secrets.draw();
        Connection::receiver(conn, self.protocol(), self.0.limits.unexpected, secret)
    }

    /// A connection by `route`, which will give its peer this private `data`.
    pub(super) fn new_conn(&self, route: SharedRoute<P>, data: u64) -> Result<Conn<P>, Error> {
        let serial = self.0.control.next_serial.fetch_add(1, Ordering::Relaxed);
        let index = ConnectionIndex::take(&self.0.device.connection_indices, serial)?;
        Conn::new(index, route, data)
    }

    /// Hands a new connection to the driver.
    pub(super) fn install(&self, connection: Connection<P>) {
        let peers = self.0.control.routes.peer_count();
        self.command(Command::Install(connection, peers));
    }
}
