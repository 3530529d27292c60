//! Something that has been started, and three ways to see it end.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::{Endpoint, Error, TransferError, lock};

/// How long a task polls a request without a pause. After that it is polled once a millisecond.
const EAGER_POLLING: Duration = Duration::from_millis(1);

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
/// Nothing says which of the two befell a send or a write. To know, time out on `&mut request`, which
/// leaves the request alive. A dropped request's buffer is freed, and a forgotten one's leaks.
#[must_use = "dropping a request gives up its result, and may withdraw it"]
pub struct Request<T> {
    /// Looks once. `None` when the result has been given.
    step: Option<Step<T>>,
    first_polled: Option<Instant>,
    /// Whom the timer will wake. While it is set, a timer is running.
    sleeper: Option<Arc<Mutex<Option<Waker>>>>,
    /// After `step`, which must be dropped while the endpoint is open.
    endpoint: Endpoint,
}

impl<T> Request<T> {
    pub(crate) fn new(
        endpoint: &Endpoint,
        step: impl FnMut() -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self {
            step: Some(Box::new(step)),
            first_polled: None,
            sleeper: None,
            endpoint: endpoint.clone(),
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
        if self.first_polled.get_or_insert_with(Instant::now).elapsed() < EAGER_POLLING {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let sleeper = Arc::clone(self.sleeper.get_or_insert_default());
        if lock(&sleeper).replace(context.waker().clone()).is_none() {
            self.endpoint.repeat(move || {
                let waker = lock(&sleeper).take();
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
