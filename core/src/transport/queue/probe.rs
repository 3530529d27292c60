//! Probes: transmits that only test the path to a peer's message endpoint.

use super::OpQueue;
use super::post::Payload;
use super::table::{Class, Entry};
use crate::base::ConnectionId;
use crate::base::timeouts::TICKS_PROBE_HANGS;
use crate::mr::Packet;
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::rail::{Confirm, Liveness, Local, Post, Rail, Remote};
use crate::transport::op::{Op, OpKind};

const PROBES: &[Class] = &[Class::Probe];

impl<P: Platform> OpQueue<P> {
    fn free_probes(&self) -> usize {
        self.probes_max - self.table.count(Class::Probe)
    }

    /// Counts a tick against each probe in flight.
    pub(crate) fn age_probes(&mut self) {
        for entry in self.table.iter_mut(PROBES) {
            entry.age = entry.age.saturating_add(1);
        }
    }

    /// Whether a probe to the peer of `route` is in flight.
    pub(crate) fn is_probing(&self, route: &Route<P>) -> bool {
        self.table.to_peer(PROBES, route).next().is_some()
    }

    /// How many rounds that are not urgent may begin, leaving tokens for those that are. A probe that
    /// hangs counts as free, since a round without a token [probes the host](Self::probe_host) instead.
    pub(crate) fn spare_probes(&self) -> usize {
        let is_hanging = |entry: &&Entry<P>| entry.age >= TICKS_PROBE_HANGS;
        (self.free_probes() + self.table.iter(PROBES).filter(is_hanging).count()) / 2
    }

    /// Where a write of no bytes would succeed while the peer is paused, since it takes no receive.
    fn probe_target(&self, route: &Route<P>) -> Option<Remote> {
        let target = route.probe_target(self.index);
        target.filter(|_| self.capabilities().is_offloaded)
    }

    /// Sends the `Probe` in `packet`, or if it can and `may_write`, writes to the peer's probe target.
    /// Returns `None` if the rail was not asked, for want of a token or a packet.
    pub(in crate::transport) fn probe(
        &mut self,
        route: &SharedRoute<P>,
        is_loopback: bool,
        packet: &mut Option<Packet<P>>,
        may_write: bool,
    ) -> Option<Post> {
        // A rail that can carry no data for this peer must not look healthy.
        if self.is_exhausted_for(route) {
            return Some(Post::Refused);
        }
        // When many peers are silent, the last token finds out whether our own NIC is the cause.
        let reserve = usize::from(!is_loopback && self.probes_max > 1);
        let token = (self.free_probes() > reserve).then(|| self.table.next_token())?;
        let payload = Payload::<P>::message(packet);
        let message = payload.on_rail(self.index)?;
        let target = self.probe_target(route).filter(|_| may_write);
        let (nic, to) = (&mut self.rail, route.message_endpoint(self.index));
        // SAFETY: rules 1 to 3.
        let post = unsafe {
            match target {
                Some(target) => {
                    nic.post_write(to, Local { len: 0, ..message }, target, None, token)
                }
                None => nic.post_send(to, message, Confirm::Delivered, token),
            }
        };
        if post == Ok(Post::Accepted) {
            let is_write = target.is_some();
            let op = Op::new(OpKind::Probe { is_write }, ConnectionId(0), 0);
            self.table.begin(Class::Probe, op, Some(route)).packet = packet.take();
        }
        Some(post.unwrap_or(Post::Refused))
    }

    /// What is known of the host of a silent peer. `was_probed` says that it was offered a probe by write.
    pub(crate) fn probe_host(&mut self, route: &Route<P>, was_probed: bool) -> Liveness {
        // The peer's NIC would have answered that probe by itself.
        if was_probed && self.probe_target(route).is_some() {
            return Liveness::Silent;
        }
        self.rail.probe_host(route.message_endpoint(self.index))
    }

    pub(crate) fn stop_host_probe(&mut self, route: &Route<P>) {
        self.rail
            .stop_host_probe(route.message_endpoint(self.index));
    }
}
