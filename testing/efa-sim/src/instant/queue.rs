//! A completion queue that never overruns.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libfabric_sys::bindgen as sys;
use spin::mutex::SpinMutex;

use super::PackedName;
use crate::device::{Entry, Failure, Id, Result, ensure};

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Queue {
    /// Lets a read of an empty queue skip the lock. It is written only under the lock.
    may_have_entries: AtomicBool,
    entries: SpinMutex<Entries>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Success {
    pub(super) endpoint: Id,
    /// The sender of a message or an immediate.
    pub(super) from: PackedName,
    pub(crate) entry: Entry,
}

/// The unread completions, each with its endpoint.
#[derive(Debug, Default)]
struct Entries {
    successes: VecDeque<Success>,
    failures: VecDeque<(Id, Failure)>,
}

impl Queue {
    #[inline(always)]
    pub(super) fn push(&self, endpoint: Id, from: PackedName, entry: Entry) {
        let mut entries = self.entries.lock();
        entries.successes.push_back(Success {
            endpoint,
            from,
            entry,
        });
        self.may_have_entries.store(true, Relaxed);
    }

    #[cold]
    pub(super) fn fail(&self, endpoint: Id, failure: Failure) {
        let mut entries = self.entries.lock();
        entries.failures.push_back((endpoint, failure));
        self.may_have_entries.store(true, Relaxed);
    }

    /// Gives up to `most` successes with their indexes, and counts them. Errors come after all.
    #[inline(always)]
    pub(crate) fn read(&self, most: usize, mut give: impl FnMut(usize, Success)) -> Result<usize> {
        ensure(self.may_have_entries.load(Relaxed), sys::FI_EAGAIN)?;
        let mut entries = self.entries.lock();
        let mut count = 0;
        while count < most
            && let Some(success) = entries.successes.pop_front()
        {
            give(count, success);
            count += 1;
        }
        let (has_successes, has_failures) =
            (!entries.successes.is_empty(), !entries.failures.is_empty());
        (self.may_have_entries).store(has_successes || has_failures, Relaxed);
        match (count, has_successes, has_failures) {
            (0, false, true) => Err(sys::FI_EAVAIL),
            (0, false, false) => Err(sys::FI_EAGAIN),
            _ => Ok(count),
        }
    }

    pub(crate) fn read_error(&self) -> Result<Failure> {
        let failure = self.entries.lock().failures.pop_front();
        failure.map(|(_, failure)| failure).ok_or(sys::FI_EAGAIN)
    }

    pub(super) fn discard(&self, endpoint: Id) {
        let mut entries = self.entries.lock();
        entries.successes.retain(|it| it.endpoint != endpoint);
        entries.failures.retain(|&(id, _)| id != endpoint);
    }
}
