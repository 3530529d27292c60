//! Holds a Rust object for Python, which may close it early, or fork.

use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};
use std::{mem, process};

use pyo3::prelude::*;

use crate::error::{Failure, Result};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A forked child neither uses nor drops the value, whose sockets and queues are its parent's.
pub(crate) struct Slot<T> {
    value: RwLock<Option<T>>,
    /// Held while the value is dropped, so that no `close` returns before that has ended.
    closing: Mutex<()>,
    process: u32,
    /// The [`Failure`] once it has been closed.
    when_closed: (&'static str, &'static str),
}

impl<T: Send + Sync> Slot<T> {
    pub(crate) fn new(value: T) -> Self {
        Self::failing_with(value, ("Closed", "the agent has been closed"))
    }

    pub(crate) fn failing_with(value: T, when_closed: (&'static str, &'static str)) -> Self {
        Self {
            value: RwLock::new(Some(value)),
            closing: Mutex::new(()),
            process: process::id(),
            when_closed,
        }
    }

    pub(crate) fn with<R>(&self, work: impl FnOnce(&T) -> Result<R>) -> Result<R> {
        if self.process != process::id() {
            let text = "the agent is the parent process's: open another after the fork";
            return Err(Failure("Closed", text.into()));
        }
        let (class, text) = self.when_closed;
        let value = self.value.read().unwrap_or_else(PoisonError::into_inner);
        work(value.as_ref().ok_or_else(|| Failure(class, text.into()))?)
    }

    pub(crate) fn close(&self, py: Python<'_>) {
        if self.process == process::id() {
            py.detach(|| {
                let _closing = lock(&self.closing);
                let value = self.value.write().map(|mut it| it.take()).ok();
                drop(value);
            });
        }
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if self.process != process::id() {
            mem::forget(mem::take(&mut self.value));
        }
    }
}
