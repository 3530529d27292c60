//! One set of endpoints, and the rules for who drives them.
//!
//! The driver is behind a try-lock. Data calls take it or say "not yet". Other threads leave it to
//! them for as long as they keep coming, and hand over their work instead. Only an abort waits.

use core::fmt;
use core::time::Duration;

use arrayvec::ArrayVec;

use super::Error;
use super::device::Common;
use super::driver::{Command, Driver, Mailbox};
use super::io::{Bounds, Io, Lanes, Stocks};
use super::lane::Lane;
use super::memory::Pinned;
use super::route::Route;
use super::service::Service;
use super::wire::ConnectionId;
use crate::platform::Platform;
use crate::rail::{Domain, Rail};
use crate::sync::{Arc, AtomicU32, Ordering};
use crate::try_lock::{Guard, TryLock};

/// How long an abort gives posted transmits to end, before it closes the rails to stop them.
const ABORT_GRACE: Duration = Duration::from_millis(250);

/// How long a closing engine gives its last messages to leave.
const LINGER: Duration = Duration::from_millis(100);

pub(super) struct Shared<P: Platform> {
    /// Declared first: it gives its entries back to the stocks as it is dropped.
    driver: TryLock<Driver<P>>,
    /// Counts data calls. Written under the lock, and read only as a sign of life.
    calls: AtomicU32,
    pub(super) mailbox: Arc<Mailbox<P>>,
    pub(super) bounds: Bounds,
    pub(super) service: Service<P>,
    pub(super) stocks: Stocks<P>,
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
            lanes.push(Lane::new(rail, index));
        }
        let bounds = Bounds::new(&lanes, &device.options)?;
        let stocks = Stocks::new(&device, &lanes)?;
        let loopback = Route::to_endpoints(&directories, &addresses, 0)?;
        let mailbox = Arc::new(Mailbox::new());
        let io = Io::new(device.platform.clone(), bounds, lanes, loopback, &stocks);
        Ok(Self(Arc::new(Shared {
            driver: TryLock::new(Driver::new(io, Arc::clone(&mailbox))?),
            calls: AtomicU32::new(0),
            mailbox,
            bounds,
            service: Service::new(directories, addresses, device.platform.random()),
            stocks,
            device,
        })))
    }

    /// How many rails it has.
    pub fn rails(&self) -> usize {
        self.0.device.domains.len()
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
    pub fn is_closed(&self) -> bool {
        self.0.mailbox.closed.load(Ordering::Relaxed)
    }

    /// Fails every connection, gives the peers a moment to hear of it, and closes the endpoints.
    pub fn close(&self) {
        self.0.close();
    }

    #[inline]
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn device(&self) -> &Arc<Common<P>> {
        &self.0.device
    }

    /// The driver, for a data call.
    #[inline(always)]
    pub(super) fn enter(&self) -> Option<Guard<'_, Driver<P>>> {
        let driver = self.0.driver.try_lock()?;
        self.0.calls.store(
            self.0.calls.load(Ordering::Relaxed).wrapping_add(1),
            Ordering::Relaxed,
        );
        Some(driver)
    }

    /// Drives the engine, unless a data call has been made since `calls_seen` was last passed
    /// here. Returns whether it is, or may be, in use.
    pub(super) fn drive_if_idle(&self, calls_seen: &AtomicU32) -> bool {
        let calls = self.0.calls.load(Ordering::Relaxed);
        calls_seen.swap(calls, Ordering::Relaxed) != calls
            || self
                .0
                .driver
                .try_lock()
                .is_none_or(|mut driver| driver.progress_fully())
    }

    /// Closes a connection. If requests are `outstanding`, any still in flight are aborted.
    pub(super) fn close_connection(&self, id: ConnectionId, outstanding: bool) {
        if outstanding {
            self.0.lock().abort_and_close(id);
        } else {
            self.0.mailbox.commands.push(Command::Close(id));
        }
        self.attend();
    }

    /// Returns once nothing but the caller holds `pinned`, having aborted whatever did.
    #[cold]
    pub(super) fn abort_work_on(&self, pinned: &mut Arc<Pinned<P>>) {
        self.0.lock().abort_users_of(pinned);
        if !self
            .0
            .drive_until(ABORT_GRACE, |_| Arc::get_mut(pinned).is_some())
        {
            // Posted transmits cannot be cancelled.
            self.close();
        }
        assert!(
            Arc::get_mut(pinned).is_some(),
            "closing the rails ends all work"
        );
    }
}

impl<P: Platform> Shared<P> {
    fn lock(&self) -> Guard<'_, Driver<P>> {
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
            let done = done(&driver);
            drop(driver);
            if done || overdue {
                return done;
            }
            platform.pause();
        }
    }

    fn close(&self) {
        self.lock().fail_all(Error::EngineClosed);
        self.drive_until(LINGER, |driver| !driver.is_transmitting());
        self.lock().close_rails(Error::EngineClosed);
    }
}

impl<P: Platform> Drop for Shared<P> {
    fn drop(&mut self) {
        self.close();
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
