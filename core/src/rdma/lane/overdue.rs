//! Transmits that do not end. None can be cancelled, but they can be given up: an abandoned one
//! keeps its token and its memory, and its end means nothing.

use core::ptr;

use super::{Casualty, Kind, Lane, Purpose};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::rdma::memory::Pinned;
use crate::rdma::route::Route;
use crate::sync::{Arc, FallibleArc};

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
            // From here on `piece` tells whether it only reads the user's memory.
            operation.purpose.piece =
                matches!(operation.purpose.kind, Kind::Piece | Kind::Flush).into();
            operation.purpose.kind = Kind::Abandoned;
        }
        casualty
    }

    /// Has the abandoned transmits that read `pinned` let go of it: now if dropping it will stop
    /// them, and otherwise as soon as the rail can end them.
    pub(in crate::rdma) fn shake_off_abandoned(&mut self, pinned: &Pinned<P>) {
        for operation in &mut self.operations[..self.routed_tokens] {
            let Purpose { kind, piece, .. } = operation.purpose;
            if (kind, piece) != (Kind::Abandoned, 1) || !holds(&operation.hold, pinned) {
                continue;
            }
            if self.rail.is_offloaded() && pinned.is_last_user_of_its_regions() {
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
