//! How a receiver tells its sender where to write: at first, and after each fence.

use core::time::Duration;

use zerocopy::FromZeros;

use super::{Incoming, ring};
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::wire::{Endpoints, Fence, Receipt, Routing, WireAddress};
use crate::rdma::{Error, MAX_GROUP};
use crate::time::Instant;

/// Writes that fail this often, each soon after the last and with no receive completed in between,
/// would fail on any rail.
const FUTILE_FENCES_MAX: u8 = 16;
const SOON: Duration = Duration::from_secs(10);

/// A receiver's side of the handshake.
#[derive(Default)]
pub(in crate::rdma) struct Acceptance {
    /// Signs the descriptions of exported buffers.
    pub(in crate::rdma) secret: u64,
    pub(in crate::rdma) private_data: u32,
    pub(in crate::rdma) peer_private_data: u32,
    /// Whether the connect is tentative, and the sender's owner has yet to take it.
    pub(in crate::rdma) awaits_ready: bool,
}

/// The latest run of fences that one sender has asked for.
#[derive(Default)]
pub(super) struct FenceRun {
    count: u8,
    oldest_receive: u64,
    last_at: Instant,
}

impl<P: Platform> Incoming<P> {
    #[cold]
    pub(super) fn send_routing(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        let mut routing = Routing {
            from: link.id.0.into(),
            rails: link.route.rails() as u8,
            home: link.route.first_home() as u8,
            credit: self.credit(io).into(),
            secret: self.acceptance.secret.into(),
            private_data: self.acceptance.private_data.into(),
            receipt: self.receipt(),
            introduction: io.introduction,
            ..Routing::new_zeroed()
        };
        for (place, lane) in routing.endpoints.iter_mut().zip(&io.lanes) {
            let (stable, landing, epoch) = lane.endpoints();
            *place = Endpoints {
                stable: WireAddress::new(&stable),
                landing: landing.map_or_else(WireAddress::new_zeroed, |landing| {
                    WireAddress::new(&landing)
                }),
                epoch: epoch.into(),
            };
        }
        let sent = link.notify(io, &routing)?;
        if sent {
            (self.routed_at, self.asked_for_route) = (Some(io.fences), false);
            self.credited = routing.credit.get();
            self.open_if_agreed(link);
        }
        Ok(sent)
    }

    /// The sender's owner has taken the connection.
    pub(in crate::rdma) fn on_ready(&mut self, link: &Link<P>) {
        self.acceptance.awaits_ready = false;
        self.open_if_agreed(link);
    }

    fn open_if_agreed(&self, link: &Link<P>) {
        if !self.is_accepting() {
            (link.board).open(link.route.rails(), self.acceptance.peer_private_data);
        }
    }

    /// Whether the handshake is still under way.
    pub(in crate::rdma) fn is_accepting(&self) -> bool {
        self.routed_at.is_none() || self.is_tentative()
    }

    pub(in crate::rdma) fn is_tentative(&self) -> bool {
        self.acceptance.awaits_ready
    }

    fn receipt(&self) -> Receipt {
        let mut receipt = Receipt {
            oldest: self.oldest.into(),
            pieces: [[0; _]; _],
        };
        for (row, number) in receipt.pieces.iter_mut().zip(self.oldest..self.posted) {
            *row = [Receipt::ALL; MAX_GROUP];
            for (arrived, buffer) in row.iter_mut().zip(
                self.receives[ring(number)]
                    .iter()
                    .flat_map(|receive| &receive.buffers),
            ) {
                *arrived = buffer.arrived;
            }
        }
        receipt
    }

    /// The sender cannot write. If a fence of ours explains that, it must be told of the fence.
    /// If none does, one is needed: then this returns true.
    pub(in crate::rdma) fn on_fence(
        &mut self,
        link: &Link<P>,
        io: &Io<P>,
        fence: Fence,
    ) -> Result<bool, Error> {
        let rail = usize::from(fence.rail);
        if rail >= link.route.rails() {
            return Err(Error::Protocol("it named a rail that does not exist"));
        }
        let is_needed = fence.epoch.get() >= io.lanes[rail].epoch();
        if is_needed && fence.has_failed != 0 {
            let run = &mut self.fence_run;
            if run.oldest_receive != self.oldest || io.clock.since(run.last_at) > SOON {
                run.count = 0;
            }
            (run.count, run.oldest_receive, run.last_at) = (run.count + 1, self.oldest, io.clock);
            if !link.route.neighbour.fails_over || run.count > FUTILE_FENCES_MAX {
                return Err(Error::PeerWriteFailed(rail));
            }
        }
        self.asked_for_route |= is_needed || !self.is_routed(io);
        Ok(is_needed)
    }

    /// Whether the peer knows of all the present landing endpoints.
    #[inline]
    pub(super) fn is_routed(&self, io: &Io<P>) -> bool {
        self.routed_at == Some(io.fences)
    }

    /// Whether it may know of any that the engine has had since its count of fences was `fences`.
    pub(in crate::rdma) fn knows_of(&self, fences: u32) -> bool {
        self.routed_at.is_some_and(|routed_at| routed_at >= fences)
    }

    /// Whether the sender must hear of the next fence.
    #[inline]
    pub(in crate::rdma) fn follows_fences(&self) -> bool {
        self.asked_for_route || !self.is_idle() || !self.exports.is_empty()
    }
}
