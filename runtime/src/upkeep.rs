//! The thread that drives engines when nobody else does.
//!
//! NCCL stops calling when it has nothing outstanding, though a peer may still wait for a reply.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{fmt, io, mem, process};

use multirail_core::rdma::Upkeep as Activity;
use multirail_telemetry::warn;

use crate::monitor::{self, Monitor, Subject};
use crate::pace::{PERIOD_MIN, Pace, SWEEP_PERIOD};
use crate::{lock, system};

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
    /// When all engines next have their upkeep, idle or not.
    sweep_at: Instant,
    monitor: Monitor,
    tickets_given: u64,
    stopping: bool,
}

struct Entry {
    ticket: Ticket,
    subject: Subject,
    pace: Pace,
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
            roster: Mutex::new(Roster::new(monitor)),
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
        roster.engines.push(Entry::new(ticket, subject));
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
        multirail_telemetry::warnings::flush();
    }
}

impl fmt::Debug for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Upkeep").finish_non_exhaustive()
    }
}

fn run(shared: &Shared, exiting: &Exiting) {
    loop {
        let exiting = exiting.read().unwrap_or_else(PoisonError::into_inner);
        let mut had_chores = false;
        if !*exiting {
            guarded(multirail_telemetry::warnings::tick);
            had_chores = do_chores(shared);
            lock(&shared.roster).round(Instant::now());
        }
        let is_exiting = *exiting;
        drop(exiting);
        let mut roster = lock(&shared.roster);
        if roster.stopping {
            return;
        }
        // A task that a chore has woken is about to add another.
        let pause = if had_chores || !roster.chores.is_empty() {
            PERIOD_MIN
        } else if is_exiting || roster.engines.is_empty() {
            monitor::PERIOD
        } else {
            (roster.due_at().saturating_duration_since(Instant::now())).max(PERIOD_MIN)
        };
        roster.dozing = pause > PERIOD_MIN;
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

impl Roster {
    fn new(monitor: Monitor) -> Self {
        Self {
            chores: Vec::new(),
            dozing: false,
            engines: Vec::new(),
            sweep_at: Instant::now(),
            monitor,
            tickets_given: 0,
            stopping: false,
        }
    }

    /// When the next engine is due.
    fn due_at(&self) -> Instant {
        let times = self.engines.iter().filter_map(|entry| entry.pace.due_at());
        times.fold(self.sweep_at, Instant::min)
    }

    /// Gives their upkeep to the engines that are due or have been used, and returns how many.
    fn round(&mut self, now: Instant) -> usize {
        let is_sweep = now >= self.sweep_at;
        if is_sweep {
            self.sweep_at = now + SWEEP_PERIOD;
        }
        let (engines, monitor, mut count) = (&mut self.engines, &mut self.monitor, 0);
        for index in 0..engines.len() {
            let entry = &mut engines[index];
            let is_due = is_sweep || entry.pace.due_at().is_some_and(|at| at <= now);
            if !is_due && !entry.subject.engine.wants_upkeep() {
                continue;
            }
            let is_busy = !entry.broken && entry.keep_up();
            entry.pace.note_upkeep(now, is_busy);
            count += 1;
            let subject = &engines[index].subject;
            guarded(|| {
                while let Some(event) = subject.engine.next_event() {
                    monitor.announce(event, subject, engines.iter().map(|entry| &entry.subject));
                }
            });
        }
        guarded(|| monitor.publish_if_due(engines.iter().map(|entry| &entry.subject)));
        count
    }
}

impl Entry {
    fn new(ticket: Ticket, subject: Subject) -> Self {
        let mut pace = Pace::default();
        pace.note_upkeep(Instant::now(), true);
        Self {
            ticket,
            subject,
            pace,
            failing: false,
            broken: false,
        }
    }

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

#[cfg(test)]
mod tests {
    use multirail_core::rdma::{Device, Options};
    use multirail_fabric::Domain;

    use super::*;
    use crate::config::Config;
    use crate::discovery::discover;
    use crate::raw::System;

    #[test]
    fn idle_engines_beside_a_busy_one_are_only_swept_until_they_are_used() {
        const IDLE: usize = 3;
        let nic = discover(&Config::loopback(1))
            .unwrap()
            .remove(0)
            .rails
            .remove(0);
        let domain = Domain::open(&nic, Domain::DEFAULT_QUEUE_DEPTH).unwrap();
        let device = Device::new(System, vec![domain], Options::default()).unwrap();
        let engines = [(); 1 + IDLE].map(|()| device.open_engine().unwrap());
        let mut roster = Roster::new(Monitor::new(None));
        for engine in engines.iter().cloned() {
            let subject = Subject {
                engine,
                device: 0,
                nics: Vec::new(),
            };
            roster.engines.push(Entry::new(Ticket(0), subject));
        }
        let mut now = Instant::now();
        let mut upkeeps_in = |rounds, busy: &[usize]| -> usize {
            let round = |_| {
                busy.iter().for_each(|&index| engines[index].progress());
                now += PERIOD_MIN;
                roster.round(now)
            };
            (0..rounds).map(round).sum()
        };
        upkeeps_in(110, &[0]);
        assert_eq!(upkeeps_in(100, &[0]), 100 + 2 * IDLE);
        assert_eq!(upkeeps_in(1, &[0, 2]), 2);
    }
}
