//! A group's data calls, which one of NCCL's proxy threads makes.
//!
//! Every signal is strong, whatever NCCL asks: it splits a put from its signal at times, and marks
//! the signal weak all the same.

use std::num::NonZeroU64;
use std::sync::atomic::Ordering;

use super::group::{ContextSet, Group};
use super::window::Window;
use crate::error::TransferError;
use crate::nccl::failure::{Cause, Code, Failure, Result, catch_panic};
use crate::raw::{Link, Queue, Segment, Signal, Transfer, TransferId};

/// Where a request goes.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    /// The group.
    pub group: &'a Group,
    /// One of its sets of contexts.
    pub set: &'a ContextSet,
    /// Which context of the set.
    pub context: i32,
    /// The peer.
    pub rank: u32,
}

impl<'a> Target<'a> {
    /// The link and the stream.
    #[inline(always)]
    fn way(self) -> Result<(&'a Link, u16)> {
        let link = self.group.links.get(self.rank as usize);
        let stream = self.set.streams.clone().nth(self.context as usize);
        Ok((
            link.ok_or_else(|| Failure::out_of_range("the rank", self.rank.cast_signed()))?,
            stream.ok_or_else(|| Failure::out_of_range("the context", self.context))?,
        ))
    }

    /// Names the rank in an error.
    #[inline(always)]
    fn check<T>(self, outcome: Result<T, TransferError>) -> Result<T> {
        outcome.map_err(|error| failed_with(self.group, self.rank, error))
    }
}

/// An offset into some rank's part of a window.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The window.
    pub window: &'a Window,
    /// The offset.
    pub offset: u64,
}

/// The bytes of a put or a get.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    /// This rank's end.
    pub local: Place<'a>,
    /// The peer's end.
    pub remote: Place<'a>,
    /// How many bytes.
    pub len: usize,
}

/// A transfer's id, and its rank for the sake of errors. NCCL holds it in place of a pointer.
#[derive(Clone, Copy)]
pub struct Request(pub NonZeroU64);

impl Request {
    #[inline(always)]
    fn new(rank: u32, id: TransferId) -> Self {
        Self(NonZeroU64::MIN.saturating_add(u64::from(rank) << 32 | u64::from(id.0)))
    }

    #[inline(always)]
    fn split(self) -> (u32, TransferId) {
        let bits = self.0.get() - 1;
        ((bits >> 32) as u32, TransferId(bits as u32))
    }
}

/// What only a group's data calls use.
pub struct Proxy {
    queue: Queue,
    has_logged_failure: bool,
}

impl Proxy {
    /// The proxy of `group`.
    pub fn new(group: &Group) -> Result<Self> {
        Ok(Self {
            queue: group.engine.open_queue()?,
            has_logged_failure: false,
        })
    }

    /// Makes a data call. NCCL's thread ends at any failure, so the group then counts as failed.
    #[inline(always)]
    pub fn call(&mut self, group: &Group, call: impl FnOnce(&mut Self) -> Result) -> Result {
        catch_panic(|| call(self)).map_err(|failure| self.on_failure(group, failure))
    }

    /// Starts a put of `span`, and then an add to a counter at the peer. With neither, the request is
    /// done at once.
    #[inline(always)]
    pub fn put(
        &mut self,
        to: Target<'_>,
        span: Option<Span<'_>>,
        signal: Option<(Place<'_>, u64)>,
    ) -> Result<Request> {
        let (link, stream) = to.way()?;
        // Built in place, as moving it would cost more than the rest of this call.
        let segments;
        let mut put = Transfer::put(&[]);
        if let Some(span) = span {
            segments = [segment(span, to)?];
            put = Transfer::put(&segments);
        }
        if let Some((Place { window, offset }, add)) = signal {
            let region = to.check(window.remote(to.rank, offset, size_of::<u64>()))?;
            put = put.with_signal(to.check(Signal::new(region, offset, add))?);
        }
        let id = to.check(self.queue.submit(link, stream, put))?;
        Ok(Request::new(to.rank, id))
    }

    /// Starts a get.
    #[inline(always)]
    pub fn get(&mut self, from: Target<'_>, span: Option<Span<'_>>) -> Result<Request> {
        let (link, stream) = from.way()?;
        let segment = span.map(|it| segment(it, from)).transpose()?;
        let get = Transfer::get(segment.as_slice());
        let id = from.check(self.queue.submit(link, stream, get))?;
        Ok(Request::new(from.rank, id))
    }

    /// What a get brings is visible to the GPU once it is done, so the request is done at once.
    pub fn flush(&mut self, from: Target<'_>) -> Result<Request> {
        self.get(from, None)
    }

    /// Returns whether `request` is done, which frees it. It polls, as NCCL may call nothing else.
    #[inline(always)]
    pub fn test(&mut self, group: &Group, request: Request) -> Result<bool> {
        let (rank, id) = request.split();
        (self.queue.test(id)).map_err(|error| failed_with(group, rank, error))
    }

    /// Ends one of NCCL's rounds. Its polls also apply the peers' signals.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.queue.end_round();
    }

    #[cold]
    fn on_failure(&mut self, group: &Group, failure: Failure) -> Failure {
        group.has_failed.store(true, Ordering::Relaxed);
        if let Cause::Panic(_) = *failure.0 {
            // Completions may have been lost, so other requests would hang.
            _ = catch_panic(|| {
                group.engine.close();
                Ok(())
            });
        }
        // A lost peer fails all of its requests alike.
        let code = failure.code();
        if code != Code::InvalidArgument && std::mem::replace(&mut self.has_logged_failure, true) {
            return Cause::Logged(code).into();
        }
        Cause::Proxy(failure).into()
    }
}

#[inline(always)]
fn segment(Span { local, remote, len }: Span<'_>, to: Target<'_>) -> Result<Segment> {
    let limit = u32::MAX as usize;
    to.check(Segment::new(
        to.check(local.window.local(local.offset, len))?,
        local.offset,
        to.check(remote.window.remote(to.rank, remote.offset, len))?,
        remote.offset,
        to.check(u32::try_from(len).map_err(|_| TransferError::MessageTooLong { len, limit }))?,
    ))
}

#[cold]
fn failed_with(group: &Group, rank: u32, error: TransferError) -> Failure {
    match group.links.get(rank as usize) {
        Some(link) if error != TransferError::UnknownRequest => {
            Failure::of_rank(rank, Some(link.peer()), error)
        }
        _ => error.into(),
    }
}
