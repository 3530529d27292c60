//! Reads a rail's completion queue, and ends its operations.

use super::{BATCH, OpQueue};
use crate::base::rarely;
use crate::mr::Packet;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::{Completion, Failure, Rail, RailError, Token};
use crate::transport::op::{Op, OpKind};

/// Something that has succeeded.
pub(crate) enum Polled<P: Platform> {
    /// A peer's write is in place.
    Landed { immediate: u32, len: u32 },
    /// A peer's message has come.
    Message(Packet<P>),
    /// Any other operation of ours, which must be [finished](crate::transport::Transport::finish).
    Done(Done),
}

/// Only a queue makes one, so the end of an operation cannot be forged.
#[must_use]
pub(crate) struct Done {
    rail: usize,
    token: Token,
    pub(crate) kind: OpKind,
    /// For a tagged receive, the message's length.
    pub(crate) len: u32,
}

impl Done {
    pub(crate) fn token(&self) -> Token {
        self.token
    }
}

/// An operation that has failed, or been given up.
pub(crate) struct FailedOp<P: Platform> {
    pub(crate) op: Op,
    pub(crate) rail: usize,
    pub(crate) packet: Option<Packet<P>>,
    /// Set for a transmit.
    pub(crate) route: Option<SharedRoute<P>>,
}

/// An error from the completion queue.
pub(crate) enum CqError<P: Platform> {
    /// An operation of ours has failed.
    Failed(FailedOp<P>, RailError),
    /// One that was cancelled has ended.
    Cancelled(FailedOp<P>),
    /// One has failed, and may still use its memory.
    Unfinished(FailedOp<P>, RailError),
    /// A tagged receive was too short for its message.
    Overflowed(FailedOp<P>),
    /// Something has failed that is no operation of ours.
    Stray,
    /// The rail is broken.
    Fatal(RailError),
}

impl<P: Platform> OpQueue<P> {
    /// Reads a batch of completions, for [`next`](Self::next) to give out, or one error. Returns
    /// whether there are any.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Result<bool, CqError<P>> {
        debug_assert!(self.unread.is_empty(), "completions would be lost");
        match self.rail.poll(&mut self.batch) {
            Ok(0) => Ok(false),
            Ok(len) => {
                self.unread = 0..len;
                Ok(true)
            }
            Err(failure) => Err(self.classify(failure)),
        }
    }

    #[cold]
    fn classify(&mut self, failure: Failure) -> CqError<P> {
        match failure {
            Failure::Operation(token, _) if self.is_cancelled(token) => {
                CqError::Cancelled(self.fail(token))
            }
            Failure::Operation(token, cause) => CqError::Failed(self.fail(token), cause),
            Failure::Overflowed(token) => CqError::Overflowed(self.fail(token)),
            Failure::Unfinished(token, cause) => {
                let op = self.abandon(token);
                CqError::Unfinished(self.failed(token, op, None), cause)
            }
            Failure::Stray(_) => CqError::Stray,
            Failure::Fatal(cause) => CqError::Fatal(cause),
        }
    }

    pub(super) fn fail(&mut self, token: Token) -> FailedOp<P> {
        let (op, packet) = self.end(token);
        self.failed(token, op, packet)
    }

    fn failed(&self, token: Token, op: Op, packet: Option<Packet<P>>) -> FailedOp<P> {
        FailedOp {
            op,
            rail: self.index,
            packet,
            route: self.route_of(token).cloned(),
        }
    }

    /// The next of the last poll's completions.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<Polled<P>> {
        let (token, len) = match self.batch[self.unread.next()? % BATCH] {
            Completion::Done { token, len } => (token, len),
            Completion::Landed { immediate, len } => {
                return Some(Polled::Landed { immediate, len });
            }
        };
        let (rail, mut kind) = (self.index, OpKind::Free);
        if let Some(entry) = self.entries.get_mut(usize::from(token.0)) {
            kind = entry.op.kind;
            if let Some(mut packet) = entry.packet.take_if(|_| matches!(kind, OpKind::Recv)) {
                entry.op.kind = OpKind::Free;
                self.free.receives.push(token);
                *packet = len as usize;
                return Some(Polled::Message(packet));
            }
        }
        Some(Polled::Done(Done {
            rail,
            token,
            kind,
            len,
        }))
    }

    #[inline(always)]
    pub(in crate::transport) fn finish(&mut self, done: Done) -> (Op, Option<Packet<P>>) {
        assert!(done.rail == self.index, "another rail's operation");
        self.end(done.token)
    }

    /// Ends the operation that has `token`. If none has, its kind is [`OpKind::Free`].
    #[inline(always)]
    fn end(&mut self, token: Token) -> (Op, Option<Packet<P>>) {
        let Some(entry) = self.entries.get_mut(usize::from(token.0)) else {
            return rarely((Op::FREE, None));
        };
        let (op, age, packet) = (entry.op, entry.age, entry.packet.take());
        entry.op.kind = OpKind::Free;
        self.lock.release(entry.mr.take());
        match op.kind {
            kind if kind.is_awaited_transmit() => self.free_transmit(token, age),
            OpKind::TaggedRecv(_) => self.free.tagged_receives.push(token),
            kind => self.free_other(token, kind, age),
        }
        (op, packet)
    }

    #[inline(always)]
    fn free_transmit(&mut self, token: Token, age: u8) {
        self.longest_wait = self.longest_wait.max(age);
        self.free.transmits.push(token);
    }

    #[cold]
    fn free_other(&mut self, token: Token, kind: OpKind, age: u8) {
        match kind {
            OpKind::Recv => self.free.receives.push(token),
            OpKind::Probe { .. } => self.free.probes.push(token),
            OpKind::Abandoned { .. } if usize::from(token.0) >= self.limits.transmits => {
                self.free.tagged_receives.push(token);
            }
            OpKind::Abandoned { .. } => {
                self.usable_transmits += 1;
                self.free_transmit(token, age);
            }
            _ => {}
        }
    }
}
