//! Messages and eager copies whose posting has failed, and which are posted again or fail soon.

use alloc::collections::VecDeque;
use core::mem;

use crate::base::timeouts::CLOSE_AFTER_ERROR;
use crate::base::{ConnectionId, Error};
use crate::conn::Conn;
use crate::engine::connections::Connections;
use crate::mr::Packet;
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::rail::{Post, RailError};
use crate::time::Instant;
use crate::transport::{Op, OpKind};

struct Retransmit<P: Platform> {
    route: SharedRoute<P>,
    op: Op,
    packet: Option<Packet<P>>,
    /// Set if it is not to be posted again: when it fails its connection, and with what.
    fail_at: Option<(Instant, RailError)>,
    /// Whether a tick has found it here before.
    has_waited: bool,
}

/// It never grows, since the data path adds to it.
pub(crate) struct RetransmitQueue<P: Platform>(VecDeque<Retransmit<P>>);

impl<P: Platform> RetransmitQueue<P> {
    pub(super) fn new(capacity: usize) -> Self {
        Self(VecDeque::with_capacity(capacity))
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn has_room(&self) -> bool {
        self.0.len() < self.0.capacity()
    }

    /// Whether `op` may be tried again.
    pub(super) fn takes(&self, op: Op) -> bool {
        self.has_room() && !op.is_last_try()
    }

    /// Queues `packet`, which was given up on `rail`, for whichever rail works. There must be room.
    pub(super) fn retry(
        &mut self,
        conns: &mut Connections<P>,
        rail: usize,
        route: &SharedRoute<P>,
        op: Op,
        packet: Packet<P>,
    ) {
        conns.transport.stats().rail(rail).retries += 1;
        self.push(route, op).packet = Some(packet);
    }

    fn push(&mut self, route: &SharedRoute<P>, op: Op) -> &mut Retransmit<P> {
        debug_assert!(self.has_room(), "the data path would allocate");
        self.0.push_back_mut(Retransmit {
            route: route.clone(),
            op,
            packet: None,
            fail_at: None,
            has_waited: false,
        })
    }

    /// Gives up a lost message after a moment. A peer that closes and exits fails our messages, and
    /// that error can overtake its `Close`.
    pub(super) fn give_up_soon(
        &mut self,
        conns: &mut Connections<P>,
        route: &SharedRoute<P>,
        op: Op,
        cause: RailError,
    ) {
        if conns.get(op.connection).is_some_and(Conn::is_live) && self.has_room() {
            let at = conns.transport.clock().plus(CLOSE_AFTER_ERROR);
            self.push(route, op).fail_at = Some((at, cause));
        } else {
            conns.give_up(route.home(), op, Some(cause));
        }
    }

    /// Looks at up to `count_max` entries, and posts those that a rail will take.
    pub(crate) fn post(&mut self, conns: &mut Connections<P>, count_max: usize) {
        for _ in 0..count_max.min(self.len()) {
            let Some(mut entry) = self.0.pop_front() else {
                break;
            };
            match entry.post(conns) {
                Ok(Post::Accepted) => {}
                Ok(Post::Refused) => self.0.push_back(entry),
                Err(cause) => entry.give_up(conns, cause),
            }
        }
    }

    /// Gives up all that is for the peer of `lost`.
    pub(super) fn give_up_peer(
        &mut self,
        conns: &mut Connections<P>,
        lost: &Route<P>,
        cause: Option<RailError>,
    ) {
        for _ in 0..self.len() {
            match self.0.pop_front() {
                Some(entry) if entry.route.has_same_peer(lost) => entry.give_up(conns, cause),
                entry => self.0.extend(entry),
            }
        }
    }

    /// Counts a tick, and returns the route and connection of each entry that has seen one before.
    pub(super) fn overdue(&mut self) -> impl Iterator<Item = (&SharedRoute<P>, ConnectionId)> {
        self.0.iter_mut().filter_map(|it| {
            mem::replace(&mut it.has_waited, true).then_some((&it.route, it.op.connection))
        })
    }

    pub(crate) fn owes_peers(&self) -> bool {
        self.0.iter().any(|entry| entry.op.kind.is_owed_to_peer())
    }

    /// Notes that no peer needs the queued messages of failed connections, or of `aborted`.
    pub(crate) fn forget_owed(&mut self, conns: &Connections<P>, aborted: Option<ConnectionId>) {
        let has_failed = |id| conns.get(id).is_some_and(|it| it.status().has_failed());
        for Retransmit { op, .. } in &mut self.0 {
            op.forget_owed_if(|id| Some(id) == aborted || has_failed(id));
        }
    }

    pub(crate) fn clear(&mut self, conns: &mut Connections<P>) {
        for entry in self.0.drain(..) {
            conns.transport.recycle(entry.packet);
        }
    }
}

impl<P: Platform> Retransmit<P> {
    /// Fails, with the cause if there is one, if it is to be given up.
    fn post(&mut self, conns: &mut Connections<P>) -> Result<Post, Option<RailError>> {
        let op = self.op.next_try();
        match (self.fail_at, op.kind) {
            _ if conns.is_needless(op) => Err(None),
            (Some((at, cause)), _) if conns.transport.clock() >= at => Err(Some(cause)),
            (Some(_), _) => Ok(Post::Refused),
            _ if !self.route.has_enabled_rail() => Ok(Post::Refused),
            (_, OpKind::EagerCopy(buffer)) => {
                let (receiver, mut cx) = conns.write_receiver(op.connection).ok_or(None)?;
                let post = receiver.post_copy(&mut cx, op, buffer, &mut self.packet);
                cx.check(receiver, post).ok_or(None)
            }
            _ => match conns.transport.send(&self.route, op, &mut self.packet) {
                Err(Error::Rail { cause, .. }) => Err(Some(cause)),
                post => post.map_err(|_| None),
            },
        }
    }

    fn give_up(self, conns: &mut Connections<P>, cause: Option<RailError>) {
        conns.transport.recycle(self.packet);
        conns.give_up(self.route.home(), self.op, cause);
    }
}
