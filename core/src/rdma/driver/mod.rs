//! The state behind an engine's lock, and the loop that moves it on.

mod abort;
mod calm;
mod census;
mod closes;
mod dispatch;
mod failover;
mod failure;
mod fence;
mod outbox;
mod repairs;
mod rounds;
mod watch;

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use self::calm::Calm;
use self::census::Census;
pub(super) use self::census::{Bulletin, Vigil};
use self::closes::HeldCloses;
use self::fence::Rerouting;
use self::outbox::Parcel;
use self::repairs::Repairs;
pub(super) use self::watch::TICK;
use self::watch::Watch;
use super::connection::{Connection, Role};
use super::heap::Box;
use super::incoming::Incoming;
use super::io::Io;
use super::link::Link;
use super::outgoing::Outgoing;
use super::packet::{self, Packet};
use super::route::Route;
use super::wire::{ConnectionId, Message, Routing};
use super::{Error, Event, MAX_CONNECTIONS, bits, rarely};
use crate::handoff::{Inbound, Outbound};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::sync::{Arc, AtomicBool, AtomicUsize, FallibleArc, Ordering};
use crate::time::Instant;
use crate::try_lock::TryLock;

/// On the data path, one round in this many also polls a rail on which nothing is expected.
const ROUNDS_PER_QUIET_POLL: usize = 8;

/// While data calls come thick and fast, only one round in this many obeys commands. So a thread
/// that connects without pause gets little of their time.
const ROUNDS_PER_BUSY_OBEYING: usize = 64;

/// The most connections that the data path visits in one round.
const VISITS_PER_ROUND: usize = 4;

/// Any round stops once it has visited this many that must be visited again, as all those to a
/// silent peer must.
const FRUITLESS_VISITS_MAX: usize = 64;

/// The most commands that wait. Whoever has one more drives the engine.
const COMMANDS_MAX: usize = 1024;

/// The most jobs that wait in the mailbox. The rest wait in the driver.
const JOBS_MAX: usize = 256;

/// What other threads ask of the driver.
pub(super) enum Command<P: Platform> {
    /// A new connection, and how many peers the engine has with it.
    Install(Box<Connection<P>>, usize),
    /// A `Routing` message, with its addresses resolved.
    Reroute(Packet<P>, Result<FallibleArc<Route<P>>, Error>),
    /// The owner has taken the connection of a tentative connect.
    Confirm(ConnectionId),
    /// The owner let go of a connection with nothing in flight.
    Close { id: ConnectionId, in_abort: bool },
    /// Time has passed.
    Tick,
}

/// What the driver leaves to other threads, because it may block or allocate.
pub(super) enum Job<P: Platform> {
    /// A message for a listener, or a `Routing`, whose addresses must be resolved.
    Resolve(Packet<P>),
    /// A receiver whose sender is gone, and which must be told so by this route.
    Dismiss(ConnectionId, FallibleArc<Route<P>>),
    Drop(Box<Connection<P>>),
    /// Some rails await [repairs](repairs).
    Repair,
    Report(Event),
}

/// What the driver shares with other threads.
pub(super) struct Mailbox<P: Platform> {
    pub(super) commands: Inbound<Command<P>>,
    pub(super) jobs: Outbound<Job<P>>,
    /// Messages that were malformed, repeated or for nobody. Only counts.
    pub(super) dropped: AtomicUsize,
    /// Whether the rails are closed. Only a hint to open another engine.
    pub(super) closed: AtomicBool,
    /// Whether data calls came thick and fast, when that was last looked at. Only a hint.
    pub(super) is_busy: AtomicBool,
    pub(super) bulletin: TryLock<Bulletin>,
}

impl<P: Platform> Mailbox<P> {
    pub(super) fn new() -> Self {
        Self {
            commands: Inbound::new(COMMANDS_MAX),
            jobs: Outbound::new(JOBS_MAX),
            dropped: AtomicUsize::new(0),
            closed: AtomicBool::new(false),
            is_busy: AtomicBool::new(false),
            bulletin: TryLock::new(Bulletin::new()),
        }
    }
}

/// Aligned, so that neither it nor its lock shares a cache line with what other threads poll.
#[repr(align(64))]
pub(super) struct Driver<P: Platform> {
    io: Io<P>,
    mailbox: Arc<Mailbox<P>>,
    /// By index, with capacity for all from the start.
    connections: Vec<Option<Box<Connection<P>>>>,
    /// Connections with refused posts or a deadline. Each has its own queue of posts, so one peer
    /// that takes nothing holds up no other.
    to_visit: VecDeque<u16>,
    /// Jobs that the mailbox had no room for. No receive is reposted meanwhile, which bounds them.
    overflow: VecDeque<Job<P>>,
    /// It never grows.
    outbox: VecDeque<Parcel<P>>,
    watch: Watch<P>,
    repairs: Repairs,
    census: Census,
    calm: Calm,
    rounds: usize,
    fence_failed: bool,
    rerouting: Rerouting,
    held_closes: HeldCloses,
    /// When transmits were last cancelled, by an abort or by upkeep on its behalf.
    cancelled_at: Option<Instant>,
    /// Why the rails were closed, once they are.
    closed_by: Option<Error>,
}

impl<P: Platform> Driver<P> {
    pub(super) fn new(
        io: Io<P>,
        mailbox: Arc<Mailbox<P>>,
        closes_together: bool,
    ) -> Result<Self, Error> {
        let listening: usize = io.lanes.iter().map(|lane| lane.limits().receives).sum();
        let transmits: usize = io.lanes.iter().map(|lane| lane.limits().transmits).sum();
        let mut driver = Self {
            watch: Watch::new(io.platform.now()),
            repairs: Repairs::default(),
            census: Census::default(),
            calm: Calm::default(),
            outbox: VecDeque::with_capacity(4 * transmits),
            io,
            mailbox,
            connections: Vec::with_capacity(MAX_CONNECTIONS as usize),
            to_visit: VecDeque::with_capacity(MAX_CONNECTIONS as usize),
            overflow: VecDeque::with_capacity(listening + 1),
            rounds: 0,
            fence_failed: false,
            rerouting: Rerouting::new(closes_together),
            held_closes: HeldCloses::default(),
            cancelled_at: None,
            closed_by: None,
        };
        for rail in 0..driver.io.lanes.len() {
            driver.io.replenish(rail)?;
        }
        Ok(driver)
    }

    /// One round for a caller who waits on a connection with this home rail. Its cost does not
    /// grow with the number of connections.
    #[inline(always)]
    pub(super) fn progress(&mut self, home: usize) {
        // First, so that what was held back to be batched does not also wait for a poll.
        if self.mailbox.commands.is_ready() || self.has_visits() {
            self.do_chores();
        }
        self.rounds = self.rounds.wrapping_add(1);
        let mut rails = self.io.transmitting;
        if self.io.slots.has_wide_grants() || self.io.exporters > 0 {
            rails = u8::MAX;
        } else if self.rounds.is_multiple_of(ROUNDS_PER_QUIET_POLL) {
            rails |= 1 << (self.rounds / ROUNDS_PER_QUIET_POLL % MAX_RAILS);
        }
        self.io.observer.begin_polls();
        self.poll(home);
        let others = rails & !(1 << home);
        if others != 0 {
            self.poll_each(others);
        }
    }

    /// As [`progress`](Self::progress), for a call that is about to say "not yet" anyway.
    #[cold]
    #[inline(never)]
    pub(super) fn progress_meanwhile(&mut self, home: usize) {
        self.progress(home);
    }

    #[cold]
    fn do_chores(&mut self) {
        if self.rounds.is_multiple_of(ROUNDS_PER_BUSY_OBEYING)
            || !self.mailbox.is_busy.load(Ordering::Relaxed)
        {
            self.obey();
        }
        if self.has_visits() {
            self.visit(VISITS_PER_ROUND);
        }
    }

    /// Polls those of `rails` that exist.
    #[inline(never)]
    fn poll_each(&mut self, rails: u8) {
        for rail in bits(rails & !(u8::MAX << self.io.lanes.len())) {
            self.poll(rail);
        }
    }

    /// Takes in all commands and completions, and returns whether there were any.
    fn catch_up(&mut self) -> bool {
        let mut active = self.obey();
        for rail in 0..self.io.lanes.len() {
            active |= self.drain(rail) > 0;
            self.io.lanes[rail].release_routes();
        }
        active
    }

    /// One round that leaves nothing out. Returns whether anything happened or is still owed.
    pub(super) fn progress_fully(&mut self) -> bool {
        let active = self.catch_up();
        self.tick_if_due();
        self.visit(usize::MAX);
        // Where the CPU does the NIC's work, a peer's one-sided operations need polls that show nothing.
        active
            || self.io.exporters > 0
            || !self.to_visit.is_empty()
            || !self.outbox.is_empty()
            || self.io.lanes.iter().any(|lane| lane.is_transmitting())
    }

    /// Polls `rail` until it has nothing, or as often as its queue is deep. Returns how many polls
    /// found something.
    fn drain(&mut self, rail: usize) -> usize {
        (0..self.queue_depth(rail))
            .take_while(|_| {
                self.io.observer.begin_polls();
                self.poll(rail)
            })
            .count()
    }

    fn queue_depth(&self, rail: usize) -> usize {
        let limits = self.io.lanes[rail].limits();
        (limits.transmits + limits.receives).saturating_add(limits.immediates)
    }

    /// Carries out the commands that have come, and returns whether there were any.
    fn obey(&mut self) -> bool {
        let any = self.mailbox.commands.is_ready();
        while any && let Some(command) = self.mailbox.commands.pop() {
            self.carry_out(command);
        }
        any
    }

    fn carry_out(&mut self, command: Command<P>) {
        if !matches!(command, Command::Tick) {
            self.calm.disturb();
        }
        match command {
            Command::Install(mut connection, peers) => {
                let rails = self.io.lanes.len();
                (self.io.lanes.iter_mut()).for_each(|lane| lane.expect_peers(peers, rails));
                let index = connection.link.id.index();
                if let Some(error) = self.closed_by {
                    connection.fail(&mut self.io, error);
                }
                if self.connections.len() <= index.into() {
                    self.connections
                        .resize_with(usize::from(index) + 1, || None);
                }
                self.connections[usize::from(index)] = Some(connection);
                self.at(index, |_, _| ());
            }
            Command::Reroute(packet, route) => {
                if let Some((to, Message::Routing(routing))) = packet::decode::<P>(&packet) {
                    self.reroute(ConnectionId(to), routing, route);
                }
                self.io.packets.put(packet);
            }
            Command::Confirm(id) => {
                self.with_sender(id, |outgoing, link, _| {
                    outgoing.confirm(link);
                    Ok(())
                });
            }
            Command::Close { id, in_abort } => self.close(id, in_abort),
            Command::Tick => self.tick(),
        }
    }

    fn reroute(
        &mut self,
        id: ConnectionId,
        routing: &Routing,
        route: Result<FallibleArc<Route<P>>, Error>,
    ) {
        let receiver = ConnectionId(routing.from.get());
        self.with_sender(id, |outgoing, link, io| {
            // Even without a route, the listener's address serves to tell it that we have failed.
            let route = route
                .clone()
                .inspect_err(|_| _ = link.peer.get_or_insert(receiver))?;
            outgoing.reroute(link, io, routing, route)
        });
        self.abandon_fenced_writes(id);
        let acquainted = self.with(id, |connection, _| Ok(connection.link.peer.is_some()));
        if let (Ok(route), None | Some(false)) = (route, acquainted) {
            // Its receiver would wait for ever. With no room to say so, it is left to.
            drop(self.mailbox.jobs.push(Job::Dismiss(receiver, route)));
        }
    }

    #[inline(always)]
    fn has_visits(&self) -> bool {
        self.overflow.len() | self.to_visit.len() | self.outbox.len() != 0
    }

    fn visit(&mut self, count_max: usize) {
        while let Some(job) = self.overflow.pop_front() {
            if let Err(job) = self.mailbox.jobs.push(job) {
                self.overflow.push_front(job);
                break;
            }
        }
        self.post_parcels(count_max);
        let mut fruitless = 0;
        for _ in 0..count_max.min(self.to_visit.len()) {
            let Some(index) = self.to_visit.pop_front() else {
                break;
            };
            let place = &mut self.connections[usize::from(index)];
            let Some(connection) = place else { continue };
            connection.visit(&mut self.io);
            connection.queued = connection.link.needs_visit || connection.is_spent();
            if let Some(spent) = place.take_if(|connection| connection.is_spent())
                && let Err(Job::Drop(spent)) = self.mailbox.jobs.push(Job::Drop(spent))
            {
                *place = Some(spent);
            }
            if place.as_ref().is_some_and(|connection| connection.queued) {
                self.to_visit.push_back(index);
                fruitless += 1;
            }
            if fruitless == FRUITLESS_VISITS_MAX {
                break;
            }
        }
    }

    /// Acts on the connection at `index`, and queues it for a visit if it then needs one.
    #[inline(always)]
    fn at<T>(
        &mut self,
        index: u16,
        action: impl FnOnce(&mut Connection<P>, &mut Io<P>) -> T,
    ) -> Option<T> {
        let Some(Some(connection)) = self.connections.get_mut(usize::from(index)) else {
            return rarely(None);
        };
        let result = action(connection, &mut self.io);
        if connection.link.needs_visit {
            enqueue(&mut self.to_visit, connection);
        }
        Some(result)
    }

    /// Acts on connection `id`, unless it is gone. An error fails the connection.
    #[inline(always)]
    fn with<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut Connection<P>, &mut Io<P>) -> Result<T, Error>,
    ) -> Option<T> {
        let connection = match self.connections.get_mut(usize::from(id.index())) {
            Some(Some(connection)) if connection.link.id == id => connection,
            _ => return rarely(None),
        };
        let result = match action(connection, &mut self.io) {
            Ok(result) => Some(result),
            Err(error) => {
                connection.fail(&mut self.io, error);
                None
            }
        };
        if connection.link.needs_visit {
            enqueue(&mut self.to_visit, connection);
        }
        result
    }

    /// As [`with`](Self::with), for a sender that has not ended.
    #[inline(always)]
    pub(super) fn with_sender<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut Outgoing<P>, &mut Link<P>, &mut Io<P>) -> Result<T, Error>,
    ) -> Option<T> {
        self.with(
            id,
            #[inline(always)]
            |connection, io| match (connection.has_ended(), &mut connection.role) {
                (false, Role::Sender(outgoing)) => {
                    action(outgoing, &mut connection.link, io).map(Some)
                }
                _ => rarely(Ok(None)),
            },
        )?
    }

    /// As [`with`](Self::with), for a receiver that has not ended.
    #[inline(always)]
    pub(super) fn with_receiver<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut Incoming<P>, &mut Link<P>, &mut Io<P>) -> Result<T, Error>,
    ) -> Option<T> {
        self.with(
            id,
            #[inline(always)]
            |connection, io| match (connection.has_ended(), &mut connection.role) {
                (false, Role::Receiver(incoming)) => {
                    action(incoming, &mut connection.link, io).map(Some)
                }
                _ => rarely(Ok(None)),
            },
        )?
    }

    /// Posts what a connection owes, such as the flushes that its owner has queued.
    pub(super) fn visit_now(&mut self, id: ConnectionId) {
        self.with(id, |connection, io| {
            connection.visit(io);
            Ok(())
        });
    }

    #[cold]
    fn hand_over(&mut self, job: Job<P>) {
        if let Err(job) = self.mailbox.jobs.push(job) {
            self.overflow.push_back(job);
        }
    }

    #[cold]
    fn count_dropped(&self) {
        self.mailbox.dropped.fetch_add(1, Ordering::Relaxed);
    }
}

#[cold]
fn enqueue<P: Platform>(to_visit: &mut VecDeque<u16>, connection: &mut Connection<P>) {
    if !core::mem::replace(&mut connection.queued, true) {
        to_visit.push_back(connection.link.id.index());
    }
}
