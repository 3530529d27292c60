//! What a sender is waiting for.

use core::time::Duration;

use super::{Outgoing, Send};
use crate::platform::Platform;
use crate::rdma::io::Io;
use crate::rdma::link::Link;
use crate::rdma::{Protocol, StallReason, Wait, Work};
use crate::time::Instant;

/// A caller that has not offered a send for this long has given it up.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(2);

/// A send that was offered, and must be offered again.
#[derive(Clone, Copy)]
pub(super) struct PutOff {
    number: u64,
    bytes: u32,
    tag: i32,
    offered_at: Instant,
}

impl<P: Platform> Outgoing<P> {
    /// Notes a send that was not taken, which leaves no other trace.
    pub(in crate::rdma) fn put_off(
        &mut self,
        link: &mut Link<P>,
        io: &Io<P>,
        bytes: u32,
        tag: i32,
    ) {
        link.is_wanted = true;
        self.put_off = Some(PutOff {
            number: self.sends_started,
            bytes,
            tag,
            offered_at: io.clock,
        });
    }

    /// How many sends have been started, or offered and put off.
    pub(super) fn sends_offered(&self) -> u64 {
        (self.put_off.map_or(0, |send| send.number + 1)).max(self.sends_started)
    }

    pub(in crate::rdma) fn oldest_wait(&self, link: &Link<P>, io: &Io<P>) -> Option<Wait> {
        let put_off = self.put_off.filter(|send| {
            send.number == self.sends_started && io.clock.since(send.offered_at) < GIVEN_UP_AFTER
        });
        let live = self.sends.iter().flatten().take(self.live_sends);
        let (work, number, bytes, holdup) = if link.peer.is_none() {
            let holdup = match link.reached {
                true => StallReason::NotAccepted,
                false => StallReason::Unreached,
            };
            (Work::Connect, 0, 0, holdup)
        } else if let Some(send) = live.min_by_key(|send| send.stub.number) {
            let holdup = self.holdup_of(send, link, io);
            (Work::Send, send.stub.number, send.size, holdup)
        } else {
            let PutOff {
                number, bytes, tag, ..
            } = put_off?;
            let has_credit = io.bounds.protocol == Protocol::SendRecv && self.matched < self.credit;
            let holdup = match &self.current {
                None if !has_credit => StallReason::NotPosted,
                Some(current) if current.find(tag).is_none() => StallReason::WrongTag(tag),
                _ => StallReason::NoRoom(link.route.home()),
            };
            (Work::Send, number, bytes, holdup)
        };
        Some(Wait {
            work,
            number,
            bytes,
            holdup,
        })
    }

    fn holdup_of(&self, send: &Send<P>, link: &Link<P>, io: &Io<P>) -> StallReason {
        if send.unplaced == 0 {
            return match self.current {
                Some(_) => StallReason::WrongTag(send.tag),
                None => StallReason::NotPosted,
            };
        }
        let piece = send.unplaced.trailing_zeros() as u8;
        let rail = send.pieces[usize::from(piece)].rail;
        let is_among = |pieces: u8| pieces >> piece & 1 == 1;
        match io.bounds.protocol {
            Protocol::SendRecv => StallReason::NotTaken,
            _ if self.is_in_unposted_bundle(send.stub.number) => {
                StallReason::NoRoom(link.route.home())
            }
            _ if is_among(send.frozen) => StallReason::Unfenced { piece, rail },
            _ if !is_among(send.unposted) => StallReason::Unacknowledged { piece, rail },
            _ if !self.has_current_route() => StallReason::Unrouted,
            _ => StallReason::NoRoom(link.route.writable_for(rail)),
        }
    }
}
