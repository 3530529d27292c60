//! How a lane's operations end.

use super::{Kind, Lane, Purpose};
use crate::platform::Platform;
use crate::rail::{Completion, Failure, Rail, RailError, Token};
use crate::rdma::packet::Packet;
use crate::rdma::rarely;
use crate::rdma::route::Route;
use crate::sync::FallibleArc;

/// What a lane's last poll found.
pub(super) struct Batch {
    completions: [Completion; Self::LEN],
    next: usize,
    len: usize,
}

impl Batch {
    const LEN: usize = 16;

    pub(super) fn new() -> Self {
        let completions = [Completion::Landed {
            immediate: 0,
            len: 0,
        }; Self::LEN];
        Self {
            completions,
            next: 0,
            len: 0,
        }
    }
}

pub(in crate::rdma) enum Event<P: Platform> {
    /// A peer's write is in place.
    Landed { immediate: u32, len: u32 },
    /// A peer's message has come.
    Message(Packet<P>),
    /// Any other of our operations has succeeded, and must be [finished](Lane::finish).
    Done(Done),
}

/// Only a lane makes one, so no end of an operation can be forged.
#[must_use]
pub(in crate::rdma) struct Done {
    lane: usize,
    token: Token,
    pub(in crate::rdma) kind: Kind,
    /// For a tagged receive, the message's length.
    pub(in crate::rdma) len: u32,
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
    /// One that was cancelled has ended.
    Cancelled(Casualty<P>),
    /// One failed, and still has its memory.
    Unfinished(Casualty<P>, RailError),
    /// A tagged receive was too short.
    Overflowed(Casualty<P>),
    /// Something failed that is no operation of ours.
    Stray,
    /// The rail is broken.
    Fatal(RailError),
}

impl<P: Platform> Lane<P> {
    /// Reads a batch of completions, for [`next`](Self::next) to give out, or one failure. Returns
    /// whether there are any.
    #[inline(always)]
    pub(in crate::rdma) fn poll(&mut self) -> Result<bool, Trouble<P>> {
        match self.rail.poll(&mut self.batch.completions) {
            Ok(0) => Ok(false),
            Ok(len) => {
                (self.batch.next, self.batch.len) = (0, len);
                Ok(true)
            }
            Err(failure) => Err(self.diagnose(failure)),
        }
    }

    #[cold]
    fn diagnose(&mut self, failure: Failure) -> Trouble<P> {
        match failure {
            Failure::Operation(token, _) if self.is_cancelled(token) => {
                Trouble::Cancelled(self.casualty(token))
            }
            Failure::Operation(token, cause) => Trouble::Failed(self.casualty(token), cause),
            Failure::Overflowed(token) => Trouble::Overflowed(self.casualty(token)),
            Failure::Unfinished(token, cause) => Trouble::Unfinished(self.abandon(token), cause),
            Failure::Stray(_) => Trouble::Stray,
            Failure::Fatal(cause) => Trouble::Fatal(cause),
        }
    }

    pub(super) fn casualty(&mut self, token: Token) -> Casualty<P> {
        let ((purpose, packet), route) = (self.end(token), self.route_of(token).cloned());
        Casualty {
            purpose,
            packet,
            route,
        }
    }

    /// The next of the last poll's completions.
    #[inline(always)]
    pub(in crate::rdma) fn next(&mut self) -> Option<Event<P>> {
        let batch = &mut self.batch;
        if batch.next >= batch.len {
            return None;
        }
        let completion = batch.completions[batch.next % Batch::LEN];
        batch.next += 1;
        let (token, len) = match completion {
            Completion::Done { token, len } => (token, len),
            Completion::Landed { immediate, len } => return Some(Event::Landed { immediate, len }),
        };
        let mut kind = Kind::None;
        if let Some(operation) = self.operations.get_mut(usize::from(token.0)) {
            kind = operation.purpose.kind;
            if let Some(mut packet) = operation.packet.take_if(|_| kind == Kind::Listen) {
                operation.purpose.kind = Kind::None;
                self.free_receives.push(token);
                *packet = len as usize;
                return Some(Event::Message(packet));
            }
        }
        Some(Event::Done(Done {
            lane: self.index,
            token,
            kind,
            len,
        }))
    }

    /// Frees the operation that is `done`, and returns what it was for and its packet.
    #[inline(always)]
    pub(in crate::rdma) fn finish(&mut self, done: Done) -> (Purpose, Option<Packet<P>>) {
        assert!(done.lane == self.index, "another lane's operation");
        self.end(done.token)
    }

    /// Ends the operation that has `token`. If none has, its purpose is [`Kind::None`].
    #[inline(always)]
    fn end(&mut self, token: Token) -> (Purpose, Option<Packet<P>>) {
        let Some(operation) = self.operations.get_mut(usize::from(token.0)) else {
            return rarely((Purpose::NONE, None));
        };
        let (purpose, age) = (operation.purpose, operation.age);
        operation.purpose.kind = Kind::None;
        self.custody.release(operation.hold.take());
        let packet = operation.packet.take();
        if purpose.kind.is_awaited_transmit() {
            self.free_transmit(token, age);
        } else if purpose.kind == Kind::Fill {
            self.free_fills.push(token);
        } else {
            self.free_other(token, purpose.kind, age);
        }
        (purpose, packet)
    }

    #[inline(always)]
    fn free_transmit(&mut self, token: Token, age: u8) {
        self.longest_wait = self.longest_wait.max(age);
        self.free_transmits.push(token);
    }

    #[cold]
    fn free_other(&mut self, token: Token, kind: Kind, age: u8) {
        match kind {
            Kind::Listen => self.free_receives.push(token),
            Kind::Probe => self.free_probes.push(token),
            Kind::Abandoned if usize::from(token.0) >= self.limits.transmits => {
                self.free_fills.push(token);
            }
            Kind::Abandoned => {
                self.transmits_awaited_max += 1;
                self.free_transmit(token, age);
            }
            _ => {}
        }
    }
}
