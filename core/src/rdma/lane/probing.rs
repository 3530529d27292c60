//! Tests of the path to a peer's stable endpoint.

use super::{Kind, Lane, Purpose, local};
use crate::platform::Platform;
use crate::rail::{Confirm, Local, Post, Rail, Sounding};
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;

/// A probe of this age is not merely behind a queue.
const TICKS_HANGING: u8 = 20;

impl<P: Platform> Lane<P> {
    /// Counts a tick against each probe in flight.
    pub(in crate::rdma) fn age_probes(&mut self) {
        if self.free_probes.len() < self.probes {
            for operation in self.operations.iter_mut().take(self.probes) {
                operation.age = operation.age.saturating_add(1);
            }
        }
    }

    /// How many rounds that are in no hurry may begin, and leave tokens for those that are.
    ///
    /// Waiting for a probe that hangs would spare nobody anything. A round does without it, and
    /// [sounds](Self::sound) the host instead.
    pub(in crate::rdma) fn spare_probes(&self) -> usize {
        let probes = self.operations.iter().take(self.probes);
        let hanging = probes.filter(|it| it.purpose.kind == Kind::Probe && it.age >= TICKS_HANGING);
        (self.free_probes.len() + hanging.count()) / 2
    }

    /// Posts a probe, and takes `packet`, which holds a `Probe`, if the rail accepts it. Returns
    /// `None` if the rail was not asked, for want of a token or a packet.
    ///
    /// Where it can, and `may_write`, it writes no bytes to the peer's beacon instead. That needs
    /// no receive, so it succeeds for as long as the peer is paused.
    pub(in crate::rdma) fn probe(
        &mut self,
        route: &FallibleArc<Route<P>>,
        packet: &mut Option<Packet<P>>,
        may_write: bool,
    ) -> Option<Post> {
        // A rail that can carry nothing for this peer must not answer.
        if self.is_clogged_for(route) || self.operations.is_empty() {
            return Some(Post::Refused);
        }
        let (&token, message) = self.free_probes.last().zip(packet.as_ref())?;
        let (to, message) = (
            route.stable(self.index),
            local::<P>(message, self.index, **message),
        );
        let beacon = route
            .beacon(self.index)
            .filter(|_| may_write && self.rail.is_offloaded());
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
    pub(in crate::rdma) fn sound(&mut self, route: &Route<P>, was_probed: bool) -> Sounding {
        let is_closed = self.operations.is_empty();
        let nic_would_answer = self.rail.is_offloaded() && route.beacon(self.index).is_some();
        if is_closed || (nic_would_answer && was_probed) {
            return Sounding::Silent;
        }
        self.rail.sound(route.stable(self.index))
    }

    pub(in crate::rdma) fn stop_sounding(&mut self, route: &Route<P>) {
        self.rail.stop_sounding(route.stable(self.index));
    }
}
