//! Reads a rail's completion queue, and ends its operations.

use super::{BATCH, OpQueue};
use crate::base::rarely;
use crate::mr::{Packet, Packets};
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
    /// Any other operation of ours has ended. A tagged receive now has its message's length.
    Done(Op, Token),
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
        let polled = self.rail.poll(&mut self.batch);
        self.unread = 0..polled.map_err(|failure| self.classify(failure))?;
        Ok(self.unread.end > 0)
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

    /// The next of the last poll's completions. The packet of a transmit goes back to `packets`.
    pub(in crate::transport) fn next(&mut self, packets: &mut Packets<P>) -> Option<Polled<P>> {
        let (token, len) = match self.batch[self.unread.next()? % BATCH] {
            Completion::Done { token, len } => (token, len),
            Completion::Landed { immediate, len } => {
                return Some(Polled::Landed { immediate, len });
            }
        };
        let (mut op, packet) = self.end(token);
        match (op.kind, packet) {
            (OpKind::Recv, Some(mut packet)) => {
                *packet = len as usize;
                return Some(Polled::Message(packet));
            }
            (_, Some(packet)) => packets.put(packet),
            (_, None) => {}
        }
        if let OpKind::TaggedRecv(_) = op.kind {
            op.len = len;
        }
        Some(Polled::Done(op, token))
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
            OpKind::Free => {}
            OpKind::Recv => self.free.receives.push(token),
            OpKind::Probe { .. } => self.free.probes.push(token),
            _ if usize::from(token.0) >= self.limits.transmits => {
                self.free.tagged_receives.push(token)
            }
            kind => {
                self.usable_transmits += usize::from(kind.is_abandoned());
                self.longest_wait = self.longest_wait.max(age);
                self.free.transmits.push(token);
            }
        }
        (op, packet)
    }
}
