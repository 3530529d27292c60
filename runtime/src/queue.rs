//! One end of a connection, shared by its handles, its requests and the upkeep thread.
//!
//! The raw API refuses an operation that it cannot post yet, and its caller must retry. This queue
//! does the retrying, in order. Any test of a request on the connection drives it, and so does the
//! upkeep thread while operations wait.

use std::mem;
use std::sync::{Arc, Mutex, TryLockError};

use crate::buffer::Buffer;
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::lock::lock;
use crate::request::{Failure, Request};

/// An operation's result, or else its error and its buffers. A NIC may not be done with those.
pub(crate) type Outcome<T> = Result<T, (Error, Vec<Buffer>)>;

/// The end of a connection, with its operations and the buffers that they own.
pub(crate) trait Operations: Send + 'static {
    type Work;
    type Output;

    /// Queues `work`, posts it if it can, and returns its key.
    fn start(&mut self, work: Self::Work) -> usize;

    /// Reaps the operations that have ended, and posts those that can be posted. Returns whether any
    /// has ended that may have shown no activity of the engine.
    fn progress(&mut self) -> bool;

    /// Removes the operation with `key`, if it has ended.
    fn collect(&mut self, key: usize) -> Option<Outcome<Self::Output>>;

    /// Makes sure that no NIC touches the buffers of the operations that have failed.
    fn abort_if_failed(&mut self);

    /// Notes that the request for the operation with `key` has been dropped.
    fn abandon(&mut self, key: usize);

    /// Whether some operation must make progress even if no request is tested.
    fn needs_upkeep(&self) -> bool;
}

struct State<O> {
    operations: O,
    /// Whether the upkeep thread is calling [`Queue::upkeep`].
    has_upkeep: bool,
}

/// Dropping it closes the connection.
pub(crate) struct Queue<O> {
    state: Mutex<State<O>>,
    /// Declared after `state`, which must be dropped while the engine is open.
    lease: Arc<EngineLease>,
}

impl<O: Operations> Queue<O> {
    pub(crate) fn new(lease: &Arc<EngineLease>, operations: O) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                operations,
                has_upkeep: false,
            }),
            lease: Arc::clone(lease),
        })
    }

    /// Runs `action`. If that leaves operations waiting, the upkeep thread drives them.
    pub(crate) fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut O) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state.operations);
        if state.operations.needs_upkeep() && !mem::replace(&mut state.has_upkeep, true) {
            let queue = Arc::downgrade(self);
            self.lease
                .on_upkeep(move || queue.upgrade().is_some_and(|queue| queue.upkeep()));
        }
        result
    }

    /// The request of an operation that ends may be another than the caller's, and asleep.
    fn progress(&self, operations: &mut O) {
        if operations.progress() {
            self.lease.wake_requests();
        }
    }

    fn upkeep(&self) -> bool {
        // The holder may be waiting out an abort, and every engine shares this thread.
        let mut state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return true,
        };
        self.progress(&mut state.operations);
        state.has_upkeep = state.operations.needs_upkeep();
        state.has_upkeep
    }

    /// Starts `work`. Once it has succeeded, `result` makes the request's result.
    pub(crate) fn start<T: 'static>(
        self: &Arc<Self>,
        work: O::Work,
        result: fn(O::Output) -> T,
    ) -> Request<T> {
        let mut pending = PendingOperation {
            key: Some(self.with(|operations| operations.start(work))),
            queue: Arc::clone(self),
        };
        Request::with_buffers(&self.lease, move || Ok(pending.test()?.map(result)))
    }
}

/// Ties a request to its operation, which is abandoned if the request is dropped first.
struct PendingOperation<O: Operations> {
    queue: Arc<Queue<O>>,
    key: Option<usize>,
}

impl<O: Operations> PendingOperation<O> {
    fn test(&mut self) -> Result<Option<O::Output>, Box<Failure>> {
        let key = self.key.ok_or(Error::from(TransferError::UnknownRequest))?;
        let outcome = self.queue.with(|operations| {
            self.queue.progress(operations);
            operations.collect(key)
        });
        self.key.take_if(|_| outcome.is_some());
        outcome.transpose().map_err(|(error, buffers)| {
            let queue = Arc::clone(&self.queue);
            let recover = Box::new(move || {
                queue.with(O::abort_if_failed);
                buffers
            });
            Box::new(Failure { error, recover })
        })
    }
}

impl<O: Operations> Drop for PendingOperation<O> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.queue.with(|operations| operations.abandon(key));
            // A dropped receive's message goes to another.
            self.queue.lease.wake_requests();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;
    use crate::Runtime;
    use crate::config::Config;

    /// Once abandoned, its one operation takes three calls of `progress`, and then closes the
    /// channel.
    #[derive(Default)]
    struct Countdown {
        polls_left: u8,
        alive: Option<mpsc::Sender<()>>,
    }

    impl Operations for Countdown {
        type Work = mpsc::Sender<()>;
        type Output = ();

        fn start(&mut self, alive: Self::Work) -> usize {
            self.alive = Some(alive);
            0
        }

        fn progress(&mut self) -> bool {
            self.polls_left = self.polls_left.saturating_sub(1);
            self.alive.take_if(|_| self.polls_left == 0).is_some()
        }

        fn collect(&mut self, _: usize) -> Option<Outcome<()>> {
            None
        }

        fn abort_if_failed(&mut self) {}

        fn abandon(&mut self, _: usize) {
            self.polls_left = 3;
        }

        fn needs_upkeep(&self) -> bool {
            self.polls_left > 0
        }
    }

    #[test]
    fn abandoned_work_is_seen_through_and_dropped_with_no_further_call() {
        let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
        let (alive, dropped) = mpsc::channel();
        let queue = Queue::new(&endpoint.0, Countdown::default());
        drop(queue.start(alive, drop));
        assert_eq!(
            dropped.recv_timeout(Duration::from_secs(60)),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }

    #[test]
    fn a_test_that_ends_an_operation_has_the_sleeping_requests_woken() {
        let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
        let queue = Queue::new(&endpoint.0, Countdown::default());
        let mut request = queue.start(mpsc::channel().0, drop);
        let epoch = endpoint.0.waiters.epoch();
        assert_eq!(request.test().unwrap(), None);
        assert_ne!(endpoint.0.waiters.epoch(), epoch);
    }

    #[test]
    fn upkeep_serves_other_queues_while_a_thread_holds_one() {
        let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
        let [held, other] = [(); 2].map(|()| Queue::new(&endpoint.0, Countdown::default()));
        held.with(|it| it.polls_left = u8::MAX);
        let (alive, dropped) = mpsc::channel();
        let outcome = held.with(|_| {
            drop(other.start(alive, drop));
            dropped.recv_timeout(Duration::from_secs(20))
        });
        assert_eq!(outcome, Err(mpsc::RecvTimeoutError::Disconnected));
    }
}
