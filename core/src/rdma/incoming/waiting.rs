//! What a receiver is waiting for.

use super::{Incoming, ring};
use crate::platform::Platform;
use crate::rdma::link::Link;
use crate::rdma::wire::Receipt;
use crate::rdma::{StallReason, Wait, Work};

impl<P: Platform> Incoming<P> {
    pub(in crate::rdma) fn oldest_wait(&self, link: &Link<P>) -> Option<Wait> {
        // First, as its receive is older than any that is open.
        if let Some(number) = self.flushes.oldest_open() {
            return Some(Wait {
                work: Work::Flush,
                number,
                bytes: 0,
                holdup: StallReason::OwnNic,
            });
        }
        let mut buffers = self.receives[ring(self.oldest)].as_ref()?.buffers.iter();
        let empty = buffers.find(|buffer| buffer.arrived != Receipt::ALL);
        Some(Wait {
            work: Work::Receive,
            number: self.oldest,
            bytes: empty.map_or(0, |buffer| buffer.capacity),
            holdup: match empty {
                Some(buffer) if self.oldest < self.advertised => buffer.holdup(),
                _ => StallReason::NoRoom(link.route.home()),
            },
        })
    }
}
