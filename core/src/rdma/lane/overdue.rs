//! Transmits that do not end. None can be cancelled alone, but each can be given up: an abandoned
//! one keeps its token and its memory, and its end means nothing.

use super::{Casualty, Kind, Lane, Purpose};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::rdma::neighbour::Neighbour;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;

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

    /// Sees to it that that transmit is not made again.
    pub(in crate::rdma) fn make_last_try(&mut self, token: Token) {
        self.operations[usize::from(token.0)].purpose.tries = Purpose::TRIES_MAX;
    }

    /// The most ticks that a transmit has taken to end, since the last call.
    pub(in crate::rdma) fn take_longest_wait(&mut self) -> u8 {
        core::mem::take(&mut self.longest_wait)
    }

    /// What is in the packet of that transmit, if it is a message. The rail only reads it.
    pub(in crate::rdma) fn message(&self, token: Token) -> &[u8] {
        let operation = &self.operations[usize::from(token.0)];
        let packet = (operation.packet.as_ref()).filter(|_| operation.purpose.kind.is_message());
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
            operation.purpose.piece = operation.purpose.is_rma().into();
            operation.purpose.kind = Kind::Abandoned;
        }
        casualty
    }

    /// Asks the rail to end the probes and abandoned transmits to a peer that is lost. A socket would
    /// keep those tokens for a quarter of an hour.
    pub(in crate::rdma) fn sever_from(&mut self, lost: &FallibleArc<Neighbour>) {
        let mut severed: Option<&Route<P>> = None;
        for operation in &self.operations[..self.routed_tokens] {
            let Some(route) = operation.route.as_deref().filter(|route| {
                matches!(operation.purpose.kind, Kind::Abandoned | Kind::Probe)
                    && route.leads_to(lost)
            }) else {
                continue;
            };
            // Severing is slow.
            if (severed.replace(route)).is_some_and(|last| last.has_same_ends(route, self.index)) {
                continue;
            }
            self.rail.abort_path(route.stable(self.index));
            (route.landing(self.index).into_iter()).for_each(|to| self.rail.abort_path(to));
        }
    }
}
