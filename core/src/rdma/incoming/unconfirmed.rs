//! Advertisements that may have been lost, where a rail would charge for confirming each.
//!
//! The sender's data shows which it has seen. The rest are sent again, this time confirmed, when
//! they have stood for a while, when a rail fails, and when the connection closes.

use core::time::Duration;

use arrayvec::ArrayVec;

use super::{Incoming, Receive, ring};
use crate::freelist::Entry;
use crate::platform::Platform;
use crate::rdma::EAGER_WINDOW;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::packet::Packet;
use crate::rdma::wire::ADVERT_AGAIN;
use crate::time::Instant;

const STALE_AFTER: Duration = Duration::from_millis(150);

pub(super) struct Unconfirmed<P: Platform> {
    /// The first advertisement that is neither known to have arrived, nor has been sent again.
    from: u64,
    /// What that was when last looked at, and since when it has been so with any to confirm.
    watched: Option<(u64, Instant)>,
    /// Those of these receives that eager messages have finished. Their sends still wait for them,
    /// so there are no more than a window's worth.
    finished: ArrayVec<(u64, Entry<Receive<P>, ()>), EAGER_WINDOW>,
}

impl<P: Platform> Unconfirmed<P> {
    pub(super) fn new() -> Self {
        Self {
            from: 0,
            watched: None,
            finished: ArrayVec::new(),
        }
    }
}

impl<P: Platform> Incoming<P> {
    /// Notes that the advertisements before `number` need no more care.
    pub(super) fn confirm_before(&mut self, io: &mut Io<P>, number: u64) {
        let Unconfirmed { from, finished, .. } = &mut self.unconfirmed;
        *from = number.clamp(*from, self.advertised.max(*from));
        while let Some(position) = finished.iter().position(|(number, _)| number < from) {
            io.receives.put(finished.swap_remove(position).1);
        }
    }

    /// Takes a receive that has finished.
    #[inline(never)]
    pub(super) fn keep_until_confirmed(
        &mut self,
        io: &mut Io<P>,
        number: u64,
        receive: Entry<Receive<P>, ()>,
    ) {
        // A sender takes advertisements in order, and writes only into one that it has.
        if usize::from(receive.met_eagerly) < receive.buffers.len() {
            self.confirm_before(io, number + 1);
        }
        if number < self.unconfirmed.from {
            io.receives.put(receive);
        } else if let Err(full) = self.unconfirmed.finished.try_push((number, receive)) {
            io.receives.put(full.element().1);
        }
    }

    /// Whether some advertisement has stood unconfirmed for too long.
    pub(in crate::rdma) fn has_stale_adverts(&mut self, now: Instant) -> bool {
        let Unconfirmed { from, watched, .. } = &mut self.unconfirmed;
        let since = watched
            .filter(|(known, _)| known == from)
            .map_or(now, |(_, since)| since);
        *watched = (*from < self.advertised).then_some((*from, since));
        watched.is_some() && now.since(since) >= STALE_AFTER
    }

    /// The next advertisement to send again, if there is one and a packet for it.
    pub(in crate::rdma) fn repeat_advert(
        &mut self,
        link: &Link<P>,
        io: &mut Io<P>,
    ) -> Option<Packet<P>> {
        let mut packet = None;
        while packet.is_none() && self.unconfirmed.from < self.advertised {
            let number = self.unconfirmed.from;
            let open = self.receives[ring(number)]
                .as_ref()
                .filter(|_| number >= self.oldest);
            let mut finished = self.unconfirmed.finished.iter();
            if let Some(receive) =
                open.or_else(|| Some(&finished.find(|(own, _)| *own == number)?.1))
            {
                let advert = self.advert(io, number);
                packet = Some(io.encode(link.to(), &advert, |encoder| {
                    encoder.set_kind(ADVERT_AGAIN);
                    receive.describe(encoder);
                })?);
            }
            self.confirm_before(io, number + 1);
        }
        packet
    }
}
