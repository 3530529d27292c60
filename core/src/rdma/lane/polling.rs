//! How a lane's operations end.

use super::{Kind, Lane, Purpose};
use crate::platform::Platform;
use crate::rail::{Completion, Failure, Rail, RailError, Token};
use crate::rdma::packet::Packet;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;

/// What a poll found. Only a lane can fill or read it, so no end of an operation can be forged.
pub(in crate::rdma) struct Batch {
    completions: [Completion; Self::LEN],
    lane: usize,
    next: usize,
    len: usize,
}

impl Batch {
    pub(in crate::rdma) const LEN: usize = 16;

    pub(in crate::rdma) fn new() -> Self {
        let completions = [Completion::Landed {
            immediate: 0,
            len: 0,
        }; Self::LEN];
        Self {
            completions,
            lane: 0,
            next: 0,
            len: 0,
        }
    }

    #[inline]
    pub(in crate::rdma) fn is_empty(&self) -> bool {
        self.len == 0
    }
}

pub(in crate::rdma) enum Event<P: Platform> {
    /// One of our operations succeeded. For a receive, `len` is the message's length.
    Done {
        purpose: Purpose,
        packet: Option<Packet<P>>,
        len: u32,
    },
    /// A peer's write is in place.
    Landed { immediate: u32, len: u32 },
}

/// An operation that failed, or was given up.
pub(in crate::rdma) struct Casualty<P: Platform> {
    pub(in crate::rdma) purpose: Purpose,
    pub(in crate::rdma) packet: Option<Packet<P>>,
    /// Set for a transmit.
    pub(in crate::rdma) route: Option<FallibleArc<Route<P>>>,
}

pub(in crate::rdma) enum Trouble<P: Platform> {
    /// One of our operations failed.
    Failed(Casualty<P>, RailError),
    /// One failed, and still has its memory.
    Unfinished(Casualty<P>, RailError),
    /// A tagged receive was too short.
    Overflowed(Casualty<P>),
    /// Something failed that is no operation of ours.
    Stray,
    /// The rail may leave writes hanging.
    Stalled(RailError),
    /// The rail is broken.
    Fatal(RailError),
}

impl<P: Platform> Lane<P> {
    /// Reads a batch of completions, for [`next`](Self::next) to give out, or one failure.
    #[inline(always)]
    pub(in crate::rdma) fn poll(&mut self, batch: &mut Batch) -> Result<(), Trouble<P>> {
        (batch.lane, batch.next, batch.len) = (self.index, 0, 0);
        match self.rail.poll(&mut batch.completions) {
            Ok(len) => batch.len = len,
            Err(failure) => return Err(self.diagnose(failure)),
        }
        Ok(())
    }

    #[cold]
    fn diagnose(&mut self, failure: Failure) -> Trouble<P> {
        match failure {
            Failure::Operation(token, cause) => Trouble::Failed(self.casualty(token), cause),
            Failure::Overflowed(token) => Trouble::Overflowed(self.casualty(token)),
            Failure::Unfinished(token, cause) => Trouble::Unfinished(self.abandon(token), cause),
            Failure::Stray(_) => Trouble::Stray,
            Failure::Stalled(cause) => Trouble::Stalled(cause),
            Failure::Fatal(cause) => Trouble::Fatal(cause),
        }
    }

    fn casualty(&mut self, token: Token) -> Casualty<P> {
        let ((purpose, packet), route) = (self.end(token), self.route_of(token).cloned());
        Casualty {
            purpose,
            packet,
            route,
        }
    }

    /// The next completion of `batch`, which this lane filled.
    #[inline(always)]
    pub(in crate::rdma) fn next(&mut self, batch: &mut Batch) -> Option<Event<P>> {
        if batch.next >= batch.len {
            return None;
        }
        assert!(batch.lane == self.index, "a batch from another lane");
        let completion = batch.completions[batch.next % Batch::LEN];
        batch.next += 1;
        Some(match completion {
            Completion::Done { token, len } => {
                let (purpose, packet) = self.end(token);
                Event::Done {
                    purpose,
                    packet,
                    len,
                }
            }
            Completion::Landed { immediate, len } => Event::Landed { immediate, len },
        })
    }

    /// Ends the operation that has `token`. If none has, its purpose is [`Kind::None`].
    #[inline(always)]
    fn end(&mut self, token: Token) -> (Purpose, Option<Packet<P>>) {
        let Some(operation) = self.operations.get_mut(usize::from(token.0)) else {
            return (Purpose::NONE, None);
        };
        let purpose = operation.purpose;
        match purpose.kind {
            Kind::None => {}
            Kind::Listen => self.free_receives.push(token),
            Kind::Fill => self.free_fills.push(token),
            Kind::Probe => self.free_probes.push(token),
            Kind::Abandoned if usize::from(token.0) >= self.limits.transmits => {
                self.free_fills.push(token);
            }
            kind => {
                self.transmits_awaited_max += usize::from(kind == Kind::Abandoned);
                self.longest_wait = self.longest_wait.max(operation.age);
                self.free_transmits.push(token);
            }
        }
        operation.purpose.kind = Kind::None;
        operation.hold = None;
        (purpose, operation.packet.take())
    }
}
