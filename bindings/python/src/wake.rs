//! Wakers for the tasks of event loops. None takes the GIL.

use std::io::{Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

use crate::slot::lock;

/// The tasks that await one request, which itself keeps only one waker.
#[derive(Default)]
pub(crate) struct Waiters(Mutex<Vec<Waker>>);

impl Waiters {
    pub(crate) fn add(&self, waker: Waker) {
        lock(&self.0).push(waker);
    }
}

impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        let wakers = mem::take(&mut *lock(&self.0));
        wakers.into_iter().for_each(Waker::wake);
    }
}

struct Woken {
    /// While there are any, one byte waits at `reader`.
    keys: Mutex<Vec<u64>>,
    reader: UnixStream,
    writer: UnixStream,
}

/// Tells an event loop, through one descriptor, which of its tasks to run.
#[pyclass(frozen)]
pub(crate) struct Wakeups(Arc<Woken>);

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> PyResult<Self> {
        let (keys, (reader, writer)) = (Mutex::default(), UnixStream::pair()?);
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Woken {
            keys,
            reader,
            writer,
        })))
    }

    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut keys = lock(&self.0.keys);
        let _ = (&self.0.reader).read(&mut [0]);
        mem::take(&mut keys)
    }
}

impl Wakeups {
    pub(crate) fn waker(&self, key: u64) -> Waker {
        Arc::new(Task(Arc::clone(&self.0), key)).into()
    }
}

struct Task(Arc<Woken>, u64);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        let mut keys = lock(&self.0.keys);
        if keys.is_empty() {
            let _ = (&self.0.writer).write(&[0]);
        }
        keys.push(self.1);
    }
}
