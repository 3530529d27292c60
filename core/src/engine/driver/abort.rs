//! Closing and aborting: how work in flight is made to let go of the user's memory.
//!
//! The steps are here, and `rdma/abort.rs` has their order. Where one of them fails, only closing the
//! rails can stop that work.

use alloc::vec::Vec;
use core::time::Duration;

use super::Driver;
use crate::base::{ConnectionId, Error, Result};
use crate::conn::role::Exposure;
use crate::mr::MrState;
use crate::platform::Platform;
use crate::transport::{AbortScope, OpKind};

impl<P: Platform> Driver<P> {
    /// Closes a connection that has nothing in flight.
    pub(super) fn close(&mut self, id: ConnectionId, in_abort: bool) {
        // A closing engine would wait for what it owes, though the peer's communicator fails anyway.
        let retransmits = &mut self.failover.retransmits;
        retransmits.forget_owed(&self.conns, in_abort.then_some(id));
        if in_abort {
            self.conns.transport.forget_owed(id);
        }
        self.conns.with(id, |role, cx| cx.close(role, in_abort));
    }

    /// Closes a connection, aborting whatever turns out to be still in flight on it. Returns
    /// whether its `Close` is held back.
    pub(crate) fn abort_and_close(&mut self, id: ConnectionId, in_abort: bool) -> Result<bool> {
        self.catch_up();
        let index = self.conns.with(id, |role, cx| {
            cx.catch_up(role);
            if !role.is_idle() {
                cx.fail(role, Error::Aborted);
            }
            id.index()
        });
        self.quiesce(index.as_slice())?;
        self.close(id, in_abort);
        let may_hold = in_abort && index.is_some() && self.closed_by.is_none();
        let is_held = may_hold && self.conns.hold_close(id.index());
        if !is_held {
            self.post_now(id);
        }
        Ok(is_held)
    }

    /// Fails each connection with work on `mr`, and returns their indices. Afterwards only
    /// transmits that a rail has already taken can refer to it.
    pub(crate) fn abort_users_of(&mut self, mr: &MrState<P>, likeliest: u16) -> Result<Vec<u16>> {
        self.catch_up();
        let mut aborted = self.fail_tagged_users_of(mr);
        aborted.extend(self.fail_if_it_uses(likeliest, mr));
        self.quiesce(&aborted)?;
        let scope = AbortScope::Registration(mr);
        if mr.refs() > self.conns.transport.users_of(&scope).count() {
            let (indices, known) = (self.conns.indices(), aborted.len());
            aborted.extend(indices.filter_map(|index| self.fail_if_it_uses(index, mr)));
            self.quiesce(&aborted[known..])?;
        }
        Ok(aborted)
    }

    fn fail_tagged_users_of(&mut self, mr: &MrState<P>) -> Vec<u16> {
        let queues = self.conns.transport.queues().iter();
        let users: Vec<_> = queues.flat_map(|it| it.tagged_users_of(mr)).collect();
        let fail = |id: ConnectionId| {
            let failed = self
                .conns
                .with(id, |role, cx| cx.fail(role, Error::Aborted));
            failed.map(|()| id.index())
        };
        users.into_iter().filter_map(fail).collect()
    }

    fn fail_if_it_uses(&mut self, index: u16, mr: &MrState<P>) -> Option<u16> {
        let failed = self.conns.at(index, |role, cx| {
            cx.uses(role, mr).then(|| cx.fail(role, Error::Aborted))
        });
        failed.flatten().map(|()| index)
    }

    /// Makes sure that nothing more lands for the connections at `indices`, and frees their buffers.
    fn quiesce(&mut self, indices: &[u16]) -> Result {
        let (mut is_exposed, mut needs_fence) = (false, false);
        for &index in indices {
            match self.conns.at(index, |it, cx| it.exposure(cx.conn)) {
                None | Some(Exposure::None) => {}
                Some(Exposure::Writes { routed_at }) if !self.fence_failed => {
                    is_exposed = true;
                    needs_fence |= self.aborts.needs_fence_for(routed_at);
                }
                Some(_) => return Err(Error::Unsupported("stopping a receive without a fence")),
            }
        }
        if is_exposed {
            self.stop_writes(needs_fence)?;
        }
        for &index in indices {
            self.conns.at(index, |it, cx| it.release_buffers(cx));
        }
        Ok(())
    }

    /// Stops peers' writes as part of a run of aborts, whose last fence serves unless it `needs_fence`.
    pub(super) fn stop_writes(&mut self, needs_fence: bool) -> Result {
        if needs_fence {
            self.fence(self.conns.transport.rails())?;
            let transport = &self.conns.transport;
            self.aborts.note_fence(transport.fences(), transport.now());
        }
        self.aborts.note_aborted_receive(self.conns.transport.now());
        Ok(())
    }

    /// How long to wait for the transmits in `scope` before [stopping](Self::stop_transmits) them, if
    /// any is worth waiting for.
    pub(crate) fn grace_for(&self, scope: &AbortScope<'_, P>) -> Option<Duration> {
        let transport = &self.conns.transport;
        let is_awaited = |kind: OpKind| !kind.is_abandoned() || !transport.limits().can_fence;
        let has_awaited = transport.users_of(scope).any(is_awaited);
        has_awaited.then(|| self.aborts.grace(transport.now()))
    }

    /// Cancels the transmits that refer to memory in `scope`.
    pub(crate) fn stop_transmits(&mut self, scope: &AbortScope<'_, P>) -> Result {
        for rail in self.conns.transport.rails_using(scope).iter() {
            self.cancel_rma(rail)?;
        }
        match self.conns.transport.users_of(scope).next() {
            Some(_) => Err(Error::Unsupported("cancelling a tagged send")),
            None => Ok(()),
        }
    }

    /// Shows the owners of the connections that an abort has failed their errors.
    pub(crate) fn report_aborts(&mut self, aborted: &[u16]) {
        for &index in aborted {
            self.conns.at(index, |role, cx| cx.report_error(role));
        }
    }

    /// Fails every connection, so that each tells its peer.
    pub(crate) fn fail_all(&mut self, error: Error) {
        self.run_commands();
        self.conns.release_closes();
        self.conns.for_each(|role, cx| cx.fail(role, error));
        self.failover.retransmits.forget_owed(&self.conns, None);
    }

    /// Whether a message is still on its way out. Closing the rails would lose it.
    pub(crate) fn is_transmitting(&self) -> bool {
        self.closed_by.is_none()
            && (self.conns.transport.is_transmitting()
                || self.failover.retransmits.len() > 0
                || self.conns.owes_close())
    }

    /// Whether a peer's request may depend on a message that is still on its way out.
    pub(crate) fn owes_peers(&self) -> bool {
        self.conns.transport.owes_peers() || self.failover.retransmits.owes_peers()
    }

    /// Moves the messages in flight to other rails, as there is no time to wait for probes.
    pub(crate) fn hurry_messages(&mut self) {
        self.failover.hurry_messages(&mut self.conns);
    }

    /// Closes the rails, which stops everything, and fails every connection with `error`.
    #[cold]
    pub(crate) fn close_rails(&mut self, error: Error) {
        let error = *self.closed_by.get_or_insert(error);
        self.conns.mailbox.set_closed();
        self.conns.transport.close();
        self.failover.retransmits.clear(&mut self.conns);
        self.fail_all(error);
        self.conns.for_each(|role, cx| role.release_buffers(cx));
        self.conns.mailbox.note_activity();
        self.publish_snapshot();
    }
}

impl<P: Platform> Drop for Driver<P> {
    /// A freelist leaks its blocks rather than free them under an entry, so all are given back.
    fn drop(&mut self) {
        self.close_rails(Error::EngineClosed);
        self.conns.discard_jobs();
    }
}
