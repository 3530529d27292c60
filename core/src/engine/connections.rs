//! An engine's connections, over the transport that they share.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use arrayvec::ArrayVec;

use super::connection::{AnyRole, Connection};
use super::mailbox::{JOBS_MAX, Job, Mailbox};
use super::protocols::{Cx, DynRole, Protocols};
use crate::base::timeouts::CLOSE_BATCH;
use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, Result, rarely};
use crate::conn::Conn;
use crate::conn::role::Context;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::{rma, write};
use crate::stats::{ConnectionCounts, ConnectionName, Event};
use crate::sync::Arc;
use crate::time::Instant;
use crate::transport::{OpQueue, Transport};

type WriteCx<'a, P> = Context<'a, P, write::Shared<P>>;

/// A pass over the queue stops once this many connections have stayed pending, as all those to a
/// silent peer do.
const STILL_PENDING_MAX: usize = 64;

const CLOSE_BATCH_MAX: usize = 64;

pub(super) struct Connections<P: Platform> {
    pub(super) transport: Transport<P>,
    pub(super) protocols: Protocols<P>,
    pub(super) mailbox: Arc<Mailbox<P>>,
    /// Jobs that the mailbox has yet to take. It never grows: no receive is reposted while it
    /// [holds a packet](Self::holds_packet), and [`JOBS_MAX`] bounds the other jobs.
    outbox: VecDeque<Job<P>>,
    /// By index, with capacity for all from the start.
    table: Vec<Option<Connection<P>>>,
    /// The indices of closed connections whose `Close` is held back, and until when.
    held_closes: ArrayVec<u16, CLOSE_BATCH_MAX>,
    closes_due_at: Instant,
}

impl<P: Platform> Connections<P> {
    pub(super) fn new(
        transport: Transport<P>,
        protocols: Protocols<P>,
        mailbox: Arc<Mailbox<P>>,
    ) -> Self {
        Self {
            outbox: VecDeque::with_capacity(transport.sum(|it| it.receives) + JOBS_MAX),
            transport,
            protocols,
            mailbox,
            table: Vec::with_capacity(MAX_CONNECTIONS as usize),
            held_closes: ArrayVec::new(),
            closes_due_at: Instant(0),
        }
    }

    pub(super) fn install(&mut self, connection: Connection<P>) {
        let index = connection.conn().id().index();
        if self.table.len() <= index.into() {
            self.table.resize_with(usize::from(index) + 1, || None);
        }
        let other = self.table[usize::from(index)].replace(connection);
        debug_assert!(other.is_none(), "an index has one owner");
        self.mark_pending(index);
    }

    /// How many indices have been in use.
    pub(super) fn len(&self) -> usize {
        self.table.len()
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = u16> + use<P> {
        (0..self.len()).map(|index| index as u16)
    }

    /// Connection `id`, unless it is gone.
    pub(super) fn get(&self, id: ConnectionId) -> Option<&Conn<P>> {
        conn_at(&self.table, id.index()).filter(|conn| conn.id() == id)
    }

    pub(super) fn route_of(&self, id: ConnectionId) -> Option<SharedRoute<P>> {
        self.get(id).map(|conn| conn.route().clone())
    }

    pub(super) fn queue(&mut self, rail: usize) -> &mut OpQueue<P> {
        self.transport.queue(rail)
    }

    /// The connection at `index`, if there is one.
    #[inline(always)]
    pub(super) fn context(&mut self, index: u16) -> Option<(AnyRole<'_, P>, Cx<'_, P>)> {
        let (conn, role) = self.table.get_mut(usize::from(index))?.as_mut()?.split();
        Some((
            role,
            Cx::new(conn, &mut self.transport, &mut self.protocols),
        ))
    }

    /// Connection `id`, unless it has ended.
    #[inline(always)]
    pub(super) fn live(&mut self, id: ConnectionId) -> Option<(AnyRole<'_, P>, Cx<'_, P>)> {
        let found = self.context(id.index());
        found
            .filter(|(_, cx)| cx.conn.id() == id && !cx.conn.has_ended())
            .or_else(|| rarely(None))
    }

    /// Acts on the connection at `index`, if there is one.
    pub(super) fn at<T>(
        &mut self,
        index: u16,
        action: impl FnOnce(&mut DynRole<P>, &mut Cx<'_, P>) -> T,
    ) -> Option<T> {
        let (role, mut cx) = self.context(index)?;
        Some(action(role.into_dyn(), &mut cx))
    }

    /// Acts on every connection.
    pub(super) fn for_each(&mut self, mut action: impl FnMut(&mut DynRole<P>, &mut Cx<'_, P>)) {
        for index in self.indices() {
            self.at(index, &mut action);
        }
    }

    /// Acts on connection `id`, unless it is gone.
    pub(super) fn with<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut DynRole<P>, &mut Cx<'_, P>) -> T,
    ) -> Option<T> {
        self.get(id)?;
        self.at(id.index(), action)
    }

    /// As [`with`](Self::with), for an action whose error fails the connection.
    pub(super) fn try_with<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut DynRole<P>, &mut Cx<'_, P>) -> Result<T>,
    ) -> Option<T> {
        self.with(id, |role, cx| {
            let outcome = action(role, cx);
            cx.check(role, outcome)
        })?
    }

    /// Connection `id`, if it is a sender under RDMA and has not ended.
    #[inline(always)]
    pub(super) fn write_sender(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut write::Sender<P>, WriteCx<'_, P>)> {
        match self.live(id)? {
            (AnyRole::WriteSender(sender), cx) => Some((&mut sender.sends, cx.into_part())),
            _ => None,
        }
    }

    /// Connection `id`, if it is such a receiver.
    pub(super) fn write_receiver(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut write::Receiver<P>, WriteCx<'_, P>)> {
        match self.live(id)? {
            (AnyRole::WriteReceiver(receiver), cx) => Some((receiver, cx.into_part())),
            _ => None,
        }
    }

    /// What posts the one-sided operations of connection `id`, if that has any and has not ended.
    #[inline(always)]
    pub(super) fn initiator(
        &mut self,
        id: ConnectionId,
    ) -> Option<(&mut rma::Initiator, Context<'_, P, rma::Shared<P>>)> {
        match self.live(id)? {
            (AnyRole::Initiator(initiator), cx) => Some((initiator, cx.into_part())),
            (AnyRole::WriteSender(sender), cx) => Some((&mut sender.one_sided, cx.into_part())),
            _ => None,
        }
    }

    pub(super) fn mark_pending(&mut self, index: u16) {
        self.at(index, |_, cx| cx.mark_pending());
    }

    pub(super) fn fail(&mut self, id: ConnectionId, error: impl FnOnce(&Conn<P>) -> Error) {
        self.with(id, |role, cx| cx.fail(role, error(cx.conn)));
    }

    /// Leaves `job` to other threads. Unless it has a packet, it is given back if too many wait.
    pub(super) fn hand_over(&mut self, job: Job<P>) -> Option<Job<P>> {
        if self.outbox.len() >= JOBS_MAX && !matches!(job, Job::Resolve(_)) {
            return Some(job);
        }
        self.outbox.push_back(job);
        self.post_jobs();
        None
    }

    pub(super) fn report(&mut self, event: Event) {
        self.hand_over(Job::Report(event));
    }

    pub(super) fn post_jobs(&mut self) {
        while let Some(job) = self.outbox.pop_front() {
            if let Err(job) = self.mailbox.jobs.try_push(job) {
                return self.outbox.push_front(job);
            }
        }
    }

    pub(super) fn unposted_jobs(&self) -> usize {
        self.outbox.len()
    }

    pub(super) fn holds_packet(&self) -> bool {
        let has_packet = |job: &Job<P>| matches!(job, Job::Resolve(_));
        !self.outbox.is_empty() && self.outbox.iter().any(has_packet)
    }

    /// Drops every job, as the engine is gone.
    pub(super) fn discard_jobs(&mut self) {
        while let Some(job) = self.outbox.pop_front().or_else(|| self.mailbox.jobs.pop()) {
            if let Job::Resolve(packet) = job {
                self.transport.recycle(packet);
            }
        }
    }

    /// Whether a queued connection has yet to post its `Close`.
    pub(super) fn owes_close(&self) -> bool {
        let owes = |&index| conn_at(&self.table, index).is_some_and(Conn::owes_close);
        self.transport.pending.iter().any(owes)
    }

    /// Holds back the `Close` of the connection at `index`, which was queued last, if another has only
    /// just left. Returns whether it is held.
    ///
    /// In an abort NCCL frees GPU memory between two connections, so each would otherwise wake upkeep
    /// and the NIC for itself.
    pub(super) fn hold_close(&mut self, index: u16) -> bool {
        let now = self.transport.now();
        if now >= self.closes_due_at || self.held_closes.is_full() {
            self.closes_due_at = now.plus(CLOSE_BATCH);
            self.release_closes();
            return false;
        }
        let pending = &mut self.transport.pending;
        let is_last = pending.pop_back_if(|last| *last == index).is_some();
        if is_last {
            self.at(index, |_, cx| cx.conn.note_dequeued());
            self.held_closes.push(index);
        }
        is_last
    }

    pub(super) fn release_closes_if_due(&mut self, now: Instant) {
        if now >= self.closes_due_at {
            self.release_closes();
        }
    }

    pub(super) fn release_closes(&mut self) {
        for index in self.held_closes.take() {
            self.mark_pending(index);
        }
    }

    /// Has up to `count_max` queued connections post what they owe, and hands finished ones to upkeep.
    pub(super) fn post_pending(&mut self, count_max: usize) {
        let mut still_pending = 0;
        for _ in 0..count_max.min(self.transport.pending.len()) {
            let may_go_on = still_pending < STILL_PENDING_MAX;
            let Some(index) = self.transport.pending.pop_front_if(|_| may_go_on) else {
                return;
            };
            let is_pending = self.at(index, |role, cx| {
                cx.conn.note_dequeued();
                cx.post_pending(role);
                cx.conn.is_pending()
            });
            still_pending += usize::from(is_pending == Some(true) || !self.drop_if_finished(index));
        }
    }

    /// Hands the connection at `index` to upkeep, if it is finished. Returns false if there is no room
    /// for that, so that it stays pending.
    fn drop_if_finished(&mut self, index: u16) -> bool {
        let finished = self.table[usize::from(index)].take_if(|it| it.conn().is_finished());
        let Some(Job::Drop(refused)) = finished.and_then(|it| self.hand_over(Job::Drop(it))) else {
            return true;
        };
        self.install(refused);
        false
    }

    /// Copies the engine's figures to where other threads read them. Returns false while one is reading.
    pub(super) fn publish_snapshot(&mut self, counts: ConnectionCounts) -> bool {
        let Some(mut snapshot) = self.mailbox.snapshot.try_lock() else {
            return false;
        };
        snapshot.connections = counts;
        snapshot.without_rma_target = self.transport.without_rma_target();
        snapshot.loopbacks_down = self.transport.loopback().peer().disabled();
        self.transport.stats().copy_to(&mut snapshot, |name| {
            let conn = conn_at(&self.table, name.index())?;
            (ConnectionName::of(conn.id()) == name).then(|| conn.route().host())
        });
        true
    }
}

fn conn_at<P: Platform>(table: &[Option<Connection<P>>], index: u16) -> Option<&Conn<P>> {
    Some(table.get(usize::from(index))?.as_ref()?.conn())
}
