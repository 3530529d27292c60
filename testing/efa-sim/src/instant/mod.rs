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

use libfabric_sys::bindgen as sys;
use spin::mutex::SpinMutex;

pub(crate) use self::buffers::HostBuffers;
use self::inbox::{Envelope, Inbox, Receive};
use self::links::Links;
use self::queue::Queue;
use crate::device::{Bindings, Entry, Failure, Filter, Id, Request, Result, ensure, limits};
use crate::rules::{Status, broken};
use crate::settings::{Fabric, Settings};
use crate::wire::{Kind, Name};

const VECTORS_MAX: usize = 2048;
const SLOTS_MAX: usize = 2048;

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

/// One that is under way, with its endpoint and its target.
type Transmit = (Id, PackedName, Operation, Request);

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
    links: Option<Links<Transmit>>,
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

    /// The queue, with all that has ended by now.
    #[inline]
    pub(crate) fn queue(&self, id: Id) -> &Queue {
        if let Some(links) = &self.links {
            self.end_arrived(links);
        }
        &self.queues[id]
    }

    #[cold]
    fn end_arrived(&self, links: &Links<Transmit>) {
        links.deliver(|(id, route, operation, request)| self.end(id, route, operation, request));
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
                links.discard(|transmit| transmit.0 == id);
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
            Some(links) if len > limits::PACKET_BYTES => {
                links.send(
                    endpoint.nic.load(Relaxed),
                    len,
                    (id, route, operation, request),
                );
            }
            _ => self.end(id, route, operation, request),
        }
    }

    #[inline(always)]
    fn end(&self, id: Id, route: PackedName, operation: Operation, request: Request) {
        let endpoint = &self.endpoints[id];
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
        let queue = &self.queues[endpoint.transmit_queue.load(Relaxed)];
        let target = usize::from(route as u16);
        if (self.endpoints.get(target)).is_none_or(|target| target.route.load(Relaxed) != route) {
            return queue.fail(id, Failure::of(entry, Status::PeerGone));
        }
        self.deliver(endpoint, target, operation.bytes, request, class);
        let is_silent = |context| context == 0 && endpoint.is_direct.load(Relaxed);
        if !operation.context.is_none_or(is_silent) {
            queue.push(id, entry);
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
                    (_, false) => queue.push(id, notice.entry),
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
