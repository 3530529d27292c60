//! A completion queue that never overruns.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libfabric_sys::bindgen as sys;
use spin::mutex::SpinMutex;

use crate::device::{Entry, Failure, Id, Result, ensure};

#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct Queue {
    /// Spares a read of an empty queue the lock. It is written only under the lock.
    may_have_news: AtomicBool,
    news: SpinMutex<News>,
}

/// Each with its endpoint.
#[derive(Debug, Default)]
struct News {
    successes: VecDeque<(Id, Entry)>,
    failures: VecDeque<(Id, Failure)>,
}

impl Queue {
    #[inline(always)]
    pub(super) fn push(&self, endpoint: Id, entry: Entry) {
        let mut news = self.news.lock();
        news.successes.push_back((endpoint, entry));
        self.may_have_news.store(true, Relaxed);
    }

    #[cold]
    pub(super) fn fail(&self, endpoint: Id, failure: Failure) {
        let mut news = self.news.lock();
        news.failures.push_back((endpoint, failure));
        self.may_have_news.store(true, Relaxed);
    }

    /// Gives up to `most` successes with their indexes, and counts them. Errors come after all.
    #[inline(always)]
    pub(crate) fn read(&self, most: usize, mut give: impl FnMut(usize, Entry)) -> Result<usize> {
        ensure(self.may_have_news.load(Relaxed), sys::FI_EAGAIN)?;
        let mut news = self.news.lock();
        let mut count = 0;
        while count < most
            && let Some((_, entry)) = news.successes.pop_front()
        {
            give(count, entry);
            count += 1;
        }
        let (has_successes, has_failures) = (!news.successes.is_empty(), !news.failures.is_empty());
        (self.may_have_news).store(has_successes || has_failures, Relaxed);
        match (count, has_successes, has_failures) {
            (0, false, true) => Err(sys::FI_EAVAIL),
            (0, false, false) => Err(sys::FI_EAGAIN),
            _ => Ok(count),
        }
    }

    pub(crate) fn read_error(&self) -> Result<Failure> {
        let failure = self.news.lock().failures.pop_front();
        failure.map(|(_, failure)| failure).ok_or(sys::FI_EAGAIN)
    }

    pub(super) fn discard(&self, endpoint: Id) {
        let mut news = self.news.lock();
        news.successes.retain(|&(id, _)| id != endpoint);
        news.failures.retain(|&(id, _)| id != endpoint);
    }
}
