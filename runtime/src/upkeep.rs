//! The thread that drives engines when nobody else does.
//!
//! NCCL stops calling when it has nothing outstanding, though a peer may still wait for a reply.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io, mem, process};

use multirail_core::rdma::Upkeep as Activity;
use multirail_warnings::warn;

use crate::monitor::{self, Monitor, Subject};
use crate::{lock, system};

/// The time between rounds while any engine is in use.
const PERIOD_MIN: Duration = Duration::from_millis(1);

/// The most that it grows to while all are idle, and so the longest that a peer waits for a reply.
/// On a virtual machine, waking up costs more than all that a round does.
const PERIOD_MAX: Duration = Duration::from_millis(50);

/// Held for each round, and set when the process exits: libfabric then unloads its providers.
type Exiting = Arc<RwLock<bool>>;

/// The one that this process's upkeep threads share, if it is `OWNER`.
static EXITING: Mutex<Option<Exiting>> = Mutex::new(None);

/// A forked child may find its parent's `Exiting` held for ever, by a thread that it does not have.
static OWNER: AtomicU32 = AtomicU32::new(0);

fn exiting_of_this_process() -> Exiting {
    let mut exiting = lock(&EXITING);
    match OWNER.swap(process::id(), Ordering::Relaxed) {
        0 => system::at_exit(stop_for_exit),
        owner if owner != process::id() => *exiting = None,
        _ => {}
    }
    Arc::clone(exiting.get_or_insert_default())
}

extern "C" fn stop_for_exit() {
    if OWNER.load(Ordering::Relaxed) == process::id()
        && let Some(exiting) = &*lock(&EXITING)
    {
        *exiting.write().unwrap_or_else(PoisonError::into_inner) = true;
    }
}

/// Called each round, for as long as it returns true.
type Chore = Box<dyn FnMut() -> bool + Send>;

struct Roster {
    chores: Vec<Chore>,
    /// Whether the next round is further off than usual.
    dozing: bool,
    engines: Vec<Entry>,
    monitor: Monitor,
    tickets_given: u64,
    stopping: bool,
}

struct Entry {
    ticket: Ticket,
    subject: Subject,
    /// Whether its last upkeep failed, which has then been logged.
    failing: bool,
    /// Whether one hit a bug, after which it gets no more.
    broken: bool,
}

/// Names an engine on the roster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

struct Shared {
    /// Locked throughout a round, so an engine that has been taken off is not being driven.
    roster: Mutex<Roster>,
    changed: Condvar,
}

pub(crate) struct Upkeep {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Upkeep {
    /// Call this after libfabric has loaded its providers, so that exit stops the thread first.
    pub(crate) fn start(monitor: Monitor) -> io::Result<Self> {
        let exiting = exiting_of_this_process();
        let shared = Arc::new(Shared {
            roster: Mutex::new(Roster {
                chores: Vec::new(),
                dozing: false,
                engines: Vec::new(),
                monitor,
                tickets_given: 0,
                stopping: false,
            }),
            changed: Condvar::new(),
        });
        let theirs = Arc::clone(&shared);
        let thread = thread::Builder::new()
            .name("multirail".into())
            .spawn(move || run(&theirs, &exiting))?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    pub(crate) fn add(&self, subject: Subject) -> Ticket {
        let mut roster = lock(&self.shared.roster);
        roster.tickets_given += 1;
        let ticket = Ticket(roster.tickets_given);
        roster.engines.push(Entry {
            ticket,
            subject,
            failing: false,
            broken: false,
        });
        self.shared.changed.notify_one();
        ticket
    }

    pub(crate) fn repeat(&self, chore: Chore) {
        let mut roster = lock(&self.shared.roster);
        roster.chores.push(chore);
        if mem::take(&mut roster.dozing) {
            self.shared.changed.notify_one();
        }
    }

    /// The engine must have closed, so that its counts are final.
    pub(crate) fn remove(&self, ticket: Ticket) {
        let Roster {
            engines, monitor, ..
        } = &mut *lock(&self.shared.roster);
        for entry in engines.extract_if(.., |entry| entry.ticket == ticket) {
            monitor.inherit_from(&entry.subject);
        }
    }
}

impl Drop for Upkeep {
    fn drop(&mut self) {
        lock(&self.shared.roster).stopping = true;
        self.shared.changed.notify_one();
        // A chore may drop the last of the runtime. The thread catches panics, so it has none to
        // pass on.
        let other = self
            .thread
            .take()
            .filter(|handle| handle.thread().id() != thread::current().id());
        _ = other.map(JoinHandle::join);
        multirail_warnings::flush();
    }
}

impl fmt::Debug for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upkeep").finish_non_exhaustive()
    }
}

fn run(shared: &Shared, exiting: &Exiting) {
    let mut period = PERIOD_MIN;
    loop {
        let busy = {
            let exiting = exiting.read().unwrap_or_else(PoisonError::into_inner);
            !*exiting && {
                guarded(multirail_warnings::tick);
                do_chores(shared) | round(&mut lock(&shared.roster))
            }
        };
        let mut roster = lock(&shared.roster);
        if roster.stopping {
            return;
        }
        period = if busy || !roster.chores.is_empty() {
            PERIOD_MIN
        } else {
            (period * 2).min(PERIOD_MAX)
        };
        roster.dozing = period > PERIOD_MIN;
        let has_only_to_report = roster.dozing && roster.engines.is_empty();
        let pause = if has_only_to_report {
            monitor::PERIOD
        } else {
            period
        };
        drop(shared.changed.wait_timeout(roster, pause));
    }
}

/// Runs them outside the lock, as they wake tasks and drop things. Returns whether there were any.
fn do_chores(shared: &Shared) -> bool {
    let chores = mem::take(&mut lock(&shared.roster).chores);
    let any = !chores.is_empty();
    let repeat = |mut chore: Chore| guarded(move || chore().then_some(chore)).flatten();
    let mut chores: Vec<_> = chores.into_iter().filter_map(repeat).collect();
    lock(&shared.roster).chores.append(&mut chores);
    any
}

/// Returns whether any engine is in use.
fn round(
    Roster {
        engines, monitor, ..
    }: &mut Roster,
) -> bool {
    let mut busy = false;
    for entry in engines.iter_mut().filter(|entry| !entry.broken) {
        busy |= entry.keep_up();
    }
    let subjects = || engines.iter().map(|entry| &entry.subject);
    guarded(|| {
        for subject in subjects() {
            while let Some(event) = subject.engine.next_event() {
                monitor.announce(event, subject, subjects());
            }
        }
        monitor.publish_if_due(subjects());
    });
    busy
}

impl Entry {
    /// Returns whether the engine is in use.
    fn keep_up(&mut self) -> bool {
        let engine = &self.subject.engine;
        let Some(outcome) = guarded(|| engine.upkeep()) else {
            warn!("Upkeep hit a bug in multirail, and is failing that engine's connections");
            guarded(|| engine.close());
            self.broken = true;
            return false;
        };
        if let (Err(error), false) = (outcome, self.failing) {
            warn!("Cannot grow a pool, so requests are held back: {error}");
        }
        self.failing = outcome.is_err();
        outcome == Ok(Activity::Busy)
    }
}

fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}
