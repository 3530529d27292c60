//! Tests of the path to a peer's stable endpoint.

use super::{Kind, Lane, Operation, Purpose, local, spare};
use crate::platform::Platform;
use crate::rail::{Confirm, Liveness, Local, Post, Rail};
use crate::rdma::neighbour::Neighbour;
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;

/// A probe of this age is not merely behind a queue.
const TICKS_HANGING: u8 = 20;

impl<P: Platform> Lane<P> {
    /// How many of the first operations may be probes in flight. An idle engine looks at none.
    fn probes_to_look_at(&self) -> usize {
        usize::from(self.free_probes.len() < self.probes) * self.probes
    }

    fn probes_in_flight(&self) -> impl Iterator<Item = &Operation<P>> {
        let operations = self.operations.iter().take(self.probes_to_look_at());
        operations.filter(|operation| operation.purpose.kind == Kind::Probe)
    }

    /// Counts a tick against each probe in flight.
    pub(in crate::rdma) fn age_probes(&mut self) {
        let count = self.probes_to_look_at();
        for operation in self.operations.iter_mut().take(count) {
            operation.age = operation.age.saturating_add(1);
        }
    }

    pub(in crate::rdma) fn is_probing(&self, peer: &FallibleArc<Neighbour>) -> bool {
        let mut routes = self.probes_in_flight().filter_map(|it| it.route.as_ref());
        routes.any(|route| route.leads_to(peer))
    }

    /// How many rounds that are in no hurry may begin, and leave tokens for those that are.
    ///
    /// Waiting for a probe that hangs would spare nobody anything. A round does without it, and
    /// [sounds](Self::probe_host) the host instead.
    pub(in crate::rdma) fn spare_probes(&self) -> usize {
        let hanging = self.probes_in_flight().filter(|it| it.age >= TICKS_HANGING);
        (self.free_probes.len() + hanging.count()) / 2
    }

    /// Posts a probe, and takes `packet`, which holds a `Probe`, if the rail accepts it. Returns
    /// `None` if the rail was not asked, for want of a token or a packet.
    ///
    /// Where it can, and `may_write`, it writes no bytes to the peer's beacon instead. That needs
    /// no receive, so it succeeds for as long as the peer is paused.
    pub(in crate::rdma) fn probe(
        &mut self,
        (route, is_own): (&FallibleArc<Route<P>>, bool),
        packet: &mut Option<Packet<P>>,
        may_write: bool,
    ) -> Option<Post> {
        // A rail that can carry nothing for this peer must not answer.
        if self.is_clogged_for(route) {
            return Some(Post::Refused);
        }
        // When a crowd is silent, the last token finds out whether that is our own NIC's doing.
        let reserve = usize::from(!is_own && self.probes > 1);
        let (token, message) = spare(&self.free_probes, reserve).zip(packet.as_ref())?;
        let (to, message) = (
            route.stable(self.index),
            local::<P>(message, self.index, **message),
        );
        let beacon = route
            .beacon(self.index)
            .filter(|_| may_write && self.rail.capabilities().is_offloaded);
        // SAFETY: rules 1 to 3.
        let post = unsafe {
            match beacon {
                Some(beacon) => {
                    self.rail
                        .post_write(to, Local { len: 0, ..message }, beacon, None, token)
                }
                None => self.rail.post_send(to, message, Confirm::Delivered, token),
            }
        };
        if post == Ok(Post::Accepted) {
            let purpose = Purpose {
                kind: Kind::Probe,
                piece: beacon.is_some().into(),
                len: token.0.into(),
                ..Purpose::NONE
            };
            self.free_probes.pop();
            self.record(token, purpose, route).packet = packet.take();
        }
        Some(post.unwrap_or(Post::Refused))
    }

    /// What is known of the host of a peer that answers no probe, or that has had none.
    pub(in crate::rdma) fn probe_host(&mut self, route: &Route<P>, was_probed: bool) -> Liveness {
        let nic_would_answer =
            self.rail.capabilities().is_offloaded && route.beacon(self.index).is_some();
        if nic_would_answer && was_probed {
            return Liveness::Silent;
        }
        self.rail.probe_host(route.stable(self.index))
    }

    pub(in crate::rdma) fn stop_host_probe(&mut self, route: &Route<P>) {
        self.rail.stop_host_probe(route.stable(self.index));
    }
}
