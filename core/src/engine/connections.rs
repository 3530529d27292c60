//! An engine's connections, over the transport that they share.
//!
//! A connection is reached only through a closure. Afterwards an error fails it, and whatever it has
//! left pending puts it in a queue, so no caller can forget either.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use arrayvec::ArrayVec;

use super::connection::{AnyRole, Connection, Cx, DynRole};
use super::mailbox::{JOBS_MAX, Job, Mailbox};
use crate::base::heap::Box;
use crate::base::timeouts::CLOSE_BATCH;
use crate::base::{ConnectionId, Error, MAX_CONNECTIONS, Result, rarely};
use crate::conn::Conn;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::protocol::write;
use crate::stats::{ConnectionCounts, ConnectionName, Event};
use crate::sync::Arc;
use crate::time::Instant;
use crate::transport::{OpQueue, Transport};

/// A pass over the queue stops once this many connections have stayed pending, as all those to a
/// silent peer do.
const STILL_PENDING_MAX: usize = 64;

const CLOSE_BATCH_MAX: usize = 64;

pub(super) struct Connections<P: Platform> {
    pub(super) transport: Transport<P>,
    pub(super) write: write::Shared<P>,
    pub(super) mailbox: Arc<Mailbox<P>>,
    /// Jobs that the mailbox has yet to take. It never grows: no receive is reposted while it
    /// [holds a packet](Self::holds_packet), and [`JOBS_MAX`] bounds the other jobs.
    outbox: VecDeque<Job<P>>,
    /// By index, with capacity for all from the start.
    table: Vec<Option<Box<Connection<P>>>>,
    /// The indices of those with something to post or a deadline. Each keeps its own posts, so one
    /// peer that takes nothing holds up no other.
    pending: VecDeque<u16>,
    /// The indices of closed connections whose `Close` is held back, and until when.
    held_closes: ArrayVec<u16, CLOSE_BATCH_MAX>,
    closes_due_at: Instant,
}

/// Defines a method that acts on a connection in one role, unless it has ended or has another.
macro_rules! with_role {
    ($($name:ident: $variant:ident($role:ty),)*) => {$(
        #[inline(always)]
        pub(super) fn $name<T>(
            &mut self,
            id: ConnectionId,
            action: impl FnOnce(&mut $role, &mut Cx<'_, P>) -> Result<T>,
        ) -> Option<T> {
            self.with(
                id,
                #[inline(always)]
                |role, cx| match role {
                    AnyRole::$variant(role) if !cx.conn.has_ended() => action(role, cx).map(Some),
                    _ => rarely(Ok(None)),
                },
            )?
        }
    )*};
}

impl<P: Platform> Connections<P> {
    pub(super) fn new(
        transport: Transport<P>,
        write: write::Shared<P>,
        mailbox: Arc<Mailbox<P>>,
    ) -> Self {
        Self {
            outbox: VecDeque::with_capacity(transport.sum(|it| it.receives) + JOBS_MAX),
            transport,
            write,
            mailbox,
            table: Vec::with_capacity(MAX_CONNECTIONS as usize),
            pending: VecDeque::with_capacity(MAX_CONNECTIONS as usize),
            held_closes: ArrayVec::new(),
            closes_due_at: Instant(0),
        }
    }

    pub(super) fn install(&mut self, connection: Box<Connection<P>>) {
        let index = connection.conn.id().index();
        if self.table.len() <= index.into() {
            self.table.resize_with(usize::from(index) + 1, || None);
        }
        let other = self.table[usize::from(index)].replace(connection);
        debug_assert!(other.is_none(), "an index has one owner");
        self.at(index, |_, _| ());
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

    /// Acts on the connection at `index`, if there is one.
    #[inline(always)]
    pub(super) fn at<T>(
        &mut self,
        index: u16,
        action: impl FnOnce(&mut AnyRole<P>, &mut Cx<'_, P>) -> T,
    ) -> Option<T> {
        let Some(Some(connection)) = self.table.get_mut(usize::from(index)) else {
            return rarely(None);
        };
        let Connection { conn, role, .. } = &mut **connection;
        let mut cx = Cx::new(conn, &mut self.transport, &mut self.write);
        let result = action(role, &mut cx);
        if connection.conn.has_pending() && !connection.is_queued {
            connection.is_queued = true;
            enqueue(&mut self.pending, index);
        }
        Some(result)
    }

    /// Acts on every connection.
    pub(super) fn for_each(&mut self, mut action: impl FnMut(&mut AnyRole<P>, &mut Cx<'_, P>)) {
        for index in self.indices() {
            self.at(index, &mut action);
        }
    }

    /// Acts on connection `id`, unless it is gone. An error fails the connection.
    #[inline(always)]
    pub(super) fn with<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut AnyRole<P>, &mut Cx<'_, P>) -> Result<T>,
    ) -> Option<T> {
        self.at(
            id.index(),
            #[inline(always)]
            |role, cx| match cx.conn.id() == id {
                true => action(role, cx)
                    .map_err(|error| cx.reborrow().fail(role.as_dyn(), error))
                    .ok(),
                false => rarely(None),
            },
        )?
    }

    /// As [`with`](Self::with), for an action that cannot fail and needs no particular role.
    pub(super) fn with_any<T>(
        &mut self,
        id: ConnectionId,
        action: impl FnOnce(&mut DynRole<P>, &mut Cx<'_, P>) -> T,
    ) -> Option<T> {
        self.with(id, |role, cx| Ok(action(role.as_dyn(), cx)))
    }

    with_role! {
        with_write_sender: WriteSender(write::Sender<P>),
        with_write_receiver: WriteReceiver(write::Receiver<P>),
    }

    pub(super) fn fail(&mut self, id: ConnectionId, error: impl FnOnce(&Conn<P>) -> Error) {
        self.with_any(id, |role, cx| cx.fail(role, error(cx.conn)));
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

    pub(super) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// The index of the connection at `position` in the queue.
    pub(super) fn pending_at(&self, position: usize) -> u16 {
        self.pending[position]
    }

    /// Whether a queued connection has yet to post its `Close`.
    pub(super) fn owes_close(&self) -> bool {
        let owes = |&index| conn_at(&self.table, index).is_some_and(Conn::owes_close);
        self.pending.iter().any(owes)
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
        let is_last = self.pending.pop_back_if(|last| *last == index).is_some();
        if let (true, Some(connection)) = (is_last, &mut self.table[usize::from(index)]) {
            connection.conn.postpone();
            connection.is_queued = false;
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
            self.at(index, |_, cx| cx.conn.mark_pending());
        }
    }

    /// Has up to `count_max` queued connections post what they owe, and hands finished ones to upkeep.
    pub(super) fn post_pending(&mut self, count_max: usize) {
        let mut count = count_max.min(self.pending.len());
        let mut still_pending = 0;
        while count > 0
            && still_pending < STILL_PENDING_MAX
            && let Some(index) = self.pending.pop_front()
        {
            self.at(index, |role, cx| cx.post_pending(role.as_dyn()));
            if self.stays_queued(index) {
                self.pending.push_back(index);
                still_pending += 1;
            }
            count -= 1;
        }
    }

    /// Whether the connection at `index` has more to post, or is finished and found no room to be dropped.
    fn stays_queued(&mut self, index: u16) -> bool {
        let entry = &mut self.table[usize::from(index)];
        if let Some(finished) = entry.take_if(|it| it.conn.is_finished()) {
            let Some(Job::Drop(finished)) = self.hand_over(Job::Drop(finished)) else {
                return false;
            };
            self.table[usize::from(index)] = Some(finished);
            return true;
        }
        entry.as_mut().is_some_and(|connection| {
            connection.is_queued = connection.conn.has_pending();
            connection.is_queued
        })
    }

    /// Copies the engine's figures to where other threads read them. Returns false while one is reading.
    pub(super) fn publish_snapshot(&mut self, counts: ConnectionCounts) -> bool {
        let Some(mut snapshot) = self.mailbox.snapshot.try_lock() else {
            return false;
        };
        snapshot.connections = counts;
        snapshot.without_rma_target = self.transport.without_rma_target();
        self.transport.stats().copy_to(&mut snapshot, |name| {
            let conn = conn_at(&self.table, name.index())?;
            (ConnectionName::of(conn.id()) == name).then(|| conn.route().host())
        });
        true
    }
}

fn conn_at<P: Platform>(table: &[Option<Box<Connection<P>>>], index: u16) -> Option<&Conn<P>> {
    Some(&table.get(usize::from(index))?.as_ref()?.conn)
}

#[cold]
fn enqueue(pending: &mut VecDeque<u16>, index: u16) {
    pending.push_back(index);
}
