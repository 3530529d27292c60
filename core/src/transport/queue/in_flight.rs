//! Looks at the transmits in flight, and deals with those that do not end.
//!
//! No transmit can be cancelled alone. One can be *abandoned*: it keeps its token and its memory, and
//! its end means nothing. Or all of a rail's writes and reads can be *cancelled* together.

use core::mem;

use super::OpQueue;
use super::poll::FailedOp;
use super::table::{Class, Entry, ROUTED, TRANSMITS};
use crate::base::timeouts::TICKS_BARRIER_HANGS;
use crate::base::{ConnectionId, Error, Result};
use crate::mr::{MrState, contents};
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::transport::op::{Op, OpKind};

/// The user's memory that an abort must free of transmits.
pub(crate) enum AbortScope<'a, P: Platform> {
    Registration(&'a MrState<P>),
    Connection(ConnectionId),
}

impl<P: Platform> OpQueue<P> {
    /// The tokens among which are all transmits in flight but probes.
    pub(crate) fn transmit_tokens(&self) -> impl Iterator<Item = Token> + use<P> {
        tokens(self.table.extent(TRANSMITS))
    }

    /// The route of the transmit that has `token`, or has only just ended.
    pub(crate) fn route_of(&self, token: Token) -> Option<&SharedRoute<P>> {
        self.table.route_of(self.table.get(token)?)
    }

    /// The transmit that has `token`, if anything waits for it.
    pub(crate) fn awaited(&self, token: Token) -> Option<(Op, SharedRoute<P>)> {
        let entry = self.table.get(token)?;
        let route = (entry.class == Class::Transmit).then(|| self.table.route_of(entry))??;
        Some((entry.op, route.clone()))
    }

    fn entry(&mut self, token: Token) -> &mut Entry<P> {
        self.table.get_mut(token).expect("it is in flight")
    }

    /// Counts a tick against that transmit, and returns how many it has seen.
    pub(crate) fn age(&mut self, token: Token) -> u8 {
        let age = &mut self.entry(token).age;
        *age = age.saturating_add(1);
        *age
    }

    /// Keeps that transmit from being retransmitted.
    pub(crate) fn make_last_try(&mut self, token: Token) {
        self.entry(token).op.make_last_try();
    }

    /// The most ticks that a transmit has taken to end, since the last call.
    pub(crate) fn take_longest_wait(&mut self) -> u8 {
        mem::take(&mut self.longest_wait)
    }

    /// The message that this transmit sends from a packet, which the rail only reads.
    pub(in crate::transport) fn message(&self, token: Token) -> Option<&[u8]> {
        let Entry { op, packet, .. } = self.table.get(token)?;
        let packet = packet.as_ref().filter(|_| op.kind.is_message())?;
        Some(contents::<P>(packet))
    }

    /// Whether a message that a peer needs is in flight. A barrier that hangs does not count, so that a
    /// paused peer cannot hold up an abort.
    pub(in crate::transport) fn owes_peers(&self) -> bool {
        let mut entries = self.table.iter(TRANSMITS);
        let hangs = |it: &Entry<P>| it.op.kind == OpKind::Barrier && it.age >= TICKS_BARRIER_HANGS;
        entries.any(|entry| entry.op.kind.is_owed_to_peer() && !hangs(entry))
    }

    pub(in crate::transport) fn forget_owed(&mut self, connection: ConnectionId) {
        for entry in self.table.iter_mut(TRANSMITS) {
            entry.op.forget_owed_if(|id| id == connection);
        }
    }

    /// The kind of each transmit in flight that refers to memory in `scope`.
    pub(in crate::transport) fn users_of(
        &self,
        scope: &AbortScope<'_, P>,
    ) -> impl Iterator<Item = OpKind> {
        let is_user = move |entry: &&Entry<P>| {
            entry.mr.as_ref().is_some_and(|mr| match *scope {
                AbortScope::Registration(state) => mr.refers_to(state),
                AbortScope::Connection(id) => entry.op.connection == id,
            })
        };
        self.table
            .iter(TRANSMITS)
            .filter(is_user)
            .map(|it| it.op.kind)
    }

    /// The connection of each tagged receive on `mr`, and of each tagged send that has not failed.
    pub(crate) fn tagged_users_of(&self, mr: &MrState<P>) -> impl Iterator<Item = ConnectionId> {
        let is_user = |entry: &&Entry<P>| {
            let is_send = matches!(entry.op.kind, OpKind::TaggedSend(_));
            (is_send || entry.class == Class::TaggedReceive)
                && entry.mr.as_ref().is_some_and(|it| it.refers_to(mr))
        };
        let entries = self.table.iter(&[Class::Transmit, Class::TaggedReceive]);
        entries.filter(is_user).map(|it| it.op.connection)
    }

    /// Gives up the operation that has `token`, and returns what it was.
    pub(crate) fn abandon(&mut self, token: Token) -> Op {
        self.table.abandon(token).unwrap_or(Op::FREE)
    }

    /// Asks the rail to end the probes and abandoned transmits to the peer of `lost`. A socket would
    /// keep those tokens for a quarter of an hour.
    pub(crate) fn abort_paths_to(&mut self, lost: &Route<P>) {
        let (mut last, rail) = (None::<&Route<P>>, self.index);
        for entry in self.table.to_peer(&[Class::Abandoned, Class::Probe], lost) {
            // Aborting a path is slow, so a run of entries with the same endpoints shares one.
            if let Some(route) = self.table.route_of(entry)
                && last
                    .replace(route)
                    .is_none_or(|it| !it.has_same_endpoints(route, rail))
            {
                self.rail.abort_path(route.message_endpoint(rail));
                if let Ok(target) = route.rma_target(rail) {
                    self.rail.abort_path(target);
                }
            }
        }
    }

    /// Stops every write and read in flight, and returns the tokens among which they are. Each then
    /// ends as it is polled, or else is [taken](Self::take_cancelled).
    pub(crate) fn cancel_rma(&mut self) -> Result<impl Iterator<Item = Token> + use<P>> {
        self.rail.cancel_rma().map_err(Error::on_rail(self.index))?;
        for entry in self.table.iter_mut(ROUTED) {
            entry.is_cancelled = entry.op.kind.is_rma();
        }
        Ok(tokens(self.table.extent(ROUTED)))
    }

    /// Ends the operation that has `token`, if it was cancelled. A poll must have found nothing since.
    pub(crate) fn take_cancelled(&mut self, token: Token) -> Option<FailedOp<P>> {
        self.is_cancelled(token).then(|| self.fail(token))
    }

    pub(super) fn is_cancelled(&self, token: Token) -> bool {
        let entry = self.table.get(token);
        entry.is_some_and(|it| it.is_cancelled && it.class != Class::Free)
    }
}

pub(super) fn tokens(count: usize) -> impl Iterator<Item = Token> {
    (0..count as u16).map(Token)
}
