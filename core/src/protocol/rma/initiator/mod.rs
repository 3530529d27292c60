//! The end of a link that puts, gets and signals.
//!
//! A transfer is queued in its stream as steps: one for each segment, and one for its notice. [`post`]
//! starts the stripes and [`notice`] the notices, [`completion`] deals with their ends, and [`role`] with the
//! target's messages. Short segments may [`gather`] in one step.

mod cancel;
mod completion;
mod gather;
mod notice;
mod post;
mod role;
mod stream;

use alloc::vec::Vec;

use self::stream::Stream;
use super::completions::QueueId;
use super::shared::Cx;
use super::step::{Action, Owner, ReadBack, Stage};
use super::table::Fifo;
use super::transfer::{Segment, Transfer};
use super::window::SendWindow;
use crate::base::{Error, RequestId, Result, heap, rarely};
use crate::conn::fencing::SenderFences;
use crate::mr::{Slice, Span};
use crate::platform::Platform;
use crate::rail::MAX_RAILS;
use crate::time::Instant;
use crate::wire::{Location, RegionId, Regions, RemoteBuffer, Traffic};

/// What the owner of a sender does to a buffer that its receiver has exported.
pub(crate) enum Operation<'a, P: Platform> {
    Write(&'a Slice<'a, P>),
    Inline(&'a [u8]),
    Read(&'a Slice<'a, P>),
}

#[derive(Default)]
pub(crate) struct Initiator {
    streams: Vec<Stream>,
    /// A stream with queued steps is in one of these lists. It waits for its turn, or for large stripes to end.
    ready: Fifo,
    awaiting_bytes: Fifo,
    /// Notices that wait only for a number or a rail.
    notices: Fifo,
    /// Stripes that have started, and wait for a rail. Meanwhile no other starts.
    unposted: Fifo,
    /// When those whose read-back was skipped have waited long enough.
    skipped_until: Instant,
    window: SendWindow,
    fences: SenderFences,
    /// Whether the target has accepted the link.
    is_open: bool,
    /// Set if it has several streams, so that none may fill the NICs' queues.
    limits_bytes: bool,
    /// The bytes of the large stripes that have started and not ended.
    large_bytes: u64,
    /// By rail, how many operations are in flight.
    posted: [u32; MAX_RAILS],
    /// How many transfers are under way, and how many have finished.
    unfinished: usize,
    finished: u64,
    /// The target's last word on its regions, whose list is in the route.
    regions: Regions,
    /// How many of its withdrawals have been answered, and how many steps the next answer waits for.
    released: u32,
    delaying_release: usize,
    /// How many stripes the cancels of its transfers wait for.
    delaying_cancel: usize,
    /// What the target has not been told of.
    traffic: Traffic,
}

impl Initiator {
    /// One for a link, which has no transfer posted before the target has accepted.
    pub(crate) fn for_link() -> Self {
        Self {
            limits_bytes: true,
            ..Self::default()
        }
    }

    /// Takes `transfer`, which `queue` knows as `ticket`. After an error it has not.
    #[inline(always)]
    pub(crate) fn submit<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        (queue, ticket): (QueueId, u32),
        stream: u16,
        transfer: &Transfer<'_>,
    ) -> Result {
        let (index, was_idle) = self.begin(cx, Owner::Queue(queue.0, ticket), stream)?;
        // The usual case, without the stream's queue and its loop.
        let mut segments = transfer.segments;
        if let ([segment], false) = (segments, transfer.is_get)
            && was_idle
            && self.put_at_once(cx, (index, stream), segment)
        {
            segments = &[];
            if transfer.signal.is_none() && transfer.notification.is_none() {
                let started = cx.count_send();
                let request = &mut cx.shared.completions.requests[index];
                (request.started, request.is_recorded) = (started, false);
                return Ok(());
            }
        }
        self.queue_transfer(
            &mut cx.reborrow(),
            index,
            was_idle,
            &Transfer {
                segments,
                ..*transfer
            },
        );
        Ok(())
    }

    #[inline(never)]
    fn queue_transfer<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: u32,
        was_idle: bool,
        transfer: &Transfer<'_>,
    ) {
        if let Err(error) = self.add_transfer(cx, index, transfer) {
            cx.shared.completions.requests[index].error = rarely(Some(error));
        }
        self.launch(cx, index, was_idle);
    }

    /// Takes `operation` on the bytes of `buffer` from `at`, as request `id`. After an error it has not.
    pub(crate) fn start<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        id: RequestId,
        (buffer, at): (&RemoteBuffer, Location),
        operation: Operation<'_, P>,
    ) -> Result {
        self.is_open = true;
        self.fences.note_count(buffer.fences());
        let (index, was_idle) = self.begin(cx, Owner::Sender(id), 0)?;
        let added = self.add_operation(cx, index, (at, !buffer.is_host()), operation);
        if added.is_err() {
            self.unfinished -= 1;
            cx.shared.completions.finish(index);
        }
        added.map(|()| self.launch(cx, index, was_idle))
    }

    /// A record for a new transfer, and whether its stream has nothing queued.
    #[inline(always)]
    fn begin<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        owner: Owner,
        stream: u16,
    ) -> Result<(u32, bool)> {
        if cx.conn.is_remote_closed() {
            return rarely(Err(Error::PeerClosed));
        }
        if self.streams.len() <= stream.into() {
            self.add_streams(stream)?;
        }
        let index = cx.shared.completions.start(owner)?;
        let request = &mut cx.shared.completions.requests[index];
        (request.link, request.stream) = (cx.conn.id().index(), stream);
        self.unfinished += 1;
        let queued = self.streams[usize::from(stream)].queued;
        Ok((index, queued.is_empty()))
    }

    #[cold]
    fn add_streams(&mut self, last: u16) -> Result {
        let count = usize::from(last) + 1;
        let more = count.next_multiple_of(8) - self.streams.len();
        self.streams
            .try_reserve_exact(more)
            .map_err(heap::exhausted)?;
        self.streams.resize_with(count, Stream::default);
        Ok(())
    }

    #[inline(always)]
    fn add_transfer<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: u32,
        transfer: &Transfer<'_>,
    ) -> Result {
        let mut segments = transfer.segments;
        while let [segment, rest @ ..] = segments {
            let mut count = 1;
            if segment.len > 0 {
                let step = self.add_segment(cx, index, segment, transfer.is_get)?;
                if !transfer.is_get && !rest.is_empty() {
                    count = gather::join(cx, step, segments)?;
                }
            }
            segments = &segments[count..];
        }
        if transfer.signal.is_some() || transfer.notification.is_some() {
            let request = &mut cx.shared.completions.requests[index];
            request.counter = transfer.signal.map(|it| it.0);
            request.has_notification = transfer.notification.is_some();
            if let Some(bytes) = transfer.notification {
                cx.shared.completions.keep_bytes(index, bytes)?;
            }
            let step = self.add_step(cx, index, Action::Notice, 0)?;
            cx.shared.steps[step].region = transfer.signal.map(|it| it.0.region);
        }
        Ok(())
    }

    #[inline(always)]
    fn add_segment<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: u32,
        segment: &Segment,
        is_get: bool,
    ) -> Result<u32> {
        let action = if is_get { Action::Get } else { Action::Put };
        let step = self.add_step(cx, index, action, segment.len)?;
        let (regions, lock) = (&mut cx.shared.regions, cx.transport.lock_token());
        let span = regions.span(segment.local, segment.local_offset, segment.len, lock)?;
        let remote = (segment.location, segment.needs_flush);
        set_ends(cx, step, Some(span), remote, Some(segment.remote));
        Ok(step)
    }

    fn add_operation<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: u32,
        remote: (Location, bool),
        operation: Operation<'_, P>,
    ) -> Result {
        let (action, len, slice) = match operation {
            Operation::Write(data) => (Action::Put, data.len(), Some(data)),
            Operation::Read(buffer) => (Action::Get, buffer.len(), Some(buffer)),
            Operation::Inline(bytes) => {
                cx.shared.completions.keep_bytes(index, bytes)?;
                (Action::Inline, bytes.len(), None)
            }
        };
        if len > 0 {
            let step = self.add_step(cx, index, action, len as u32)?;
            let span = slice.and_then(|it| cx.transport.span(it, u32::MAX));
            set_ends(cx, step, span, remote, None);
        }
        Ok(())
    }

    /// Queues a step of the transfer at `index`.
    #[inline(always)]
    fn add_step<P: Platform>(
        &mut self,
        cx: &mut Cx<'_, P>,
        index: u32,
        action: Action,
        len: u32,
    ) -> Result<u32> {
        let (steps, request) = (
            &mut cx.shared.steps,
            &mut cx.shared.completions.requests[index],
        );
        let id = steps.take()?;
        let step = &mut steps[id];
        (step.request, step.action, step.len) = (index, action, len);
        (step.stage, step.number) = (Stage::Queued, None);
        (request.steps, request.len) = (request.steps + 1, request.len.saturating_add(len));
        let stream = &mut self.streams[usize::from(request.stream)];
        stream.queued.push(steps, id);
        Ok(id)
    }

    /// Starts a transfer whose steps have been queued, as far as it can.
    #[inline(always)]
    fn launch<P: Platform>(&mut self, cx: &mut Cx<'_, P>, index: u32, was_idle: bool) {
        let len = cx.shared.completions.requests[index].len;
        let started = cx.start_send(len);
        let request = &mut cx.shared.completions.requests[index];
        let stream = request.stream.into();
        (request.started, request.is_recorded) = (started, true);
        if request.steps == 0 {
            self.finish(cx, index);
        } else if !was_idle {
            // The stream is waiting already.
        } else if self.may_start() {
            self.serve(cx, stream);
        } else {
            cx.conn.note_use();
            self.await_turn(cx, stream);
        }
    }
}

/// Gives a queued step its bytes. `remote` comes with whether a write to it must be read back.
#[inline(always)]
fn set_ends<P: Platform>(
    cx: &mut Cx<'_, P>,
    step: u32,
    span: Option<Span<P>>,
    (remote, needs_flush): (Location, bool),
    region: Option<RegionId>,
) {
    let step = &mut cx.shared.steps[step];
    let is_hidden = match step.action {
        Action::Get => span.as_ref().is_some_and(|it| !it.is_host()),
        _ => needs_flush,
    };
    step.read_back = if is_hidden {
        ReadBack::AfterData
    } else {
        ReadBack::Needless
    };
    (step.span, step.remote, step.region) = (span, remote, region);
}
