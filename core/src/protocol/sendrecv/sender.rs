//! SENDRECV's sender: posts a tagged send for each message that it has credit for.

use core::mem;

use super::tag::tag;
use crate::base::{ConnectionId, Error, MAX_SENDS, RequestId, Result, rarely};
use crate::conn::Conn;
use crate::conn::role::{Context, Role};
use crate::mr::Slice;
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::Post;
use crate::stats::{StallReason, Started, Wait, Work};
use crate::transport::{OpKind, Opcode, Priority};
use crate::wire::{Announce, Message, Routing};

/// The user's bytes are held by the posted operation, which names this by its request id.
#[derive(Clone, Copy)]
struct TaggedSend {
    started: Started,
    len: u32,
}

pub(crate) struct Sender {
    /// By request id.
    sends: [Option<TaggedSend>; MAX_SENDS],
    in_flight: usize,
    /// Messages may be sent while their number is below this.
    credit: u64,
    /// A receive that is posted only once its message is announced.
    deferred: Option<u64>,
}

impl Sender {
    pub(crate) fn new() -> Self {
        Self {
            sends: [None; MAX_SENDS],
            in_flight: 0,
            credit: 0,
            deferred: None,
        }
    }

    /// Starts a send as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(crate) fn send<P: Platform, S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        request: RequestId,
        data: &Slice<'_, P>,
    ) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            return rarely(Err(Error::PeerClosed));
        }
        if self.deferred.is_some() {
            cx.mark_pending();
        }
        if cx.conn.sends.started() >= self.credit {
            return Ok(false);
        }
        let (mut span, len) = (cx.transport.span(data, u32::MAX), data.len() as u32);
        let tag = tag(ConnectionId(cx.conn.to()), cx.conn.sends.started());
        let opcode = Opcode::TaggedSend(tag, Priority::of(self.in_flight == 0));
        let (op, route) = (cx.op(OpKind::TaggedSend(request), len), cx.conn.route());
        let post = cx.transport.with_whole(
            &mut span,
            #[inline(always)]
            |it, payload| it.transmit(route.home(), route, op, opcode, payload),
        );
        if !matches!(post, Ok(Post::Accepted)) {
            cx.transport.release(span);
            return rarely(post.map(|_| false));
        }
        let started = cx.start_send(len);
        self.sends[request.index()] = Some(TaggedSend { started, len });
        self.in_flight += 1;
        Ok(true)
    }

    fn sends(&self) -> impl Iterator<Item = &TaggedSend> {
        self.sends.iter().flatten().take(self.in_flight)
    }
}

impl<P: Platform, S> Role<P, S> for Sender {
    fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn receives_done(&self, conn: &Conn<P>) -> u64 {
        conn.sends.started()
    }

    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait> {
        if let Some(send) = self.sends().min_by_key(|send| send.started.number) {
            return Some(Work::Send.waits(send.started.number, send.len, StallReason::NotTaken));
        }
        let send = cx.conn.sends.waiting(cx.transport.clock())?;
        let reason = match send.number < self.credit {
            true => StallReason::NoRoom(cx.conn.route().home()),
            false => StallReason::NotPosted,
        };
        Some(Work::Send.waits(send.number, send.bytes, reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            let is_received = |send: &TaggedSend| cx.conn.remote_completed(send.started.number);
            let are_received = self.sends().all(is_received);
            return are_received.then_some(true).ok_or(Error::PeerClosed);
        }
        let Some(number) = self.deferred.filter(|&it| it < cx.conn.sends.offered()) else {
            return Ok(true);
        };
        let number = number.into();
        let is_announced = cx.notify(&Announce { number })?;
        self.deferred.take_if(|_| is_announced);
        Ok(is_announced)
    }

    fn discard(&mut self, _: &mut Context<'_, P, S>) {
        if mem::take(&mut self.in_flight) > 0 {
            self.sends.fill(None);
        }
    }

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        match message {
            // Credits may overtake each other.
            Message::Credit(credit) => self.credit = self.credit.max(credit.limit.get()),
            Message::Deferred(deferred) => {
                self.deferred = self.deferred.max(Some(deferred.number.get()));
                cx.mark_pending();
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    #[inline(always)]
    fn on_delivered(&mut self, cx: &mut Context<'_, P, S>, rail: usize, request: RequestId) {
        if let Some(TaggedSend { started, len }) = self.sends[request.index()].take() {
            self.in_flight -= 1;
            cx.transport.stats().rail(rail).sent.count(len);
            cx.end_send(request, started, len);
        }
    }

    fn was_received(&self, conn: &Conn<P>, request: RequestId) -> bool {
        let send = self.sends[request.index()].as_ref();
        send.is_some_and(|it| conn.remote_completed(it.started.number))
    }

    fn on_routing(
        &mut self,
        cx: &mut Context<'_, P, S>,
        routing: &Routing,
        route: SharedRoute<P>,
    ) -> Result {
        if cx.conn.is_first_routing(routing, &route)? {
            cx.conn.adopt_route(routing, route);
            self.credit = self.credit.max(routing.credit.get());
        }
        Ok(())
    }
}
