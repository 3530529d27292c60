//! A started operation, which can be tested, waited for or awaited.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use crate::buffer::Buffer;
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::lock::lock;
use crate::waiters::{WAKE_PERIOD_MAX, WakerSlot};

/// How long a task polls a new request without a pause.
const BUSY_POLLING: Duration = Duration::from_millis(1);

/// How long a thread that waits polls after any activity. A peer that only its upkeep thread drives answers
/// within this.
const SPINNING: Duration = Duration::from_millis(3);

/// Why an operation failed, and the way to its buffers.
pub(crate) struct Failure {
    pub(crate) error: Error,
    /// Gives the buffers, having made sure that no NIC can touch them.
    pub(crate) recover: Box<dyn FnOnce() -> Vec<Buffer>>,
}

impl From<Error> for Box<Failure> {
    fn from(error: Error) -> Self {
        let recover = Box::new(Vec::new);
        Self::new(Failure { error, recover })
    }
}

/// The error of a request that [returns its buffers](Request::returning_buffers). `?` turns it into
/// its [`Error`].
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Failed {
    /// What failed the operation.
    pub error: Error,
    /// Its buffers, in the order in which it took them. No NIC touches them any more.
    pub buffers: Vec<Buffer>,
}

impl From<Failed> for Error {
    fn from(failed: Failed) -> Self {
        failed.error
    }
}

/// Polls an operation once.
type Step<T> = Box<dyn FnMut() -> Result<Option<T>, Box<Failure>> + Send>;

/// An operation that has been started, and that will give a `T`.
///
/// [`test`](Self::test) it, [`wait`](Self::wait) for it, or `.await` it on any executor.
///
/// # What waiting costs
///
/// NICs are polled, so a task that awaits a request yields and runs again at once for the first
/// millisecond. Then it sleeps, and the runtime's upkeep thread polls for all such requests together, and
/// wakes them when their endpoint shows activity. That thread polls every millisecond, and every 12.5 ms once
/// the endpoint has been idle for 150 ms. So the first message after a pause is seen up to 13 ms late.
/// To avoid that, call [`test`](Self::test) in a loop.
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
pub struct Request<T, E = Error> {
    /// `None` after the result has been returned.
    step: Option<Step<T>>,
    to_error: fn(Failure) -> E,
    first_polled: Option<Instant>,
    sleeper: Option<Sleeper>,
    /// Declared after `step`, which must be dropped while the engine is open.
    lease: Arc<EngineLease>,
}

/// Lets go of a request's waker with the request, and not only once it is due.
#[derive(Default)]
struct Sleeper(WakerSlot);

impl Drop for Sleeper {
    fn drop(&mut self) {
        let waker = lock(&self.0).take();
        drop(waker);
    }
}

impl<T> Request<T> {
    /// A request that `step` polls. While it is awaited, `step` runs again only after the engine has shown
    /// activity, or after [`EngineLease::wake_requests`].
    pub(crate) fn new(
        lease: &Arc<EngineLease>,
        mut step: impl FnMut() -> Result<Option<T>, Error> + Send + 'static,
    ) -> Self {
        Self::with_buffers(lease, move || Ok(step()?))
    }

    pub(crate) fn with_buffers(
        lease: &Arc<EngineLease>,
        step: impl FnMut() -> Result<Option<T>, Box<Failure>> + Send + 'static,
    ) -> Self {
        Self {
            step: Some(Box::new(step)),
            to_error: |failure| failure.error,
            first_polled: None,
            sleeper: None,
            lease: Arc::clone(lease),
        }
    }

    /// The same request, whose error gives back the buffers of a send, a receive, a write or a read.
    ///
    /// A failed receive or read may have changed any of their bytes. After [a receive was
    /// dropped](crate::Receiver::receive), they may be others of at least the same capacity.
    ///
    /// If its connection has failed, the call that returns the error first stops what the NICs still do
    /// for that connection, as dropping it would. That may block for 250 ms, or restart the writes in
    /// flight on the endpoint's other connections. On rails that cannot fence, it may have to close the endpoint.
    ///
    /// ```
    /// # let endpoint = multirail::Runtime::new(multirail::config::Config::loopback(2))?.open(0)?;
    /// # let listener = endpoint.listen()?;
    /// # let (connecting, accepting) = (endpoint.connect(&listener.handle()), listener.accept());
    /// # let (sender, receiver) = (connecting.wait()?, accepting.wait()?);
    /// let receiving = receiver.receive(endpoint.buffer(4096)?, 0).returning_buffers();
    /// drop(sender);
    /// let failed = receiving.wait().unwrap_err();
    /// assert_eq!(failed.buffers[0].capacity(), 4096);
    /// # Ok::<(), multirail::Error>(())
    /// ```
    pub fn returning_buffers(self) -> Request<T, Failed> {
        Request {
            step: self.step,
            to_error: |Failure { error, recover }| Failed {
                error,
                buffers: recover(),
            },
            first_polled: self.first_polled,
            sleeper: self.sleeper,
            lease: self.lease,
        }
    }
}

impl<T, E> Request<T, E> {
    /// Makes progress, and returns the result if it is done. It never waits for the peer.
    ///
    /// # Errors
    ///
    /// Whatever failed the operation, whose buffer is then dropped, unless the request is
    /// [returning it](Request::returning_buffers). After a result or an error,
    /// [`TransferError::UnknownRequest`].
    pub fn test(&mut self) -> Result<Option<T>, E> {
        let outcome = match &mut self.step {
            Some(step) => step(),
            None => Err(Error::from(TransferError::UnknownRequest).into()),
        };
        if !matches!(outcome, Ok(None)) {
            self.step = None;
        }
        outcome.map_err(|failure| (self.to_error)(*failure))
    }

    /// Tests it until it is done, yielding the CPU in between. Once its endpoint has been idle for
    /// 3 ms, the thread sleeps [as a task does](Self#what-waiting-costs).
    pub fn wait(mut self) -> Result<T, E> {
        loop {
            if let Some(result) = self.wait_for(Duration::MAX)? {
                return Ok(result);
            }
        }
    }

    /// [Waits](Self::wait) for at most `limit`. If it then gives `None`, the request goes on.
    pub fn wait_for(&mut self, limit: Duration) -> Result<Option<T>, E> {
        let (waiters, start) = (Arc::clone(&self.lease.waiters), Instant::now());
        // One that has slept before goes back to sleep, so that a series of short waits costs no more.
        let mut active_at = self.sleeper.is_none().then_some(start);
        let mut epoch = waiters.epoch();
        loop {
            let result = self.test()?;
            let left = limit.saturating_sub(start.elapsed());
            if result.is_some() || left.is_zero() {
                return Ok(result);
            }
            let quiet = active_at.map_or(SPINNING, |it| it.elapsed());
            if (BUSY_POLLING..SPINNING).contains(&quiet) {
                // Only this kind of poll notices the bytes that `tcp` moves without a completion.
                waiters.engine.progress();
            }
            if quiet < SPINNING {
                thread::yield_now();
            } else if self.sleep(epoch, &Arc::new(Unparker(thread::current())).into()) {
                // A process that is exiting, or was forked, has no upkeep thread.
                thread::park_timeout(WAKE_PERIOD_MAX.min(left));
            }
            if waiters.epoch() != epoch {
                (epoch, active_at) = (waiters.epoch(), Some(Instant::now()));
            }
        }
    }

    /// Has `waker` woken at the next activity. Returns false if there has been some since `epoch`.
    fn sleep(&mut self, epoch: u32, waker: &Waker) -> bool {
        let is_first = self.sleeper.is_none();
        let Sleeper(slot) = self.sleeper.get_or_insert_default();
        self.lease.waiters.add_sleeper(slot, waker);
        if is_first {
            self.lease.hurry_upkeep();
        }
        self.lease.waiters.epoch() == epoch
    }
}

struct Unparker(Thread);

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl<T, E> Future for Request<T, E> {
    type Output = Result<T, E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let epoch = self.lease.waiters.epoch();
        if let Some(outcome) = self.test().transpose() {
            return Poll::Ready(outcome);
        }
        let is_new = self.first_polled.get_or_insert_with(Instant::now).elapsed() < BUSY_POLLING;
        if is_new || !self.sleep(epoch, context.waker()) {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<T, E> fmt::Debug for Request<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request")
            .field("finished", &self.step.is_none())
            .finish_non_exhaustive()
    }
}
