//! Gets over a rail's [handshake](crate::rail::Rail::awaits_handshake) that is lost.
//!
//! Only a new landing endpoint brings a new one. Asking for that is harmless, so there is no need to
//! know that the handshake was lost, and not just slow.

use super::Driver;
use super::failover::Blame;
use crate::platform::Platform;
use crate::rail::RailError;
use crate::rdma::bits;
use crate::rdma::wire::ConnectionId;

impl<P: Platform> Driver<P> {
    /// The rail does not say whose handshake it was, so all that are awaited there are given up.
    pub(super) fn on_handshake_failed(&mut self, rail: usize, cause: RailError) {
        for position in 0..self.to_visit.len() {
            let Some(connection) = &self.connections[usize::from(self.to_visit[position])] else {
                continue;
            };
            let (route, id) = (connection.link.route.clone(), connection.link.id);
            if self.give_up_handshakes(id, 1 << rail) && route.neighbour.fails_over {
                self.shun(&route, id, rail, Some(cause), Blame::Nobody);
            }
        }
    }

    /// Gives up those on `rails` that sender `id` awaits, and returns whether there are any.
    pub(super) fn give_up_handshakes(&mut self, id: ConnectionId, rails: u8) -> bool {
        let any = self.with_sender(id, |outgoing, link, io| {
            let awaited = bits(rails)
                .filter(|&rail| rail < link.route.rails())
                .filter(|&rail| io.lanes[rail].awaits_handshake(&link.route))
                .fold(0, |set, rail| set | 1 << rail);
            outgoing.on_handshakes_stalled(link, awaited);
            Ok(awaited != 0)
        });
        any == Some(true)
    }

    /// Whether copies into device memory are held up by one on `rail`.
    pub(super) fn awaits_own_handshake(&self, rail: usize) -> bool {
        let route = self.io.own_landings.on(rail);
        route.is_some_and(|route| self.io.lanes[rail].awaits_handshake(route))
    }
}
