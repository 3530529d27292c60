//! A libfabric client that checks nothing, so that tests can make mistakes with it.
//!
//! Its objects, memory and contexts are leaked, so every pointer here is valid unless a test has
//! closed what it points to. That is the argument for each `unsafe` block in these tests.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::thread;
use std::time::Duration;

use libfabric_sys::bindgen as sys;

pub(crate) const AGAIN: isize = -(sys::FI_EAGAIN as isize);
pub(crate) const LOCAL: u32 = sys::FI_SEND | sys::FI_RECV | sys::FI_READ | sys::FI_WRITE;
pub(crate) const ANY: u32 = LOCAL | sys::FI_REMOTE_READ | sys::FI_REMOTE_WRITE;

const OPTIONS: i32 = sys::FI_OPT_ENDPOINT as i32;

pub(crate) type Name = [u8; 32];
/// A completion, or the provider's number for its failure.
pub(crate) type Outcome = Result<sys::fi_cq_tagged_entry, i32>;

pub(crate) fn context() -> *mut c_void {
    Box::into_raw(Box::<sys::fi_context2>::default()).cast()
}

pub(crate) fn close<T>(object: *mut T) {
    // SAFETY: see the module's note.
    assert_eq!(unsafe { sys::fi_close(object.cast()) }, 0);
}

pub(crate) fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        thread::sleep(Duration::from_micros(50));
    }
}

fn open<T>(call: impl FnOnce(*mut *mut T) -> i32) -> Result<*mut T, u32> {
    let mut object = null_mut();
    match call(&raw mut object) {
        0 => Ok(object),
        status => Err(status.unsigned_abs()),
    }
}

/// The first NIC that meets a good client's hints, after `change` has edited them.
pub(crate) fn offer(change: impl FnOnce(&mut sys::fi_info)) -> Result<*mut sys::fi_info, u32> {
    const MR_MODE: u32 = sys::FI_MR_LOCAL
        | sys::FI_MR_VIRT_ADDR
        | sys::FI_MR_ALLOCATED
        | sys::FI_MR_PROV_KEY
        | sys::FI_MR_HMEM;
    // SAFETY: see the module's note.
    open(|list| unsafe {
        let hints = &mut *sys::fi_allocinfo();
        (hints.caps, hints.mode) = ((sys::FI_MSG | sys::FI_RMA).into(), sys::FI_CONTEXT2);
        (*hints.domain_attr).mr_mode = MR_MODE as i32;
        change(hints);
        sys::fi_getinfo(1 << 16 | 20, null(), null(), 0, hints, list)
    })
}

/// The offers in a list.
pub(crate) fn offers(first: *mut sys::fi_info) -> Vec<*mut sys::fi_info> {
    // SAFETY: see the module's note.
    let next = |&info: &*mut sys::fi_info| Some(unsafe { (*info).next }).filter(|it| !it.is_null());
    std::iter::successors(Some(first), next).collect()
}

#[derive(Clone, Copy)]
pub(crate) struct Memory {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) region: *mut sys::fid_mr,
    pub(crate) descriptor: *mut c_void,
    pub(crate) key: u64,
}

impl Memory {
    pub(crate) fn first(self, len: usize) -> Self {
        Self { len, ..self }
    }

    pub(crate) fn fill(self, byte: u8) -> Self {
        // SAFETY: see the module's note.
        unsafe { self.start.write_bytes(byte, self.len) };
        self
    }

    pub(crate) fn is_all(self, byte: u8) -> bool {
        // SAFETY: see the module's note. The read is volatile because a NIC may be writing.
        (0..self.len).all(|offset| unsafe { self.start.add(offset).read_volatile() } == byte)
    }
}

/// A domain with one endpoint.
#[derive(Clone, Copy)]
pub(crate) struct Node {
    pub(crate) info: *mut sys::fi_info,
    pub(crate) fabric: *mut sys::fid_fabric,
    pub(crate) domain: *mut sys::fid_domain,
    pub(crate) vector: *mut sys::fid_av,
    pub(crate) queue: *mut sys::fid_cq,
    /// The event queue, or null to bind none.
    pub(crate) events: *mut sys::fid_eq,
    pub(crate) endpoint: *mut sys::fid_ep,
}

/// Two nodes that have each other in slot 0.
pub(crate) fn pair() -> (Node, Node) {
    introduce(Node::open(0, 0), Node::open(0, 0))
}

pub(crate) fn introduce(one: Node, other: Node) -> (Node, Node) {
    assert_eq!((one.insert(other.name()), other.insert(one.name())), (0, 0));
    (one, other)
}

impl Node {
    pub(crate) fn open(queue_depth: usize, mode: u64) -> Self {
        Self::on(offer(|hints| hints.mode |= mode).unwrap(), queue_depth)
    }

    /// On the NIC with that place in the list.
    pub(crate) fn on_nic(nic: usize) -> Self {
        Self::on(offers(offer(|_| {}).unwrap())[nic], 0)
    }

    pub(crate) fn on(info: *mut sys::fi_info, queue_depth: usize) -> Self {
        // SAFETY: see the module's note.
        let mut node = unsafe {
            let fabric = open(|out| sys::fi_fabric((*info).fabric_attr, out, null_mut())).unwrap();
            let domain = open(|out| sys::fi_domain(fabric, info, out, null_mut())).unwrap();
            let vector = open_vector(domain);
            let mut any = sys::fi_eq_attr::default();
            let events = open(|out| sys::fi_eq_open(fabric, &mut any, out, null_mut())).unwrap();
            Self {
                info,
                events,
                fabric,
                domain,
                vector,
                queue: null_mut(),
                endpoint: null_mut(),
            }
        };
        node.queue = node.another_queue(queue_depth).unwrap();
        node.another_endpoint().unwrap()
    }

    pub(crate) fn another_queue(self, size: usize) -> Result<*mut sys::fid_cq, u32> {
        // SAFETY: see the module's note.
        let format = match unsafe { (*self.info).caps } & u64::from(sys::FI_TAGGED) {
            0 => sys::fi_cq_format_FI_CQ_FORMAT_DATA,
            _ => sys::fi_cq_format_FI_CQ_FORMAT_TAGGED,
        };
        let mut attributes = sys::fi_cq_attr {
            size,
            format,
            ..Default::default()
        };
        // SAFETY: see the module's note.
        open(|out| unsafe { sys::fi_cq_open(self.domain, &mut attributes, out, null_mut()) })
    }

    pub(crate) fn disabled_endpoint(self) -> Result<*mut sys::fid_ep, u32> {
        // SAFETY: see the module's note.
        open(|out| unsafe { sys::fi_endpoint(self.domain, self.info, out, null_mut()) })
    }

    pub(crate) fn another_endpoint(self) -> Result<Self, u32> {
        Ok(self.enable(self.disabled_endpoint()?))
    }

    /// Another endpoint, with one option set, and an address vector of its own as old releases need.
    pub(crate) fn with_option<T>(self, option: i32, value: T) -> Result<Self, u32> {
        let (endpoint, value) = (self.disabled_endpoint()?, (&raw const value).cast());
        // SAFETY: see the module's note.
        match unsafe { sys::fi_setopt(endpoint.cast(), OPTIONS, option, value, size_of::<T>()) } {
            0 => Ok(Self {
                vector: open_vector(self.domain),
                ..self
            }
            .enable(endpoint)),
            status => Err(status.unsigned_abs()),
        }
    }

    pub(crate) fn option<T: Default>(self, option: i32) -> Result<T, u32> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let room = (&raw mut value).cast();
        // SAFETY: see the module's note.
        match unsafe { sys::fi_getopt(self.endpoint.cast(), OPTIONS, option, room, &mut len) } {
            0 => Ok(value),
            status => Err(status.unsigned_abs()),
        }
    }

    fn enable(self, endpoint: *mut sys::fid_ep) -> Self {
        let both = sys::FI_TRANSMIT | sys::FI_RECV;
        // SAFETY: see the module's note.
        unsafe {
            assert_eq!(sys::fi_ep_bind(endpoint, self.queue.cast(), both.into()), 0);
            assert_eq!(sys::fi_ep_bind(endpoint, self.vector.cast(), 0), 0);
            if !self.events.is_null() {
                assert_eq!(sys::fi_ep_bind(endpoint, self.events.cast(), 0), 0);
            }
            assert_eq!(sys::fi_enable(endpoint), 0);
        }
        Self { endpoint, ..self }
    }

    pub(crate) fn name(self) -> Name {
        let (mut name, mut len) = (Name::default(), size_of::<Name>());
        let room = name.as_mut_ptr().cast();
        // SAFETY: see the module's note.
        let status = unsafe { sys::fi_getname(self.endpoint.cast(), room, &mut len) };
        assert_eq!(status, 0);
        name
    }

    pub(crate) fn insert(self, name: Name) -> u64 {
        let (name, mut slot) = (name.as_ptr().cast(), 0);
        // SAFETY: see the module's note.
        unsafe { sys::fi_av_insert(self.vector, name, 1, &mut slot, 0, null_mut()) };
        slot
    }

    pub(crate) fn remove(self, mut slot: u64) {
        // SAFETY: see the module's note.
        let status = unsafe { sys::fi_av_remove(self.vector, &mut slot, 1, 0) };
        assert_eq!(status, 0);
    }

    /// Zeroes, on pages of their own.
    pub(crate) fn memory(self, len: usize, access: u32) -> Memory {
        let pages = Box::leak(Box::new(memmap2::MmapMut::map_anon(len).unwrap()));
        self.register(pages.as_mut_ptr(), len, access).unwrap()
    }

    pub(crate) fn register(self, start: *mut u8, len: usize, access: u32) -> Result<Memory, u32> {
        self.register_with(start, len, 0, |it| it.access = access.into())
    }

    pub(crate) fn register_with(
        self,
        start: *mut u8,
        len: usize,
        flags: u64,
        change: impl FnOnce(&mut sys::fi_mr_attr),
    ) -> Result<Memory, u32> {
        let range = libc::iovec {
            iov_base: start.cast(),
            iov_len: len,
        };
        let mut attributes = sys::fi_mr_attr {
            iov_count: 1,
            access: ANY.into(),
            ..Default::default()
        };
        attributes.__bindgen_anon_1.mr_iov = &range;
        change(&mut attributes);
        // SAFETY: see the module's note.
        unsafe {
            let region = open(|out| sys::fi_mr_regattr(self.domain, &attributes, flags, out))?;
            let (descriptor, key) = (sys::fi_mr_desc(region), sys::fi_mr_key(region));
            Ok(Memory {
                start,
                len,
                region,
                descriptor,
                key,
            })
        }
    }

    pub(crate) fn receive(self, room: Memory, context: *mut c_void) -> isize {
        let Memory {
            start,
            len,
            descriptor,
            ..
        } = room;
        // SAFETY: see the module's note.
        unsafe {
            sys::fi_recv(
                self.endpoint,
                start.cast(),
                len,
                descriptor,
                u64::MAX,
                context,
            )
        }
    }

    /// Sends `copies` of `message` as one. This and the other transmits go to slot 0.
    pub(crate) fn send_with(
        self,
        message: Memory,
        copies: usize,
        flags: u32,
        context: *mut c_void,
    ) -> isize {
        let ranges = vec![
            libc::iovec {
                iov_base: message.start.cast(),
                iov_len: message.len
            };
            copies
        ];
        let mut descriptors = vec![message.descriptor; copies];
        let message = sys::fi_msg {
            msg_iov: ranges.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: copies,
            context,
            ..Default::default()
        };
        // SAFETY: see the module's note.
        unsafe { sys::fi_sendmsg(self.endpoint, &message, flags.into()) }
    }

    pub(crate) fn send(self, message: Memory) -> isize {
        self.send_with(message, 1, 0, context())
    }

    pub(crate) fn write(self, source: Memory, target: Memory, immediate: Option<u64>) -> isize {
        let (start, len, descriptor) = (source.start.cast(), source.len, source.descriptor);
        let (endpoint, address, key) = (self.endpoint, target.start as u64, target.key);
        // SAFETY: see the module's note.
        unsafe {
            match immediate {
                Some(data) => sys::fi_writedata(
                    endpoint,
                    start,
                    len,
                    descriptor,
                    data,
                    0,
                    address,
                    key,
                    context(),
                ),
                None => sys::fi_write(endpoint, start, len, descriptor, 0, address, key, context()),
            }
        }
    }

    pub(crate) fn read(self, room: Memory, source: Memory) -> isize {
        let (start, len, descriptor) = (room.start.cast(), room.len, room.descriptor);
        let (address, key) = (source.start as u64, source.key);
        // SAFETY: see the module's note.
        unsafe {
            sys::fi_read(
                self.endpoint,
                start,
                len,
                descriptor,
                0,
                address,
                key,
                context(),
            )
        }
    }

    /// What `fi_cq_read` returns when it has no room: 0 if a success is waiting.
    pub(crate) fn peek(self) -> isize {
        // SAFETY: see the module's note.
        unsafe { sys::fi_cq_read(self.queue, null_mut(), 0) }
    }

    pub(crate) fn take_error(self, err_data_size: usize) -> sys::fi_cq_err_entry {
        let mut entry = sys::fi_cq_err_entry {
            err_data_size,
            ..Default::default()
        };
        // SAFETY: see the module's note.
        assert_eq!(unsafe { sys::fi_cq_readerr(self.queue, &mut entry, 0) }, 1);
        entry
    }

    pub(crate) fn await_entry(self) {
        until(|| self.peek() != AGAIN);
    }

    pub(crate) fn next(self) -> Outcome {
        self.await_entry();
        let mut entry = sys::fi_cq_tagged_entry::default();
        // SAFETY: see the module's note.
        match unsafe { sys::fi_cq_read(self.queue, (&raw mut entry).cast(), 1) } {
            1 => Ok(entry),
            _ => Err(self.take_error(0).prov_errno),
        }
    }

    /// Waits for the next completion, while `peer` polls too.
    pub(crate) fn next_with(self, peer: Node) -> Outcome {
        until(|| (peer.peek(), self.peek()).1 != AGAIN);
        self.next()
    }

    /// Polls with `peer` until the event queue has an error, and returns EFA's number for it.
    pub(crate) fn next_event(self, peer: Node) -> i32 {
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: see the module's note.
        unsafe {
            until(|| {
                _ = (self.peek(), peer.peek());
                !self.events.is_null()
                    && sys::fi_eq_read(self.events, &mut 0, null_mut(), 0, 0) != AGAIN
            });
            assert!(sys::fi_eq_readerr(self.events, &mut entry, 0) > 0);
        }
        entry.prov_errno
    }

    /// Waits for what was just `posted`, and returns EFA's number for how it ended: 0 for success.
    #[track_caller]
    pub(crate) fn end(self, posted: isize) -> i32 {
        assert_eq!(posted, 0);
        self.next().err().unwrap_or(0)
    }

    /// Makes many round trips to slot 0, and checks that nothing else completes here meanwhile.
    pub(crate) fn assert_stalled(self, peer: Node) {
        let (here, there) = (self.memory(1, ANY), peer.memory(1, ANY));
        for _ in 0..50 {
            assert_eq!(self.read(here, there), 0);
            assert_ne!(self.next().unwrap().flags & u64::from(sys::FI_READ), 0);
        }
    }
}

/// Polls these nodes for as long as many round trips take, and checks that nothing completes.
#[track_caller]
pub(crate) fn assert_quiet(nodes: &[Node]) {
    let clock = Node::on(nodes[0].info, 0);
    clock.insert(clock.name());
    let memory = clock.memory(1, ANY);
    for _ in 0..50 {
        assert_eq!(clock.end(clock.read(memory, memory)), 0);
        nodes.iter().for_each(|node| assert_eq!(node.peek(), AGAIN));
    }
    close(clock.endpoint);
}

fn open_vector(domain: *mut sys::fid_domain) -> *mut sys::fid_av {
    let mut any = sys::fi_av_attr::default();
    // SAFETY: see the module's note.
    open(|out| unsafe { sys::fi_av_open(domain, &mut any, out, null_mut()) }).unwrap()
}
