//! Runs work on a thread of its own, so that even a plugin call that never returns is noticed.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// How the work tells the watchdog that it is making progress.
#[derive(Debug, Default)]
pub(super) struct Heartbeat {
    has_progressed: AtomicBool,
    activity: Mutex<String>,
}

impl Heartbeat {
    /// Records progress. It is cheap enough to call for each message.
    pub(super) fn beat(&self) {
        self.has_progressed.store(true, Ordering::Relaxed);
    }

    /// Names the next activity, for the error "no progress while ...".
    pub(super) fn begin(&self, activity: impl Into<String>) {
        *self.activity.lock().unwrap_or_else(PoisonError::into_inner) = activity.into();
        self.beat();
    }
}

/// Waits for the first of: the work's result, an alarm, and a time without progress.
#[derive(Debug)]
pub(super) struct Watchdog<T> {
    timeout: Duration,
    finish: mpsc::Sender<Result<T>>,
    outcome: mpsc::Receiver<Result<T>>,
}

impl<T: Send + 'static> Watchdog<T> {
    pub(super) fn new(timeout: Duration) -> Self {
        let (finish, outcome) = mpsc::channel();
        Self {
            timeout,
            finish,
            outcome,
        }
    }

    /// Lets another thread end the wait with an error.
    pub(super) fn alarm(&self) -> impl FnOnce(anyhow::Error) + Send + use<T> {
        let finish = self.finish.clone();
        move |error| drop(finish.send(Err(error)))
    }

    /// After an error the work may still be running, and the process should exit.
    pub(super) fn run(
        self,
        work: impl FnOnce(&Heartbeat) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let heartbeat = Arc::new(Heartbeat::default());
        let (finish, working) = (self.finish.clone(), Arc::clone(&heartbeat));
        thread::spawn(move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&working)));
            let _ = finish.send(outcome.unwrap_or_else(|_| Err(anyhow!("the benchmark panicked"))));
        });
        let mut last_progress = Instant::now();
        loop {
            if let Ok(outcome) = self.outcome.recv_timeout(CHECK_INTERVAL) {
                return outcome;
            }
            if heartbeat.has_progressed.swap(false, Ordering::Relaxed) {
                last_progress = Instant::now();
            } else if last_progress.elapsed() >= self.timeout {
                let activity = heartbeat
                    .activity
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                bail!(
                    "no progress for {} while {activity}",
                    humantime::format_duration(self.timeout)
                );
            }
        }
    }
}
