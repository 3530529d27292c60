//! Closing and aborting: how work in flight is made to let go of the user's memory.

use alloc::vec::Vec;
use core::time::Duration;

use super::{Driver, Job, Parcel};
use crate::platform::Platform;
use crate::rdma::connection::Role;
use crate::rdma::lane::{Kind, Target};
use crate::rdma::pinned::Pinned;
use crate::rdma::wire::ConnectionId;
use crate::rdma::{Error, Protocol, bits};
use crate::sync::Ordering;

/// How long an abort gives posted transmits to end, before it stops them.
const GRACE: Duration = Duration::from_millis(250);

/// NCCL aborts a communicator one registration at a time. Aborts this close together are one run.
const RUN_GAP_MAX: Duration = Duration::from_secs(1);

/// Late writes could not be fenced off, so only closing the rails will stop them.
pub(in crate::rdma) struct Unfenced;

impl<P: Platform> Driver<P> {
    /// Closes a connection that has nothing in flight.
    pub(super) fn close(&mut self, id: ConnectionId, in_abort: bool) {
        self.disown_failed_adverts();
        if in_abort {
            // A closing engine would wait for them, and the peer's communicator fails in any case.
            (self.io.lanes.iter_mut()).for_each(|lane| lane.disown_adverts(id));
        }
        for Parcel { purpose, .. } in self.outbox.iter_mut().filter(|_| in_abort) {
            if (purpose.kind, purpose.connection) == (Kind::Advert, id) {
                purpose.kind = Kind::Notice;
            }
        }
        self.with(id, |connection, io| {
            connection.close(io, in_abort);
            Ok(())
        });
    }

    /// Closes a connection, aborting whatever turns out to be still in flight on it. Returns
    /// whether its `Close` is held back.
    pub(in crate::rdma) fn abort_and_close(
        &mut self,
        id: ConnectionId,
        in_abort: bool,
    ) -> Result<bool, Unfenced> {
        self.catch_up();
        let closing = self.with(id, |connection, io| {
            if !connection.is_idle() {
                connection.fail(io, Error::Aborted);
            }
            Ok(id.index())
        });
        self.seal_off(closing.as_slice())?;
        self.close(id, in_abort);
        let is_held = in_abort
            && closing.is_some()
            && self.closed_by.is_none()
            && self.hold_close(id.index());
        if !is_held {
            self.visit_now(id);
        }
        Ok(is_held)
    }

    /// Fails each connection with work on `pinned`, and returns their indices. Afterwards only
    /// transmits that a rail has already taken can hold it.
    pub(in crate::rdma) fn abort_users_of(
        &mut self,
        pinned: &Pinned<P>,
        likeliest: u16,
    ) -> Result<Vec<u16>, Unfenced> {
        self.catch_up();
        let mut aborted = self.abort_users_among([likeliest].into_iter(), pinned)?;
        let lanes = self.io.lanes.iter();
        let posted = lanes.flat_map(|lane| lane.holders(Target::Registration(pinned)));
        if pinned.holds() > posted.count() {
            aborted.append(&mut self.abort_users_among(self.indices(), pinned)?);
        }
        Ok(aborted)
    }

    fn abort_users_among(
        &mut self,
        indices: impl Iterator<Item = u16>,
        pinned: &Pinned<P>,
    ) -> Result<Vec<u16>, Unfenced> {
        let abort = |&index: &u16| {
            let aborted = self.at(index, |connection, io| {
                (connection.uses(pinned)).then(|| connection.fail(io, Error::Aborted))
            });
            aborted.flatten().is_some()
        };
        let aborted: Vec<u16> = indices.filter(abort).collect();
        self.seal_off(&aborted).map(|()| aborted)
    }

    /// How long to wait for transmits before [stopping](Self::stop_transmits_of) them. A run of
    /// aborts waits in vain only once.
    pub(in crate::rdma) fn grace(&self) -> Duration {
        let now = self.io.platform.now();
        match self.cancelled_at {
            Some(at) if now.since(at) < RUN_GAP_MAX => Duration::ZERO,
            _ => GRACE,
        }
    }

    /// Whether a transmit that holds memory of `target` is worth waiting for.
    pub(in crate::rdma) fn awaits_transmits_of(&self, target: Target<'_, P>) -> bool {
        let mut holders = self.io.lanes.iter().flat_map(|lane| lane.holders(target));
        holders.any(|kind| kind != Kind::Abandoned || !self.io.bounds.can_fence)
    }

    /// Cancels the transmits that hold memory of `target`. After an error the rails must be closed.
    pub(in crate::rdma) fn stop_transmits_of(
        &mut self,
        target: Target<'_, P>,
    ) -> Result<(), Error> {
        bits(self.io.rails_holding(target)).try_for_each(|rail| self.cancel_rma(rail))?;
        match self.io.rails_holding(target) {
            0 => Ok(()),
            _ => Err(Error::Unsupported("cancelling a tagged send")),
        }
    }

    /// Shows the owners of the connections that an abort has failed their errors.
    pub(in crate::rdma) fn report_aborts(&mut self, aborted: &[u16]) {
        for &index in aborted {
            self.at(index, |connection, io| connection.report_failure(io));
        }
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = u16> + use<P> {
        (0..self.connections.len()).map(|index| index as u16)
    }

    /// Makes sure that nothing more lands for these connections, and frees what they had open.
    fn seal_off(&mut self, ending: &[u16]) -> Result<(), Unfenced> {
        let (mut writable, mut reachable) = (false, false);
        let fences_at_abort = self.rerouting.fences_at_abort;
        for &index in ending {
            self.at(index, |connection, io| {
                if let Role::Receiver(incoming) = &connection.role
                    && incoming.is_writable(&connection.link, io)
                {
                    writable = true;
                    reachable |= incoming.knows_of(fences_at_abort);
                }
            });
        }
        // Until the rails are closed, a fence that failed has left some of the old endpoints open.
        // SENDRECV has no fence. If its receives were cancelled, their messages would pile up.
        if writable && (self.fence_failed || self.io.bounds.protocol == Protocol::SendRecv) {
            return Err(Unfenced);
        }
        if reachable {
            self.fence(u8::MAX).map_err(|_| Unfenced)?;
            (self.rerouting).note_fence(self.io.fences, self.io.platform.now());
        }
        if writable {
            self.rerouting.note_abort(self.io.platform.now());
        }
        ending
            .iter()
            .for_each(|&index| self.abandon_receives(index));
        Ok(())
    }

    fn abandon_receives(&mut self, index: u16) {
        self.at(index, |connection, io| {
            if let Role::Receiver(incoming) = &mut connection.role {
                incoming.abandon(io);
            }
        });
    }

    /// Fails every connection, so that each tells its peer.
    pub(in crate::rdma) fn fail_all(&mut self, error: Error) {
        self.obey();
        self.release_closes();
        for index in self.indices() {
            self.at(index, |connection, io| connection.fail(io, error));
        }
        self.disown_failed_adverts();
    }

    /// Whether a message is still on its way out. Closing the rails would lose it.
    pub(in crate::rdma) fn is_transmitting(&self) -> bool {
        let owes_farewell = |&index: &u16| {
            self.connections[usize::from(index)]
                .as_ref()
                .is_some_and(|connection| connection.owes_farewell())
        };
        self.closed_by.is_none()
            && (self.io.lanes.iter().any(|lane| lane.is_transmitting())
                || !self.outbox.is_empty()
                || self.to_visit.iter().any(owes_farewell))
    }

    /// Whether a peer's send may depend on a message that is still on its way out.
    pub(in crate::rdma) fn is_advertising(&self) -> bool {
        let matters = |parcel: &Parcel<P>| parcel.purpose.kind == Kind::Advert;
        self.io.lanes.iter().any(|lane| lane.is_advertising()) || self.outbox.iter().any(matters)
    }

    /// Closes the rails, which stops everything, and fails every connection with `error`.
    #[cold]
    pub(in crate::rdma) fn close_rails(&mut self, error: Error) {
        let error = *self.closed_by.get_or_insert(error);
        self.mailbox.closed.store(true, Ordering::Relaxed);
        for lane in &mut self.io.lanes {
            lane.close().for_each(|packet| self.io.packets.put(packet));
        }
        for parcel in self.outbox.drain(..) {
            self.io.recycle(parcel.packet);
        }
        self.fail_all(error);
        self.indices()
            .for_each(|index| self.abandon_receives(index));
        self.post_bulletin();
    }
}

impl<P: Platform> Drop for Driver<P> {
    /// A freelist leaks its blocks rather than free them under an entry, so all are given back.
    fn drop(&mut self) {
        self.close_rails(Error::EngineClosed);
        while let Some(job) = self
            .overflow
            .pop_front()
            .or_else(|| self.mailbox.jobs.pop())
        {
            if let Job::Resolve(packet) = job {
                self.io.packets.put(packet);
            }
        }
    }
}
