//! One set of endpoints, and the rules for who drives them.
//!
//! The driver is behind a try-lock. Data calls take it or say "not yet". Other threads leave it to
//! them for as long as they keep coming, and hand over their work instead. Only an abort waits.
//!
//! # Evidence
//!
//! A call that upkeep turns away has done nothing: see the model `a_send_that_upkeep_turns_away_is_taken_later_and_once`.
//! Data calls do not allocate once warm (`runtime/tests/engines/allocation.rs`), and a failed open or handshake
//! leaks nothing (`core/tests/fail_each_step.rs`).

use arrayvec::ArrayVec;
use crossbeam_utils::CachePadded;
use siphasher::sip::SipHasher24;

use super::activity::ActivityMonitor;
use super::backlog::Listeners;
use super::device::Device;
use crate::base::timeouts::{RAIL_CHECK, TICK};
use crate::base::{Error, HostName, Protocol};
use crate::engine::{Command, Driver, Mailbox};
use crate::mr::{EngineId, RingPool};
use crate::path::RouteCache;
use crate::platform::Platform;
use crate::protocol::write;
use crate::rail::{Address, MAX_RAILS};
use crate::stats::Event;
use crate::sync::handoff::Handoff;
use crate::sync::try_lock::{Guard, TryLock};
use crate::sync::{Arc, AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::transport::{EffectiveLimits, OpQueue, PacketPool, Transport};

/// The most events that wait to be asked for. Any more are dropped.
const EVENTS_MAX: usize = 64;

/// What threads that connect, register and do upkeep share. Its atomics order nothing.
pub(super) struct ControlPlane<P: Platform> {
    pub(super) routes: RouteCache<P>,
    pub(super) listeners: Listeners,
    pub(super) secrets: Secrets,
    pub(super) addresses: ArrayVec<Address, MAX_RAILS>,
    pub(super) events: Handoff<Event>,
    pub(super) has_met_unequal_rails: AtomicBool,
    pub(super) next_serial: AtomicU64,
    pub(super) next_home: AtomicU32,
    pub(super) cache_hits: AtomicU64,
    pub(super) cache_misses: AtomicU64,
    /// When a busy driver is next to be told that time has passed.
    pub(super) tick_at: AtomicU64,
    /// When the rails are next to be checked.
    pub(super) check_at: AtomicU64,
    /// When a pool that has failed to grow closes the engine.
    pub(super) starved_at: AtomicU64,
}

/// The padding keeps what data calls write off the cache lines that other threads use.
pub(super) struct Shared<P: Platform> {
    /// Declared first, since it gives its entries back to the pools as it is dropped.
    driver: CachePadded<TryLock<Driver<P>>>,
    pub(super) activity: ActivityMonitor,
    /// How many requests have started, and have not been reported done to their owner. It only
    /// tells an abort from a close, where one thread makes the calls, so threads that race may lose an update.
    untested: AtomicU64,
    pub(super) mailbox: Arc<Mailbox<P>>,
    pub(super) limits: EffectiveLimits,
    pub(super) control: CachePadded<ControlPlane<P>>,
    pub(super) packets: Arc<PacketPool<P>>,
    pub(super) pools: write::Pools<P>,
    pub(super) rings: Option<Arc<RingPool<P>>>,
    pub(super) device: Device<P>,
}

/// Endpoints and a completion queue on each rail of a device, shared by any number of connections.
///
/// This is a handle: clones refer to the same engine, and so does each of its listeners,
/// connections and registrations. It is closed with the last of them, or by [`close`](Self::close).
///
/// It is fastest when one thread makes all its connections' data calls.
#[derive(Clone, derive_more::Debug)]
#[debug("Engine({} rails, closed: {})", self.rails(), self.is_closed())]
pub struct Engine<P: Platform>(pub(super) Arc<Shared<P>>);

impl<P: Platform> Device<P> {
    /// Opens an engine, with endpoints of its own on every rail.
    pub fn open_engine(&self) -> Result<Engine<P>, Error> {
        let (mut transport, routes) =
            Transport::open(&self.platform, &self.domains, &self.options)?;
        let (pools, mailbox) = (write::Pools::new(&self.platform)?, Arc::new(Mailbox::new()));
        let control = ControlPlane {
            routes,
            listeners: Listeners::new(),
            secrets: Secrets::new(&self.platform),
            addresses: transport.queues().iter().map(OpQueue::address).collect(),
            events: Handoff::new(EVENTS_MAX),
            has_met_unequal_rails: AtomicBool::new(false),
            // Another engine may have had our address, and its peers may still be sending.
            next_serial: AtomicU64::new(self.platform.random()),
            next_home: AtomicU32::new(0),
            cache_hits: AtomicU64::new(0),
            cache_misses: AtomicU64::new(0),
            tick_at: AtomicU64::new(self.platform.now().plus(TICK).0),
            check_at: AtomicU64::new(self.platform.now().plus(RAIL_CHECK).0),
            starved_at: AtomicU64::new(u64::MAX),
        };
        let (limits, packets) = (*transport.limits(), transport.packet_pool());
        let rings = transport.rings().map(|it| it.pool());
        let (options, random) = (&self.options, control.secrets.draw() as u32);
        let driver = Driver::new(transport, &pools, Arc::clone(&mailbox), options, random)?;
        Ok(Engine(Arc::new(Shared {
            driver: CachePadded::new(TryLock::new(driver)),
            activity: ActivityMonitor::default(),
            untested: AtomicU64::new(0),
            mailbox,
            limits,
            control: CachePadded::new(control),
            packets,
            pools,
            rings,
            device: self.clone(),
        })))
    }
}

impl<P: Platform> Engine<P> {
    /// How many rails it has.
    pub fn rails(&self) -> usize {
        self.0.control.addresses.len()
    }

    /// What peers call its host.
    pub fn host(&self) -> HostName {
        self.0.device.options.host
    }

    /// What carries its data.
    pub fn protocol(&self) -> Protocol {
        self.0.device.options.protocol
    }

    /// The longest message that it carries, in bytes.
    pub fn message_bytes_max(&self) -> usize {
        self.0.limits.message_bytes_max as usize
    }

    /// How many messages and completions it has dropped as malformed, repeated or for nobody.
    pub fn dropped(&self) -> usize {
        self.0.mailbox.dropped()
    }

    /// Whether its endpoints are closed: by [`close`](Self::close), because a rail broke, or as the
    /// only way to carry out an abort. Every connection on it has then failed, and new ones will.
    pub fn is_closed(&self) -> bool {
        self.0.mailbox.is_closed()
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

    pub(super) fn id(&self) -> EngineId {
        EngineId(Arc::as_ptr(&self.0).addr())
    }

    /// Fails unless the protocol has writes and reads, which `what` needs.
    pub(super) fn need_rma(&self, what: &'static str) -> Result<(), Error> {
        let has_rma = self.0.limits.has_rma;
        has_rma.then_some(()).ok_or(Error::NeedsRdma(what))
    }

    /// The driver, for a data call.
    pub(super) fn enter(&self) -> Option<Guard<'_, Driver<P>>> {
        self.0.activity.note_call();
        self.0.try_lock()
    }

    /// Counts a request in, or with -1 out.
    pub(super) fn count_untested(&self, change: i64) {
        let untested = &self.0.untested;
        let count = untested.load(Ordering::Relaxed).wrapping_add_signed(change);
        untested.store(count, Ordering::Relaxed);
    }

    /// Whether a connection that closes now does so as part of its owner's abort. The driver cannot
    /// tell, as it may have finished the requests that the owner has stopped testing.
    pub(super) fn is_in_abort(&self) -> bool {
        self.0.device.options.closes_together && self.0.untested.load(Ordering::Relaxed) != 0
    }

    /// Hands `command` to whoever drives next, and drives if too many are waiting.
    pub(super) fn command(&self, mut command: Command<P>) {
        while let Err(refused) = self.0.mailbox.commands.push(command) {
            self.0.lock().progress_fully();
            command = refused;
        }
    }
}

impl<P: Platform> Shared<P> {
    pub(super) fn try_lock(&self) -> Option<Guard<'_, Driver<P>>> {
        self.driver.try_lock()
    }

    pub(super) fn lock(&self) -> Guard<'_, Driver<P>> {
        self.wait_for(|| self.try_lock())
    }

    /// Calls `attempt` until it succeeds, and lets other threads run in between.
    pub(super) fn wait_for<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        loop {
            match attempt() {
                Some(result) => return result,
                None => self.device.platform.pause(),
            }
        }
    }
}

/// The numbers that a stranger must not guess: listeners' tokens, and the keys that sign exports.
///
/// Each is the keyed hash of a count, which spares a connection two system calls.
pub(super) struct Secrets {
    hasher: SipHasher24,
    /// It orders nothing.
    drawn: AtomicU64,
}

impl Secrets {
    pub(super) fn new(platform: &impl Platform) -> Self {
        Self {
            hasher: SipHasher24::new_with_keys(platform.random(), platform.random()),
            drawn: AtomicU64::new(0),
        }
    }

    pub(super) fn draw(&self) -> u64 {
        let count = self.drawn.fetch_add(1, Ordering::Relaxed);
        self.hasher.hash(&count.to_le_bytes())
    }
}
