//! What the tests of one-sided transfers start from: an agent with a queue and a region.

use std::ops::Range;

use multirail_core::rdma::{
    self, Error, ExportOptions, RemoteRegion, Segment, Signal, Transfer, TransferId,
};
use multirail_core::sim::Network;

use crate::rig::{Arena, Engine, Rig, pattern};

pub(crate) type Link = rdma::Link<Network>;
pub(crate) type Region = rdma::Region<Network>;

pub(crate) const MIB: usize = 1 << 20;

/// A region, and the memory behind it. The arena's own registration keeps its keys valid after a withdrawal.
pub(crate) struct Shared {
    region: Option<Region>,
    pub(crate) remote: RemoteRegion,
    pub(crate) arena: Arena,
}

impl Shared {
    pub(crate) fn new(engine: &Engine, len: usize) -> Self {
        Self::with(engine, Arena::new(engine, len), ExportOptions::default())
    }

    pub(crate) fn with(engine: &Engine, arena: Arena, options: ExportOptions) -> Self {
        let len = arena.registration().memory().len;
        let region = arena
            .register(engine, 0..len)
            .unwrap()
            .export(options)
            .unwrap();
        Self {
            remote: RemoteRegion::from_bytes(&region.descriptor().to_bytes()).unwrap(),
            region: Some(region),
            arena,
        }
    }

    pub(crate) fn region(&self) -> &Region {
        self.region.as_ref().unwrap()
    }

    pub(crate) fn is_withdrawn(&self) -> bool {
        self.region.is_none()
    }

    pub(crate) fn withdraw(&mut self) {
        self.region = None;
    }

    /// The same `range` of this region and of `other`.
    pub(crate) fn segment(&self, other: &Self, range: Range<usize>) -> Segment {
        let (start, len) = (range.start as u64, range.len() as u32);
        Segment::new(self.region(), start, &other.remote, start, len).unwrap()
    }

    pub(crate) fn addresses(&self, range: Range<usize>) -> Range<usize> {
        self.arena.address(range.start)..self.arena.address(range.end)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // A withdrawal would run the network again, and could hide the first failure.
            std::mem::forget(self.region.take());
        }
    }
}

/// Declared in the order in which they are dropped.
pub(crate) struct Party {
    pub(crate) queue: rdma::Queue<Network>,
    /// It starts with a pattern that depends on the party's name.
    pub(crate) data: Shared,
    pub(crate) counters: Shared,
    pub(crate) agent: rdma::Agent<Network>,
}

impl Party {
    pub(crate) fn new(engine: &Engine, name: u32, len: usize) -> Self {
        let data = Shared::new(engine, len);
        data.arena.write(0, &pattern(name.into(), len));
        Self {
            queue: engine.open_queue().unwrap(),
            data,
            counters: Shared::new(engine, 4096),
            agent: engine.open_agent(name).unwrap(),
        }
    }

    /// Parties 1 and 2 on new engines of four rails, and a link from the first to the second.
    pub(crate) fn pair(rig: &Rig, len: usize) -> (Self, Self, Link) {
        let [mut one, other] = [1, 2].map(|name| Self::new(&rig.engine(4), name, len));
        let link = one.open_link(rig, &other);
        (one, other, link)
    }

    /// A link that has been accepted.
    pub(crate) fn open_link(&mut self, rig: &Rig, to: &Self) -> Link {
        let link = self.agent.link(&to.agent.handle()).unwrap();
        self.run(
            rig,
            &link,
            Transfer::put(&[]).with_signal(to.signal(511, 0)),
        )
        .unwrap();
        link
    }

    pub(crate) fn engine(&self) -> &Engine {
        self.agent.engine()
    }

    pub(crate) fn signal(&self, counter: usize, add: u64) -> Signal {
        Signal::new(&self.counters.remote, 8 * counter as u64, add).unwrap()
    }

    pub(crate) fn counter(&self, counter: usize) -> u64 {
        let bytes = self.counters.arena.read(8 * counter..8 * counter + 8);
        u64::from_ne_bytes(bytes.try_into().unwrap())
    }

    /// Puts `range` of its data to the same place at `to`, and then adds 1 to `counter` if there is one.
    pub(crate) fn put(
        &mut self,
        (link, stream): (&Link, u16),
        to: &Self,
        range: Range<usize>,
        counter: Option<usize>,
    ) -> TransferId {
        let segments = [self.data.segment(&to.data, range)];
        let put = Transfer::put(&segments);
        let transfer = counter.map_or(put, |it| put.with_signal(to.signal(it, 1)));
        self.queue.submit(link, stream, transfer).unwrap()
    }

    pub(crate) fn has_same(&self, other: &Self, range: Range<usize>) -> bool {
        self.data.arena.read(range.clone()) == other.data.arena.read(range)
    }

    #[track_caller]
    pub(crate) fn finish(&mut self, rig: &Rig, id: TransferId) -> Result<(), Error> {
        rig.wait(|| Ok(self.queue.test(id)?.then_some(())))
    }

    /// Does `transfer` on stream 0.
    #[track_caller]
    pub(crate) fn run(
        &mut self,
        rig: &Rig,
        link: &Link,
        transfer: Transfer<'_>,
    ) -> Result<(), Error> {
        let id = self.queue.submit(link, 0, transfer)?;
        self.finish(rig, id)
    }

    /// Polls until `counter` has reached `value`.
    #[track_caller]
    pub(crate) fn await_counter(&mut self, rig: &Rig, counter: usize, value: u64) {
        rig.until(|| {
            self.queue.progress();
            (self.counter(counter) >= value).then_some(())
        });
    }

    pub(crate) fn notifications(&self) -> Vec<(u32, Vec<u8>)> {
        let mut all = Vec::new();
        (self.agent).take_notifications(|from, bytes| all.push((from, bytes.to_vec())));
        all
    }
}
