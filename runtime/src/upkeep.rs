//! The thread that drives engines when nobody else does.
//!
//! NCCL stops calling when it has nothing outstanding, though a peer may still wait for a reply.
//!
//! Adding or removing an engine is blocking: it waits for the pass that is under way.
//!
//! # Evidence
//!
//! | Invariant | Test in `ffi/tests/plugin/` |
//! | --- | --- |
//! | An engine that nobody calls is still driven. | `a_side_that_has_stopped_calling_still_serves_its_peer` |
//! | No pass runs once the process is exiting. | `a_process_exits_cleanly_with_transfers_under_way` |
//! | The last `finalize` joins the thread. | `init_and_finalize_cycles_leave_nothing_behind` |
//! | The library is never unmapped under this thread, or one that writes a dump. | `the_plugin_survives_an_early_dlclose` |

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, RwLock};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Instant;
use std::{fmt, io, mem, process};

use multirail_core::rdma::Upkeep;
use multirail_telemetry::warn;

use crate::lock::lock;
use crate::monitor::{self, Monitor, MonitoredEngine};
use crate::schedule::{AWAITED_PERIOD, PERIOD_MIN, SWEEP_PERIOD, Schedule};
use crate::system;
use crate::waiters::{Callback, Waiters};

/// The upkeep thread holds a read lock during each pass. The exit handler sets the flag, because
/// libfabric then unloads its providers.
type Exiting = Arc<RwLock<bool>>;

/// The flag that all upkeep threads of process `OWNER` share.
static EXITING: Mutex<Option<Exiting>> = Mutex::new(None);

/// The process that made `EXITING`. A forked child makes its own, because the parent's may stay
/// locked by a thread that the child does not have.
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

/// The engines that the upkeep thread serves.
struct Registry {
    engines: Vec<Entry>,
    /// When all engines next have their upkeep, idle or not.
    sweep_at: Instant,
    /// When the [awaited](AWAITED_PERIOD) ones do.
    awaited_at: Instant,
    monitor: Monitor,
    last_id: u64,
    is_stopping: bool,
}

struct Entry {
    id: EngineId,
    monitored: MonitoredEngine,
    waiters: Arc<Waiters>,
    schedule: Schedule,
    /// Whether the pass that is under way serves it.
    is_due: bool,
    /// Whether its last upkeep found it to be a [target](Upkeep::Target).
    is_target: bool,
    /// Whether it had waiters at its last upkeep. Those that were woken then may be about to sleep again.
    had_waiters: bool,
    /// Whether the engine's last upkeep failed. Only the first failure in a row is logged.
    is_failing: bool,
    /// Whether an upkeep panicked. The engine is then closed, and gets no more.
    has_panicked: bool,
}

/// Names an engine in the registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EngineId(u64);

struct Shared {
    /// Locked throughout a pass, so an engine is never being driven once its removal has returned.
    registry: Mutex<Registry>,
    sleep: Mutex<Sleep>,
    changed: Condvar,
}

#[derive(Default)]
struct Sleep {
    /// Whether the thread is sleeping for longer than [`PERIOD_MIN`].
    is_long: bool,
    /// Whether its next sleep must not be.
    is_hurried: bool,
}

pub(crate) struct UpkeepThread {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl UpkeepThread {
    /// Call this after libfabric has loaded its providers, so that exit stops the thread first.
    pub(crate) fn start(monitor: Monitor) -> io::Result<Self> {
        let exiting = exiting_of_this_process();
        let shared = Arc::new(Shared {
            registry: Mutex::new(Registry::new(monitor)),
            sleep: Mutex::default(),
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

    pub(crate) fn add(&self, monitored: MonitoredEngine) -> (EngineId, Arc<Waiters>) {
        let mut registry = lock(&self.shared.registry);
        registry.last_id += 1;
        let id = EngineId(registry.last_id);
        let entry = Entry::new(id, monitored);
        let waiters = Arc::clone(&entry.waiters);
        registry.engines.push(entry);
        self.hurry();
        (id, waiters)
    }

    /// Has the thread make a pass within a millisecond. It does not wait for one that is under way.
    pub(crate) fn hurry(&self) {
        let mut sleep = lock(&self.shared.sleep);
        sleep.is_hurried = true;
        if mem::take(&mut sleep.is_long) {
            self.shared.changed.notify_one();
        }
    }

    /// The engine must have closed, so that its counts are final.
    pub(crate) fn remove(&self, id: EngineId) {
        let Registry {
            engines, monitor, ..
        } = &mut *lock(&self.shared.registry);
        for entry in engines.extract_if(.., |entry| entry.id == id) {
            monitor.keep_totals_of(&entry.monitored);
        }
    }
}

impl Drop for UpkeepThread {
    fn drop(&mut self) {
        lock(&self.shared.registry).is_stopping = true;
        self.hurry();
        // This may be the upkeep thread itself, if a callback dropped the runtime's last handle.
        // The result of the join is ignored, as the thread catches its own panics.
        let other = self
            .thread
            .take()
            .filter(|handle| handle.thread().id() != thread::current().id());
        _ = other.map(JoinHandle::join);
        multirail_telemetry::warnings::flush();
    }
}

impl fmt::Debug for UpkeepThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UpkeepThread").finish_non_exhaustive()
    }
}

fn run(shared: &Shared, exiting: &Exiting) {
    let mut wakers = Vec::new();
    loop {
        let exiting = exiting.read().unwrap_or_else(PoisonError::into_inner);
        if !*exiting {
            catch_panic(multirail_telemetry::warnings::tick);
            let now = Instant::now();
            let due = lock(&shared.registry).mark_due(now);
            // Outside the lock, since a callback may close an engine.
            due.into_iter().for_each(|it| run_callbacks(&it));
            lock(&shared.registry).pass(now, &mut wakers);
            // Outside the lock, since a waker may run its task.
            for waker in wakers.drain(..) {
                catch_panic(|| waker.wake());
            }
        }
        let is_exiting = *exiting;
        drop(exiting);
        let registry = lock(&shared.registry);
        if registry.is_stopping {
            return;
        }
        let pause = if is_exiting || registry.engines.is_empty() {
            monitor::PERIOD
        } else {
            (registry.due_at().saturating_duration_since(Instant::now())).max(PERIOD_MIN)
        };
        drop(registry);
        let mut sleep = lock(&shared.sleep);
        sleep.is_long = !mem::take(&mut sleep.is_hurried) && pause > PERIOD_MIN;
        let pause = if sleep.is_long { pause } else { PERIOD_MIN };
        drop(shared.changed.wait_timeout(sleep, pause));
    }
}

/// Calls the callbacks of an engine that is due.
fn run_callbacks(waiters: &Waiters) {
    let repeat =
        |mut callback: Callback| catch_panic(move || callback().then_some(callback)).flatten();
    waiters.engine.during_upkeep(|| {
        let callbacks = waiters.take_callbacks();
        let count = callbacks.len();
        let left = Vec::from_iter(callbacks.into_iter().filter_map(repeat));
        if left.len() < count {
            waiters.note_change();
        }
        waiters.add_callbacks(left);
    });
}

impl Registry {
    fn new(monitor: Monitor) -> Self {
        Self {
            engines: Vec::new(),
            sweep_at: Instant::now(),
            awaited_at: Instant::now(),
            monitor,
            last_id: 0,
            is_stopping: false,
        }
    }

    /// When the next engine is due.
    fn due_at(&self) -> Instant {
        let shared = match self.engines.iter().any(Entry::is_awaited) {
            // A sweep waits for this wake-up, rather than cost another.
            true => self.awaited_at,
            false => self.sweep_at,
        };
        let times = self
            .engines
            .iter()
            .filter_map(|entry| entry.schedule.due_at());
        times.fold(shared, Instant::min)
    }

    /// Marks the engines that are due or ask for upkeep, and returns the waiters of those that have any.
    fn mark_due(&mut self, now: Instant) -> Vec<Arc<Waiters>> {
        let mut waiters = Vec::new();
        for entry in &mut self.engines {
            entry.is_due = now >= self.sweep_at
                || entry.schedule.due_at().is_some_and(|at| at <= now)
                || entry.monitored.engine.wants_upkeep()
                || (now >= self.awaited_at && entry.is_awaited());
            if entry.is_due && !entry.waiters.is_empty() {
                waiters.push(Arc::clone(&entry.waiters));
            }
        }
        waiters
    }

    /// Drives each engine that is [marked](Self::mark_due), and returns how many there were. It adds to
    /// `wakers` those of the requests that may have finished.
    fn pass(&mut self, now: Instant, wakers: &mut Vec<Waker>) -> usize {
        let mut count = 0;
        for index in 0..self.engines.len() {
            if !self.engines[index].is_due {
                continue;
            }
            let (engines, monitor) = (&mut self.engines, &mut self.monitor);
            engines[index].serve(now, wakers);
            count += 1;
            let monitored = &engines[index].monitored;
            catch_panic(|| {
                while let Some(event) = monitored.engine.next_event() {
                    monitor.log_event(
                        event,
                        monitored,
                        engines.iter().map(|entry| &entry.monitored),
                    );
                }
            });
        }
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_PERIOD;
        }
        if now >= self.awaited_at {
            self.awaited_at = now + AWAITED_PERIOD;
        }
        let engines = self.engines.iter().map(|entry| &entry.monitored);
        catch_panic(|| self.monitor.publish_if_due(engines));
        count
    }
}

impl Entry {
    fn new(id: EngineId, monitored: MonitoredEngine) -> Self {
        let mut schedule = Schedule::default();
        schedule.note_upkeep(Instant::now(), true);
        Self {
            id,
            waiters: Arc::new(Waiters::new(monitored.engine.clone())),
            monitored,
            schedule,
            is_due: false,
            is_target: false,
            had_waiters: false,
            is_failing: false,
            has_panicked: false,
        }
    }

    fn is_awaited(&self) -> bool {
        self.is_target || self.had_waiters || !self.waiters.is_empty()
    }

    fn serve(&mut self, now: Instant, wakers: &mut Vec<Waker>) {
        let is_busy = !self.has_panicked && self.run_upkeep();
        self.had_waiters = !self.waiters.is_empty();
        let is_awaited = self.is_awaited();
        if self.waiters.take_due(now, wakers) {
            self.schedule.note_activity(now);
        }
        let lingers = is_awaited && self.schedule.was_active_lately(now);
        self.schedule.note_upkeep(now, is_busy || lingers);
    }

    /// Returns whether the engine is in use.
    fn run_upkeep(&mut self) -> bool {
        let engine = &self.monitored.engine;
        let Some(outcome) = catch_panic(|| engine.upkeep()) else {
            warn!("Upkeep hit a bug in multirail, and is failing that engine's connections");
            catch_panic(|| engine.close());
            self.has_panicked = true;
            return false;
        };
        if let (Err(error), false) = (outcome, self.is_failing) {
            warn!("Cannot grow a pool, so requests are held back: {error}");
        }
        self.is_failing = outcome.is_err();
        if outcome != Ok(Upkeep::Busy) {
            self.is_target = outcome == Ok(Upkeep::Target);
        }
        outcome == Ok(Upkeep::Busy)
    }
}

fn catch_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).ok()
}

#[cfg(test)]
mod tests {
    use multirail_core::rdma::{Device, Engine, Options};
    use multirail_fabric::Domain;

    use super::*;
    use crate::config::Config;
    use crate::discovery::discover;
    use crate::system::System;

    /// A registry of `COUNT` engines, whose passes the test makes.
    fn registry<const COUNT: usize>() -> (Registry, [Engine<System>; COUNT]) {
        let nic = discover(&Config::loopback(1)).unwrap()[0].rails.remove(0);
        let domain = Domain::open(&nic, Domain::DEFAULT_QUEUE_DEPTH).unwrap();
        let device = Device::new(System, vec![domain], Options::default()).unwrap();
        let engines = [(); COUNT].map(|()| device.open_engine().unwrap());
        let mut registry = Registry::new(Monitor::new(None));
        for engine in engines.iter().cloned() {
            let monitored = MonitoredEngine {
                engine,
                device: 0,
                nics: Vec::new(),
            };
            registry.engines.push(Entry::new(EngineId(0), monitored));
        }
        (registry, engines)
    }

    #[test]
    fn idle_engines_beside_a_busy_one_are_only_swept_until_they_are_used() {
        const IDLE: usize = 3;
        let (mut registry, engines) = registry::<{ 1 + IDLE }>();
        let mut now = Instant::now();
        let mut upkeeps_in = |passes, busy: &[usize]| -> usize {
            let pass = |_| {
                busy.iter().for_each(|&index| engines[index].progress());
                now += PERIOD_MIN;
                registry.mark_due(now);
                registry.pass(now, &mut Vec::new())
            };
            (0..passes).map(pass).sum()
        };
        upkeeps_in(110, &[0]);
        assert_eq!(upkeeps_in(100, &[0]), 100 + 2 * IDLE);
        assert_eq!(upkeeps_in(1, &[0, 2]), 2);
    }

    #[test]
    fn an_idle_engine_keeps_its_pace_while_its_woken_request_goes_back_to_sleep() {
        let (mut registry, _engines) = registry::<1>();
        let (mut now, slot, mut wakes) = (Instant::now(), Arc::default(), 0);
        // The first wake is at once, and the others are the periodic ones.
        while wakes < 3 {
            let mut wakers = Vec::new();
            (registry.engines[0].waiters).add_sleeper(&slot, Waker::noop());
            now = registry.due_at().max(now + PERIOD_MIN);
            registry.mark_due(now);
            registry.pass(now, &mut wakers);
            assert!(registry.due_at() <= now + AWAITED_PERIOD);
            wakes += wakers.len();
        }
    }
}
