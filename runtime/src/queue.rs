//! One end of a connection, shared by its handles, its requests and the upkeep thread.
//!
//! The layer below says "not yet" and leaves retrying to its caller. Here that is done for the
//! user, in order: by any test on the connection, and by the upkeep thread if there is none.

use std::mem;
use std::sync::{Arc, Mutex};

use crate::{Endpoint, Error, Request, TransferError, lock};

/// The end of a connection, with its operations and the buffers that they own.
pub(crate) trait Operations: Send + 'static {
    type Work;
    type Output;

    /// Takes in `work`, posts it if it can, and returns its key.
    fn start(&mut self, work: Self::Work) -> usize;

    /// Sees to what has ended, and posts what it can.
    fn pump(&mut self);

    /// Removes the operation with `key`, if it has ended.
    fn collect(&mut self, key: usize) -> Option<Result<Self::Output, Error>>;

    /// Its request has been dropped.
    fn abandon(&mut self, key: usize);

    /// Whether there is work that no request's tests can be counted on to do.
    fn needs_help(&self) -> bool;
}

struct State<O> {
    operations: O,
    /// Whether the upkeep thread has been asked to help.
    helped: bool,
}

/// Dropping it closes the connection.
pub(crate) struct Queue<O> {
    state: Mutex<State<O>>,
    /// After `state`, which must be dropped while the endpoint is open.
    endpoint: Endpoint,
}

impl<O: Operations> Queue<O> {
    pub(crate) fn new(endpoint: &Endpoint, operations: O) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::new(State {
                operations,
                helped: false,
            }),
            endpoint: endpoint.clone(),
        })
    }

    /// Runs `action`, and has the upkeep thread pump for as long as that is then needed.
    pub(crate) fn with<T>(self: &Arc<Self>, action: impl FnOnce(&mut O) -> T) -> T {
        let mut state = lock(&self.state);
        let result = action(&mut state.operations);
        if state.operations.needs_help() && !mem::replace(&mut state.helped, true) {
            let queue = Arc::downgrade(self);
            (self.endpoint).repeat(move || queue.upgrade().is_some_and(|queue| queue.help()));
        }
        result
    }

    fn help(&self) -> bool {
        let mut state = lock(&self.state);
        state.operations.pump();
        state.helped = state.operations.needs_help();
        state.helped
    }

    /// Starts `work`. Once it has succeeded, `result` makes the request's result.
    pub(crate) fn start<T: 'static>(
        self: &Arc<Self>,
        work: O::Work,
        result: fn(O::Output) -> T,
    ) -> Request<T> {
        let mut claim = Claim {
            key: Some(self.with(|operations| operations.start(work))),
            queue: Arc::clone(self),
        };
        Request::new(&self.endpoint, move || Ok(claim.test()?.map(result)))
    }
}

/// A request's claim on its operation.
struct Claim<O: Operations> {
    queue: Arc<Queue<O>>,
    key: Option<usize>,
}

impl<O: Operations> Claim<O> {
    fn test(&mut self) -> Result<Option<O::Output>, Error> {
        let key = self.key.ok_or(TransferError::UnknownRequest)?;
        let outcome = self.queue.with(|operations| {
            operations.pump();
            operations.collect(key)
        });
        self.key.take_if(|_| outcome.is_some());
        outcome.transpose()
    }
}

impl<O: Operations> Drop for Claim<O> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            self.queue.with(|operations| operations.abandon(key));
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

    /// Its one operation needs three pumps once it is abandoned, and hangs up after the last.
    #[derive(Default)]
    struct Countdown {
        pumps_left: u8,
        alive: Option<mpsc::Sender<()>>,
    }

    impl Operations for Countdown {
        type Work = mpsc::Sender<()>;
        type Output = ();

        fn start(&mut self, alive: Self::Work) -> usize {
            self.alive = Some(alive);
            0
        }

        fn pump(&mut self) {
            self.pumps_left -= 1;
            self.alive.take_if(|_| self.pumps_left == 0);
        }

        fn collect(&mut self, _: usize) -> Option<Result<(), Error>> {
            None
        }

        fn abandon(&mut self, _: usize) {
            self.pumps_left = 3;
        }

        fn needs_help(&self) -> bool {
            self.pumps_left > 0
        }
    }

    #[test]
    fn abandoned_work_is_seen_through_and_dropped_with_no_further_call() {
        let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
        let (alive, dropped) = mpsc::channel();
        let queue = Queue::new(&endpoint, Countdown::default());
        drop(queue.start(alive, drop));
        assert_eq!(
            dropped.recv_timeout(Duration::from_secs(60)),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }
}
