//! How a rail's transmit tokens are shared among peers.
//!
//! A transmit to a peer that is dead or paused may keep its token for ever. So once only a reserve
//! is left, a peer gets another only while it holds fewer than are free. Each such peer can then
//! take half of what remains, and never all.

use super::{Kind, Lane};
use crate::platform::Platform;
use crate::rail::Token;
use crate::rdma::Protocol;
use crate::rdma::route::Route;

/// How many of `tokens` are the reserve. SENDRECV [shares by connection](super::tagged) instead.
pub(super) fn reserve(tokens: usize, protocol: Protocol) -> usize {
    match protocol {
        Protocol::Rdma => tokens / 4,
        Protocol::SendRecv => 0,
    }
}

impl<P: Platform> Lane<P> {
    /// The token for the next transmit by `route`, if its peer may have one.
    #[inline(always)]
    pub(super) fn token_for(&self, route: &Route<P>) -> Option<Token> {
        let may = self.free_transmits.len() > self.reserve || self.is_within_share(route);
        self.free_transmits.last().copied().filter(|_| may)
    }

    #[cold]
    fn is_within_share(&self, route: &Route<P>) -> bool {
        let free = self.free_transmits.len();
        self.held_by(route).take(free).count() < free
    }

    /// Whether its peer could have none even if all that is awaited were to end.
    pub(super) fn is_clogged_for(&self, route: &Route<P>) -> bool {
        let free_at_best = self.transmits_awaited_max;
        let abandoned = self.held_by(route).filter(|&kind| kind == Kind::Abandoned);
        free_at_best <= self.reserve && abandoned.count() >= free_at_best
    }

    fn held_by(&self, route: &Route<P>) -> impl Iterator<Item = Kind> {
        let transmits = self.operations.get(self.probes..self.routed_tokens);
        let is_its = |other: &Route<P>| other.leads_to(&route.neighbour);
        (transmits.unwrap_or_default().iter())
            .filter(move |it| {
                it.purpose.kind != Kind::None && it.route.as_deref().is_some_and(is_its)
            })
            .map(|operation| operation.purpose.kind)
    }
}
