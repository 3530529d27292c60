//! How a caller waits: with a limit, or on an agent's descriptor, which is the waker of all its requests.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use multirail::Error;

use crate::status::{Failure, Result};

pub(crate) struct Wakeup {
    reader: UnixStream,
    writer: UnixStream,
    /// Spares a system call at each wake until the next `clear`, and so spares all to whoever never polls.
    is_set: AtomicBool,
}

impl Wakeup {
    pub(crate) fn new() -> io::Result<Arc<Self>> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        Ok(Arc::new(Self {
            reader,
            writer,
            is_set: AtomicBool::new(false),
        }))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub(crate) fn clear(&self) {
        _ = (&self.reader).read(&mut [0; 64]);
        // It acquires from a wake that wrote nothing, so that the caller's next tests see its cause.
        self.is_set.swap(false, Ordering::AcqRel);
    }

    /// Polls the request in `slot`, or a new one from `start`. One that is pending stays there, since only
    /// a live request wakes anybody.
    pub(crate) fn test<T, F: Future<Output = std::result::Result<T, Error>> + Unpin>(
        self: &Arc<Self>,
        slot: &mut Option<F>,
        start: impl FnOnce() -> F,
    ) -> Result<T> {
        let (waker, request) = (
            Waker::from(Arc::clone(self)),
            slot.get_or_insert_with(start),
        );
        match Pin::new(request).poll(&mut Context::from_waker(&waker)) {
            Poll::Pending => Err(Failure::Pending),
            Poll::Ready(outcome) => {
                *slot = None;
                Ok(outcome?)
            }
        }
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.is_set.swap(true, Ordering::AcqRel) {
            // It fails only if the socket is full, and so readable already.
            _ = (&self.writer).write(&[0]);
        }
    }
}

/// `MULTIRAIL_NO_TIMEOUT` becomes a time that no clock reaches.
pub(crate) fn duration(ms: u32) -> Duration {
    match ms {
        u32::MAX => Duration::MAX,
        _ => Duration::from_millis(ms.into()),
    }
}

/// A request that has panicked is still safe to poll or to drop.
pub(crate) fn lock<T>(slot: &Mutex<T>) -> MutexGuard<'_, T> {
    slot.lock().unwrap_or_else(PoisonError::into_inner)
}
