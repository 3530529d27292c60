//! What the driver exchanges with threads that do not have the engine's lock.

use core::sync::atomic::AtomicU32;

use crossbeam_utils::CachePadded;

use super::connection::Connection;
use super::waiter::QueueReads;
use crate::base::{ConnectionId, Result};
use crate::mr::Packet;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::stats::{Event, Snapshot};
use crate::sync::handoff::Handoff;
use crate::sync::try_lock::TryLock;
use crate::sync::{AtomicBool, AtomicUsize, Ordering};

/// The most commands that wait. Whoever has one more drives the engine.
const COMMANDS_MAX: usize = 1024;

/// The most jobs that wait here. As many more wait in the driver, which then drops its reports.
pub(super) const JOBS_MAX: usize = 256;

/// What other threads ask of the driver.
pub(crate) enum Command<P: Platform> {
    /// A new connection, and the engine's count of peers, that one's included.
    Install(Connection<P>, usize),
    /// A `Routing` message, with its addresses resolved.
    Routing(Packet<P>, Result<SharedRoute<P>>),
    /// The owner has taken the connection of a tentative connect.
    Confirm(ConnectionId),
    /// The owner has let go of a connection with nothing in flight.
    Close { id: ConnectionId, in_abort: bool },
    /// Time has passed.
    Tick,
}

/// What the driver leaves to other threads, because it may block or allocate.
pub(crate) enum Job<P: Platform> {
    /// A message for a listener, or a `Routing`, whose addresses must be resolved.
    Resolve(Packet<P>),
    /// A receiver whose sender no longer exists, and which must be told so by this route.
    Refuse(ConnectionId, SharedRoute<P>),
    Drop(Connection<P>),
    Report(Event),
}

/// Its flags and its count of dropped messages are relaxed, and publish nothing.
pub(crate) struct Mailbox<P: Platform> {
    pub(crate) commands: Handoff<Command<P>>,
    pub(crate) jobs: Handoff<Job<P>>,
    pub(crate) snapshot: TryLock<Snapshot>,
    pub(crate) reads: QueueReads,
    /// Whether data calls came at a high rate, when that was last looked at.
    pub(crate) is_busy: AtomicBool,
    /// Whether the rails need work that may block. What that is stands behind the engine's lock.
    needs_repair: AtomicBool,
    is_closed: AtomicBool,
    /// Messages and completions that were malformed, repeated or for nobody.
    dropped: AtomicUsize,
    /// Only the driver writes it, once the results that it stands for can be read. It is only a hint to
    /// test them, so the loom models leave it out.
    activity: CachePadded<AtomicU32>,
}

impl<P: Platform> Mailbox<P> {
    pub(crate) fn new() -> Self {
        Self {
            commands: Handoff::new(COMMANDS_MAX),
            jobs: Handoff::new(JOBS_MAX),
            snapshot: TryLock::new(Snapshot::default()),
            reads: QueueReads::default(),
            is_busy: AtomicBool::new(false),
            needs_repair: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            dropped: AtomicUsize::new(0),
            activity: CachePadded::default(),
        }
    }

    pub(crate) fn activity(&self) -> u32 {
        self.activity.load(Ordering::Acquire)
    }

    pub(super) fn note_activity(&self) {
        let count = self.activity.load(Ordering::Relaxed);
        self.activity
            .store(count.wrapping_add(1), Ordering::Release);
    }

    /// Whether the rails need repair, and this caller is the one to do it.
    pub(crate) fn claim_repair(&self) -> bool {
        self.needs_repair.load(Ordering::Relaxed)
            && self.needs_repair.swap(false, Ordering::Relaxed)
    }

    pub(super) fn set_needs_repair(&self, does: bool) {
        self.needs_repair.store(does, Ordering::Relaxed);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::Relaxed)
    }

    pub(super) fn set_closed(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub(crate) fn dropped(&self) -> usize {
        self.dropped.load(Ordering::Relaxed)
    }

    #[cold]
    pub(crate) fn count_dropped(&self) {
        self.dropped.fetch_add(1, Ordering::Relaxed);
    }
}
