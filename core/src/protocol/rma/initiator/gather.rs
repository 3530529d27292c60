//! Makes one write of a list's short segments, on rails that take several in a post.
//!
//! The first segment's step is the stripe, and has the length of all. It is never cut, and the others are
//! posted, written again and freed with it.

use arrayvec::ArrayVec;

use crate::base::{Result, StepId};
use crate::platform::Platform;
use crate::protocol::rma::shared::Cx;
use crate::protocol::rma::step::Stage;
use crate::protocol::rma::transfer::Segment;
use crate::rail::{MAX_WRITE_SEGMENTS, Post};
use crate::transport::{Op, OpKind, Opcode, Payload};

/// A longer write gains little from sharing a post, and is better cut among the rails.
pub(super) const GATHERED_BYTES_MAX: u32 = 256 << 10;

/// Adds to the queued put at `stripe`, which has the first of `segments`, as many of the next as can share its
/// write. Returns how many it then has.
#[inline(always)]
pub(super) fn join<P: Platform>(
    cx: &mut Cx<'_, P>,
    stripe: u32,
    segments: &[Segment],
) -> Result<usize> {
    match cx.transport.limits().write_segments {
        1 => Ok(1),
        most => add_segments(
            &mut cx.reborrow(),
            stripe,
            &segments[..most.min(segments.len())],
        ),
    }
}

#[inline(never)]
fn add_segments<P: Platform>(
    cx: &mut Cx<'_, P>,
    stripe: u32,
    segments: &[Segment],
) -> Result<usize> {
    let bytes_max = GATHERED_BYTES_MAX.min(cx.transport.limits().message_bytes_max);
    let (steps, first, mut last) = (&mut cx.shared.steps, &segments[0], stripe);
    for (count, segment) in segments.iter().enumerate().skip(1) {
        // A read-back would cover only the first segment.
        if first.needs_flush
            || (segment.local, segment.remote) != (first.local, first.remote)
            || !(1..=bytes_max.saturating_sub(steps[stripe].len)).contains(&segment.len)
        {
            return Ok(count);
        }
        let (index, request) = (steps.take()?, steps[stripe].request);
        steps[last].next_segment = Some(index);
        steps[stripe].len += segment.len;
        let record = &mut cx.shared.completions.requests[request];
        record.len = record.len.saturating_add(segment.len);
        let (step, lock) = (&mut steps[index], cx.transport.lock_token());
        (step.request, step.stage, step.remote) = (request, Stage::Gathered, segment.location);
        let regions = &mut cx.shared.regions;
        step.span = Some(regions.span(segment.local, segment.local_offset, segment.len, lock)?);
        last = index;
    }
    Ok(segments.len())
}

/// Posts the segments of the stripe at `index`, whose transfer has not been given up.
#[inline(never)]
pub(super) fn post<P: Platform>(
    cx: &mut Cx<'_, P>,
    index: u32,
    rail: usize,
    immediate: Option<u32>,
) -> Result<Post> {
    let steps = &cx.shared.steps;
    let segments: ArrayVec<_, MAX_WRITE_SEGMENTS> =
        core::iter::successors(Some(&steps[index]), |it| Some(&steps[it.next_segment?]))
            .map(|it| {
                let span = it.span.as_ref().expect("its region is not withdrawn");
                (span, it.remote.at(rail, 0))
            })
            .collect();
    let (span, offset) = (segments[0].0, 0);
    let len = span.len();
    cx.transport.transmit(
        rail,
        cx.conn.route(),
        Op::new(
            OpKind::Put(StepId::new(index)),
            cx.conn.id(),
            steps[index].len,
        ),
        Opcode::GatheredWrite(&segments, immediate),
        Payload::User { span, offset, len },
    )
}

/// Frees the further segments of the stripe at `index`.
#[inline(never)]
pub(super) fn free<P: Platform>(cx: &mut Cx<'_, P>, mut index: u32) {
    while let Some(next) = cx.shared.steps[index].next_segment.take() {
        let step = &mut cx.shared.steps[next];
        step.stage = Stage::Free;
        cx.transport.release(step.span.take());
        cx.shared.steps.free(next);
        index = next;
    }
}
