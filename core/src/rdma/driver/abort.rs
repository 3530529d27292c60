//! Closing and aborting: how work in flight is made to let go of the user's memory.

use alloc::vec::Vec;
use core::time::Duration;

use super::repairs::Repair;
use super::{Driver, Job, Parcel};
use crate::platform::Platform;
use crate::rdma::connection::{Connection, Role};
use crate::rdma::io::Io;
use crate::rdma::lane::Kind;
use crate::rdma::pinned::Pinned;
use crate::rdma::wire::ConnectionId;
use crate::rdma::{Error, Protocol, bits};
use crate::sync::Ordering;

/// Aborts come in runs, and each would need a fence of its own if the remaining senders learnt of
/// the last one at once. So they are told only after a pause in the run, or after the longer time.
const REROUTE_DELAY: Duration = Duration::from_millis(10);
const REROUTE_DELAY_MAX: Duration = Duration::from_millis(500);

/// Late writes could not be fenced off, so only closing the rails will stop them.
pub(in crate::rdma) struct Unfenced;

impl<P: Platform> Driver<P> {
    /// Closes a connection that has nothing in flight.
    pub(super) fn close(&mut self, id: ConnectionId, in_abort: bool) {
        self.disown_failed_adverts();
        self.repeat_adverts(id.index(), |_, _| true);
        self.with(id, |connection, io| {
            connection.close(io, in_abort);
            Ok(())
        });
    }

    /// Closes a connection, aborting whatever turns out to be still in flight on it.
    pub(in crate::rdma) fn abort_and_close(
        &mut self,
        id: ConnectionId,
        in_abort: bool,
    ) -> Result<(), Unfenced> {
        self.progress_fully();
        let closing = self.with(id, |connection, io| {
            if !connection.is_idle() {
                connection.fail(io, Error::Aborted);
            }
            Ok(id.index())
        });
        self.seal_off(closing.as_slice())?;
        self.close(id, in_abort);
        self.visit(usize::MAX);
        Ok(())
    }

    /// Fails each connection with work on `pinned`. Afterwards only operations that a rail has
    /// already taken can hold it.
    pub(in crate::rdma) fn abort_users_of(&mut self, pinned: &Pinned<P>) -> Result<(), Unfenced> {
        self.progress_fully();
        let abort = |connection: &mut Connection<P>, io: &mut Io<P>| {
            connection
                .uses(pinned)
                .then(|| connection.fail(io, Error::Aborted))
        };
        let aborted: Vec<u16> = self
            .indices()
            .filter(|&index| self.at(index, abort).flatten().is_some())
            .collect();
        self.io
            .lanes
            .iter_mut()
            .for_each(|lane| lane.shake_off_abandoned(pinned));
        self.seal_off(&aborted)
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = u16> + use<P> {
        (0..self.connections.len()).map(|index| index as u16)
    }

    /// Makes sure that nothing more lands for these connections, and frees what they had open.
    fn seal_off(&mut self, ending: &[u16]) -> Result<(), Unfenced> {
        let (mut writable, mut reachable) = (false, false);
        for &index in ending {
            self.at(index, |connection, io| {
                if let Role::Receiver(incoming) = &connection.role
                    && incoming.is_writable(&connection.link, io)
                {
                    writable = true;
                    reachable |= incoming.is_reachable(io);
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
            self.io.fences_at_abort = self.io.fences;
            self.io.fenced_at = self.io.platform.now();
        }
        if writable {
            let io = &mut self.io;
            io.reroute_at = io
                .platform
                .now()
                .plus(REROUTE_DELAY)
                .min(io.fenced_at.plus(REROUTE_DELAY_MAX));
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

    /// Stops every write to this engine on `rails` that is under way or yet to come, until its
    /// sender has been told of the new landing endpoints. Aborted connections never are.
    ///
    /// After an error the rails must be closed.
    pub(super) fn fence(&mut self, rails: u8) -> Result<(), Error> {
        if core::mem::replace(&mut self.fence_failed, true) {
            return Err(Error::EngineClosed);
        }
        let count = self.io.lanes.len();
        self.io.own_landings.suspend();
        for rail in bits(rails).filter(|&rail| rail < count) {
            // Closing may lose unread immediates, and each loss costs a round trip.
            self.drain(rail);
            self.io.fences += u32::from(self.io.lanes[rail].fence()?);
            self.repairs.note_done(Repair::Fence, rail);
            // A receipt must count all that arrived: the sender writes the rest again, and that
            // must not land after a forgotten immediate has completed its receive.
            let depth = self.queue_depth(rail);
            if depth > 0 && self.drain(rail) == depth {
                return Err(Error::Unsupported(
                    "a completion queue that cannot be emptied",
                ));
            }
        }
        if self.io.lanes.iter().all(|lane| lane.is_sealed()) {
            return Err(Error::Unsupported(
                "no rail can open an endpoint to take writes",
            ));
        }
        self.fence_failed = false;
        // Without them, copies go through the stable endpoints.
        _ = (self.io.own_landings).renew(&self.io.loopback, &self.io.lanes);
        for index in self.indices() {
            self.at(index, |connection, _| {
                connection.link.needs_visit |=
                    matches!(&connection.role, Role::Receiver(incoming) if incoming.follows_fences());
            });
        }
        Ok(())
    }

    /// See [`Lane::shake_off_writes`](crate::rdma::lane::Lane::shake_off_writes).
    pub(in crate::rdma) fn shake_off_writes(&mut self, pinned: &Pinned<P>) {
        self.io
            .lanes
            .iter_mut()
            .for_each(|lane| lane.shake_off_writes(pinned));
    }

    /// Fails every connection, so that each tells its peer.
    pub(in crate::rdma) fn fail_all(&mut self, error: Error) {
        self.obey();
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

    /// Whether a NIC is still copying an eager message into a buffer of connection `id`.
    pub(in crate::rdma) fn is_copying_for(&self, id: ConnectionId) -> bool {
        self.io.lanes.iter().any(|lane| lane.is_copying_for(id))
    }

    /// Closes the rails, which stops everything, and fails every connection with `error`.
    #[cold]
    pub(in crate::rdma) fn close_rails(&mut self, error: Error) {
        let error = *self.closed_by.get_or_insert(error);
        self.mailbox.closed.store(true, Ordering::Relaxed);
        for lane in &mut self.io.lanes {
            lane.close()
                .filter_map(|casualty| casualty.packet)
                .for_each(|packet| self.io.packets.put(packet));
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
