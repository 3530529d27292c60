//! Moves traffic off a rail that has failed.
//!
//! A message is simply sent again on another rail, as its receiver knows a repeat. A write is not,
//! for it may still land: its piece freezes until the receiver has fenced that rail.

use super::Driver;
use super::repairs::Repair;
use crate::platform::Platform;
use crate::rail::{RailError, Token};
use crate::rdma::lane::Kind;
use crate::rdma::observer::Part;
use crate::rdma::route::Route;
use crate::rdma::wire::{ConnectionId, Fence, Shun};
use crate::rdma::{Step, bits};
use crate::sync::FallibleArc;

/// Whose fault a failure is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    /// It may have met a fence.
    Nobody,
    /// The rail's, and the peer should know.
    Rail,
    /// The rail's, says the peer.
    RailByHearsay,
}

impl<P: Platform> Driver<P> {
    /// Takes `rail` out of use towards the peer of connection `id`, until a probe gets through.
    pub(super) fn shun(
        &mut self,
        route: &FallibleArc<Route<P>>,
        id: ConnectionId,
        rail: usize,
        cause: Option<RailError>,
        blame: Blame,
    ) {
        let now = self.io.clock;
        let (was_in_use, is_news) = route.neighbour.with(|health| {
            (
                health.shun(rail, cause, now),
                blame != Blame::Nobody && health.blame(rail, now),
            )
        });
        if is_news {
            self.count_failover(id, rail);
        }
        if is_news && blame == Blame::Rail {
            self.tell_peer_to_shun(route, id, rail);
        }
        if was_in_use {
            self.rescue_all(rail);
            self.begin_round(route, id);
        }
    }

    pub(super) fn count_failover(&mut self, id: ConnectionId, rail: usize) {
        self.io.observer.rails[rail].failovers += 1;
        self.with(id, |connection, io| {
            let part = Part {
                rail,
                ..Part::default()
            };
            (io.observer).note_part(&connection.link, Step::RailDown, part);
            Ok(())
        });
    }

    /// Spares the peer the time that it would take to find out.
    pub(super) fn tell_peer_to_shun(&mut self, route: &Route<P>, id: ConnectionId, rail: usize) {
        if !route.is_open() || self.io.is_loopback(route) {
            return;
        }
        self.with(id, |connection, io| {
            if connection.link.peer.is_some() && !connection.has_ended() {
                _ = connection.link.notify(io, &Shun { rail: rail as u8 });
            }
            Ok(())
        });
    }

    /// Returns `None` if the message came to nothing.
    #[cold]
    pub(super) fn on_shun(&mut self, id: ConnectionId, Shun { rail }: Shun) -> Option<()> {
        let (route, rail) = (self.route_of(id)?, usize::from(rail));
        if rail >= route.rails() {
            return None;
        }
        (route.neighbour.fails_over)
            .then(|| self.shun(&route, id, rail, None, Blame::RailByHearsay))
    }

    /// Likewise.
    #[cold]
    pub(super) fn on_fence(&mut self, id: ConnectionId, fence: Fence) -> Option<()> {
        let will_be_told = self.rerouting.is_pending();
        let is_needed = self.with_receiver(id, |incoming, link, io| {
            let is_needed = incoming.on_fence(link, io, fence)?;
            link.needs_visit |= !is_needed && !will_be_told;
            Ok(is_needed)
        })?;
        if is_needed {
            self.want(Repair::Fence, fence.rail.into());
        }
        if is_needed && fence.has_failed != 0 {
            let route = self.route_of(id)?;
            self.shun(&route, id, fence.rail.into(), None, Blame::Rail);
        }
        Some(())
    }

    pub(super) fn route_of(&mut self, id: ConnectionId) -> Option<FallibleArc<Route<P>>> {
        self.with(id, |connection, _| Ok(connection.link.route.clone()))
    }

    pub(super) fn rescue_all(&mut self, rail: usize) {
        self.io.lanes[rail]
            .transmit_tokens()
            .for_each(|token| self.rescue(rail, token));
    }

    /// If the transmit with `token` is on a rail that has failed, does without it.
    pub(super) fn rescue(&mut self, rail: usize, token: Token) {
        let Some((purpose, route)) = self.io.lanes[rail].awaited(token) else {
            return;
        };
        if route.neighbour.shunned() >> rail & 1 == 0 || !route.is_open() {
            return;
        }
        let route = route.clone();
        if purpose.kind.is_message() {
            // The rail still has the first packet. Without a second, the next tick tries again.
            if self.has_room_for_parcel()
                && let Some(mut packet) = self.io.packets.take()
            {
                let message = self.io.lanes[rail].message(token);
                packet.bytes_mut()[..message.len()].copy_from_slice(message);
                *packet = message.len();
                self.io.lanes[rail].abandon(token);
                self.post_again(rail, route, packet, purpose);
            }
        } else if route.neighbour.with(|health| health.is_condemned(rail)) {
            match purpose.kind {
                Kind::Piece | Kind::Readback => self.abandon(rail, token, None),
                Kind::Flush => {
                    self.io.lanes[rail].abandon(token);
                    self.excuse_flush(purpose);
                }
                // They land in our own user's memory, where no fence stops them.
                Kind::Copy | Kind::Fetch => self.want(Repair::Cancel, rail),
                _ => {}
            }
        }
    }

    /// Sends each message that is still in flight again on another rail, for an engine that is
    /// closing and cannot wait for probes.
    pub(in crate::rdma) fn hurry_messages(&mut self) {
        for rail in 0..self.io.lanes.len() {
            for token in self.io.lanes[rail].transmit_tokens() {
                if let Some((purpose, route)) = self.io.lanes[rail].awaited(token)
                    && purpose.kind.is_message()
                    && route.neighbour.fails_over
                {
                    self.shun(
                        &route.clone(),
                        purpose.connection,
                        rail,
                        None,
                        Blame::Nobody,
                    );
                }
            }
        }
    }

    /// Stops waiting for the transmit with `token`, and tells its connection that it will not succeed.
    pub(super) fn abandon(&mut self, rail: usize, token: Token, cause: Option<RailError>) {
        let purpose = self.io.lanes[rail].abandon(token).purpose;
        self.give_up(rail, purpose, cause);
    }

    /// Gives up the writes of sender `id` that a fence has overtaken on a rail that has failed. Its
    /// receiver has just said which of them arrived.
    pub(super) fn abandon_fenced_writes(&mut self, id: ConnectionId) {
        let Some(latest) = self.route_of(id) else {
            return;
        };
        for rail in bits(latest.neighbour.shunned()).take_while(|&rail| rail < latest.rails()) {
            for token in self.io.lanes[rail].transmit_tokens() {
                if let Some((purpose, route)) = self.io.lanes[rail].awaited(token)
                    && (purpose.kind, purpose.connection) == (Kind::Piece, id)
                    && route.epoch(rail) != latest.epoch(rail)
                {
                    self.abandon(rail, token, None);
                }
            }
        }
    }
}
