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
use crate::transport::{OpKind, Priority};
use crate::wire::{Credit, Deferred, Message};

/// Once it is posted, its operation holds the user's buffer, and names this by its number.
struct TaggedReceive {
    request: RequestId,
    started: Started,
    capacity: u32,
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
    receives: [Option<TaggedReceive>; MAX_RECEIVES],
    oldest: u64,
    next: u64,
    /// How far the sender may run ahead of the posted receives.
    unexpected: u64,
    /// The credit that the sender was last given.
    credited: u64,
    /// Set while the only open receive has not been posted.
    deferral: Option<Deferral>,
    /// That receive's buffer.
    deferred_span: Option<Span<P>>,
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
        let mut span = cx.transport.span(buffer, len_max);
        let capacity = span.as_ref().map_or(0, Span::len);
        let priority = Priority::of(number == self.oldest);
        match post(cx, number, &mut span, priority) {
            Ok(Post::Accepted) => {}
            Ok(Post::Refused) if priority == Priority::First => {
                (self.deferral, self.deferred_span) = rarely((Some(Deferral::Untold), span));
                cx.mark_pending();
            }
            post => {
                cx.transport.release(span);
                return rarely(post.map(|_| false));
            }
        }
        let started = cx.start_receive(number, capacity);
        self.receives[ring(number)] = Some(TaggedReceive {
            request,
            started,
            capacity,
        });
        self.next += 1;
        if !self.grant_credit(cx)? || cx.conn.is_remote_closed() {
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
        let mut routing = cx.routing();
        routing.credit = self.credited.into();
        cx.send_routing(&routing, |_| {})
    }

    /// Moves a deferred receive on, and returns whether it owes the rail nothing for now.
    fn post_deferred<S>(&mut self, cx: &mut Context<'_, P, S>) -> Result<bool> {
        let (number, Some(deferral)) = (self.oldest, self.deferral) else {
            return Ok(true);
        };
        // A sender that has closed announces nothing, and may have sent the message.
        if deferral == Deferral::Announced || cx.conn.is_remote_closed() {
            debug_assert!(
                self.next == number + 1,
                "only the one open receive is deferred"
            );
            let post = post(cx, number, &mut self.deferred_span, Priority::Announced)?;
            self.deferral = (post == Post::Refused).then_some(Deferral::Announced);
            return Ok(self.deferral.is_none());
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

    fn uses(&self, _: &Context<'_, P, S>, mr: &MrState<P>) -> bool {
        self.deferred_span.as_ref().is_some_and(|it| it.is_in(mr))
    }

    fn oldest_wait(&self, _: &Context<'_, P, S>) -> Option<Wait> {
        let bytes = self.receives[ring(self.oldest)].as_ref()?.capacity;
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
        // Even after a failure the buffer is free, and needs no abort.
        let receive = self.receives[usize::from(buffer.receive) % MAX_RECEIVES].take();
        let (Some(receive), Some(size), false) = (receive, size, cx.conn.has_ended()) else {
            return rarely(Ok(()));
        };
        if size > receive.capacity {
            return rarely(Err(Error::Protocol("it sent more than the buffer holds")));
        }
        cx.end_receive(receive.request, receive.started, (size, iter::empty()));
        while self.oldest < self.next && self.receives[ring(self.oldest)].is_none() {
            self.oldest += 1;
        }
        Ok(())
    }

    /// Cancelling a receive is no way out, since the rail would then keep its message for ever.
    fn exposure(&self, _: &Conn<P>) -> Exposure {
        match self.deferral.is_none() && self.receives.iter().any(Option::is_some) {
            true => Exposure::Receives,
            false => Exposure::None,
        }
    }

    fn release_buffers(&mut self, cx: &mut Context<'_, P, S>) {
        cx.transport.release(self.deferred_span.take());
        self.receives.fill_with(|| None);
        (self.oldest, self.deferral) = (self.next, None);
    }
}

fn ring(number: u64) -> usize {
    number as usize % MAX_RECEIVES
}

#[inline(always)]
fn post<P: Platform, S>(
    cx: &mut Context<'_, P, S>,
    number: u64,
    span: &mut Option<Span<P>>,
    priority: Priority,
) -> Result<Post> {
    let op = cx.op(OpKind::TaggedRecv(BufferId::new(number, 0)), 0);
    let (rail, tag) = (cx.conn.route().home(), tag(cx.conn.id(), number));
    cx.transport.with_whole(
        span,
        #[inline(always)]
        |it, payload| it.queue(rail).receive_tagged(op, tag, priority, payload),
    )
}
