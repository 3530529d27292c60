//! A transfer, or a wait for a notification or a counter. Any number of threads and tasks may wait for it.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use multirail::transfer::{Notification, Transfer};
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::slot::{Slot, lock};
use crate::wake::{Unparker, Waiters, Wakeups};

#[derive(Clone, IntoPyObject)]
pub(crate) enum Outcome {
    /// A transfer has none.
    Count(Option<u64>),
    Notification(String, Vec<u8>, Vec<u8>),
}

impl From<Notification> for Outcome {
    fn from(it: Notification) -> Self {
        Self::Notification(it.sender().into(), it.bytes().into(), it.address())
    }
}

pub(crate) enum State {
    Transfer(Transfer),
    Notification(multirail::Request<Notification>),
    Counter(multirail::Request<u64>),
    Ended(Result<Outcome>),
}

#[pyclass(frozen, weakref)]
pub(crate) struct Request {
    state: Slot<Mutex<State>>,
    waiters: Arc<Waiters>,
}

impl Request {
    pub(crate) fn new(state: State) -> Self {
        Self {
            state: Slot::new(Mutex::new(state)),
            waiters: Arc::default(),
        }
    }

    fn with<R>(&self, work: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.state.with(|it| Ok(work(&mut lock(it))))
    }

    /// Returns whether it has ended. If not, `waker` is woken when it may have.
    fn step(&self, waker: &Waker) -> Result<bool> {
        let all = Waker::from(Arc::clone(&self.waiters));
        let context = &mut Context::from_waker(&all);
        self.with(|state| {
            self.waiters.add(waker);
            let polled = match state {
                State::Transfer(it) => Pin::new(it).poll(context).map_ok(|()| Outcome::Count(None)),
                State::Notification(it) => Pin::new(it).poll(context).map_ok(Outcome::from),
                State::Counter(it) => Pin::new(it)
                    .poll(context)
                    .map_ok(Some)
                    .map_ok(Outcome::Count),
                State::Ended(_) => return true,
            };
            let Poll::Ready(outcome) = polled else {
                return false;
            };
            *state = State::Ended(outcome.map_err(Failure::from));
            all.wake_by_ref();
            true
        })
    }
}

#[pymethods]
impl Request {
    fn test(&self, py: Python<'_>) -> Result<bool> {
        py.detach(|| self.step(Waker::noop()))
    }

    fn poll(&self, py: Python<'_>, wakeups: &Wakeups, key: u64) -> Result<bool> {
        py.detach(|| self.step(&wakeups.waker(key)))
    }

    fn wait(&self, py: Python<'_>, seconds: f64) -> Result<bool> {
        let limit = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        py.detach(|| {
            let (start, waker) = (Instant::now(), Arc::new(Unparker(thread::current())).into());
            while !self.step(&waker)? {
                let Some(left) = limit.checked_sub(start.elapsed()) else {
                    return Ok(false);
                };
                // A new request wakes its waker at once, and the peer may need this core.
                thread::yield_now();
                thread::park_timeout(left);
            }
            Ok(true)
        })
    }

    fn result(&self) -> Result<Outcome> {
        self.with(|state| match state {
            State::Ended(outcome) => outcome.clone(),
            _ => Err(Failure("Error", "the request has not ended".into())),
        })?
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            self.with(|state| {
                if let State::Transfer(transfer) = state {
                    transfer.cancel();
                }
            })
        })
    }

    /// Ends it because its agent is closing, whose regions have been withdrawn.
    fn close(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            self.with(|state| {
                *state = State::Ended(match state {
                    State::Ended(outcome) => outcome.clone(),
                    State::Transfer(it) if it.test().unwrap_or(false) => Ok(Outcome::Count(None)),
                    _ => Err(Failure("Closed", "the agent has been closed".into())),
                });
                Arc::clone(&self.waiters).wake();
            })
        })
    }
}
