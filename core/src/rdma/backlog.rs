//! The connects that wait for each of an engine's listeners.

use alloc::collections::VecDeque;
use core::mem;

use hashbrown::HashTable;

use crate::base::{Error, ProtocolId, heap};
use crate::sync::{FallibleArc, Mutex};
use crate::wire::Connect;

/// The most connects that wait for one listener's `accept`. Any more are refused.
const BACKLOG_MAX: usize = 4096;

/// A repeated `Connect` is recognized for at least this many others, and at most twice as many.
const CONNECTS_REMEMBERED: usize = if cfg!(loom) { 3 } else { 7168 };

/// A connect that waits for its listener.
pub(super) struct Waiting {
    pub(super) connect: Connect,
    /// How often accepting it has failed.
    pub(super) failures: u8,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Waiting>,
    /// Whether a connect could be neither kept nor refused, for want of memory.
    has_lost_connect: bool,
    /// The protocol of the last peer that could not connect.
    reject: Option<ProtocolId>,
    is_closed: bool,
}

pub(super) struct Backlog {
    queue: Mutex<Queue>,
    /// An agent's connects never wait here: upkeep accepts them.
    pub(super) is_agent: bool,
}

impl Backlog {
    /// Returns false if the connect must be refused: the listener has closed, or there is no room.
    pub(super) fn push(&self, waiting: Waiting) -> bool {
        let queue = &mut *self.queue.lock();
        let has_room = !queue.is_closed
            && queue.waiting.len() < BACKLOG_MAX
            && queue.waiting.try_reserve(1).is_ok();
        queue.waiting.extend(has_room.then_some(waiting));
        has_room
    }

    pub(super) fn pop(&self) -> Option<Waiting> {
        self.queue.lock().waiting.pop_front()
    }

    pub(super) fn note_lost_connect(&self) {
        self.queue.lock().has_lost_connect = true;
    }

    pub(super) fn note_reject(&self, theirs: ProtocolId) {
        self.queue.lock().reject = Some(theirs);
    }

    /// Gives the error of each of those once.
    pub(super) fn check(&self, mismatch: impl FnOnce(ProtocolId) -> Error) -> Result<(), Error> {
        if mem::take(&mut self.queue.lock().has_lost_connect) {
            return Err(Error::OutOfMemory);
        }
        let reject = self.queue.lock().reject.take();
        reject.map(mismatch).map_or(Ok(()), Err)
    }
}

/// The backlogs, by their listeners' tokens, which are as good as random.
pub(super) struct Listeners {
    open: Mutex<HashTable<(u64, FallibleArc<Backlog>)>>,
    /// The latest connects, and those before them. Failover may deliver a `Connect` twice, even after
    /// its listener has closed.
    seen: Mutex<[HashTable<u64>; 2]>,
}

impl Listeners {
    pub(super) fn new() -> Self {
        Self {
            open: Mutex::new(HashTable::new()),
            seen: Mutex::new([(); 2].map(|()| HashTable::with_capacity(CONNECTS_REMEMBERED))),
        }
    }

    pub(super) fn open(&self, token: u64, is_agent: bool) -> Result<FallibleArc<Backlog>, Error> {
        let queue = Mutex::new(Queue::default());
        let backlog = heap::share(Backlog { queue, is_agent })?;
        let mut open = self.open.lock();
        open.try_reserve(1, |it| it.0).map_err(heap::exhausted)?;
        open.insert_unique(token, (token, backlog.clone()), |it| it.0);
        Ok(backlog)
    }

    pub(super) fn find(&self, token: u64) -> Option<FallibleArc<Backlog>> {
        Some(self.open.lock().find(token, |it| it.0 == token)?.1.clone())
    }

    /// Afterwards nothing more enters that listener's backlog.
    pub(super) fn close(&self, token: u64) {
        if let Ok(entry) = self.open.lock().find_entry(token, |it| it.0 == token) {
            let ((_, backlog), _) = entry.remove();
            backlog.queue.lock().is_closed = true;
        }
    }

    /// Returns whether `connect` has been noted for the listener with `token`. If not, and `to_note`, it is now.
    pub(super) fn is_repeat(&self, token: u64, connect: &Connect, to_note: bool) -> bool {
        // The multiplication spreads a connection's serial number over the bits that the table uses.
        let name = (token ^ connect.from.get())
            .rotate_right(u16::BITS)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let [latest, earlier] = &mut *self.seen.lock();
        let is_repeat = [&*latest, earlier]
            .iter()
            .any(|seen| seen.find(name, |&it| it == name).is_some());
        if !is_repeat && to_note {
            if latest.len() == CONNECTS_REMEMBERED {
                mem::swap(latest, earlier);
                latest.clear();
            }
            latest.insert_unique(name, name, |&it| it);
        }
        is_repeat
    }
}
