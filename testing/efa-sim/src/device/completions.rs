//! Completion queues, and the contexts that operations hold until they are read (points 5, 12, 15).

use std::collections::VecDeque;
use std::time::Instant;

use libfabric_sys::bindgen as sys;

use super::{Device, Id, Result, ensure, limits};
use crate::gpu::{self, Flush};
use crate::memory::Span;
use crate::quotas::Resource;
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Release};
use crate::wire::Name;

const CONTEXT_FILL: u8 = 0xef;

#[derive(Debug)]
pub(super) struct Queue {
    pub(super) domain: Id,
    depth: usize,
    pub(super) entries: VecDeque<Completion>,
    /// How many of them, at the back, have come since the last read.
    unseen: usize,
    /// A read has stopped at an error. Until it is taken, EFA keeps the queue locked.
    pub(super) error_announced: bool,
    pub(super) was_read: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Completion {
    /// The endpoint, or `None` once that has been closed.
    pub(super) endpoint: Option<Id>,
    pub(crate) context: Option<Span>,
    pub(crate) flags: u32,
    pub(crate) len: usize,
    /// The bytes that a receive had no room for.
    pub(crate) overflow: usize,
    pub(crate) immediate: u32,
    pub(crate) tag: u64,
    pub(crate) status: Status,
    /// The sender of a message or an immediate.
    pub(super) from: Option<Name>,
    /// Whether reading it frees a slot in the receive queue.
    pub(super) took_receive: bool,
    /// The GPU flush that takes effect when the client reads this completion, and no sooner.
    pub(super) flush: Option<Flush>,
}

/// What the client learns of an operation.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Entry {
    pub(crate) context: usize,
    pub(crate) flags: u32,
    pub(crate) immediate: u32,
    pub(crate) len: usize,
    pub(crate) tag: u64,
}

/// What the client learns of an operation that failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    pub(crate) entry: Entry,
    pub(crate) status: Status,
    /// The bytes that a receive had no room for.
    pub(crate) overflow: usize,
}

impl Failure {
    pub(crate) fn of(entry: Entry, status: Status) -> Self {
        Self {
            entry,
            status,
            overflow: 0,
        }
    }
}

fn is_lent(context: &Span) -> bool {
    context.len() > 0
}

impl Completion {
    fn entry(&self) -> Entry {
        Entry {
            context: self.context.map_or(0, Span::address),
            flags: self.flags,
            immediate: self.immediate,
            len: self.len,
            tag: self.tag,
        }
    }

    fn ends_transmit(&self) -> bool {
        self.flags & (sys::FI_SEND | sys::FI_WRITE | sys::FI_READ) != 0
    }
}

impl Device {
    pub(crate) fn open_queue(&mut self, domain: Id, depth: usize) -> Result<Id> {
        let depth = match self.domains[domain].fabric {
            Fabric::Efa => depth.max(limits::TRANSMITS + limits::RECEIVES),
            Fabric::Direct => depth,
        };
        self.take_quota(domain, Resource::CompletionQueue)?;
        Ok(self.queues.insert(Queue {
            domain,
            depth,
            entries: VecDeque::new(),
            unseen: 0,
            error_announced: false,
            was_read: false,
        }))
    }

    pub(crate) fn close_queue(&mut self, queue: Id) -> Result<()> {
        let is_bound = (self.endpoints.iter()).any(|(_, it)| it.queues().any(|id| id == queue));
        ensure(!is_bound, sys::FI_EBUSY)?;
        let queue = self.queues.remove(queue);
        self.give_quota_back(queue.domain, Resource::CompletionQueue);
        Ok(())
    }

    pub(crate) fn fabric_of_queue(&self, queue: Id) -> Fabric {
        self.domains[self.queues[queue].domain].fabric
    }

    /// Takes up to `count` successes, each with the slot of its source, stopping at the first error.
    pub(crate) fn read_queue(
        &mut self,
        id: Id,
        count: usize,
        now: Instant,
    ) -> Result<Vec<(Entry, Option<usize>)>> {
        self.progress_queue(id, now);
        let queue = &mut self.queues[id];
        queue.unseen = 0;
        let is_success = |entry: &Completion| entry.status == Status::Success;
        if !is_success(queue.entries.front().ok_or(sys::FI_EAGAIN)?) {
            queue.error_announced = true;
            return Err(sys::FI_EAVAIL);
        }
        let mut successes = Vec::new();
        while successes.len() < count
            && let Some(entry) = self.queues[id].entries.pop_front_if(|it| is_success(it))
        {
            self.retire(&entry);
            successes.push((entry.entry(), self.source_of(&entry)));
        }
        Ok(successes)
    }

    /// Takes the error that a read has stopped at. `efa` also gives one that it has moved to its
    /// own queue, if that is next.
    pub(crate) fn read_error(&mut self, queue: Id) -> Result<Failure> {
        let is_efa = self.fabric_of_queue(queue) == Fabric::Efa;
        let queue = &mut self.queues[queue];
        let is_next = is_efa
            && queue.entries.len() > queue.unseen
            && queue.entries[0].status != Status::Success;
        ensure(
            std::mem::take(&mut queue.error_announced) || is_next,
            sys::FI_EAGAIN,
        )?;
        let entry = queue.entries.pop_front().ok_or(sys::FI_EAGAIN)?;
        self.retire(&entry);
        Ok(Failure {
            overflow: entry.overflow,
            ..Failure::of(entry.entry(), entry.status)
        })
    }

    pub(super) fn check_strict(&self, status: Status) {
        if self.settings.strict && status.is_clients_fault() {
            let (point, words) = status.rule();
            broken(point, words.to_string_lossy());
        }
    }

    pub(super) fn complete(&mut self, entry: Completion) {
        // A probe can always race its peer's close or deregistration, so that is not the client's
        // fault.
        let is_probe = entry.flags & sys::FI_WRITE != 0 && entry.len == 0;
        if !(is_probe
            && matches!(
                entry.status,
                Status::UnknownInitiator | Status::BadRemoteRegion
            ))
        {
            self.check_strict(entry.status);
        }
        let is_from_peer = entry.flags & sys::FI_REMOTE_WRITE != 0;
        if entry.context.is_none() && entry.status == Status::Success && !is_from_peer {
            return self.retire(&entry);
        }
        let endpoint = &self.endpoints[entry.endpoint.expect("only open endpoints complete")];
        let queue = match entry.ends_transmit() {
            true => endpoint.transmit_queue,
            false => endpoint.receive_queue,
        };
        let queue = &mut self.queues[queue.expect("an enabled endpoint has its queues")];
        if queue.entries.len() == queue.depth {
            let depth = queue.depth;
            broken(12, format!("a completion queue of {depth} entries overran"));
        }
        queue.entries.push_back(entry);
        queue.unseen += 1;
    }

    /// Gives back what the operation held.
    fn retire(&mut self, entry: &Completion) {
        if let Some(endpoint) = entry.endpoint.map(|id| &mut self.endpoints[id]) {
            endpoint.transmits_taken -= usize::from(entry.ends_transmit());
            endpoint.receives_taken -= usize::from(entry.took_receive);
        }
        if let Some(context) = entry.context.filter(is_lent)
            && !(context.is_mapped() && context.read().iter().all(|&byte| byte == CONTEXT_FILL))
        {
            broken(5, "a context was changed or freed before its completion");
        }
        self.forget_context(entry.context);
        if let Some(flush) = entry.flush {
            gpu::memory().end_flush(flush);
        }
    }

    /// Returns what the completion will carry: nothing if a success goes unreported, and an empty
    /// span if the context is only a number.
    pub(super) fn hold_context(&mut self, endpoint: Id, context: Option<Span>) -> Option<Span> {
        if self.options(endpoint).fabric == Fabric::Efa {
            return context.map(|context| context.part(0..0));
        }
        let context = context.filter(|context| context.address() != 0)?;
        let (address, reach) = (context.address(), context.len() - 1);
        let near = address.saturating_sub(reach)..=address.saturating_add(reach);
        match self.contexts.range(near).next() {
            None => self.contexts.insert(address),
            Some(&held) if held == address => {
                broken(5, "a context was posted again before its completion")
            }
            Some(_) => broken(5, "a context overlaps another, so is no fi_context2"),
        };
        context.write(&[CONTEXT_FILL; size_of::<sys::fi_context2>()]);
        Some(context)
    }

    pub(super) fn forget_context(&mut self, context: Option<Span>) {
        if let Some(context) = context.filter(is_lent) {
            self.contexts.remove(&context.address());
        }
    }

    /// Drops the unread completions of a closed endpoint, but for those that `efa` has already
    /// moved to its own queue: at the last read, or in an old release while closing.
    pub(super) fn discard_completions(&mut self, queue: Id, endpoint: Id, fabric: Fabric) {
        let entries = std::mem::take(&mut self.queues[queue].entries);
        let moved = match (fabric, self.settings.release) {
            (Fabric::Direct, _) => 0,
            (Fabric::Efa, Release::V1_22) => entries.len(),
            (Fabric::Efa, _) => entries.len().saturating_sub(self.queues[queue].unseen),
        };
        for (index, mut entry) in entries.into_iter().enumerate() {
            if entry.endpoint.take_if(|id| *id == endpoint).is_some() && index >= moved {
                self.forget_context(entry.context);
            } else {
                self.queues[queue].entries.push_back(entry);
            }
        }
        self.queues[queue].unseen = self.queues[queue].entries.len() - moved;
    }
}
