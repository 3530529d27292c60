//! SENDRECV's sender: posts a tagged send for each message that it has credit for.

use core::iter;

use super::tag::tag;
use crate::base::{ConnectionId, Error, MAX_SENDS, RequestId, Result, rarely};
use crate::conn::SendNumbers;
use crate::conn::role::{Context, Role};
use crate::mr::{MrRef, MrState, Slice, Span};
use crate::path::SharedRoute;
use crate::platform::Platform;
use crate::rail::Post;
use crate::stats::{Direction, StallReason, Started, Wait, Work};
use crate::transport::{OpKind, Opcode, Priority};
use crate::wire::{Announce, Credit, Deferred, Routing};

struct TaggedSend<P: Platform> {
    started: Started,
    len: u32,
    /// By this an abort of the registration finds the connection.
    mr: Option<MrRef<P>>,
}

pub(crate) struct Sender<P: Platform> {
    /// By request id.
    sends: [Option<TaggedSend<P>>; MAX_SENDS],
    in_flight: usize,
    numbers: SendNumbers,
    /// Messages may be sent while their number is below this.
    credit: u64,
    /// A receive that is posted only once its message is announced.
    deferred: Option<u64>,
}

impl<P: Platform> Sender<P> {
    pub(crate) fn new() -> Self {
        Self {
            sends: [const { None }; MAX_SENDS],
            in_flight: 0,
            numbers: SendNumbers::default(),
            credit: 0,
            deferred: None,
        }
    }

    pub(crate) fn numbers(&mut self) -> &mut SendNumbers {
        &mut self.numbers
    }

    /// Starts a send as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(crate) fn send<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        request: RequestId,
        data: &Slice<'_, P>,
    ) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            return rarely(Err(Error::PeerClosed));
        }
        if self.deferred.is_some() {
            cx.conn.mark_pending();
        }
        if self.numbers.started() >= self.credit {
            return Ok(false);
        }
        let (span, len) = (
            data.span(u32::MAX, cx.transport.lock_token()),
            data.len() as u32,
        );
        let priority = if self.in_flight == 0 {
            Priority::First
        } else {
            Priority::Ahead
        };
        let opcode = Opcode::TaggedSend(
            tag(ConnectionId(cx.conn.to()), self.numbers.started()),
            priority,
        );
        let (op, route) = (cx.op(OpKind::TaggedSend(request), len), cx.conn.route());
        let post = cx.transport.with_payload(
            span.as_ref(),
            #[inline(always)]
            |transport, payload| transport.transmit(route.home(), route, op, opcode, payload),
        );
        let mr = span.map(Span::into_mr_ref);
        if !matches!(post, Ok(Post::Accepted)) {
            cx.transport.lock_token().release(mr);
            return rarely(post.map(|_| false));
        }
        let started = cx.start_request(Direction::Send, self.numbers.next(), len);
        self.sends[request.index()] = Some(TaggedSend { started, len, mr });
        self.in_flight += 1;
        Ok(true)
    }

    /// The message of `request` has reached the receiver on `rail`.
    pub(crate) fn on_sent<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        rail: usize,
        request: RequestId,
    ) {
        if let Some(TaggedSend { started, len, mr }) = self.sends[request.index()].take() {
            self.in_flight -= 1;
            cx.transport.lock_token().release(mr);
            cx.transport.stats().rail(rail).sent.count(len);
            cx.end_request(Direction::Send, started, len);
            cx.conn.status().finish(request.index(), len, iter::empty());
        }
    }

    /// The message of `request` has failed. Returns whether it arrived nonetheless, as it has if only
    /// its acknowledgement was lost to the receiver's closing.
    pub(crate) fn on_message_failed<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        rail: usize,
        request: RequestId,
    ) -> bool {
        let send = self.sends[request.index()].as_ref();
        let has_arrived = send.is_some_and(|it| cx.conn.remote_completed(it.started.number));
        if has_arrived {
            self.on_sent(cx, rail, request);
        }
        has_arrived
    }

    /// Credits may overtake each other.
    pub(crate) fn on_credit(&mut self, credit: Credit) {
        self.credit = self.credit.max(credit.limit.get());
    }

    pub(crate) fn on_deferred<S>(&mut self, cx: &mut Context<'_, P, S>, deferred: Deferred) {
        self.deferred = self.deferred.max(Some(deferred.number.get()));
        cx.conn.mark_pending();
    }

    fn sends(&self) -> impl Iterator<Item = &TaggedSend<P>> {
        self.sends.iter().flatten().take(self.in_flight)
    }
}

impl<P: Platform, S> Role<P, S> for Sender<P> {
    fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    fn receives_done(&self) -> u64 {
        self.numbers.started()
    }

    fn uses(&self, mr: &MrState<P>) -> bool {
        self.sends()
            .flat_map(|send| &send.mr)
            .any(|it| it.refers_to(mr))
    }

    fn oldest_wait(&self, cx: &Context<'_, P, S>) -> Option<Wait> {
        if let Some(send) = self.sends().min_by_key(|send| send.started.number) {
            return Some(Wait::new(
                Work::Send,
                send.started.number,
                send.len,
                StallReason::NotTaken,
            ));
        }
        let send = self.numbers.waiting(cx.transport.clock())?;
        let reason = match send.number < self.credit {
            true => StallReason::NoRoom(cx.conn.route().home()),
            false => StallReason::NotPosted,
        };
        Some(Wait::new(Work::Send, send.number, send.bytes, reason))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        if cx.conn.is_remote_closed() {
            let is_received = |send: &TaggedSend<P>| cx.conn.remote_completed(send.started.number);
            return self
                .sends()
                .all(is_received)
                .then_some(true)
                .ok_or(Error::PeerClosed);
        }
        let Some(number) = self.deferred.filter(|&it| it < self.numbers.offered()) else {
            return Ok(true);
        };
        let is_announced = cx.notify(&Announce {
            number: number.into(),
        })?;
        self.deferred.take_if(|_| is_announced);
        Ok(is_announced)
    }

    fn discard(&mut self, cx: &mut Context<'_, P, S>) {
        for send in self
            .sends
            .iter_mut()
            .filter_map(Option::take)
            .take(self.in_flight)
        {
            cx.transport.lock_token().release(send.mr);
        }
        self.in_flight = 0;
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
