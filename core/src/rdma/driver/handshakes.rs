//! Gets over a rail's [handshake](crate::rail::Rail::awaits_handshake) that is lost.
//!
//! Only a new landing endpoint brings a new one. Asking for that is harmless, so a sender need not
//! know that the handshake was lost, and not just slow.
//!
//! The receiver first probes the way back. If that is dead, a new handshake would fare no better, and
//! closing the old endpoint may wait for its reply. Then the sender is told to shun the rail instead.

use super::Driver;
use super::failover::Blame;
use super::repairs::Repair;
use crate::platform::Platform;
use crate::rail::RailError;
use crate::rdma::bits;
use crate::rdma::wire::ConnectionId;

/// The receivers whose senders want a new landing endpoint, each with the rail, during their probes.
pub(super) type Pleas = arrayvec::ArrayVec<(ConnectionId, u8), 64>;

impl<P: Platform> Driver<P> {
    /// The rail does not say whose handshake it was, so all that are awaited there are given up.
    pub(super) fn on_handshake_failed(&mut self, rail: usize, cause: RailError) {
        for position in 0..self.to_visit.len() {
            if let Some(connection) = &self.connections[usize::from(self.to_visit[position])] {
                self.give_up_handshakes(connection.link.id, 1 << rail, Some(cause));
            }
        }
    }

    /// Gives up those on `rails` that sender `id` awaits, and lets its writes take other rails meanwhile.
    pub(super) fn give_up_handshakes(
        &mut self,
        id: ConnectionId,
        rails: u8,
        cause: Option<RailError>,
    ) {
        let outcome = self.with_sender(id, |outgoing, link, io| {
            let awaited = bits(rails)
                .filter(|&rail| rail < link.route.rails())
                .filter(|&rail| io.lanes[rail].awaits_handshake(&link.route))
                .fold(0u8, |set, rail| set | 1 << rail);
            outgoing.on_handshakes_stalled(link, awaited);
            Ok((awaited, link.route.clone()))
        });
        if let Some((awaited, route)) = outcome.filter(|(_, route)| route.neighbour.fails_over) {
            bits(awaited).for_each(|rail| self.shun(&route, id, rail, cause, Blame::Nobody));
        }
    }

    /// The sender of receiver `id` has given up its handshake on `rail`.
    pub(super) fn on_plea(&mut self, id: ConnectionId, rail: u8) {
        let route = self.route_of(id).filter(|it| it.neighbour.fails_over);
        match route.filter(|_| self.pleas.try_push((id, rail)).is_ok()) {
            Some(route) => self.begin_round(&route, id),
            None => self.want(Repair::Fence, rail.into()),
        }
    }

    /// Answers those whose probes have ended.
    pub(super) fn look_at_pleas(&mut self) {
        for (id, rail) in self.pleas.take() {
            match self.route_of(id) {
                Some(route) if route.neighbour.with(|health| health.is_probing()) => {
                    self.pleas.push((id, rail));
                }
                Some(route) if route.neighbour.shunned() >> rail & 1 == 1 => {
                    if self.tell_peer_to_shun(&route, id, rail.into()) {
                        self.with_receiver(id, |incoming, _, _| {
                            incoming.on_fence_declined();
                            Ok(())
                        });
                    } else {
                        self.pleas.push((id, rail));
                    }
                }
                Some(_) => self.want(Repair::Fence, rail.into()),
                None => {}
            }
        }
    }

    /// Whether copies into device memory are held up by one on `rail`.
    pub(super) fn awaits_own_handshake(&self, rail: usize) -> bool {
        let route = self.io.own_landings.on(rail);
        route.is_some_and(|route| self.io.lanes[rail].awaits_handshake(route))
    }
}
