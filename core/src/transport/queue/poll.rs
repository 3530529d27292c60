//! Reads a rail's completion queue, and ends its operations.

use super::OpQueue;
use super::table::Class;
use crate::base::rarely;
use crate::mr::Packet;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::{Completion, Failure, Rail, RailError, Token};
use crate::transport::op::{Op, OpKind};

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
    /// Fills the start of `batch` and returns how much, or reads one error. The caller must [`end`](Self::end)
    /// each operation that is done.
    #[inline(always)]
    pub(crate) fn poll(&mut self, batch: &mut [Completion]) -> Result<usize, CqError<P>> {
        self.rail.poll(batch).map_err(|it| self.classify(it))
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
                self.table.keep_until_close(token);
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
        let route = self.route_of(token).filter(|_| op.kind != OpKind::Free);
        FailedOp {
            op,
            rail: self.index,
            packet,
            route: route.cloned(),
        }
    }

    /// Ends the operation that has `token`. If none has, or it is unfinished, the kind is [`OpKind::Free`].
    #[inline(always)]
    pub(crate) fn end(&mut self, token: Token) -> (Op, Option<Packet<P>>) {
        let Some((class, entry)) = self.table.end(token) else {
            return (Op::FREE, None);
        };
        if entry.age > self.longest_wait && rarely(class) == Class::Transmit {
            self.longest_wait = entry.age;
        }
        self.lock.release(entry.mr.take());
        (entry.op, entry.packet.take())
    }
}
