//! A connect or an accept, which goes ahead whether or not its request is being tested.

use std::sync::{Arc, Mutex};

use crate::devices::EngineLease;
use crate::error::TransferError;
use crate::lock::lock;
use crate::request::Request;

pub(crate) type Outcome<T> = Result<T, TransferError>;

struct Handshake<T> {
    /// Dropped once there is an outcome, so that there is never a second.
    poll: Option<Box<dyn FnMut() -> Option<Outcome<T>> + Send>>,
    outcome: Option<Outcome<T>>,
}

impl<T> Handshake<T> {
    fn is_pending(&mut self) -> bool {
        if let Some(outcome) = self.poll.as_mut().and_then(|poll| poll()) {
            (self.poll, self.outcome) = (None, Some(outcome));
        }
        self.poll.is_some()
    }
}

/// Ties a request to its handshake. If the request is dropped, the outcome goes to `give_back`.
struct PendingHandshake<T, F: FnMut(Outcome<T>)> {
    handshake: Arc<Mutex<Handshake<T>>>,
    give_back: F,
}

impl<T, F: FnMut(Outcome<T>)> PendingHandshake<T, F> {
    fn test(&self) -> Option<Outcome<T>> {
        let mut handshake = lock(&self.handshake);
        handshake.is_pending();
        handshake.outcome.take()
    }
}

impl<T, F: FnMut(Outcome<T>)> Drop for PendingHandshake<T, F> {
    fn drop(&mut self) {
        let mut handshake = lock(&self.handshake);
        handshake.poll = None;
        handshake.outcome.take().map(&mut self.give_back);
    }
}

/// Calls `poll` until it has an outcome, which `wrap` turns into the request's result. If the
/// request is dropped first, the outcome goes to `give_back`.
pub(crate) fn start<T: Send + 'static, R: 'static>(
    lease: &Arc<EngineLease>,
    poll: impl FnMut() -> Option<Outcome<T>> + Send + 'static,
    wrap: fn(&Arc<EngineLease>, T) -> R,
    give_back: impl FnMut(Outcome<T>) + Send + 'static,
) -> Request<R> {
    let handshake = Arc::new(Mutex::new(Handshake {
        poll: Some(Box::new(poll)),
        outcome: None,
    }));
    let for_upkeep = Arc::downgrade(&handshake);
    lease.on_upkeep(move || {
        for_upkeep
            .upgrade()
            .is_some_and(|it| lock(&it).is_pending())
    });
    let (pending, own) = (
        PendingHandshake {
            handshake,
            give_back,
        },
        Arc::clone(lease),
    );
    Request::new(lease, move || {
        Ok(pending.test().transpose()?.map(|end| wrap(&own, end)))
    })
}
