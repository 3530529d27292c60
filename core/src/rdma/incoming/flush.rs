//! Flushes: a completion can be seen before its data is visible to a GPU, but a read through the
//! same NIC cannot pass that data. So a flush reads a few of the received bytes on every rail.
//!
//! A NIC that has died reads nothing. In its place a flush waits far longer than PCIe holds a write.

use core::time::Duration;

use arrayvec::ArrayVec;

use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::{QueuedSpan, Span};
use crate::rdma::pinned::Pinned;
use crate::rdma::{Error, MAX_GROUP, MAX_RECEIVES, RequestId, bits};
use crate::sync::{AtomicU32, FallibleArc, Ordering};
use crate::time::Instant;
use crate::try_lock::{Guard, TryLock};

const SETTLING: Duration = Duration::from_millis(1);

/// A flush as its owner asked for it.
pub(in crate::rdma) struct Flush<P: Platform> {
    pub(in crate::rdma) request: RequestId,
    pub(in crate::rdma) span: QueuedSpan<P>,
}

impl<P: Platform> Flush<P> {
    /// The ids of flushes follow those of receives.
    pub(in crate::rdma) const FIRST_ID: usize = MAX_RECEIVES;

    /// The id of the flush that has `index` among its connection's flushes.
    pub(in crate::rdma) fn id_at(index: usize) -> RequestId {
        RequestId((Self::FIRST_ID + index) as u8)
    }

    fn index_of(request: RequestId) -> usize {
        request.index() - Self::FIRST_ID
    }

    /// Where the flush's result stands on the board.
    pub(in crate::rdma) fn place(request: RequestId) -> usize {
        MAX_RECEIVES * MAX_GROUP + Self::index_of(request)
    }
}

/// "No request" from a flush would mean "flushed", so it cannot be refused when the engine is
/// busy. It is queued here instead, by the thread that later drives it with its tests.
pub(in crate::rdma) struct FlushQueue<P: Platform> {
    /// By id. A place is its owner's until its bit is set, and then the engine's until the flush is
    /// done, so the locks are always free.
    places: [TryLock<Option<QueuedSpan<P>>>; MAX_RECEIVES],
    filled: AtomicU32,
}

impl<P: Platform> FlushQueue<P> {
    pub(in crate::rdma) fn new() -> Self {
        Self {
            places: core::array::from_fn(|_| TryLock::new(None)),
            filled: AtomicU32::new(0),
        }
    }

    pub(in crate::rdma) fn push(&self, Flush { request, span }: Flush<P>) {
        *self.place(request) = Some(span);
        (self.filled).fetch_or(1 << Flush::<P>::index_of(request), Ordering::Release);
    }

    pub(in crate::rdma) fn is_empty(&self) -> bool {
        self.filled.load(Ordering::Relaxed) == 0
    }

    /// The ids that have been pushed since the last call. Their places are now the engine's.
    fn take(&self) -> impl Iterator<Item = RequestId> + use<P> {
        bits(self.filled.swap(0, Ordering::Acquire)).map(Flush::<P>::id_at)
    }

    fn place(&self, request: RequestId) -> Guard<'_, Option<QueuedSpan<P>>> {
        let place = self.places[Flush::<P>::index_of(request)].try_lock();
        place.expect("a place has one user at a time")
    }
}

pub(super) struct Flushes<P: Platform> {
    queue: FallibleArc<FlushQueue<P>>,
    /// Flushes taken from there, each with the next rail to read on.
    unposted: ArrayVec<(RequestId, u8), MAX_RECEIVES>,
    /// How many reads each flush has seen end.
    reads_done: [u8; MAX_RECEIVES],
    /// How many of each one's reads count as done at `settled_at`, if any do.
    excused: [u8; MAX_RECEIVES],
    settled_at: Option<Instant>,
    /// How many have been taken, and how many of those are done.
    taken: u64,
    done: u64,
}

impl<P: Platform> Flushes<P> {
    pub(super) fn new(queue: FallibleArc<FlushQueue<P>>) -> Self {
        Self {
            queue,
            unposted: ArrayVec::new(),
            reads_done: [0; _],
            excused: [0; _],
            settled_at: None,
            taken: 0,
            done: 0,
        }
    }

    fn collect(&mut self) {
        for request in self.queue.take() {
            self.unposted.push((request, 0));
            self.taken += 1;
        }
    }

    /// How many are done, unless that is all.
    pub(super) fn oldest_open(&self) -> Option<u64> {
        (self.done < self.taken).then_some(self.done)
    }

    /// Posts the reads of queued flushes, and returns whether none is left.
    pub(super) fn pump(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        self.collect();
        while let Some(&(request, rail)) = self.unposted.first() {
            let is_dead = io.loopback.neighbour.shunned() >> rail & 1 == 1;
            if !is_dead && self.read(link, io, request, rail.into())? == Post::Refused {
                return Ok(false);
            }
            self.unposted[0].1 += 1;
            if usize::from(rail) + 1 == link.route.rails() {
                self.unposted.remove(0);
                *self.queue.place(request) = None;
            }
            if is_dead {
                self.excuse(io, request);
            }
        }
        if self
            .settled_at
            .take_if(|at| io.platform.now() >= *at)
            .is_some()
        {
            for (index, reads) in core::mem::take(&mut self.excused).into_iter().enumerate() {
                let request = Flush::<P>::id_at(index);
                (0..reads).for_each(|_| self.on_read(link, request));
            }
        }
        Ok(self.settled_at.is_none())
    }

    pub(super) fn excuse(&mut self, io: &Io<P>, request: RequestId) {
        self.excused[Flush::<P>::index_of(request)] += 1;
        self.settled_at = Some(io.platform.now().plus(SETTLING));
    }

    fn read(
        &self,
        link: &Link<P>,
        io: &mut Io<P>,
        request: RequestId,
        rail: usize,
    ) -> Result<Post, Error> {
        let mut packet = io.packets.take();
        let purpose = Purpose::of(Kind::Flush, link.id, request);
        let place = self.queue.place(request);
        let span = (place.as_ref().expect("it is unposted")).pin(&mut io.custody);
        let post =
            io.lanes[rail].read_back(&io.loopback, (&span, 0, span.len()), &mut packet, purpose);
        Span::release(Some(span), &mut io.custody);
        io.recycle(packet);
        io.transmitting |= 1 << rail;
        post
    }

    pub(super) fn on_read(&mut self, link: &Link<P>, request: RequestId) {
        let done = &mut self.reads_done[Flush::<P>::index_of(request)];
        *done += 1;
        if usize::from(*done) == link.route.rails() {
            (*done, self.done) = (0, self.done + 1);
            link.board
                .finish(Flush::<P>::place(request), 0, core::iter::empty());
        }
    }

    pub(super) fn uses(&mut self, pinned: &Pinned<P>) -> bool {
        self.collect();
        let mut places = self
            .unposted
            .iter()
            .map(|&(request, _)| self.queue.place(request));
        places.any(|place| place.as_ref().is_some_and(|span| span.is_in(pinned)))
    }

    pub(super) fn is_pending(&self) -> bool {
        !self.unposted.is_empty()
    }

    pub(super) fn discard(&mut self) {
        self.collect();
        for (request, _) in self.unposted.drain(..) {
            *self.queue.place(request) = None;
        }
    }
}
