//! What becomes of an operation that has failed, or been cancelled: it is tried again, or its
//! connection is told that it will not succeed.

use super::{Failover, Suspicion};
use crate::base::{BufferId, ConnectionId, Error, Result};
use crate::conn::Conn;
use crate::engine::connections::Connections;
use crate::platform::Platform;
use crate::rail::{RailError, Token};
use crate::transport::{CqError, FailedOp, Op, OpKind, StripeId};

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
                conns.fail(op.connection, |it| it.peer_lost(Some(rail), Some(cause)));
            }
            CqError::Failed(failed, cause) | CqError::Unfinished(failed, cause) => {
                self.on_failed(conns, failed, cause)
            }
            CqError::Cancelled(failed) => self.on_cancelled(conns, failed),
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
    fn on_failed(&mut self, conns: &mut Connections<P>, failed: FailedOp<P>, cause: RailError) {
        let (op, rail, mut packet) = (failed.op, failed.rail, failed.packet);
        let is_counted = !matches!(op.kind, OpKind::Probe { .. } | OpKind::Free);
        conns.transport.stats().rail(rail).errors += u64::from(is_counted);
        let Some(route) = failed.route else {
            conns.transport.recycle(packet);
            return conns.give_up(rail, op, Some(cause));
        };
        let fails_over = route.peer().fails_over();
        let may_retry = fails_over && self.retransmits.takes(op) && !conns.is_needless(op);
        let mut suspicion = None;
        match op.kind {
            OpKind::Probe { is_write } => {
                self.prober
                    .on_failed(&conns.transport, rail, &route, is_write, cause)
            }
            kind if kind.is_stripe() && fails_over => {
                conns.give_up(rail, op, Some(cause));
                suspicion = (!conns.is_needless(op)).then_some(Suspicion::Unproven);
            }
            OpKind::Flush(flush) if fails_over => {
                conns.skip_flush_read(op.connection, flush);
                suspicion = Some(Suspicion::Failed);
            }
            // What is left are messages and eager copies. The rail keeps the packet of an unfinished one.
            kind if kind.is_awaited_transmit()
                && may_retry
                && let Some(packet) = packet.take() =>
            {
                self.retransmits.retry(conns, rail, &route, op, packet);
                suspicion = Some(Suspicion::Failed);
            }
            kind if kind.is_message() => self.retransmits.give_up_soon(conns, &route, op, cause),
            _ => conns.give_up(rail, op, Some(cause)),
        }
        if let Some(why) = suspicion {
            route.health(|it| it.note_error(rail, cause));
            self.disable(conns, &route, op.connection, rail, why);
        }
        conns.transport.recycle(packet);
    }

    /// Has a write or a read done again that was stopped through no fault of its own, or of its rail's.
    pub(in crate::engine) fn on_cancelled(&mut self, conns: &mut Connections<P>, it: FailedOp<P>) {
        let (op, rail, mut packet) = (it.op, it.rail, it.packet);
        match (op.kind, it.route) {
            (OpKind::Probe { .. }, Some(route)) => route.health(|it| it.on_probe_cancelled(rail)),
            (kind, _) if kind.is_stripe() => conns.fail_stripe(rail, op, None),
            (OpKind::Flush(flush), _) => conns.skip_flush_read(op.connection, flush),
            (OpKind::EagerCopy(_), Some(route))
                if self.retransmits.takes(op)
                    && let Some(packet) = packet.take() =>
            {
                self.retransmits.retry(conns, rail, &route, op, packet);
            }
            _ => conns.give_up(rail, op, None),
        }
        conns.transport.recycle(packet);
    }
}

/// The error for an operation on `rail` that will not succeed, for `cause` or for silence.
pub(super) fn rail_error(rail: usize, cause: Option<RailError>) -> Error {
    const SILENCE: RailError = RailError::new("transmit", 110, "nothing answers");
    let cause = cause.unwrap_or(SILENCE);
    Error::Rail { rail, cause }
}

impl<P: Platform> Connections<P> {
    /// `op` will not succeed on `rail`, for `cause` or for silence. A stripe may be written again after
    /// a fence. Anything else fails its connection, unless the peer has closed and did not need it.
    pub(super) fn give_up(&mut self, rail: usize, op: Op, cause: Option<RailError>) {
        let (id, error) = (op.connection, rail_error(rail, cause));
        let lost = |conn: &Conn<P>| conn.peer_lost(Some(rail), cause);

        match op.kind {
            OpKind::Write(_) | OpKind::Put(_) | OpKind::Get(_) | OpKind::ReadBack(_) => {
                self.fail_stripe(rail, op, Some(error));
            }
            OpKind::Notice(step) => match self.initiator(id) {
                Some((it, mut cx)) if it.has_arrived(&cx, step) => it.on_done(&mut cx, step),
                Some((_, cx)) if cx.conn.is_remote_closed() => self.fail(id, |_| Error::PeerClosed),
                _ => self.fail(id, lost),
            },
            // It has arrived if only its acknowledgement was lost to the receiver's closing.
            OpKind::Data(request) | OpKind::TaggedSend(request) => {
                self.with(id, |role, cx| match role.was_received(cx.conn, request) {
                    _ if cx.conn.has_ended() => {}
                    true => role.on_delivered(cx, rail, request),
                    false if cx.conn.is_remote_closed() => cx.fail(role, Error::PeerClosed),
                    false => cx.fail(role, lost(cx.conn)),
                });
            }
            OpKind::Advert
            | OpKind::RingAdvert(_)
            | OpKind::Barrier
            | OpKind::Control
            | OpKind::Connect
            | OpKind::Reject => {
                if !self.is_needless(op) {
                    self.fail(id, lost);
                }
            }
            OpKind::Flush(_) => self.fail(id, |_| error),
            OpKind::TaggedRecv(buffer) => self.fail_buffer(id, buffer, lost),
            OpKind::EagerCopy(buffer) => self.fail_buffer(id, buffer, |_| error),
            OpKind::Probe { .. } | OpKind::Abandoned { .. } => {}
            // The sender of a message that we failed to receive hears of that too.
            OpKind::Free | OpKind::Recv => self.mailbox.count_dropped(),
        }
    }

    /// Stops waiting for the transmit with `token`, and gives it up.
    pub(super) fn abandon(&mut self, rail: usize, token: Token, cause: Option<RailError>) {
        let op = self.transport.queue(rail).abandon(token);
        self.give_up(rail, op, cause);
    }

    /// A stripe has failed with `error`, or else has been cancelled.
    fn fail_stripe(&mut self, rail: usize, op: Op, error: Option<Error>) {
        self.transport.on_stripe_failed(rail, op.len);
        if let OpKind::Write(stripe) = op.kind
            && let Some((sender, mut cx)) = self.write_sender(op.connection)
        {
            sender.on_stripe_failed(&mut cx, stripe, error);
        } else if let OpKind::Put(step) | OpKind::Get(step) | OpKind::ReadBack(step) = op.kind
            && let Some((initiator, mut cx)) = self.initiator(op.connection)
        {
            initiator.on_failed(&mut cx, step, error);
        }
    }

    /// An operation into `buffer` has ended without filling it.
    pub(super) fn fail_buffer(
        &mut self,
        id: ConnectionId,
        buffer: BufferId,
        error: impl FnOnce(&Conn<P>) -> Error,
    ) {
        self.try_with(id, |role, cx| {
            role.on_buffer_done(cx, buffer, None)?;
            Err::<(), _>(error(cx.conn))
        });
    }

    /// Has `flush` wait in place of one of its reads.
    pub(super) fn skip_flush_read(&mut self, id: ConnectionId, flush: u8) {
        self.with(id, |_, cx| {
            cx.conn.on_flush_read_lost(flush, cx.transport.now());
            cx.mark_pending();
        });
    }

    /// Whether `op` is for a peer that has closed, and so needs no more from us and may well be gone.
    pub(super) fn is_needless(&self, op: Op) -> bool {
        !matches!(op.kind, OpKind::EagerCopy(_))
            && self.get(op.connection).is_some_and(Conn::is_remote_closed)
    }

    /// Whether `op` carries what its receiver had when it closed.
    pub(super) fn has_arrived(&mut self, op: Op) -> bool {
        let id = op.connection;
        match op.kind {
            OpKind::Write(StripeId { request, .. }) | OpKind::Data(request) => {
                self.with(id, |role, cx| role.was_received(cx.conn, request)) == Some(true)
            }
            OpKind::Put(step) | OpKind::Notice(step) => (self.initiator(id))
                .is_some_and(|(it, cx)| cx.conn.is_remote_closed() && it.has_arrived(&cx, step)),
            _ => false,
        }
    }
}
