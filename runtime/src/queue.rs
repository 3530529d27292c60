//! One end of a connection, with the operations that wait to be posted on it and their buffers.
//!
//! The layer below says "not yet" and leaves helped to its caller. Here that is done for the
//! user, in order: by any test on the connection, and by the upkeep thread if there is none.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::{Arc, Mutex};

use slab::Slab;

use crate::raw::RequestId;
use crate::{Endpoint, Request, TransferError, lock};

/// An operation, with the buffers that it owns.
pub(crate) trait Work: Send + 'static {
    /// The end of a connection that it is posted on.
    type End: Send + 'static;

    /// Operations in one lane are posted in order. One that must wait holds up only its own lane.
    fn lane(&self) -> Option<i32>;

    fn post(&self, end: &mut Self::End) -> Result<Option<RequestId>, TransferError>;

    /// Returns whether it is done, and if so has set its buffers' lengths.
    fn test(&mut self, end: &mut Self::End, id: RequestId) -> Result<bool, TransferError>;
}

#[derive(Clone, Copy)]
enum Stage {
    Unposted,
    Posted(RequestId),
    Ended(Result<(), TransferError>),
}

struct Operation<W> {
    work: W,
    stage: Stage,
    /// Whether its request has been dropped.
    abandoned: bool,
}

struct State<W: Work> {
    /// Declared first: closing it stops what is in flight, and then the buffers can go.
    end: W::End,
    operations: Slab<Operation<W>>,
    /// By lane. None is empty.
    unposted: BTreeMap<Option<i32>, VecDeque<usize>>,
    posted: VecDeque<usize>,
    /// How many of those have no request any more.
    abandoned: usize,
    /// Whether the upkeep thread has been asked to help.
    helped: bool,
}

impl<W: Work> State<W> {
    /// Tests posted operations in turn until one is not done, and posts what it can. Each round
    /// starts with another, so that ids are freed even if their requests are not being tested.
    fn pump(&mut self) {
        while let Some(key) = self.posted.pop_front() {
            if !self.test(key) {
                self.posted.push_back(key);
                break;
            }
        }
        let mut unposted = mem::take(&mut self.unposted);
        unposted.retain(|_, lane| {
            while lane.front().is_some_and(|&key| self.post(key)) {
                lane.pop_front();
            }
            !lane.is_empty()
        });
        self.unposted = unposted;
    }

    /// Returns false if the operation must be offered again later.
    fn post(&mut self, key: usize) -> bool {
        let Operation { work, stage, .. } = &mut self.operations[key];
        match work.post(&mut self.end) {
            Ok(None) => return false,
            Ok(Some(id)) => {
                *stage = Stage::Posted(id);
                self.posted.push_back(key);
            }
            Err(error) => *stage = Stage::Ended(Err(error)),
        }
        true
    }

    /// Whether there is work that no request's tests can be counted on to do.
    fn needs_help(&self) -> bool {
        !self.unposted.is_empty() || self.abandoned > 0
    }

    /// Returns whether a posted operation has ended.
    fn test(&mut self, key: usize) -> bool {
        let operation = &mut self.operations[key];
        if let Stage::Posted(id) = operation.stage {
            match operation.work.test(&mut self.end, id) {
                Ok(false) => return false,
                outcome => operation.stage = Stage::Ended(outcome.map(drop)),
            }
        }
        if operation.abandoned {
            self.operations.remove(key);
            self.abandoned -= 1;
        }
        true
    }
}

pub(crate) struct Queue<W: Work> {
    state: Mutex<State<W>>,
    /// After `state`, which must be dropped while the endpoint is open.
    endpoint: Endpoint,
}

impl<W: Work> Queue<W> {
    pub(crate) fn new(endpoint: &Endpoint, end: W::End) -> Arc<Self> {
        let state = State {
            end,
            operations: Slab::new(),
            unposted: BTreeMap::new(),
            abandoned: 0,
            posted: VecDeque::new(),
            helped: false,
        };
        Arc::new(Self {
            state: Mutex::new(state),
            endpoint: endpoint.clone(),
        })
    }

    pub(crate) fn with_end<T>(&self, action: impl FnOnce(&mut W::End) -> T) -> T {
        action(&mut lock(&self.state).end)
    }

    /// Starts `work`. Once it has succeeded, `result` makes the request's result from it.
    pub(crate) fn start<T: 'static>(self: &Arc<Self>, work: W, result: fn(W) -> T) -> Request<T> {
        let (mut state, lane) = (lock(&self.state), work.lane());
        let key = state.operations.insert(Operation {
            work,
            stage: Stage::Unposted,
            abandoned: false,
        });
        if state.unposted.contains_key(&lane) || !state.post(key) {
            state.unposted.entry(lane).or_default().push_back(key);
            self.ask_for_help(&mut state);
        }
        let mut claim = Claim {
            queue: Arc::clone(self),
            key: Some(key),
        };
        Request::new(&self.endpoint, move || Ok(claim.test()?.map(result)))
    }

    /// Has the upkeep thread pump this queue for as long as that is needed.
    fn ask_for_help(self: &Arc<Self>, state: &mut State<W>) {
        if mem::replace(&mut state.helped, true) {
            return;
        }
        let queue = Arc::downgrade(self);
        self.endpoint.repeat(move || {
            queue.upgrade().is_some_and(|queue| {
                let mut state = lock(&queue.state);
                state.pump();
                state.helped = state.needs_help();
                state.helped
            })
        });
    }
}

/// A request's claim on its operation.
struct Claim<W: Work> {
    queue: Arc<Queue<W>>,
    key: Option<usize>,
}

impl<W: Work> Claim<W> {
    fn test(&mut self) -> Result<Option<W>, TransferError> {
        let key = self.key.ok_or(TransferError::UnknownRequest)?;
        let mut state = lock(&self.queue.state);
        state.pump();
        let own = |state: &State<W>| state.operations[key].stage;
        if matches!(own(&state), Stage::Posted(_)) && state.posted.len() > 1 && state.test(key) {
            state.posted.retain(|&posted| posted != key);
        }
        let Stage::Ended(outcome) = own(&state) else {
            return Ok(None);
        };
        self.key = None;
        let work = state.operations.remove(key).work;
        outcome.map(|()| Some(work))
    }
}

impl<W: Work> Drop for Claim<W> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let mut state = lock(&self.queue.state);
        if let Stage::Posted(_) = state.operations[key].stage {
            state.operations[key].abandoned = true;
            state.abandoned += 1;
            return self.queue.ask_for_help(&mut state);
        }
        let lane = state.operations.remove(key).work.lane();
        if let Some(waiting) = state.unposted.get_mut(&lane) {
            waiting.retain(|&unposted| unposted != key);
            if waiting.is_empty() {
                state.unposted.remove(&lane);
            }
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

    /// Is posted at once, is done at its third test, and hangs up when it is dropped.
    struct Countdown {
        tests: u8,
        _alive: mpsc::Sender<()>,
    }

    impl Work for Countdown {
        type End = ();

        fn lane(&self) -> Option<i32> {
            None
        }

        fn post(&self, (): &mut ()) -> Result<Option<RequestId>, TransferError> {
            Ok(Some(RequestId(0)))
        }

        fn test(&mut self, (): &mut (), _: RequestId) -> Result<bool, TransferError> {
            self.tests += 1;
            Ok(self.tests == 3)
        }
    }

    #[test]
    fn abandoned_work_is_seen_through_and_dropped_with_no_further_call() {
        let endpoint = Runtime::new(Config::loopback(1)).unwrap().open(0).unwrap();
        let (queue, (_alive, dropped)) = (Queue::new(&endpoint, ()), mpsc::channel());
        drop(queue.start(Countdown { tests: 0, _alive }, drop));
        assert_eq!(
            dropped.recv_timeout(Duration::from_secs(60)),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
    }
}
