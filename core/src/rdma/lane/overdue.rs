//! Transmits that do not end. None can be cancelled, but they can be given up: an abandoned one
//! keeps its token and its memory, and its end means nothing.

use super::{Casualty, Kind, Lane, Operation, Purpose};
use crate::platform::Platform;
use crate::rail::{Rail, Token};
use crate::rdma::RequestId;
use crate::rdma::neighbour::Neighbour;
use crate::rdma::pinned::{Hold, Pinned};
use crate::rdma::route::Route;
use crate::rdma::wire::ConnectionId;
use crate::sync::FallibleArc;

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

    /// Sees to it that that transmit is not made again.
    pub(in crate::rdma) fn make_last_try(&mut self, token: Token) {
        self.operations[usize::from(token.0)].purpose.tries = Purpose::TRIES_MAX;
    }

    /// The most ticks that a transmit has taken to end, since the last call.
    pub(in crate::rdma) fn take_longest_wait(&mut self) -> u8 {
        core::mem::take(&mut self.longest_wait)
    }

    /// What is in the packet of that transmit. The rail only reads it.
    pub(in crate::rdma) fn message(&self, token: Token) -> &[u8] {
        let operation = &self.operations[usize::from(token.0)];
        let packet = operation.packet.as_ref().filter(|_| {
            operation.purpose.kind.is_message() || operation.purpose.kind == Kind::Copy
        });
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

    /// Notes that a send is done. So each write of it that was abandoned has either arrived, or been
    /// fenced off.
    pub(in crate::rdma) fn note_done(&mut self, connection: ConnectionId, request: RequestId) {
        for Operation { purpose, .. } in &mut self.operations[..self.routed_tokens] {
            if (purpose.kind, purpose.piece) == (Kind::Abandoned, MAY_LAND)
                && (purpose.connection, purpose.request) == (connection, request)
            {
                purpose.piece = LANDS_NOWHERE;
            }
        }
    }

    /// Has the abandoned transmits that read `pinned` let go of it, or asks the rail to end them.
    pub(in crate::rdma) fn shake_off_abandoned(&mut self, pinned: &Pinned<P>) {
        self.release_holds(pinned, |kind| kind == Kind::Abandoned);
        self.sever_abandoned(Reach::Writes, |operation, _| {
            operation.purpose.piece != OTHER && holds(&operation.hold, pinned)
        });
    }

    /// Has all transmits let go of `pinned` that can. Dropping it must come next.
    pub(in crate::rdma) fn shake_off_writes(&mut self, pinned: &Pinned<P>) {
        self.release_holds(pinned, |_| true);
    }

    /// Where the rail allows, a transmit can let go if dropping `pinned` will stop it, or its bytes
    /// can land nowhere.
    fn release_holds(&mut self, pinned: &Pinned<P>, wanted: impl Fn(Kind) -> bool) {
        let is_last = pinned.is_last_user_of_its_regions();
        for operation in &mut self.operations[..self.routed_tokens] {
            let Purpose { kind, piece, .. } = operation.purpose;
            let can = match (kind, piece) {
                (Kind::Abandoned, LANDS_NOWHERE) => true,
                (Kind::Abandoned, MAY_LAND) | (Kind::Piece | Kind::Copy | Kind::Flush, _) => {
                    is_last
                }
                _ => false,
            };
            if can && wanted(kind) && self.rail.is_offloaded() && holds(&operation.hold, pinned) {
                self.custody.release(operation.hold.take());
            }
        }
    }

    /// Asks the rail to end the probes and abandoned transmits to a peer that is lost. A socket would
    /// keep those tokens for a quarter of an hour.
    pub(in crate::rdma) fn sever_from(&mut self, lost: &FallibleArc<Neighbour>) {
        self.sever_abandoned(Reach::Everything, |_, route| route.leads_to(lost));
    }

    fn sever_abandoned(&mut self, reach: Reach, wanted: impl Fn(&Operation<P>, &Route<P>) -> bool) {
        let mut severed: Option<&Route<P>> = None;
        for operation in &self.operations[..self.routed_tokens] {
            let Some(route) = operation.route.as_deref().filter(|route| {
                matches!(operation.purpose.kind, Kind::Abandoned | Kind::Probe)
                    && wanted(operation, route)
            }) else {
                continue;
            };
            // Severing is slow.
            if (severed.replace(route)).is_some_and(|last| last.has_same_ends(route, self.index)) {
                continue;
            }
            let landing = route.landing(self.index).ok();
            // A flush reads through the stable endpoint.
            if reach == Reach::Everything || landing.is_none() {
                self.rail.sever(route.stable(self.index));
            }
            landing.into_iter().for_each(|to| self.rail.sever(to));
        }
    }
}

/// What to cut off of the traffic to a peer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    Writes,
    Everything,
}

fn holds<P: Platform>(hold: &Option<Hold<P>>, pinned: &Pinned<P>) -> bool {
    hold.as_ref().is_some_and(|hold| hold.is_on(pinned))
}
