//! Flushes: a completion can be seen before its data is visible to a GPU, but a read through the
//! same NIC cannot pass that data. So a flush reads a few of the received bytes on every rail.

use arrayvec::ArrayVec;

use crate::platform::Platform;
use crate::rail::Post;
use crate::rdma::io::Io;
use crate::rdma::lane::{Kind, Purpose};
use crate::rdma::link::Link;
use crate::rdma::memory::{Pinned, Span};
use crate::rdma::{Error, MAX_GROUP, MAX_RECEIVES, RequestId};
use crate::sync::{Arc, ArrayQueue, AtomicU32, Ordering};

/// A flush as its owner asked for it.
pub(in crate::rdma) struct Flush<P: Platform> {
    pub(in crate::rdma) request: RequestId,
    pub(in crate::rdma) span: Span<P>,
}

impl<P: Platform> Flush<P> {
    /// The ids of flushes follow those of receives.
    pub(in crate::rdma) const FIRST_ID: usize = MAX_RECEIVES;

    /// Where the flush's result stands on the board.
    pub(in crate::rdma) fn place(request: RequestId) -> usize {
        MAX_RECEIVES * MAX_GROUP + request.index() - Self::FIRST_ID
    }
}

/// "No request" from a flush would mean "flushed", so it cannot be refused when the engine is
/// busy. It is queued here instead, by the thread that later drives it with its tests.
pub(in crate::rdma) struct FlushQueue<P: Platform> {
    queue: ArrayQueue<Flush<P>>,
    /// How many pushes are complete. A pop would wait for one that is not, so none goes further.
    ready: AtomicU32,
}

impl<P: Platform> FlushQueue<P> {
    pub(in crate::rdma) fn new() -> Arc<Self> {
        Arc::new(Self {
            queue: ArrayQueue::new(MAX_RECEIVES),
            ready: AtomicU32::new(0),
        })
    }

    /// For the connection's owner. There is room, since each flush has one of as many ids.
    pub(in crate::rdma) fn push(&self, flush: Flush<P>) {
        assert!(self.queue.push(flush).is_ok(), "more flushes than ids");
        // Release, to `take`: the queue shows the flush.
        self.ready.fetch_add(1, Ordering::Release);
    }

    pub(in crate::rdma) fn is_empty(&self) -> bool {
        self.ready.load(Ordering::Relaxed) == 0
    }

    fn take(&self) -> impl Iterator<Item = Flush<P>> {
        (0..self.ready.swap(0, Ordering::Acquire)).map_while(|_| self.queue.pop())
    }
}

pub(super) struct Flushes<P: Platform> {
    queue: Arc<FlushQueue<P>>,
    /// Flushes taken from there, oldest first, each with the next rail to read on.
    unposted: ArrayVec<(Flush<P>, usize), MAX_RECEIVES>,
    /// How many reads each flush has seen end.
    reads_done: [u8; MAX_RECEIVES],
}

impl<P: Platform> Flushes<P> {
    pub(super) fn new(queue: Arc<FlushQueue<P>>) -> Self {
        Self {
            queue,
            unposted: ArrayVec::new(),
            reads_done: [0; _],
        }
    }

    fn collect(&mut self) {
        self.unposted
            .extend(self.queue.take().map(|flush| (flush, 0)));
    }

    /// Posts the reads of queued flushes, and returns whether none is left.
    pub(super) fn pump(&mut self, link: &Link<P>, io: &mut Io<P>) -> Result<bool, Error> {
        self.collect();
        while let Some((flush, rail)) = self.unposted.first_mut() {
            if Self::read(link, io, flush, *rail)? == Post::Refused {
                return Ok(false);
            }
            *rail += 1;
            if *rail == link.route.rails() {
                self.unposted.remove(0);
            }
        }
        Ok(true)
    }

    fn read(link: &Link<P>, io: &mut Io<P>, flush: &Flush<P>, rail: usize) -> Result<Post, Error> {
        let mut packet = io.packets.take();
        let purpose = Purpose::of(Kind::Flush, link.id, flush.request);
        let post = io.lanes[rail].read_back(&io.loopback, &flush.span, &mut packet, purpose);
        io.recycle(packet);
        io.transmitting |= 1 << rail;
        post
    }

    pub(super) fn on_read(&mut self, link: &Link<P>, request: RequestId) {
        let done = &mut self.reads_done[request.index() - Flush::<P>::FIRST_ID];
        *done += 1;
        if usize::from(*done) == link.route.rails() {
            *done = 0;
            link.board
                .finish(Flush::<P>::place(request), 0, core::iter::empty());
        }
    }

    pub(super) fn uses(&mut self, pinned: &Pinned<P>) -> bool {
        self.collect();
        self.unposted
            .iter()
            .any(|(flush, _)| flush.span.is_in(pinned))
    }

    pub(super) fn is_pending(&self) -> bool {
        !self.unposted.is_empty()
    }

    pub(super) fn discard(&mut self) {
        self.collect();
        self.unposted.clear();
    }
}
