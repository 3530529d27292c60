//! One set of endpoints, and the rules for who drives them.
//!
//! The driver is behind a try-lock. Data calls take it or say "not yet". Other threads leave it to
//! them for as long as they keep coming, and hand over their work instead. Only an abort waits.

use core::fmt;
use core::time::Duration;

use arrayvec::ArrayVec;

use super::courtesy::Courtesy;
use super::device::Common;
use super::driver::{Command, Driver, Mailbox, TICK};
use super::io::{Bounds, Io, Lanes, Stocks};
use super::lane::{Lane, Target};
use super::neighbour::Neighbour;
use super::packet::Beacon;
use super::pinned::{Owner, Pinned};
use super::route::{Itinerary, Route};
use super::router::Router;
use super::service::Service;
use super::wire::{ConnectionId, Introduction};
use super::{Error, HostName, Options, Protocol, heap};
use crate::platform::Platform;
use crate::rail::{Domain, MAX_RAILS, Rail};
use crate::sync::{Arc, AtomicU64, FallibleArc, Ordering};
use crate::try_lock::{Guard, TryLock};

/// How long a closing engine gives its last messages to leave by each rail in turn.
const LINGER_PER_RAIL: Duration = Duration::from_millis(25);

/// How long it gives advertisements, without which a peer's eager sends would never finish. They
/// take that long only if the peer has stopped, and has a full queue.
const LINGER_FOR_ADVERTS: Duration = Duration::from_secs(10);

const CHECK_EVERY: Duration = Duration::from_millis(500);

pub(super) struct Shared<P: Platform> {
    /// Declared first: it gives its entries back to the stocks as it is dropped.
    driver: TryLock<Driver<P>>,
    courtesy: Courtesy,
    /// How many requests have started, and have not been reported done to their owner. It orders
    /// nothing, and only chooses an error's words, so threads that race may lose an update.
    untested: AtomicU64,
    /// When a busy driver is next to be told that time has passed. It orders nothing.
    tick_at: AtomicU64,
    /// When the rails are next to be checked. It orders nothing.
    check_at: AtomicU64,
    pub(super) mailbox: Arc<Mailbox<P>>,
    pub(super) bounds: Bounds,
    pub(super) service: Service<P>,
    pub(super) stocks: Stocks<P>,
    _beacon: Option<Beacon<P>>,
    pub(super) device: Arc<Common<P>>,
}

/// Endpoints and a completion queue on each rail of a device, shared by any number of connections.
///
/// This is a handle: clones refer to the same engine, and so does each of its listeners,
/// connections and registrations. It is closed with the last of them, or by [`close`](Self::close).
///
/// It is fastest when one thread makes all its connections' data calls.
pub struct Engine<P: Platform>(pub(super) Arc<Shared<P>>);

impl<P: Platform> Engine<P> {
    pub(super) fn open(device: Arc<Common<P>>) -> Result<Self, Error> {
        let (mut lanes, mut directories, mut addresses) =
            (Lanes::new(), ArrayVec::new(), ArrayVec::new());
        for (index, domain) in device.domains.iter().enumerate() {
            let rail = domain.open_rail().map_err(Error::on_rail(index))?;
            directories.push(rail.directory());
            addresses.push(rail.address());
            lanes.push(Lane::new(rail, index, device.options.protocol));
        }
        let bounds = Bounds::new(&lanes, &device.options)?;
        let stocks = Stocks::new(&device, &lanes)?;
        let Options {
            host,
            failover,
            closes_together,
            ..
        } = device.options;
        let beacon = (lanes[0].is_offloaded())
            .then(|| Beacon::new(&device))
            .transpose()?;
        let introduction = Introduction {
            rails: lanes.len() as u8,
            host,
            beacon: beacon
                .as_ref()
                .map(|beacon| beacon.location)
                .unwrap_or_default(),
        };
        let may_fail_over = failover && bounds.can_fence;
        let router = Router::new(directories, device.platform.random(), may_fail_over);
        let mut loopback =
            router.resolve(&Itinerary::to_endpoints(&addresses, host, 0, lanes.len())?)?;
        // Not shared with connections to ourselves, as nobody is told of this one's health.
        loopback.neighbour = Neighbour::new(host, lanes.len(), may_fail_over)?;
        let mailbox = Arc::new(Mailbox::new());
        let io = Io::new(
            device.platform.clone(),
            bounds,
            lanes,
            heap::share(loopback)?,
            introduction,
            &stocks,
        );
        Ok(Self(Arc::new(Shared {
            driver: TryLock::new(Driver::new(io, Arc::clone(&mailbox), closes_together)?),
            courtesy: Courtesy::new(),
            untested: AtomicU64::new(0),
            tick_at: AtomicU64::new(device.platform.now().plus(TICK).0),
            check_at: AtomicU64::new(device.platform.now().plus(CHECK_EVERY).0),
            mailbox,
            bounds,
            service: Service::new(router, introduction, addresses, &device.platform),
            stocks,
            _beacon: beacon,
            device,
        })))
    }

    /// How many rails it has.
    pub fn rails(&self) -> usize {
        self.0.device.domains.len()
    }

    /// What peers call its host.
    pub fn host(&self) -> HostName {
        self.0.device.options.host
    }

    /// What carries its data.
    #[inline]
    pub fn protocol(&self) -> Protocol {
        self.0.bounds.protocol
    }

    /// The longest message that it carries, in bytes.
    pub fn message_bytes_max(&self) -> usize {
        self.0.bounds.message_bytes_max as usize
    }

    /// How many messages and completions it has dropped as malformed, repeated or for nobody.
    pub fn dropped(&self) -> usize {
        self.0.mailbox.dropped.load(Ordering::Relaxed)
    }

    /// Whether its endpoints are closed: by [`close`](Self::close), because a rail broke, or as the
    /// only way to carry out an abort. Every connection on it has then failed, and new ones will.
    #[inline]
    pub fn is_closed(&self) -> bool {
        self.0.mailbox.closed.load(Ordering::Relaxed)
    }

    /// Drives every rail once, unless another thread is doing so.
    ///
    /// Requests drive the engine as they are tested. This is for the target of one-sided operations
    /// on a provider such as `tcp`, which otherwise moves their bytes only at each upkeep.
    pub fn progress(&self) {
        if let Some(mut driver) = self.enter() {
            driver.progress_fully();
        }
    }

    /// Fails every connection, gives the peers a moment to hear of it, and closes the endpoints.
    pub fn close(&self) {
        self.0.close(Error::EngineClosed);
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Fails under SENDRECV, which does not have `what`.
    pub(super) fn need_rdma(&self, what: &'static str) -> Result<(), Error> {
        match self.protocol() {
            Protocol::Rdma => Ok(()),
            Protocol::SendRecv => Err(Error::NeedsRdma(what)),
        }
    }

    pub(super) fn device(&self) -> &Arc<Common<P>> {
        &self.0.device
    }

    /// The driver, for a data call.
    #[inline(always)]
    pub(super) fn enter(&self) -> Option<Guard<'_, Driver<P>>> {
        self.0.courtesy.note_call();
        self.0.driver.try_lock()
    }

    /// Counts a request in, or with -1 out.
    #[inline(always)]
    pub(super) fn count_untested(&self, change: i64) {
        let count = self.0.untested.load(Ordering::Relaxed);
        (self.0.untested).store(count.wrapping_add_signed(change), Ordering::Relaxed);
    }

    /// Whether its owner has used it since its last [`upkeep`](Self::upkeep), or handed it work. This
    /// polls no rail, so it is cheap to ask of many idle engines.
    pub fn wants_upkeep(&self) -> bool {
        self.0.courtesy.has_new_calls() || self.0.mailbox.commands.is_ready()
    }

    /// Drives the engine, unless data calls are being made. Returns whether it is, or may be, in use.
    pub(super) fn drive_if_idle(&self) -> bool {
        let now = self.0.device.platform.now();
        if self.0.courtesy.is_left_alone(now, &self.0.mailbox.is_busy)
            && let Some(mut driver) = self.0.driver.try_lock()
        {
            return driver.progress_fully();
        }
        // Data calls do not read the clock. If the queue is full, another tick will come.
        if now.0 >= self.0.tick_at.load(Ordering::Relaxed) {
            self.0.tick_at.store(now.plus(TICK).0, Ordering::Relaxed);
            drop(self.0.mailbox.commands.push(Command::Tick));
        }
        true
    }

    /// Has the rails [check](Rail::check) themselves, if that is due and the engine is free.
    pub(super) fn check_rails(&self) {
        let now = self.0.device.platform.now();
        if now.0 < self.0.check_at.load(Ordering::Relaxed) {
            return;
        }
        match self.0.driver.try_lock().map(|mut it| it.check_rails()) {
            Some(Ok(())) => (self.0.check_at).store(now.plus(CHECK_EVERY).0, Ordering::Relaxed),
            Some(Err(error)) => self.0.close(error),
            None => {}
        }
    }

    /// Makes the repairs that the driver wants, which may block.
    pub(super) fn repair_rails(&self) {
        let outcome = self.0.lock().repair_rails();
        if let Err(error) = outcome {
            self.0.close(error);
        }
    }

    /// Hands `command` to whoever drives next, and drives if too many are waiting.
    pub(super) fn command(&self, mut command: Command<P>) {
        while let Err(refused) = self.0.mailbox.commands.push(command) {
            self.0.lock().progress_fully();
            command = refused;
        }
    }

    /// Closes a connection that has nothing in flight.
    pub(super) fn close_connection(&self, id: ConnectionId) {
        let in_abort = self.is_in_abort();
        self.command(Command::Close { id, in_abort });
        self.attend();
    }

    /// Closes a connection and aborts its work. Unless it `is_detached`, its transmits have ended on return.
    pub(super) fn abort_connection(&self, id: ConnectionId, is_detached: bool) {
        let outcome = self.0.lock().abort_and_close(id, self.is_in_abort());
        let Ok(is_held) = outcome else {
            self.close();
            return self.close_connection(id);
        };
        if !is_detached {
            self.end_transmits_of(Target::Connection(id));
        }
        if !is_held {
            self.attend();
        }
    }

    /// The driver may well have finished the requests of an owner that has stopped testing them.
    fn is_in_abort(&self) -> bool {
        self.device().options.closes_together && self.0.untested.load(Ordering::Relaxed) != 0
    }

    /// Returns once nothing but the caller holds `pinned`, having aborted whatever did. That is most
    /// likely the connection with the index `last_user`.
    #[cold]
    pub(super) fn abort_work_on<'a>(
        &self,
        pinned: &'a mut Owner<P>,
        last_user: u16,
    ) -> &'a mut Pinned<P> {
        let outcome = self.0.lock().abort_users_of(pinned.as_hold(), last_user);
        if let Ok(aborted) = &outcome {
            self.end_transmits_of(Target::Registration(pinned.as_hold()));
            self.0.lock().report_aborts(aborted);
        }
        if outcome.is_err() || !pinned.is_idle() {
            self.close();
        }
        pinned.get_mut().expect("closing the rails ends all work")
    }

    /// Gives the transmits that hold memory of `target` a moment to end, and stops those that do not.
    fn end_transmits_of(&self, target: Target<'_, P>) {
        let mut driver = self.0.lock();
        if driver.awaits_transmits_of(target) {
            let grace = driver.grace();
            drop(driver);
            (self.0).drive_until(grace, |driver| !driver.awaits_transmits_of(target));
            driver = self.0.lock();
        }
        let outcome = driver.stop_transmits_of(target);
        drop(driver);
        if outcome.is_err() {
            self.close();
        }
    }

    /// The route that `itinerary` describes.
    pub(super) fn route(&self, itinerary: &Itinerary) -> Result<FallibleArc<Route<P>>, Error> {
        let lock = || (!self.0.bounds.resolves_concurrently).then(|| self.0.lock());
        self.0.service.router.route(itinerary, lock)
    }
}

impl<P: Platform> Shared<P> {
    pub(super) fn lock(&self) -> Guard<'_, Driver<P>> {
        loop {
            match self.driver.try_lock() {
                Some(driver) => return driver,
                None => self.device.platform.pause(),
            }
        }
    }

    /// Drives the engine, letting others in between rounds, and returns whether `done` came true.
    fn drive_until(&self, limit: Duration, mut done: impl FnMut(&Driver<P>) -> bool) -> bool {
        let platform = &self.device.platform;
        let start = platform.now();
        loop {
            // Read first, so that a thread that was descheduled still gets one more round.
            let overdue = platform.now().since(start) > limit;
            let mut driver = self.lock();
            driver.progress_fully();
            driver.review_rounds_if_due();
            let done = done(&driver);
            drop(driver);
            if done || overdue {
                return done;
            }
            platform.pause();
        }
    }

    pub(super) fn close(&self, error: Error) {
        self.lock().fail_all(error);
        self.drive_until(LINGER_FOR_ADVERTS, |driver| !driver.is_advertising());
        // A sender whose acknowledgements are lost learns only from our `Close` that its data arrived.
        for _ in 0..MAX_RAILS {
            if self.drive_until(LINGER_PER_RAIL, |driver| !driver.is_transmitting()) {
                break;
            }
            self.lock().hurry_messages();
        }
        self.lock().close_rails(error);
        // The last figures may be read before any tick could make up for a skipped posting.
        while !self.lock().post_bulletin() {
            self.device.platform.pause();
        }
    }
}

impl<P: Platform> Drop for Shared<P> {
    fn drop(&mut self) {
        self.close(Error::EngineClosed);
    }
}

impl<P: Platform> Clone for Engine<P> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<P: Platform> fmt::Debug for Engine<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine")
            .field("rails", &self.rails())
            .field("closed", &self.is_closed())
            .finish_non_exhaustive()
    }
}
