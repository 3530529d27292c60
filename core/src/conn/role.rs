//! What a protocol must provide for each end of a connection, and what it is given to work with.

use core::borrow::BorrowMut;
use core::{iter, mem};

use super::Conn;
use crate::base::{BufferId, Error, MAX_GROUP, RailSet, RequestId, Result, rarely};
use crate::mr::MrState;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::Post;
use crate::stats::{Direction, Record, Started, Step, Wait};
use crate::transport::{Op, OpKind, Transport};
use crate::wire::{Body, Encoder, Fence, Filled, Message, Routing};

/// Whether a peer can still put bytes into a receiver's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exposure {
    None,
    /// By writes, which a fence stops. The peer was last told where to write after so many fences.
    Writes {
        routed_at: Option<u32>,
    },
    /// By tagged receives, which only closing the rail stops.
    Receives,
}

/// A protocol's sender or receiver. `S` holds what that protocol shares among an engine's connections.
///
/// Starting requests, and RDMA's per-message completions, are no part of this, since they differ by protocol.
pub(crate) trait Role<P: Platform, S> {
    /// Whether it has no request in flight.
    fn is_idle(&self) -> bool;

    /// How many receives a receiver has completed, or a sender has matched with sends.
    fn receives_done(&self, _: &Conn<P>) -> u64;

    /// Whether it holds a reference to that registration, besides those of its posted operations.
    fn uses(&self, _: &Context<'_, P, S>, _: &MrState<P>) -> bool {
        false
    }

    /// What its oldest request is waiting for.
    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait>;

    /// Posts what it owes the peer, and returns whether nothing is left.
    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool>;

    /// Takes in what the peer has written with no completion.
    fn poll_memory(&mut self, _: &mut Context<'_, P, S>) {}

    /// Does its periodic work. It is called at least every two seconds while it has any.
    fn on_scan(&mut self, _: &mut Context<'_, P, S>) {}

    /// Drops its work, as the connection has ended. A receiver keeps the buffers that it holds until
    /// [`release_buffers`](Self::release_buffers).
    fn discard(&mut self, cx: &mut Context<'_, P, S>);

    /// Takes in a control message, and returns whether it is one that this role knows.
    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool>;

    /// The peer has closed, in good order unless this is a link. The `trailer` is what its role added to its `Close`.
    fn on_remote_closed(&mut self, _: &mut Context<'_, P, S>, _trailer: &[u8]) -> Result {
        Ok(())
    }

    /// The connection is about to close in good order.
    fn before_close(&mut self, _: &mut Context<'_, P, S>) {}

    /// Adds to an orderly `Close`, or to any of a link's, what the peer may still need to hear.
    fn write_close_trailer(&self, _: &mut Encoder<'_>) {}

    /// The connection has failed, and its owner may now know.
    fn on_error_shown(&mut self, _: &mut Context<'_, P, S>, _: Error) {}

    // Senders

    /// The receiver has accepted the connection, or says anew where to write.
    fn on_routing(&mut self, _: &mut Context<'_, P, S>, _: &Routing, _: SharedRoute<P>) -> Result {
        Ok(())
    }

    /// The message that carried `request` has succeeded on `rail`.
    fn on_delivered(&mut self, _: &mut Context<'_, P, S>, _rail: usize, _request: RequestId) {}

    /// Whether the receiver closed with that send complete.
    fn was_received(&self, _: &Conn<P>, _: RequestId) -> bool {
        false
    }

    /// It has been pending for too long. Returns the rails whose writes and reads must be stopped.
    fn rails_to_cancel(&mut self, _: &mut Context<'_, P, S>) -> RailSet {
        RailSet::NONE
    }

    /// The error of a write that has failed and not been done again.
    fn write_error(&self) -> Option<Error> {
        None
    }

    // Receivers

    /// An operation of ours on `buffer` has ended, having put `size` bytes there unless it failed.
    /// This is called even once the connection has ended.
    fn on_buffer_done(
        &mut self,
        _: &mut Context<'_, P, S>,
        _: BufferId,
        _size: Option<u32>,
    ) -> Result {
        Ok(())
    }

    /// The rail that has refused to copy a message into its buffer, if one has.
    fn rail_of_refused_copy(&self, _: &Context<'_, P, S>) -> Option<usize> {
        None
    }

    /// As [`ReceiverFences::on_request`](super::fencing::ReceiverFences::on_request), unless it takes no writes.
    fn on_fence_request(&mut self, _: &mut Context<'_, P, S>, _: Fence) -> Result<Option<bool>> {
        Ok(None)
    }

    /// Whether the sender must hear of the next fence.
    fn follows_fences(&self) -> bool {
        false
    }

    fn exposure(&self, _: &Conn<P>) -> Exposure {
        Exposure::None
    }

    /// Lets go of the user's buffers. They must have no [`Exposure`], or have been fenced.
    fn release_buffers(&mut self, _: &mut Context<'_, P, S>) {}
}

/// A connection, the transport under it, and what its protocol shares with other connections.
pub(crate) struct Context<'a, P: Platform, S> {
    pub(crate) conn: &'a mut Conn<P>,
    pub(crate) transport: &'a mut Transport<P>,
    pub(crate) shared: &'a mut S,
}

impl<'a, P: Platform, S> Context<'a, P, S> {
    pub(crate) fn new(
        conn: &'a mut Conn<P>,
        transport: &'a mut Transport<P>,
        shared: &'a mut S,
    ) -> Self {
        Self {
            conn,
            transport,
            shared,
        }
    }

    /// A copy for a call that is not inlined, so that the original can stay in registers.
    pub(crate) fn reborrow(&mut self) -> Context<'_, P, S> {
        Context::new(self.conn, self.transport, self.shared)
    }

    /// The same, with only one protocol's part of what is shared.
    #[inline(always)]
    pub(crate) fn into_part<T>(self) -> Context<'a, P, T>
    where
        S: BorrowMut<T>,
    {
        Context::new(self.conn, self.transport, self.shared.borrow_mut())
    }

    #[inline(always)]
    pub(crate) fn part<T>(&mut self) -> Context<'_, P, T>
    where
        S: BorrowMut<T>,
    {
        self.reborrow().into_part()
    }

    /// Has the engine call [`post_pending`](Self::post_pending) soon.
    pub(crate) fn mark_pending(&mut self) {
        if !mem::replace(&mut self.conn.is_pending, true) {
            rarely(&mut self.transport.pending).push_back(self.conn.id.index());
        }
    }

    pub(crate) fn op(&self, kind: OpKind, len: u32) -> Op {
        Op::new(kind, self.conn.id, len)
    }

    /// Sends `body`, and whatever `trailer` adds, to the other end. Returns whether the rail took it.
    #[inline(always)]
    pub(crate) fn send<B: Body>(
        &mut self,
        op: Op,
        body: &B,
        trailer: impl FnOnce(&mut Encoder<'_>),
    ) -> Result<bool> {
        let mut packet = self.transport.encode(self.conn.to, body, trailer);
        let post = self.transport.send(&self.conn.route, op, &mut packet);
        self.transport.recycle(packet);
        Ok(post? == Post::Accepted)
    }

    /// Sends a message that no request waits for, and returns whether the rail took it.
    pub(crate) fn notify<B: Body>(&mut self, body: &B) -> Result<bool> {
        self.send(self.op(OpKind::Control, 0), body, |_| {})
    }

    /// Numbers, counts and records a send that is starting.
    #[inline(always)]
    pub(crate) fn start_send(&mut self, bytes: u32) -> Started {
        let started = self.count_send();
        self.record(Step::SendStarted, started.number, bytes);
        started
    }

    /// The same without a record.
    #[inline(always)]
    pub(crate) fn count_send(&mut self) -> Started {
        let number = self.conn.sends.next();
        self.transport.stats().start(Direction::Send, number)
    }

    #[inline(always)]
    pub(crate) fn start_receive(&mut self, number: u64, bytes: u32) -> Started {
        let started = self.transport.stats().start(Direction::Receive, number);
        self.record(Step::ReceiveStarted, number, bytes);
        started
    }

    /// Counts and records the end of a send, and shows it to its owner.
    #[inline(always)]
    pub(crate) fn end_send(&mut self, id: RequestId, started: Started, bytes: u32) {
        self.record_send_done(started, bytes);
        self.conn.status.finish(id.index(), bytes, iter::empty());
    }

    #[inline(always)]
    pub(crate) fn record_send_done(&mut self, started: Started, bytes: u32) {
        self.transport.stats().finish(Direction::Send, started);
        self.record(Step::SendDone, started.number, bytes);
    }

    /// As [`end_send`](Self::end_send), with the sizes of a receive's first buffer and of its others.
    #[inline(always)]
    pub(crate) fn end_receive(
        &mut self,
        id: RequestId,
        started: Started,
        (first, others): (u32, impl Iterator<Item = u32>),
    ) {
        self.transport.stats().finish(Direction::Receive, started);
        self.record(Step::ReceiveDone, started.number, first & !Filled::RETURNED);
        self.conn
            .status
            .finish(id.index() * MAX_GROUP, first, others);
    }

    /// Records a step that only a tracer has a use for.
    #[inline(always)]
    pub(crate) fn trace(&mut self, step: Step, number: u64) {
        if self.transport.stats().is_tracing() {
            rarely(self).record(step, number, 0);
        }
    }

    /// Adds a step to the engine's journal.
    #[inline(always)]
    pub(crate) fn record(&mut self, step: Step, number: u64, bytes: u32) {
        self.record_stripe(step, number, bytes, 0, 0);
    }

    #[inline(always)]
    pub(crate) fn record_stripe(
        &mut self,
        step: Step,
        number: u64,
        bytes: u32,
        stripe: u8,
        rail: usize,
    ) {
        let mut record = Record::new(step, self.conn.id, number, bytes);
        (record.piece, record.rail) = (stripe, rail as u8);
        let host = || self.conn.route.host();
        self.transport.stats().record(record, host);
    }
}
