//! Where finished transfers wait for their queues.

use alloc::vec::Vec;

use super::step::{Owner, Request};
use super::table::{Fifo, Table};
use crate::base::{Error, MAX_INLINE_BYTES, MAX_NOTIFICATION_BYTES, Result, heap};

/// Names one of an engine's queues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueId(pub(super) u32);

/// The engine's transfers, and its queues' lists of those that have finished.
#[derive(Default)]
pub(crate) struct Completions {
    pub(super) requests: Table<Request>,
    /// Each has room for the longest, so that none grows.
    buffers: Table<Vec<u8>>,
    /// By queue, its transfers that have finished.
    finished: Table<Fifo>,
}

impl Completions {
    pub(crate) fn open_queue(&mut self) -> Result<QueueId> {
        self.finished.take().map(QueueId)
    }

    /// Its transfers go on, and nobody hears how they end.
    pub(crate) fn close_queue(&mut self, queue: QueueId) {
        self.collect(queue, |_, _| {});
        self.finished.free(queue.0);
        for index in self.requests.indices() {
            let owner = &mut self.requests[index].owner;
            if matches!(owner, Owner::Queue(its, _) if *its == queue.0) {
                *owner = Owner::Gone;
            }
        }
    }

    /// A blank record for a transfer of `owner`.
    #[inline(always)]
    pub(super) fn start(&mut self, owner: Owner) -> Result<u32> {
        let index = self.requests.take()?;
        let request = &mut self.requests[index];
        (
            request.owner,
            request.steps,
            request.len,
            request.has_started,
        ) = (owner, 0, 0, false);
        (request.notice, request.error, request.delaying_cancel) = (None, None, 0);
        Ok(index)
    }

    /// Gives the transfer at `index` a copy of `bytes`.
    pub(super) fn keep_bytes(&mut self, index: u32, bytes: &[u8]) -> Result {
        if bytes.is_empty() {
            return Ok(());
        }
        let buffer = self.buffers.take()?;
        self.requests[index].buffer = Some(buffer);
        let buffer = &mut self.buffers[buffer];
        buffer.clear();
        (buffer.try_reserve(MAX_INLINE_BYTES.max(MAX_NOTIFICATION_BYTES)))
            .map_err(heap::exhausted)?;
        heap::extend(buffer, bytes)
    }

    pub(super) fn bytes(&self, index: u32) -> &[u8] {
        self.requests[index]
            .buffer
            .map_or(&[], |it| &self.buffers[it])
    }

    /// Hands the transfer at `index` to its queue, or frees it if it has none.
    #[inline(always)]
    pub(super) fn finish(&mut self, index: u32) {
        let request = &mut self.requests[index];
        if let Some(buffer) = request.buffer.take() {
            self.buffers.free(buffer);
        }
        let Owner::Queue(queue, ticket) = core::mem::take(&mut request.owner) else {
            return self.requests.free(index);
        };
        request.ticket = ticket;
        self.finished[queue].push(&mut self.requests, index);
    }

    /// The index of the unfinished transfer that `queue` knows as `ticket`, and that of its connection.
    pub(crate) fn find(&self, queue: QueueId, ticket: u32) -> Option<(u32, u16)> {
        let is_it = |&index: &u32| self.requests[index].owner == Owner::Queue(queue.0, ticket);
        let index = self.requests.indices().find(is_it)?;
        Some((index, self.requests[index].link))
    }

    /// Tells the queue of the transfer at `index` that it has failed, though its record stays. Without memory
    /// for that, the queue hears when the record goes.
    pub(super) fn report_early(&mut self, index: u32) {
        if let Ok(report) = self.start(Owner::Gone) {
            self.requests[report].owner =
                core::mem::replace(&mut self.requests[index].owner, Owner::Gone);
            self.requests[report].error = self.requests[index].error;
            self.finish(report);
        }
    }

    /// Gives `take` the number and the error of each of the finished transfers of `queue`.
    #[inline(always)]
    pub(crate) fn collect(&mut self, queue: QueueId, mut take: impl FnMut(u32, Option<&Error>)) {
        let finished = &mut self.finished[queue.0];
        while let Some(index) = finished.pop(&mut self.requests) {
            let request = &self.requests[index];
            take(request.ticket, request.error.as_ref());
            self.requests.free(index);
        }
    }
}
