//! What an agent's peers, regions and transfers share: its queue, and the transfers under way.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use slab::Slab;

use super::address::{Address, Notification};
use crate::devices::EngineLease;
use crate::error::{Error, TransferError};
use crate::gpu::GpuDirect;
use crate::lock::lock;
use crate::raw::{self, TransferId};

enum Stage {
    /// It keeps its link open.
    Running(TransferId, Arc<raw::Link>),
    Ended(Result<(), TransferError>),
}

struct Entry {
    stage: Stage,
    deadline: Option<(Instant, Duration)>,
    /// Set once it has been cancelled for that.
    timed_out: Option<Duration>,
    is_abandoned: bool,
}

struct State {
    queue: raw::Queue,
    transfers: Slab<Entry>,
    notifications: VecDeque<Notification>,
    /// Whether the upkeep thread is calling [`Shared::upkeep`].
    has_upkeep: bool,
}

/// Declared in the order in which they must be dropped.
pub(super) struct Shared {
    state: Mutex<State>,
    pub(super) raw: raw::Agent,
    pub(super) address: Address,
    /// The same, as it comes before each notification.
    pub(super) address_bytes: Vec<u8>,
    pub(super) gpu: Option<GpuDirect>,
    pub(super) lease: Arc<EngineLease>,
}

impl Shared {
    pub(super) fn open(
        lease: Arc<EngineLease>,
        name: &str,
        gpu: Option<GpuDirect>,
    ) -> Result<Arc<Self>, Error> {
        let raw = lease.engine.open_agent(0)?;
        let (handle, name) = (raw.handle(), name.to_owned());
        let address = Address { handle, name };
        Ok(Arc::new(Self {
            state: Mutex::new(State {
                queue: lease.engine.open_queue()?,
                transfers: Slab::new(),
                notifications: VecDeque::new(),
                has_upkeep: false,
            }),
            raw,
            address_bytes: address.to_bytes(),
            address,
            gpu,
            lease,
        }))
    }

    /// Starts `transfer`, and returns its key.
    pub(super) fn start(
        self: &Arc<Self>,
        link: &Arc<raw::Link>,
        transfer: Result<raw::Transfer<'_>, TransferError>,
        timeout: Option<Duration>,
    ) -> usize {
        let mut state = lock(&self.state);
        let stage = match transfer.and_then(|it| state.queue.submit(link, 0, it)) {
            Ok(id) => Stage::Running(id, Arc::clone(link)),
            Err(error) => Stage::Ended(Err(error)),
        };
        let key = state.transfers.insert(Entry {
            stage,
            deadline: timeout.and_then(|it| Some((Instant::now().checked_add(it)?, it))),
            timed_out: None,
            is_abandoned: false,
        });
        if !mem::replace(&mut state.has_upkeep, true) {
            drop(state);
            let shared = Arc::downgrade(self);
            (self.lease).on_upkeep(move || shared.upgrade().is_some_and(|it| it.upkeep()));
        }
        key
    }

    /// Moves on the transfers that nobody tests, and keeps their deadlines. Returns whether any is running.
    fn upkeep(&self) -> bool {
        let (state, now) = (&mut *lock(&self.state), Instant::now());
        let (queue, mut is_any_running) = (&mut state.queue, false);
        state.transfers.retain(|_, entry| {
            let is_running = entry.test(queue, &self.lease).is_none();
            if let Some((_, timeout)) = entry.deadline.take_if(|it| is_running && it.0 <= now) {
                entry.timed_out = Some(timeout);
                entry.cancel(queue);
            }
            is_any_running |= is_running;
            is_running || !entry.is_abandoned
        });
        state.has_upkeep = is_any_running;
        is_any_running
    }

    /// How the transfer with `key` has ended, if it has.
    pub(super) fn test(&self, key: usize) -> Result<Option<()>, Error> {
        let state = &mut *lock(&self.state);
        let entry = &mut state.transfers[key];
        match (entry.test(&mut state.queue, &self.lease), entry.timed_out) {
            (Some(Err(TransferError::Cancelled)), Some(timeout)) => Err(Error::TimedOut(timeout)),
            (outcome, _) => Ok(outcome.transpose()?),
        }
    }

    pub(super) fn cancel(&self, key: usize) {
        let state = &mut *lock(&self.state);
        state.transfers[key].cancel(&mut state.queue);
    }

    pub(super) fn cancel_all_on(&self, link: &Arc<raw::Link>) {
        let state = &mut *lock(&self.state);
        for (_, entry) in &mut state.transfers {
            if matches!(&entry.stage, Stage::Running(_, its) if Arc::ptr_eq(its, link)) {
                entry.cancel(&mut state.queue);
            }
        }
    }

    /// Nobody will ask after the transfer with `key` again.
    pub(super) fn abandon(&self, key: usize) {
        let transfers = &mut lock(&self.state).transfers;
        match transfers[key].stage {
            Stage::Running(..) => transfers[key].is_abandoned = true,
            Stage::Ended(_) => drop(transfers.remove(key)),
        }
    }

    /// Polls once, and fails if nothing can come any more.
    pub(super) fn progress(&self) -> Result<(), Error> {
        lock(&self.state).queue.progress();
        match self.lease.engine.is_closed() {
            true => Err(TransferError::EngineClosed.into()),
            false => Ok(()),
        }
    }

    pub(super) fn put_back(&self, notification: Notification) {
        lock(&self.state).notifications.push_front(notification);
        self.lease.wake_requests();
    }

    /// The oldest notification, without a poll.
    pub(super) fn take_notification(&self) -> Option<Notification> {
        let notifications = &mut lock(&self.state).notifications;
        if notifications.is_empty() {
            self.raw
                .take_notifications(|_, message| match Notification::read(message) {
                    Some(notification) => notifications.push_back(notification),
                    None => {
                        multirail_telemetry::warn!("Dropped a notification that names no sender")
                    }
                });
        }
        notifications.pop_front()
    }
}

impl Entry {
    fn test(
        &mut self,
        queue: &mut raw::Queue,
        lease: &EngineLease,
    ) -> Option<Result<(), TransferError>> {
        let outcome = match self.stage {
            Stage::Running(id, _) => queue.test(id).map(|it| it.then_some(())).transpose()?,
            Stage::Ended(outcome) => return Some(outcome),
        };
        // A clone may be asleep, and a transfer can end with no activity, as when it is cancelled unposted.
        lease.wake_requests();
        self.stage = Stage::Ended(outcome);
        Some(outcome)
    }

    fn cancel(&mut self, queue: &mut raw::Queue) {
        self.deadline = None;
        if let Stage::Running(id, _) = self.stage {
            queue.cancel(id);
        }
    }
}
