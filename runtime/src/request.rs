//! A started operation, which can be tested, waited for or awaited.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::lock::lock;

/// How long a task polls a request without a pause. After that it is polled once a millisecond.
const BUSY_POLLING: Duration = Duration::from_millis(1);

type Step<T> = Box<dyn FnMut() -> Result<Option<T>, Error> + Send>;

/// An operation that has been started, and that will give a `T`.
///
/// [`test`](Self::test) it, [`wait`](Self::wait) for it, or `.await` it on any executor. NICs are
/// polled, so a task that awaits it yields and runs again at once for the first millisecond, and is
/// woken by a timer from then on.
///
/// # Dropping it
///
/// Every request is cancel-safe, so it may be put under a timeout or in a `select!`.
///
/// | Request | Dropping it |
/// | --- | --- |
/// | [`receive`](crate::Receiver::receive), [`receive_group`](crate::Receiver::receive_group) | Takes no message. The next receives with its tags get what it would have. |
/// | [`accept`](crate::Listener::accept) | Takes no connection. The next `accept` gets it. |
/// | [`connect`](crate::Endpoint::connect) | Withdraws it, and no `accept` sees it. If it was done already, the connection closes. |
/// | [`send`](crate::Sender::send), [`write`](crate::Sender::write), [`read`](crate::Sender::read) | Withdraws it if it was not posted yet. Otherwise it runs to its end, for as long as the connection is open. |
///
/// Nothing says whether a dropped send or write was withdrawn. To know, put the timeout on `&mut
/// request`, which leaves the request alive. A dropped request's buffer is freed, and a forgotten
/// one's leaks.
#[must_use = "dropping a request gives up its result, and may withdraw it"]
pub struct Request<T> {
    /// Polls the operation once. `None` after the result has been returned.
    step: Option<Step<T>>,
    first_polled: Option<Instant>,
    /// The task that the upkeep thread will wake. While a waker is in here, a callback is pending.
    timer_waker: Option<Arc<Mutex<Option<Waker>>>>,
    /// Declared after `step`, which must be dropped while the engine is open.
    lease: Arc<EngineLease>,
}

impl<T> Request<T> {
    pub(crate) fn new(
        lease: &Arc<EngineLease>,
        step: impl FnMut() -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self {
            step: Some(Box::new(step)),
            first_polled: None,
            timer_waker: None,
            lease: Arc::clone(lease),
        }
    }

    /// Makes progress, and returns the result if it is done. It never waits for the peer.
    ///
    /// # Errors
    ///
    /// Whatever failed the operation, whose buffer is then dropped: a NIC may not be done with it.
    /// After a result or an error, [`TransferError::UnknownRequest`].
    pub fn test(&mut self) -> Result<Option<T>, Error> {
        let outcome = self.step.as_mut().ok_or(TransferError::UnknownRequest)?();
        if !matches!(outcome, Ok(None)) {
            self.step = None;
        }
        outcome
    }

    /// Tests it until it is done, yielding the CPU in between.
    pub fn wait(mut self) -> Result<T, Error> {
        loop {
            match self.test()? {
                Some(result) => return Ok(result),
                None => thread::yield_now(),
            }
        }
    }
}

impl<T> Future for Request<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if let Some(outcome) = self.test().transpose() {
            return Poll::Ready(outcome);
        }
        if self.first_polled.get_or_insert_with(Instant::now).elapsed() < BUSY_POLLING {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let timer_waker = Arc::clone(self.timer_waker.get_or_insert_default());
        if lock(&timer_waker)
            .replace(context.waker().clone())
            .is_none()
        {
            self.lease.repeat(move || {
                let waker = lock(&timer_waker).take();
                waker.into_iter().for_each(Waker::wake);
                false
            });
        }
        Poll::Pending
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("finished", &self.step.is_none())
            .finish_non_exhaustive()
    }
}
