//! Acts on the verdict of a round of probes: some rails are dead, or the peer is lost.

use super::errors::rail_error;
use super::{Failover, count_failure};
use crate::base::{ConnectionId, RailSet, Result};
use crate::conn::Conn;
use crate::engine::connections::Connections;
use crate::path::{Route, Verdict};
use crate::platform::Platform;
use crate::rail::RailError;
use crate::transport::OpKind;

impl<P: Platform> Failover<P> {
    /// Moves every round on. After an error the rails must be closed.
    ///
    /// A long round may probe a host or abort a path, which can make system calls. Unless this call
    /// `may_block`, such a round asks for a [review](Self::take_review) that may.
    pub(in crate::engine) fn review_rounds(
        &mut self,
        conns: &mut Connections<P>,
        may_block: bool,
    ) -> Result {
        let mut position = 0;
        while let Some((route, id)) = self.prober.round(position) {
            if !may_block && route.health(|it| it.has_long_round(conns.transport.clock())) {
                self.request(conns).review = true;
                position += 1;
                continue;
            }
            let was_reached = conns.get(id).is_some_and(Conn::was_reached);
            let transport = &mut conns.transport;
            match self.prober.review(transport, position, was_reached) {
                Verdict::Pending => position += 1,
                Verdict::Reachable { dead } => self.on_rails_dead(conns, &route, id, dead),
                Verdict::Lost { rail, cause } => self.on_peer_lost(conns, &route, rail, cause)?,
            }
        }
        Ok(())
    }

    fn on_rails_dead(
        &mut self,
        conns: &mut Connections<P>,
        route: &Route<P>,
        id: ConnectionId,
        dead: RailSet,
    ) {
        for rail in dead.iter() {
            count_failure(conns, route, id, rail, true);
            self.evacuate(conns, rail);
        }
        // A peer that is closing loses its rails one by one, which is no news to an operator.
        if conns.get(id).is_none_or(Conn::has_ended) || conns.transport.is_loopback(route) {
            return;
        }
        while let Some(event) = route.health(|it| it.next_change(route.host())) {
            conns.report(event);
        }
    }

    /// Fails all that depends on the peer of `lost`, which may be our own NICs.
    fn on_peer_lost(
        &mut self,
        conns: &mut Connections<P>,
        lost: &Route<P>,
        rail: Option<usize>,
        cause: Option<RailError>,
    ) -> Result {
        let is_loopback = conns.transport.is_loopback(lost);
        conns.for_each(|role, cx| {
            // What a peer sent before it closed is still good.
            if cx.conn.route().has_same_peer(lost) && !cx.conn.is_remote_closed() {
                cx.fail_quietly(role, cx.conn.peer_lost(rail, cause));
            } else if is_loopback && let Some(rail) = role.rail_of_refused_copy(cx) {
                cx.fail(role, rail_error(rail, cause));
            }
        });
        for (rail, token) in conns.transport.transmits() {
            match conns.queue(rail).awaited(token) {
                Some((op, route)) if route.has_same_peer(lost) => match op.kind {
                    // A copy lands in our own user's memory, so it must be stopped.
                    OpKind::EagerCopy(_) if conns.transport.limits().can_fence => {
                        self.request(conns).cancel.insert(rail);
                        conns.queue(rail).make_last_try(token);
                    }
                    OpKind::EagerCopy(_) => return Err(rail_error(rail, cause)),
                    _ => conns.abandon(rail, token, cause),
                },
                _ => {}
            }
        }
        for rail in conns.transport.rails().iter() {
            conns.queue(rail).abort_paths_to(lost);
        }
        self.retransmits.give_up_peer(conns, lost, cause);
        Ok(())
    }
}
