//! The calls of agents, links, queues and regions, once they have the engine's lock.

use alloc::boxed::Box;

use super::Driver;
use crate::base::{ConnectionId, Error, Result, rarely};
use crate::conn::Conn;
use crate::engine::connection::AnyRole;
use crate::engine::protocols::Protocols;
use crate::mr::UserMemory;
use crate::platform::Platform;
use crate::protocol::rma::{self, Counters, QueueId, Transfer};
use crate::wire::{Location, RegionId};

impl<P: Platform> Driver<P> {
    pub(crate) fn rma(&mut self) -> &mut rma::Shared<P> {
        &mut self.conns.protocols.rma
    }

    pub(crate) fn open_agent(&mut self, token: u64) -> Result {
        let Protocols { write, rma } = &mut self.conns.protocols;
        rma.immediates.set_budget(|| write.give_up_immediates());
        rma.inboxes.open(token)
    }

    /// Closes the links that have come to the agent with `token`.
    pub(crate) fn close_agent(&mut self, token: u64) {
        self.catch_up();
        for index in self.conns.indices() {
            if let Some((AnyRole::Target(target), mut cx)) = self.conns.context(index)
                && target.agent() == token
                && !cx.conn.has_ended()
            {
                cx.close(target, false);
            }
        }
        self.rma().inboxes.close(token);
        self.post_pending(usize::MAX);
    }

    /// Closes link `id` if it is idle. Otherwise it fails the link, and returns true.
    pub(crate) fn abort_link(&mut self, id: ConnectionId) -> bool {
        self.catch_up();
        let is_busy = match self.conns.initiator(id) {
            Some((initiator, cx)) => initiator.has_work_to_abort(&cx),
            None => self.conns.get(id).is_some_and(Conn::withholds_error),
        };
        match is_busy {
            true => self.conns.fail(id, |_| Error::Aborted),
            false => self.close_link(id),
        }
        is_busy
    }

    /// Closes link `id`, whose transmits have ended.
    pub(crate) fn close_link(&mut self, id: ConnectionId) {
        self.report_aborts(&[id.index()]);
        self.close(id, false);
        self.post_now(id);
    }

    /// Has link `id` take `transfer`, for the queue and with the number in `owner`. After an error it has not.
    #[inline(always)]
    pub(crate) fn submit(
        &mut self,
        id: ConnectionId,
        owner: (QueueId, u32),
        stream: u16,
        transfer: &Transfer<'_>,
    ) -> Result {
        match self.conns.initiator(id) {
            Some((initiator, mut cx)) => initiator.submit(&mut cx, owner, stream, transfer),
            None => {
                Err((rarely(&self.conns).get(id).and_then(Conn::error)).unwrap_or(Error::Aborted))
            }
        }
    }

    /// Cancels the transfer that `queue` knows as `ticket`, unless it has ended or its link has.
    pub(crate) fn cancel(&mut self, queue: QueueId, ticket: u32) {
        if let Some((request, link)) = self.rma().completions.find(queue, ticket)
            && let Some((AnyRole::Initiator(initiator), cx)) = self.conns.context(link)
            && !cx.conn.has_ended()
        {
            initiator.cancel(&mut cx.into_part(), request);
        }
    }

    /// Makes a region of `memory`, and returns how peers name it and its first byte.
    pub(crate) fn export_region(
        &mut self,
        memory: &UserMemory<P>,
        counters: &mut Option<Box<dyn Counters>>,
    ) -> Result<(RegionId, Location)> {
        let id = self.rma().regions.reserve()?;
        let (start, lock) = (memory.memory().start, self.conns.transport.lock_token());
        let exported = memory
            .export(lock)
            .ok_or(Error::BadRange { start, len: 0 })?;
        let location = exported.location();
        self.rma().regions.insert(id, exported, counters.take());
        Ok((id, location))
    }

    /// Takes a region out of use, and tells the initiators that could reach it. Returns the engine's count of
    /// withdrawals, and what is to be dropped outside the lock.
    pub(crate) fn withdraw(&mut self, id: RegionId) -> (u32, Option<Box<dyn Counters>>) {
        self.catch_up();
        let counters = self
            .conns
            .protocols
            .rma
            .withdraw(id, &mut self.conns.transport);
        let withdrawals = self.rma().regions.withdrawals();
        for index in self.conns.indices() {
            if self.is_exposed(index, withdrawals) {
                self.conns.mark_pending(index);
            }
        }
        self.post_pending(usize::MAX);
        (withdrawals, counters)
    }

    /// Whether the connection at `index` is a target whose initiator can reach a region of the first so many
    /// `withdrawals`.
    fn is_exposed(&mut self, index: u16, withdrawals: u32) -> bool {
        let Some((AnyRole::Target(target), cx)) = self.conns.context(index) else {
            return false;
        };
        target.is_exposed(&cx.into_part(), withdrawals)
    }

    /// Whether an initiator that is there has yet to answer those `withdrawals`.
    pub(crate) fn awaits_release(&mut self, withdrawals: u32) -> bool {
        (self.conns.indices()).any(|index| self.is_exposed(index, withdrawals))
    }

    /// Stops the initiators that have not answered. After an error the rails must be closed.
    pub(crate) fn end_withdrawal(&mut self, withdrawals: u32) -> Result {
        let needs_fence = self.awaits_release(withdrawals) || self.rma().has_stray_writes();
        match self.closed_by {
            Some(_) => Ok(()),
            None if self.fence_failed => Err(Error::EngineClosed),
            None => self.stop_writes(needs_fence),
        }
    }
}
