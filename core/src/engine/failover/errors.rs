//! What becomes of an operation that has failed, or been cancelled.

use super::{Failover, Suspicion};
use crate::base::{Error, Result};
use crate::engine::connections::Connections;
use crate::platform::Platform;
use crate::rail::{RailError, Token};
use crate::transport::{CqError, FailedOp, OpKind};

impl<P: Platform> Failover<P> {
    /// Deals with an error from the completion queue of `rail`. If this fails, the rails must be closed.
    #[cold]
    pub(in crate::engine) fn on_cq_error(
        &mut self,
        conns: &mut Connections<P>,
        rail: usize,
        error: CqError<P>,
    ) -> Result {
        match error {
            // The receive's buffer stays in use, so that only closing the rails frees it.
            CqError::Unfinished(FailedOp { op, .. }, cause)
                if matches!(op.kind, OpKind::TaggedRecv(_)) =>
            {
                conns.fail(op.connection, |conn| {
                    conn.peer_lost(Some(rail), Some(cause))
                });
            }
            CqError::Failed(failed, cause) | CqError::Unfinished(failed, cause) => {
                self.on_failed(conns, rail, failed, cause)
            }
            CqError::Cancelled(failed) => self.on_cancelled(conns, rail, failed),
            CqError::Overflowed(FailedOp { op, packet, .. }) => {
                conns.transport.recycle(packet);
                match op.kind {
                    OpKind::TaggedRecv(buffer) => {
                        conns.fail_buffer(op.connection, buffer, |_| Error::ReceiveTooShort)
                    }
                    _ => conns.give_up(rail, op, None),
                }
            }
            CqError::Stray => conns.mailbox.count_dropped(),
            CqError::Fatal(cause) => return Err(Error::Rail { rail, cause }),
        }
        Ok(())
    }

    /// Tries another rail if it can, and otherwise gives the operation up.
    fn on_failed(
        &mut self,
        conns: &mut Connections<P>,
        rail: usize,
        failed: FailedOp<P>,
        cause: RailError,
    ) {
        let FailedOp {
            op,
            mut packet,
            route,
        } = failed;
        let id = op.connection;
        let is_counted = !matches!(op.kind, OpKind::Probe { .. } | OpKind::Free);
        conns.transport.stats().rail(rail).errors += u64::from(is_counted);
        let fails_over = route.as_ref().is_some_and(|it| it.peer().fails_over());
        let may_retry = fails_over
            && !op.is_last_try()
            && self.retransmits.has_room()
            && !conns.is_needless(op);
        match (op.kind, route) {
            (OpKind::Probe { is_write }, Some(route)) => {
                self.prober
                    .on_failed(&conns.transport, rail, &route, is_write, cause)
            }
            (OpKind::Write(_) | OpKind::Read(_) | OpKind::ReadBack(_), Some(route))
                if fails_over =>
            {
                conns.give_up(rail, op, Some(cause));
                if !conns.is_needless(op) {
                    self.disable(conns, &route, id, rail, Suspicion::Unproven(Some(cause)));
                }
            }
            (OpKind::Flush(flush), Some(route)) if fails_over => {
                conns.skip_flush_read(id, flush);
                self.disable(conns, &route, id, rail, Suspicion::Failed(Some(cause)));
            }
            // What is left are messages and eager copies.
            (kind, Some(route)) if kind.is_awaited_transmit() && may_retry => {
                if let Some(packet) = packet.take() {
                    self.retransmits
                        .retry(conns, rail, route.clone(), op, packet);
                }
                self.disable(conns, &route, id, rail, Suspicion::Failed(Some(cause)));
            }
            (kind, Some(route)) if kind.is_message() => {
                self.retransmits.give_up_soon(conns, route, op, cause)
            }
            _ => conns.give_up(rail, op, Some(cause)),
        }
        conns.transport.recycle(packet);
    }

    /// Has a write or a read done again that was stopped through no fault of its own, or of its rail's.
    pub(in crate::engine) fn on_cancelled(
        &mut self,
        conns: &mut Connections<P>,
        rail: usize,
        cancelled: FailedOp<P>,
    ) {
        let FailedOp {
            op,
            mut packet,
            route,
        } = cancelled;
        match (op.kind, route) {
            (OpKind::Probe { .. }, Some(route)) => {
                route.peer().health(|it| it.on_probe_cancelled(rail))
            }
            (OpKind::Write(stripe) | OpKind::Read(stripe) | OpKind::ReadBack(stripe), _) => {
                conns.fail_stripe(rail, op, stripe, None)
            }
            (OpKind::Flush(flush), _) => conns.skip_flush_read(op.connection, flush),
            (OpKind::EagerCopy(_), Some(route))
                if !op.is_last_try() && self.retransmits.has_room() =>
            {
                if let Some(packet) = packet.take() {
                    self.retransmits.retry(conns, rail, route, op, packet);
                }
            }
            _ => conns.give_up(rail, op, None),
        }
        conns.transport.recycle(packet);
    }

    /// The probe that had `token` has got through.
    pub(in crate::engine) fn on_probe_answered(
        &mut self,
        conns: &Connections<P>,
        rail: usize,
        token: Token,
    ) {
        self.prober.on_answered(&conns.transport, rail, token);
    }
}
