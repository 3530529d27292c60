//! Looks at the transmits in flight, and deals with those that do not end.
//!
//! No transmit can be cancelled alone. One can be *abandoned*: it keeps its token and its memory, and
//! its end means nothing. Or all of a rail's writes and reads can be *cancelled* together.

use core::mem;
use core::ops::Range;

use super::poll::FailedOp;
use super::{Entry, OpQueue};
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
    fn transmit_range(&self) -> Range<usize> {
        self.routed.start.max(self.probe_tokens)..self.routed.end
    }

    /// The entries among which are all transmits in flight but probes.
    pub(super) fn transmits(&self) -> &[Entry<P>] {
        self.entries.get(self.transmit_range()).unwrap_or_default()
    }

    /// The tokens of those entries.
    pub(crate) fn transmit_tokens(&self) -> impl Iterator<Item = Token> + use<P> {
        self.transmit_range().map(|token| Token(token as u16))
    }

    /// The route of the transmit that has `token`, or had it last.
    pub(crate) fn route_of(&self, token: Token) -> Option<&SharedRoute<P>> {
        self.entries.get(usize::from(token.0))?.route.as_ref()
    }

    /// The transmit that has `token`, if anything waits for it.
    pub(crate) fn awaited(&self, token: Token) -> Option<(Op, SharedRoute<P>)> {
        let Entry { op, route, .. } = self.entries.get(usize::from(token.0))?;
        let route = route.as_ref().filter(|_| op.kind.is_awaited_transmit())?;
        Some((*op, route.clone()))
    }

    /// Counts a tick against that transmit, and returns how many it has seen.
    pub(crate) fn age(&mut self, token: Token) -> u8 {
        let age = &mut self.entries[usize::from(token.0)].age;
        *age = age.saturating_add(1);
        *age
    }

    /// Keeps that transmit from being retransmitted.
    pub(crate) fn make_last_try(&mut self, token: Token) {
        self.entries[usize::from(token.0)].op.make_last_try();
    }

    /// The most ticks that a transmit has taken to end, since the last call.
    pub(crate) fn take_longest_wait(&mut self) -> u8 {
        mem::take(&mut self.longest_wait)
    }

    /// The message that this transmit sends from a packet, which the rail only reads.
    pub(in crate::transport) fn message(&self, token: Token) -> Option<&[u8]> {
        let Entry { op, packet, .. } = &self.entries[usize::from(token.0)];
        let packet = packet.as_ref().filter(|_| op.kind.is_message())?;
        Some(contents::<P>(packet))
    }

    /// Whether an advertisement that a sender needs is in flight.
    pub(in crate::transport) fn is_advertising(&self) -> bool {
        let mut entries = self.transmits().iter();
        entries.any(|entry| entry.op.kind == OpKind::Advert)
    }

    pub(in crate::transport) fn forget_adverts(&mut self, connection: ConnectionId) {
        for entry in &mut self.entries[self.routed.clone()] {
            entry.op.forget_advert_if(|id| id == connection);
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
        self.transmits().iter().filter(is_user).map(|it| it.op.kind)
    }

    /// Gives up the operation that has `token`, and returns what it was.
    pub(crate) fn abandon(&mut self, token: Token) -> Op {
        let Some(entry) = self.entries.get_mut(usize::from(token.0)) else {
            return Op::FREE;
        };
        let op = entry.op;
        match op.kind {
            kind if kind.is_awaited_transmit() => self.usable_transmits -= 1,
            OpKind::TaggedRecv(_) => {}
            _ => return Op::FREE,
        }
        let is_rma = op.kind.is_rma();
        (entry.op.kind, entry.age) = (OpKind::Abandoned { is_rma }, 0);
        op
    }

    /// Asks the rail to end the probes and abandoned transmits to the peer of `lost`. A socket would
    /// keep those tokens for a quarter of an hour.
    pub(crate) fn abort_paths_to(&mut self, lost: &Route<P>) {
        let (mut last, rail) = (None::<&Route<P>>, self.index);
        for entry in &self.entries[self.routed.clone()] {
            // Aborting a path is slow, so a run of entries with the same endpoints shares one.
            if let OpKind::Abandoned { .. } | OpKind::Probe { .. } = entry.op.kind
                && let Some(route) = entry.route.as_deref().filter(|it| it.has_same_peer(lost))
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
        for entry in &mut self.entries[self.routed.clone()] {
            entry.is_cancelled = entry.op.kind.is_rma();
        }
        Ok(self.routed.clone().map(|token| Token(token as u16)))
    }

    /// Ends the operation that has `token`, if it was cancelled. A poll must have found nothing since.
    pub(crate) fn take_cancelled(&mut self, token: Token) -> Option<FailedOp<P>> {
        self.is_cancelled(token).then(|| self.fail(token))
    }

    pub(super) fn is_cancelled(&self, token: Token) -> bool {
        let entry = self.entries.get(usize::from(token.0));
        entry.is_some_and(|it| it.is_cancelled && it.op.kind != OpKind::Free)
    }
}
