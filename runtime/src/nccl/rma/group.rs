//! One rank of a group, which NCCL calls a collComm: an engine of its own, and a link to every rank.
//!
//! NCCL sets things up on one thread while another makes data calls. The first uses only what is
//! here, and the second only reads it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use multirail_core::rdma::{Handle, MAX_REGIONS};

use super::exchange::{self, Exchange};
use super::window::{Local, Window, WindowSpec};
use crate::gpu::GpuDirect;
use crate::lock::lock;
use crate::nccl::failure::{Cause, Failure, Result};
use crate::nccl::memory::require_gpudirect;
use crate::nccl::objects::Objects;
use crate::raw::{Agent, Context, Engine, Link, Memory, Registration};

/// What `listen` opens, and `connect` makes a group of.
pub(super) struct Endpoints {
    pub(super) agent: Agent,
    pub(super) engine: Engine,
    pub(super) gpu: Option<GpuDirect>,
    pub(super) stall_after: Option<Duration>,
    /// Keeps the engine open.
    pub(super) context: Context,
}

/// The streams that sets of contexts have, in order.
type Streams = Mutex<Vec<Range<u16>>>;

/// One rank of a group.
pub struct Group {
    /// By rank. They and the agent are dropped before the windows, so that those wait for no peer.
    pub(super) links: Box<[Link]>,
    exchange: Mutex<Exchange>,
    objects: Objects,
    /// The keys of the windows that were deregistered last, oldest first.
    withdrawn: Mutex<VecDeque<usize>>,
    streams: Arc<Streams>,
    /// Whether a data call has failed. It publishes no other data, so it is relaxed.
    pub(super) has_failed: AtomicBool,
    gpu: Option<GpuDirect>,
    pub(super) engine: Engine,
    _context: Context,
}

impl Group {
    /// Returns once every rank has called it. `handles` are by rank.
    pub(super) fn connect(
        own: Endpoints,
        handles: &[[u8; Handle::LEN]],
        rank: u32,
    ) -> Result<Self> {
        if handles.get(rank as usize) != Some(&own.agent.handle().to_bytes()) {
            let count = handles.len();
            return Err(Failure::argument(format!(
                "the listener's handle is not that of rank {rank}, among {count}"
            )));
        }
        let link = |(rank, handle)| {
            (Handle::from_bytes(handle).map_err(Into::into))
                .and_then(|handle| own.agent.link(&handle))
                .map_err(|error| Failure::of_rank(rank, None, error))
        };
        let links: Box<[_]> = (0..).zip(handles).map(link).collect::<Result<_>>()?;
        let mut exchange = Exchange::new(own.agent, rank, own.stall_after)?;
        exchange.all_gather(&links, &[], "connect a group")?;
        Ok(Self {
            links,
            exchange: Mutex::new(exchange),
            objects: Objects::default(),
            withdrawn: Mutex::default(),
            streams: Arc::default(),
            has_failed: AtomicBool::new(false),
            gpu: own.gpu,
            engine: own.engine,
            _context: own.context,
        })
    }

    /// The windows and sets of contexts that it owns. NCCL may close it while they are open.
    pub fn objects(&self) -> &Objects {
        &self.objects
    }

    /// Whether a data call has failed. Any thread may ask.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }

    /// Makes a window, and returns once every rank has. `register` vouches for the memory.
    pub fn register(
        &self,
        spec: Result<WindowSpec>,
        register: impl FnOnce(&Engine, Memory) -> Result<Registration>,
    ) -> Result<Window> {
        let local = spec.and_then(|spec| {
            let gpu = spec
                .is_cuda
                .then(|| require_gpudirect(self.gpu))
                .transpose()?;
            Local::export(spec, gpu, |memory| register(&self.engine, memory))
        });
        let messages = lock(&self.exchange).all_gather(
            &self.links,
            &Local::message(&local),
            "register a window",
        );
        Window::new(local?, &messages?)
    }

    /// Withdraws the window that has `key` among its objects.
    ///
    /// NCCL deregisters all windows before it stops its proxy threads, which after an abort may still
    /// name them. So a window's handle lasts until as many have followed it as can be open at once.
    /// Returns the key of the one that is now due to be dropped.
    pub fn deregister(&self, window: &Window, key: usize) -> Option<usize> {
        window.withdraw();
        let mut withdrawn = lock(&self.withdrawn);
        if !withdrawn.contains(&key) {
            withdrawn.push_back(key);
        }
        let is_full = withdrawn.len() > MAX_REGIONS;
        withdrawn.pop_front_if(|_| is_full)
    }

    /// Makes `count` contexts. Each gets a stream of its own on every link, the lowest that are free.
    pub fn create_contexts(&self, count: usize) -> Result<ContextSet> {
        let mut taken = lock(&self.streams);
        let (mut start, mut place) = (exchange::STREAM + 1, 0);
        while let Some(next) = taken
            .get(place)
            .filter(|it| usize::from(it.start - start) < count)
        {
            (start, place) = (next.end, place + 1);
        }
        let end = u16::try_from(count.saturating_add(start.into())).map_err(|_| {
            Cause::Usage(format!(
                "a communicator has no room for {count} more contexts"
            ))
        })?;
        taken.insert(place, start..end);
        Ok(ContextSet {
            streams: start..end,
            taken: Arc::clone(&self.streams),
        })
    }
}

/// What `createContext` makes: contexts that are independent in order.
pub struct ContextSet {
    pub(super) streams: Range<u16>,
    taken: Arc<Streams>,
}

impl Drop for ContextSet {
    fn drop(&mut self) {
        lock(&self.taken).retain(|it| *it != self.streams);
    }
}
