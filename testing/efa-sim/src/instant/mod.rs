//! The data path of `EFA_SIM_INSTANT`: each operation ends inside its post, within one process.
//!
//! It is for timing a client, so it checks almost nothing and takes no lock that all threads share.
//! The device still opens objects and registers memory, and these tables go by its ids.

mod buffers;
mod inbox;
mod links;
mod queue;

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{LockResult, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

use libfabric_sys::bindgen as sys;
use spin::mutex::SpinMutex;

pub(crate) use self::buffers::HostBuffers;
use self::inbox::{Envelope, Inbox, Receive};
use self::links::Links;
use self::queue::{Queue, Success};
use crate::device::{Bindings, Entry, Failure, Filter, Id, Request, Result, ensure, limits};
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Settings};
use crate::wire::{Kind, Name};

const VECTORS_MAX: usize = 2048;
const SLOTS_MAX: usize = 2048;
/// Long enough that the thread seldom disturbs a client that is being timed.
const UNPOLLED_INTERVAL: Duration = Duration::from_millis(10);

/// Stands for a [`Name`] in one word. Zero means no endpoint.
type PackedName = u64;

fn pack(name: Name) -> PackedName {
    1 << 48 | u64::from(name.queue_key) << 16 | u64::from(name.queue_pair)
}

/// One post's buffers and context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub(crate) bytes: HostBuffers,
    pub(crate) slot: u64,
    /// `None` for the inject calls, which have no completion.
    pub(crate) context: Option<usize>,
}

/// An operation that is on its link.
#[derive(Debug)]
struct Transmit {
    endpoint: Id,
    route: PackedName,
    operation: Operation,
    request: Request,
    /// The payload of an inject, whose buffer is the client's again.
    injected: Option<Vec<u8>>,
}

/// How an operation ended at its target.
#[derive(Clone, Copy, Debug)]
struct Reply {
    endpoint: Id,
    entry: Entry,
    has_arrived: bool,
    has_context: bool,
}

/// An endpoint. A client learns of one only after it is attached, so relaxed loads see every field.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Endpoint {
    route: AtomicU64,
    nic: AtomicUsize,
    vector: AtomicUsize,
    transmit_queue: AtomicUsize,
    receive_queue: AtomicUsize,
    is_direct: AtomicBool,
    has_directed_receives: AtomicBool,
    has_sources: AtomicBool,
    immediates_take_receives: AtomicBool,
    inbox: SpinMutex<Inbox>,
    is_thread_safe: AtomicBool,
    posting: Mutex<()>,
}

impl Endpoint {
    /// Under `FI_THREAD_SAFE`, the real provider holds a mutex during each post.
    #[inline(always)]
    fn lock_if_thread_safe(&self) -> Option<LockResult<MutexGuard<'_, ()>>> {
        (self.is_thread_safe.load(Relaxed)).then(|| self.posting.lock())
    }
}

#[derive(Debug)]
pub(crate) struct InstantPath {
    endpoints: Box<[Endpoint]>,
    queues: Box<[Queue]>,
    vectors: Box<[OnceLock<Box<[AtomicU64]>>]>,
    links: Option<Links<Transmit, Reply>>,
}

fn blanks<T: Default>(count: usize) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}

impl InstantPath {
    pub(crate) fn new(settings: &Settings) -> Self {
        let nics = settings.profile.nics;
        Self {
            links: Links::new(settings),
            endpoints: blanks(nics * limits::ENDPOINTS),
            queues: blanks(nics * limits::COMPLETION_QUEUES),
            vectors: blanks(VECTORS_MAX),
        }
    }

    /// Where small writes are delayed, starts a thread that lands those which no read of a queue
    /// has. A client may wait for one by watching its memory.
    pub(crate) fn land_unpolled(&'static self) {
        if let Some(links) = self.links.as_ref().filter(|it| !it.has_speeds) {
            thread::spawn(move || {
                loop {
                    thread::sleep(UNPOLLED_INTERVAL);
                    self.end_arrived(links);
                }
            });
        }
    }

    /// The queue, with all that has ended by now.
    #[inline]
    pub(crate) fn queue(&self, id: Id) -> &Queue {
        if let Some(links) = &self.links {
            self.end_arrived(links);
        }
        &self.queues[id]
    }

    #[cold]
    fn end_arrived(&self, links: &Links<Transmit, Reply>) {
        let arrive = |it: Transmit| {
            let with = |bytes| {
                let operation = Operation {
                    bytes,
                    ..it.operation
                };
                self.arrive(it.endpoint, it.route, operation, it.request)
            };
            match &it.injected {
                Some(bytes) => HostBuffers::lend(bytes, with),
                None => with(it.operation.bytes),
            }
        };
        links.deliver(arrive, |reply| self.complete(reply));
    }

    /// The sender's slot in the address vector, for `FI_SOURCE`.
    #[inline(always)]
    pub(crate) fn source_of(&self, success: &Success) -> Option<usize> {
        let endpoint = &self.endpoints[success.endpoint];
        if success.from == 0 || !endpoint.has_sources.load(Relaxed) {
            return None;
        }
        let slots = self.vectors[endpoint.vector.load(Relaxed)].get()?;
        (slots.iter()).position(|it| it.load(Relaxed) == success.from)
    }

    /// Fills a slot of an address vector, or empties it.
    pub(crate) fn set_address(&self, vector: Id, slot: usize, name: Option<Name>) -> Result<()> {
        let slots = self.vectors.get(vector).ok_or(sys::FI_ENOMEM)?;
        let slot = slots.get_or_init(|| blanks(SLOTS_MAX)).get(slot);
        (slot.ok_or(sys::FI_ENOMEM)?).store(name.map_or(0, pack), Relaxed);
        Ok(())
    }

    pub(crate) fn attach(&self, id: Id, bindings: &Bindings) {
        let (endpoint, options) = (&self.endpoints[id], bindings.options);
        let is_direct = options.fabric == Fabric::Direct;
        endpoint.nic.store(bindings.name.nic as usize, Relaxed);
        endpoint.vector.store(bindings.vector, Relaxed);
        endpoint
            .transmit_queue
            .store(bindings.transmit_queue, Relaxed);
        endpoint
            .receive_queue
            .store(bindings.receive_queue, Relaxed);
        endpoint.is_direct.store(is_direct, Relaxed);
        (endpoint.has_directed_receives).store(options.has(sys::FI_DIRECTED_RECV), Relaxed);
        (endpoint.has_sources).store(options.has(sys::FI_SOURCE), Relaxed);
        (endpoint.immediates_take_receives)
            .store(is_direct && !options.unsolicited_writes, Relaxed);
        (endpoint.is_thread_safe).store(bindings.is_thread_safe, Relaxed);
        endpoint.route.store(pack(bindings.name), Relaxed);
    }

    /// Discards its receives and unread completions.
    pub(crate) fn detach(&self, id: Id) {
        let endpoint = &self.endpoints[id];
        if endpoint.route.swap(0, Relaxed) != 0 {
            *endpoint.inbox.lock() = Inbox::default();
            if let Some(links) = &self.links {
                links.retain(|it| it.endpoint != id, |it| it.endpoint != id);
            }
            for queue in [&endpoint.transmit_queue, &endpoint.receive_queue] {
                self.queues[queue.load(Relaxed)].discard(id);
            }
        }
    }

    #[inline]
    fn resolve(&self, endpoint: &Endpoint, slot: u64) -> PackedName {
        let slots = self.vectors[endpoint.vector.load(Relaxed)].get();
        let route = slots.and_then(|slots| slots.get(slot as usize));
        match route.map_or(0, |route| route.load(Relaxed)) {
            0 => unknown_address(slot),
            route => route,
        }
    }

    #[inline(always)]
    pub(crate) fn transmit(&self, id: Id, operation: Operation, request: Request) {
        let endpoint = &self.endpoints[id];
        let _guard = endpoint.lock_if_thread_safe();
        let (route, len) = (
            self.resolve(endpoint, operation.slot),
            operation.bytes.len(),
        );
        match &self.links {
            Some(links) if links.delays(len) => {
                let is_injected = request.inject && request.kind != Kind::Read;
                let transmit = Transmit {
                    endpoint: id,
                    route,
                    operation,
                    request,
                    injected: is_injected.then(|| operation.bytes.to_vec()),
                };
                links.send(endpoint.nic.load(Relaxed), len, transmit);
            }
            _ => self.complete(self.arrive(id, route, operation, request)),
        }
    }

    #[inline(always)]
    fn arrive(&self, id: Id, route: PackedName, operation: Operation, request: Request) -> Reply {
        let class = match (request.kind, request.tag) {
            (Kind::Send, Some(_)) => sys::FI_TAGGED,
            (Kind::Send, None) => sys::FI_MSG,
            _ => sys::FI_RMA,
        };
        let entry = Entry {
            context: operation.context.unwrap_or(0),
            flags: class | request.kind.access(),
            len: operation.bytes.len(),
            ..Entry::default()
        };
        let target = usize::from(route as u16);
        let has_arrived =
            (self.endpoints.get(target)).is_some_and(|it| it.route.load(Relaxed) == route);
        if has_arrived {
            self.deliver(&self.endpoints[id], target, operation.bytes, request, class);
        }
        Reply {
            endpoint: id,
            entry,
            has_arrived,
            has_context: operation.context.is_some(),
        }
    }

    #[inline(always)]
    fn complete(&self, reply: Reply) {
        let (id, entry) = (reply.endpoint, reply.entry);
        let endpoint = &self.endpoints[id];
        let queue = &self.queues[endpoint.transmit_queue.load(Relaxed)];
        if !reply.has_arrived {
            queue.fail(id, Failure::of(entry, Status::PeerGone));
        } else if reply.has_context && (entry.context != 0 || !endpoint.is_direct.load(Relaxed)) {
            queue.push(id, 0, entry);
        }
    }

    #[inline(always)]
    fn deliver(&self, from: &Endpoint, id: Id, bytes: HostBuffers, request: Request, class: u32) {
        let endpoint = &self.endpoints[id];
        let queue = &self.queues[endpoint.receive_queue.load(Relaxed)];
        let data_flag = u32::from(request.immediate.is_some()) * sys::FI_REMOTE_CQ_DATA;
        let envelope = |flag| Envelope {
            from: from.route.load(Relaxed),
            entry: Entry {
                context: 0,
                flags: class | flag | data_flag,
                immediate: request.immediate.unwrap_or(0) as u32,
                len: bytes.len(),
                tag: request.tag.unwrap_or(0),
            },
        };
        match request.kind {
            Kind::Read => bytes.fetch_from(request.remote.address),
            Kind::Write => {
                bytes.place_at(request.remote.address);
                let notice = envelope(sys::FI_REMOTE_WRITE);
                match (data_flag, endpoint.immediates_take_receives.load(Relaxed)) {
                    (0, _) => {}
                    (_, true) => endpoint.inbox.lock().arrive(id, queue, notice, None),
                    (_, false) => queue.push(id, notice.from, notice.entry),
                }
            }
            _ => (endpoint.inbox.lock()).arrive(id, queue, envelope(sys::FI_RECV), Some(bytes)),
        }
    }

    #[inline(always)]
    pub(crate) fn receive(&self, id: Id, operation: Operation, filter: Option<Filter>) {
        let endpoint = &self.endpoints[id];
        let _guard = endpoint.lock_if_thread_safe();
        let is_directed =
            operation.slot != u64::MAX && endpoint.has_directed_receives.load(Relaxed);
        let receive = Receive {
            buffers: operation.bytes,
            context: operation.context.unwrap_or(0),
            filter,
            from: is_directed.then(|| self.resolve(endpoint, operation.slot)),
        };
        let queue = &self.queues[endpoint.receive_queue.load(Relaxed)];
        endpoint.inbox.lock().post(id, queue, receive);
    }

    pub(crate) fn cancel(&self, id: Id, context: usize) -> Result<()> {
        let endpoint = &self.endpoints[id];
        ensure(!endpoint.is_direct.load(Relaxed), sys::FI_ENOSYS)?;
        let queue = &self.queues[endpoint.receive_queue.load(Relaxed)];
        endpoint.inbox.lock().cancel(id, queue, context);
        Ok(())
    }
}

#[cold]
fn unknown_address(slot: u64) -> ! {
    broken(2, format!("address {slot} is not in the vector"))
}
