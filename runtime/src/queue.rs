//! One end of a connection, with the operations that wait to be posted on it and their buffers.
//!
//! The layer below says "not yet" and leaves retrying to its caller. Here that is done for the
//! user, in order: by any test on the connection, and by the upkeep thread if there is none.

use std::collections::VecDeque;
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
    unposted: VecDeque<usize>,
    posted: VecDeque<usize>,
    /// Whether the upkeep thread has been asked to retry.
    retrying: bool,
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
        self.post();
    }

    fn post(&mut self) {
        let mut blocked = Vec::new();
        self.unposted.retain(|&key| {
            let Operation { work, stage, .. } = &mut self.operations[key];
            if blocked.contains(&work.lane()) {
                return true;
            }
            match work.post(&mut self.end) {
                Ok(None) => blocked.push(work.lane()),
                Ok(Some(id)) => {
                    *stage = Stage::Posted(id);
                    self.posted.push_back(key);
                }
                Err(error) => *stage = Stage::Ended(Err(error)),
            }
            matches!(stage, Stage::Unposted)
        });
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
            unposted: VecDeque::new(),
            posted: VecDeque::new(),
            retrying: false,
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
        let mut state = lock(&self.state);
        let key = state.operations.insert(Operation {
            work,
            stage: Stage::Unposted,
            abandoned: false,
        });
        state.unposted.push_back(key);
        state.post();
        if !state.unposted.is_empty() && !std::mem::replace(&mut state.retrying, true) {
            let queue = Arc::downgrade(self);
            self.endpoint
                .repeat(move || queue.upgrade().is_some_and(|queue| queue.retry()));
        }
        let mut claim = Claim {
            queue: Arc::clone(self),
            key: Some(key),
        };
        Request::new(&self.endpoint, move || Ok(claim.test()?.map(result)))
    }

    /// Returns whether anything is still unposted.
    fn retry(&self) -> bool {
        let mut state = lock(&self.state);
        state.pump();
        state.retrying = !state.unposted.is_empty();
        state.retrying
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
        } else {
            state.unposted.retain(|&unposted| unposted != key);
            state.operations.remove(key);
        }
    }
}
