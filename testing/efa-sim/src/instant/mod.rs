//! The data path of `EFA_SIM_INSTANT`: each operation ends inside its post, within one process.
//!
//! It is for timing a client, so it checks almost nothing and takes no lock that all threads share.
//! The device still opens objects and registers memory, and these tables go by its ids.

mod inbox;
mod lent;
mod queue;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use libfabric_sys::bindgen as sys;
use spin::mutex::SpinMutex;

use self::inbox::{Envelope, Inbox, Receive};
pub(crate) use self::lent::Lent;
use self::queue::Queue;
use crate::device::{Entry, Failure, Filter, Id, Request, Result, Wiring, ensure, limits};
use crate::rules::{Status, broken};
use crate::settings::Fabric;
use crate::wire::{Kind, Name};

const VECTORS_MAX: usize = 2048;
const SLOTS_MAX: usize = 2048;

/// Stands for a [`Name`] in one word. Zero is nobody.
type Route = u64;

fn route_to(name: Name) -> Route {
    1 << 48 | u64::from(name.queue_key) << 16 | u64::from(name.queue_pair)
}

/// One post's buffers and context.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Operation {
    pub(crate) bytes: Lent,
    pub(crate) slot: u64,
    /// The calls that never complete have none.
    pub(crate) context: Option<usize>,
}

/// An endpoint. A client learns of one only after it is wired, so relaxed loads see all of that.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Port {
    route: AtomicU64,
    vector: AtomicUsize,
    transmit_queue: AtomicUsize,
    receive_queue: AtomicUsize,
    is_direct: AtomicBool,
    heeds_sources: AtomicBool,
    immediates_take_receives: AtomicBool,
    inbox: SpinMutex<Inbox>,
}

#[derive(Debug)]
pub(crate) struct Switchboard {
    ports: Box<[Port]>,
    queues: Box<[Queue]>,
    vectors: Box<[OnceLock<Box<[AtomicU64]>>]>,
}

fn blanks<T: Default>(count: usize) -> Box<[T]> {
    (0..count).map(|_| T::default()).collect()
}

impl Switchboard {
    pub(crate) fn new(nics: usize) -> Self {
        Self {
            ports: blanks(nics * limits::ENDPOINTS),
            queues: blanks(nics * limits::COMPLETION_QUEUES),
            vectors: blanks(VECTORS_MAX),
        }
    }

    #[inline]
    pub(crate) fn queue(&self, id: Id) -> &Queue {
        &self.queues[id]
    }

    /// Fills a slot of an address vector, or empties it.
    pub(crate) fn set_address(&self, vector: Id, slot: usize, name: Option<Name>) -> Result<()> {
        let slots = self.vectors.get(vector).ok_or(sys::FI_ENOMEM)?;
        let slot = slots.get_or_init(|| blanks(SLOTS_MAX)).get(slot);
        (slot.ok_or(sys::FI_ENOMEM)?).store(name.map_or(0, route_to), Relaxed);
        Ok(())
    }

    pub(crate) fn plug(&self, id: Id, wiring: &Wiring) {
        let (port, options) = (&self.ports[id], wiring.options);
        let is_direct = options.fabric == Fabric::Direct;
        port.vector.store(wiring.vector, Relaxed);
        port.transmit_queue.store(wiring.transmit_queue, Relaxed);
        port.receive_queue.store(wiring.receive_queue, Relaxed);
        port.is_direct.store(is_direct, Relaxed);
        (port.heeds_sources).store(options.has(sys::FI_DIRECTED_RECV), Relaxed);
        (port.immediates_take_receives).store(is_direct && !options.unsolicited_writes, Relaxed);
        port.route.store(route_to(wiring.name), Relaxed);
    }

    /// Discards its receives and unread completions.
    pub(crate) fn unplug(&self, id: Id) {
        let port = &self.ports[id];
        if port.route.swap(0, Relaxed) != 0 {
            *port.inbox.lock() = Inbox::default();
            for queue in [&port.transmit_queue, &port.receive_queue] {
                self.queues[queue.load(Relaxed)].discard(id);
            }
        }
    }

    #[inline]
    fn resolve(&self, port: &Port, slot: u64) -> Route {
        let slots = self.vectors[port.vector.load(Relaxed)].get();
        let route = slots.and_then(|slots| slots.get(slot as usize));
        match route.map_or(0, |route| route.load(Relaxed)) {
            0 => unknown_address(slot),
            route => route,
        }
    }

    #[inline(always)]
    pub(crate) fn transmit(&self, id: Id, operation: Operation, request: Request) {
        let port = &self.ports[id];
        let route = self.resolve(port, operation.slot);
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
        let queue = &self.queues[port.transmit_queue.load(Relaxed)];
        let target = usize::from(route as u16);
        if (self.ports.get(target)).is_none_or(|target| target.route.load(Relaxed) != route) {
            return queue.fail(id, Failure::of(entry, Status::PeerGone));
        }
        self.deliver(port, target, operation.bytes, request, class);
        let is_silent = |context| context == 0 && port.is_direct.load(Relaxed);
        if !operation.context.is_none_or(is_silent) {
            queue.push(id, entry);
        }
    }

    #[inline(always)]
    fn deliver(&self, from: &Port, id: Id, bytes: Lent, request: Request, class: u32) {
        let port = &self.ports[id];
        let queue = &self.queues[port.receive_queue.load(Relaxed)];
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
                match (data_flag, port.immediates_take_receives.load(Relaxed)) {
                    (0, _) => {}
                    (_, true) => port.inbox.lock().arrive(id, queue, notice, None),
                    (_, false) => queue.push(id, notice.entry),
                }
            }
            _ => (port.inbox.lock()).arrive(id, queue, envelope(sys::FI_RECV), Some(bytes)),
        }
    }

    #[inline(always)]
    pub(crate) fn receive(&self, id: Id, operation: Operation, filter: Option<Filter>) {
        let port = &self.ports[id];
        let is_directed = operation.slot != u64::MAX && port.heeds_sources.load(Relaxed);
        let receive = Receive {
            room: operation.bytes,
            context: operation.context.unwrap_or(0),
            filter,
            from: is_directed.then(|| self.resolve(port, operation.slot)),
        };
        let queue = &self.queues[port.receive_queue.load(Relaxed)];
        port.inbox.lock().post(id, queue, receive);
    }

    pub(crate) fn cancel(&self, id: Id, context: usize) -> Result<()> {
        let port = &self.ports[id];
        ensure(!port.is_direct.load(Relaxed), sys::FI_ENOSYS)?;
        let queue = &self.queues[port.receive_queue.load(Relaxed)];
        port.inbox.lock().cancel(id, queue, context);
        Ok(())
    }
}

#[cold]
fn unknown_address(slot: u64) -> ! {
    broken(2, format!("address {slot} is not in the vector"))
}
