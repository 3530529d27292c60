//! Transmits that do not end. None can be cancelled, but they can be given up: an abandoned one
//! keeps its token and its memory, and its end means nothing.

use core::ptr;

use super::{Casualty, Kind, Lane, Operation, Purpose};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::rdma::memory::Pinned;
use crate::rdma::neighbour::Neighbour;
use crate::rdma::route::Route;
use crate::rdma::wire::ConnectionId;
use crate::sync::{Arc, FallibleArc};

/// In place of an abandoned operation's piece: what comes of the user's bytes that it reads.
const OTHER: u8 = 0;
const MAY_LAND: u8 = 1;
const LANDS_NOWHERE: u8 = 2;

impl<P: Platform> Lane<P> {
    /// The tokens among which are all transmits in flight but probes.
    pub(in crate::rdma) fn transmit_tokens(&self) -> impl Iterator<Item = Token> + use<P> {
        (self.probes as u16..self.routed_tokens as u16).map(Token)
    }

    /// The route of the transmit that has `token`, or had it last.
    pub(in crate::rdma) fn route_of(&self, token: Token) -> Option<&FallibleArc<Route<P>>> {
        self.operations.get(usize::from(token.0))?.route.as_ref()
    }

    /// The transmit that has `token`, if anything waits for it.
    pub(in crate::rdma) fn awaited(
        &self,
        token: Token,
    ) -> Option<(Purpose, &FallibleArc<Route<P>>)> {
        let operation = self.operations.get(usize::from(token.0))?;
        let is_awaited = !matches!(operation.purpose.kind, Kind::None | Kind::Abandoned);
        Some((
            operation.purpose,
            operation.route.as_ref().filter(|_| is_awaited)?,
        ))
    }

    /// Counts a tick against that transmit, and returns how many it has seen.
    pub(in crate::rdma) fn age(&mut self, token: Token) -> u8 {
        let age = &mut self.operations[usize::from(token.0)].age;
        *age = age.saturating_add(1);
        *age
    }

    /// The most ticks that a transmit has taken to end, since the last call.
    pub(in crate::rdma) fn take_longest_wait(&mut self) -> u8 {
        core::mem::take(&mut self.longest_wait)
    }

    /// What is in the packet of that transmit. The rail only reads it.
    pub(in crate::rdma) fn message(&self, token: Token) -> &[u8] {
        let operation = &self.operations[usize::from(token.0)];
        let packet = operation
            .packet
            .as_ref()
            .filter(|_| operation.purpose.kind.is_message());
        packet.map_or(&[], |packet| &packet.bytes()[..**packet])
    }

    /// Gives up the operation that has `token`. Its packet stays here.
    pub(in crate::rdma) fn abandon(&mut self, token: Token) -> Casualty<P> {
        let mut casualty = Casualty {
            purpose: Purpose::NONE,
            packet: None,
            route: None,
        };
        if let Some(operation) = self.operations.get_mut(usize::from(token.0))
            && !matches!(
                operation.purpose.kind,
                Kind::None | Kind::Listen | Kind::Probe | Kind::Abandoned
            )
        {
            (casualty.purpose, casualty.route) = (operation.purpose, operation.route.clone());
            self.transmits_awaited_max -= usize::from(operation.purpose.kind != Kind::Fill);
            operation.age = 0;
            operation.purpose.piece = match operation.purpose.kind {
                Kind::Piece => MAY_LAND,
                Kind::Flush => LANDS_NOWHERE,
                _ => OTHER,
            };
            operation.purpose.kind = Kind::Abandoned;
        }
        casualty
    }

    /// Notes that the abandoned writes of `connection` from before `epoch` have been fenced off.
    pub(in crate::rdma) fn note_fence(&mut self, connection: ConnectionId, epoch: u32) {
        if self.probes + self.transmits_awaited_max == self.limits.transmits {
            return;
        }
        for Operation { purpose, route, .. } in &mut self.operations[..self.routed_tokens] {
            if (purpose.kind, purpose.piece, purpose.connection)
                == (Kind::Abandoned, MAY_LAND, connection)
                && route
                    .as_ref()
                    .is_some_and(|route| route.epoch(self.index) != epoch)
            {
                purpose.piece = LANDS_NOWHERE;
            }
        }
    }

    /// Has the abandoned transmits that read `pinned` let go of it. An offloaded one does so now, if
    /// dropping `pinned` will stop it or its bytes can land nowhere. The rail is asked to end the rest.
    pub(in crate::rdma) fn shake_off_abandoned(&mut self, pinned: &Pinned<P>) {
        for operation in &mut self.operations[..self.routed_tokens] {
            let Purpose { kind, piece, .. } = operation.purpose;
            if kind != Kind::Abandoned || piece == OTHER || !holds(&operation.hold, pinned) {
                continue;
            }
            if self.rail.is_offloaded()
                && (piece == LANDS_NOWHERE || pinned.is_last_user_of_its_regions())
            {
                operation.hold = None;
            } else if let Some(route) = &operation.route {
                // A flush reads through the stable endpoint.
                self.rail.sever(
                    route
                        .landing(self.index)
                        .unwrap_or(route.stable(self.index)),
                );
            }
        }
    }

    /// Asks the rail to end what was abandoned on its way to a peer that is lost. A socket would keep
    /// those tokens from the other peers for a quarter of an hour.
    pub(in crate::rdma) fn sever_abandoned(&mut self, lost: &FallibleArc<Neighbour>) {
        let abandoned = self.operations[..self.routed_tokens]
            .iter()
            .filter(|operation| operation.purpose.kind == Kind::Abandoned)
            .filter_map(|operation| operation.route.as_ref())
            .filter(|route| route.leads_to(lost));
        let mut severed = None;
        for route in abandoned {
            // Severing is slow, and routes of one epoch have the same endpoints.
            let landing = route.landing(self.index).ok();
            let endpoints = Some(landing.map(|_| route.epoch(self.index)));
            if core::mem::replace(&mut severed, endpoints) != endpoints {
                self.rail.sever(route.stable(self.index));
                landing.into_iter().for_each(|to| self.rail.sever(to));
            }
        }
    }

    /// Has offloaded writes and flushes let go of `pinned`. Dropping its regions must come next, as
    /// only that stops them.
    pub(in crate::rdma) fn shake_off_writes(&mut self, pinned: &Pinned<P>) {
        for operation in &mut self.operations[..self.routed_tokens] {
            if self.rail.is_offloaded()
                && matches!(
                    operation.purpose.kind,
                    Kind::Piece | Kind::Copy | Kind::Flush
                )
                && holds(&operation.hold, pinned)
            {
                operation.hold = None;
            }
        }
    }
}

fn holds<P: Platform>(hold: &Option<Arc<Pinned<P>>>, pinned: &Pinned<P>) -> bool {
    hold.as_deref().is_some_and(|held| ptr::eq(held, pinned))
}
