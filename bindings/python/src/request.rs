//! A transfer, or a wait for a notification or a counter. Any number of threads and tasks may wait for it.

use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use multirail::transfer::{Agent, Notification, Transfer};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::slot::{Slot, lock};
use crate::wake::{Waiters, Wakeups};

#[derive(Clone)]
pub(crate) enum Outcome {
    Done(()),
    Count(u64),
    Notification(Notification),
}

impl<'py> IntoPyObject<'py> for Outcome {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Done(nothing) => nothing.into_bound_py_any(py),
            Self::Count(value) => value.into_bound_py_any(py),
            Self::Notification(it) => (it.sender(), it.bytes(), it.address()).into_bound_py_any(py),
        }
    }
}

pub(crate) enum State {
    Transfer(Transfer),
    Notification(multirail::Request<Notification>),
    Counter(multirail::Request<u64>),
    Ended(Result<Outcome>),
}

type Attempt = std::result::Result<Option<Outcome>, multirail::Error>;

impl State {
    fn transfer(&self) -> Option<&Transfer> {
        match self {
            Self::Transfer(transfer) => Some(transfer),
            _ => None,
        }
    }

    fn poll(&mut self, waker: &Waker) -> Attempt {
        fn once<T>(future: &mut (impl Future<Output = T> + Unpin), waker: &Waker) -> Option<T> {
            match Pin::new(future).poll(&mut Context::from_waker(waker)) {
                Poll::Ready(outcome) => Some(outcome),
                Poll::Pending => None,
            }
        }
        Ok(match self {
            Self::Transfer(it) => once(it, waker).transpose()?.map(Outcome::Done),
            Self::Notification(it) => once(it, waker).transpose()?.map(Outcome::Notification),
            Self::Counter(it) => once(it, waker).transpose()?.map(Outcome::Count),
            Self::Ended(_) => None,
        })
    }

    fn wait_for(&mut self, limit: Duration) -> Attempt {
        Ok(match self {
            Self::Transfer(it) => it.wait_for(limit)?.then_some(Outcome::Done(())),
            Self::Notification(it) => it.wait_for(limit)?.map(Outcome::Notification),
            Self::Counter(it) => it.wait_for(limit)?.map(Outcome::Count),
            Self::Ended(_) => None,
        })
    }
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

    /// If it has taken a notification, gives that back to `agent` and waits for one again.
    pub(crate) fn put_back(&self, agent: &Agent) -> Result<()> {
        self.with(|state| {
            if let State::Ended(Ok(Outcome::Notification(taken))) = state {
                agent.put_back(taken.clone());
                *state = State::Notification(agent.notification());
            }
        })
    }

    /// Keeps any outcome of `attempt`, and returns whether the request has ended.
    fn step(&self, attempt: impl FnOnce(&mut State) -> Attempt) -> Result<bool> {
        self.with(|state| {
            if let Some(outcome) = attempt(state).transpose() {
                *state = State::Ended(outcome.map_err(Failure::from));
                Arc::clone(&self.waiters).wake();
            }
            matches!(state, State::Ended(_))
        })
    }
}

#[pymethods]
impl Request {
    /// Returns whether it has ended. If not, `wakeups` gives `key` when it may have.
    fn poll(&self, py: Python<'_>, wakeups: &Wakeups, key: u64) -> Result<bool> {
        py.detach(|| {
            self.step(|state| {
                self.waiters.add(wakeups.waker(key));
                state.poll(&Arc::clone(&self.waiters).into())
            })
        })
    }

    /// Blocks for at most `seconds`, and returns whether it has ended.
    fn wait(&self, py: Python<'_>, seconds: f64) -> Result<bool> {
        let mut limit = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        py.detach(|| {
            // A transfer is waited for outside the lock, so that another thread can cancel it.
            if let Some(transfer) = self.with(|it| it.transfer().cloned())? {
                let _ = transfer.wait_for(mem::take(&mut limit));
            }
            let has_ended = self.step(|state| state.wait_for(limit))?;
            // A request keeps one waker, which may now be this thread's.
            Arc::clone(&self.waiters).wake();
            Ok(has_ended)
        })
    }

    fn result(&self) -> Result<Outcome> {
        self.with(|state| match state {
            State::Ended(outcome) => outcome.clone(),
            _ => Err(Failure("Error", "the request has not ended".into())),
        })?
    }

    fn cancel(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| self.with(|it| it.transfer().into_iter().for_each(Transfer::cancel)))
    }

    /// Cancels a transfer and waits for its end, which is soon. No signal handler can cut that short.
    fn cancel_and_wait(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            if let Some(transfer) = self.with(|it| it.transfer().cloned())? {
                transfer.cancel();
                let _ = transfer.wait();
            }
            self.step(|state| state.wait_for(Duration::ZERO)).map(drop)
        })
    }

    /// Ends it because its agent is closing, whose regions have been withdrawn.
    fn close(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            self.with(|state| {
                *state = State::Ended(match state {
                    State::Ended(outcome) => outcome.clone(),
                    State::Transfer(it) if it.test().unwrap_or(false) => Ok(Outcome::Done(())),
                    _ => Err(Failure("Closed", "the agent has been closed".into())),
                });
                Arc::clone(&self.waiters).wake();
            })
        })
    }
}
