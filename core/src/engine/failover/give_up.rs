//! Tells a connection that one of its operations will not succeed.

use crate::base::{BufferId, ConnectionId, Error};
use crate::conn::Conn;
use crate::engine::connection::{AnyRole, Cx};
use crate::engine::connections::Connections;
use crate::platform::Platform;
use crate::rail::{RailError, Token};
use crate::transport::{Op, OpKind, StripeId};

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
        let unless_arrived = |has_arrived, cx: &Cx<'_, P>| match has_arrived {
            true => Ok(()),
            false if cx.conn.is_remote_closed() => Err(Error::PeerClosed),
            false => Err(lost(cx.conn)),
        };
        match op.kind {
            OpKind::Write(stripe) | OpKind::Read(stripe) | OpKind::ReadBack(stripe) => {
                self.fail_stripe(rail, op, stripe, Some(error));
            }
            OpKind::Data(request) | OpKind::Bundle(request) => {
                self.with_write_sender(id, |it, cx| {
                    unless_arrived(it.on_message_failed(cx, rail, request), cx)
                });
            }
            OpKind::TaggedSend(request) => {
                self.with_tagged_sender(id, |it, cx| {
                    unless_arrived(it.on_message_failed(cx, rail, request), cx)
                });
            }
            OpKind::Advert | OpKind::Control | OpKind::Connect | OpKind::Reject => {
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
    pub(super) fn fail_stripe(
        &mut self,
        rail: usize,
        op: Op,
        stripe: StripeId,
        error: Option<Error>,
    ) {
        self.write.on_stripe_failed(rail, op.len);
        self.with_write_sender(op.connection, |sender, cx| {
            sender.on_stripe_failed(cx, stripe, error);
            Ok(())
        });
    }

    /// An operation into `buffer` has ended without filling it.
    pub(super) fn fail_buffer(
        &mut self,
        id: ConnectionId,
        buffer: BufferId,
        error: impl FnOnce(&Conn<P>) -> Error,
    ) {
        self.with(id, |role: &mut AnyRole<P>, cx| {
            role.as_dyn().on_buffer_done(cx, buffer, None)?;
            Err::<(), _>(error(cx.conn))
        });
    }

    /// Has `flush` wait in place of one of its reads.
    pub(super) fn skip_flush_read(&mut self, id: ConnectionId, flush: u8) {
        self.with_any(id, |_, cx| {
            cx.conn.on_flush_read_lost(flush, cx.transport.now())
        });
    }

    /// Whether `op` is for a peer that has closed, and so needs no more from us and may well be gone.
    pub(super) fn is_needless(&self, op: Op) -> bool {
        !matches!(op.kind, OpKind::EagerCopy(_))
            && self.get(op.connection).is_some_and(Conn::is_remote_closed)
    }

    /// Whether `op` carries a send that its receiver had when it closed.
    pub(super) fn has_arrived(&mut self, op: Op) -> bool {
        let (OpKind::Write(StripeId { request, .. })
        | OpKind::Data(request)
        | OpKind::Bundle(request)) = op.kind
        else {
            return false;
        };
        self.with_write_sender(
            op.connection,
            |it, cx| Ok(it.was_received(cx.conn, request)),
        ) == Some(true)
    }
}
