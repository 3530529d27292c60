//! SENDRECV's receiver: posts a tagged receive for each buffer, and grants the sender credit.
//!
//! Credit covers every posted receive, and as many more messages as the rail keeps aside.
//!
//! A rail takes only so many tagged receives. A connection's first that finds no room is deferred
//! until the sender announces its message, so that receives which wait cannot shut out one that need not.

use core::iter;

use derive_where::derive_where;

use super::tag::{UNEXPECTED_MAX, tag};
use crate::base::{BufferId, Error, MAX_RECEIVES, RequestId, Result, rarely};
use crate::conn::Conn;
use crate::conn::role::{Context, Exposure, Role};
use crate::mr::{MrState, Slice, Span};
use crate::platform::Platform;
use crate::rail::Post;
use crate::stats::{StallReason, Started, Wait, Work};
use crate::transport::{OpKind, Payload, Priority};
use crate::wire::{Credit, Deferred, Message};

struct TaggedReceive<P: Platform> {
    request: RequestId,
    started: Started,
    span: Option<Span<P>>,
    /// Whether the rail has it.
    is_posted: bool,
}

/// How far a deferred receive is from being posted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Deferral {
    /// The sender has yet to be told of it.
    Untold,
    Told,
    Announced,
}

#[derive_where(Default)]
pub(crate) struct Receiver<P: Platform> {
    /// The open receives, by number. They lie in `oldest..next`.
    receives: [Option<TaggedReceive<P>>; MAX_RECEIVES],
    oldest: u64,
    next: u64,
    /// How far the sender may run ahead of the posted receives.
    unexpected: u64,
    /// The credit that the sender was last given.
    credited: u64,
    /// Set while the only open receive has not been posted.
    deferral: Option<Deferral>,
}

impl<P: Platform> Receiver<P> {
    pub(crate) fn new(unexpected: usize) -> Self {
        Self {
            unexpected: unexpected.min(UNEXPECTED_MAX) as u64,
            ..Self::default()
        }
    }

    /// Starts a receive as `request`, or returns false if it must be offered again later.
    #[inline(never)]
    pub(crate) fn receive<S>(
        &mut self,
        cx: &mut Context<'_, P, S>,
        request: RequestId,
        buffer: &Slice<'_, P>,
    ) -> Result<bool> {
        let number = self.next;
        if number - self.oldest == MAX_RECEIVES as u64 || self.deferral.is_some() {
            return rarely(Ok(false));
        }
        let len_max = cx.transport.limits().message_bytes_max;
        let span = cx.transport.span(buffer, len_max);
        let priority = Priority::of(number == self.oldest);
        match post(cx, number, span.as_ref(), priority) {
            Ok(Post::Accepted) => {}
            Ok(Post::Refused) if priority == Priority::First => {
                self.deferral = rarely(Some(Deferral::Untold))
            }
            post => {
                cx.transport.release(span);
                return rarely(post.map(|_| false));
            }
        }
        let is_posted = self.deferral.is_none();
        let started = cx.start_receive(number, len_of(&span));
        self.receives[ring(number)] = Some(TaggedReceive {
            request,
            started,
            span,
            is_posted,
        });
        self.next += 1;
        if !self.grant_credit(cx)? || !is_posted || cx.conn.is_remote_closed() {
            cx.mark_pending();
        }
        Ok(true)
    }

    /// The number below which the sender may send.
    fn credit(&self) -> u64 {
        self.next - u64::from(self.deferral.is_some()) + self.unexpected
    }

    /// Sends a `Credit` once half of the sender's lead is used up, which is before any posted receive
    /// lacks credit. Returns whether nothing is left to send.
    #[inline(always)]
    fn grant_credit<S>(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let limit = self.credit();
        if limit - self.credited <= self.unexpected / 2 || cx.conn.is_remote_closed() {
            return Ok(true);
        }
        let is_sent = cx.notify(&Credit {
            limit: limit.into(),
        })?;
        if is_sent {
            self.credited = limit;
        }
        Ok(is_sent)
    }

    /// Accepts the connection with the first credit, if that is owed. Returns whether nothing is left.
    fn accept<S>(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        if !cx.conn.owes_acceptance() || cx.conn.is_remote_closed() {
            return Ok(true);
        }
        self.credited = self.credit();
        cx.send_routing(|routing| routing.credit = self.credited.into())
    }

    /// Moves a deferred receive on, and returns whether it owes the rail nothing for now.
    fn post_deferred<S>(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let (number, Some(deferral)) = (self.oldest, self.deferral) else {
            return Ok(true);
        };
        // A sender that has closed announces nothing, and may have sent the message.
        if deferral == Deferral::Announced || cx.conn.is_remote_closed() {
            let receive = self.receives[ring(number)].as_mut().expect("it is open");
            debug_assert!(
                self.next == number + 1 && !receive.is_posted,
                "only the one open receive is deferred"
            );
            receive.is_posted =
                post(cx, number, receive.span.as_ref(), Priority::Announced)? == Post::Accepted;
            self.deferral = (!receive.is_posted).then_some(Deferral::Announced);
            return Ok(receive.is_posted);
        }
        let is_told = deferral == Deferral::Told
            || cx.notify(&Deferred {
                number: number.into(),
            })?;
        self.deferral = Some(if is_told { Deferral::Told } else { deferral });
        Ok(is_told)
    }
}

impl<P: Platform, S> Role<P, S> for Receiver<P> {
    fn is_idle(&self) -> bool {
        self.oldest == self.next
    }

    fn receives_done(&self, _: &Conn<P>) -> u64 {
        self.oldest
    }

    fn uses(&self, mr: &MrState<P>) -> bool {
        let mut spans = self.receives.iter().flatten().flat_map(|it| &it.span);
        spans.any(|span| span.is_in(mr))
    }

    fn oldest_wait(&self, _: &Context<'_, P, S>) -> Option<Wait> {
        let bytes = len_of(&self.receives[ring(self.oldest)].as_ref()?.span);
        Some(Work::Receive.waits(self.oldest, bytes, StallReason::NotSent))
    }

    fn post_pending(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let is_past_the_last = |sent| self.oldest < self.next && self.oldest >= sent;
        if cx.conn.remote_receives().is_some_and(is_past_the_last) {
            // No message will come for them, so cancelling spares the engine an abort.
            let queue = cx.transport.queue(cx.conn.route().home());
            queue.cancel_tagged_receives(cx.conn.id());
            return Err(Error::PeerClosed);
        }
        Ok(self.accept(cx)? && self.post_deferred(cx)? && self.grant_credit(cx)?)
    }

    fn discard(&mut self, _: &mut Context<'_, P, S>) {}

    fn on_message(&mut self, cx: &mut Context<'_, P, S>, message: Message<'_>) -> Result<bool> {
        match message {
            Message::Announce(it) if self.deferral.is_some() && it.number == self.oldest => {
                self.deferral = Some(Deferral::Announced);
                cx.mark_pending();
            }
            Message::Announce(_) => {}
            Message::Filled(_) => {
                return Err(Error::Protocol("it reported a write under SENDRECV"));
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    #[inline(always)]
    fn on_buffer_done(
        &mut self,
        cx: &mut Context<'_, P, S>,
        buffer: BufferId,
        size: Option<u32>,
    ) -> Result {
        let entry = &mut self.receives[usize::from(buffer.receive) % MAX_RECEIVES];
        let Some(receive) = entry else {
            return rarely(Ok(()));
        };
        if size > Some(len_of(&receive.span)) {
            return rarely(Err(Error::Protocol("it sent more than the buffer holds")));
        }
        // Even after a failure the buffer is free, and needs no abort.
        cx.transport.release(receive.span.take());
        receive.is_posted = false;
        let Some(size) = size.filter(|_| !cx.conn.has_ended()) else {
            return rarely(Ok(()));
        };
        cx.end_receive(receive.request, receive.started, (size, iter::empty()));
        *entry = None;
        while self.oldest < self.next && self.receives[ring(self.oldest)].is_none() {
            self.oldest += 1;
        }
        Ok(())
    }

    /// Cancelling a receive is no way out, since the rail would then keep its message for ever.
    fn exposure(&self, _: &Conn<P>) -> Exposure {
        match self.receives.iter().flatten().any(|it| it.is_posted) {
            true => Exposure::Receives,
            false => Exposure::None,
        }
    }

    fn release_buffers(&mut self, cx: &mut Context<'_, P, S>) {
        for receive in self.receives.iter_mut().filter_map(Option::take) {
            cx.transport.release(receive.span);
        }
        (self.oldest, self.deferral) = (self.next, None);
    }
}

fn len_of<P: Platform>(span: &Option<Span<P>>) -> u32 {
    span.as_ref().map_or(0, Span::len)
}

fn ring(number: u64) -> usize {
    number as usize % MAX_RECEIVES
}

#[inline(always)]
fn post<P: Platform, S>(
    cx: &mut Context<'_, P, S>,
    number: u64,
    span: Option<&Span<P>>,
    priority: Priority,
) -> Result<Post> {
    let op = cx.op(OpKind::TaggedRecv(BufferId::new(number, 0)), 0);
    let (rail, tag) = (cx.conn.route().home(), tag(cx.conn.id(), number));
    let mut stand_in = cx.transport.stand_in_for(span);
    let (queue, payload) = (
        cx.transport.queue(rail),
        Payload::whole(span, &mut stand_in),
    );
    let post = queue.receive_tagged(op, tag, priority, payload);
    cx.transport.recycle(stand_in);
    post
}
