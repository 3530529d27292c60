//! `fid_ep`: opening, options, posting and closing.

use std::ffi::c_void;
use std::hint::cold_path;
use std::mem::ManuallyDrop;
use std::ptr::{self, null_mut};
use std::sync::{Arc, RwLock};

use arrayvec::ArrayVec;
use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, Confirm, MAX_WRITE_SEGMENTS, Post, Remote};

use super::fid::Fid;
use super::queues::{FiAddr, Queues};
use crate::error::{AGAIN, RailError, Result, check, from_code};

/// The traffic class that leaves the choice to the provider.
pub(crate) const DEFAULT_CLASS: u32 = sys::FI_TC_UNSPEC;

const MORE: u64 = (sys::FI_COMPLETION | sys::FI_MORE) as u64;
const DELIVERY_COMPLETE: u64 = (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE) as u64;

/// What a provider wants beside each local buffer. It means nothing to us.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Descriptor(pub(super) *mut c_void);

// SAFETY: only the provider looks behind it, and providers are thread-safe.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

/// The kind of an operation. A write or a tagged send succeeds only once it is delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Receive,
    /// A receive with `FI_MORE`.
    ReceiveWithMore,
    Send(Confirm),
    /// A write to that place, with optional immediate data.
    Write(Remote, Option<u32>),
    /// A write from the message endpoint, on a provider where completion implies delivery.
    ControlWrite(Remote),
    Read(Remote),
    TaggedReceive(u64),
    TaggedSend(u64),
}

impl Op {
    /// The call that its errors are reported under.
    pub(crate) fn call(self) -> &'static str {
        match self {
            Self::Receive | Self::ReceiveWithMore => "fi_recv",
            Self::Send(_) => "fi_send",
            Self::Write(..) | Self::ControlWrite(_) => "fi_write",
            Self::Read(_) => "fi_read",
            Self::TaggedReceive(_) => "fi_trecv",
            Self::TaggedSend(_) => "fi_tsend",
        }
    }
}

/// An operation to post, on the `len` bytes at `address`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) op: Op,
    /// [`FiAddr::NONE`] for a receive, which takes a message from any peer.
    pub(crate) peer: FiAddr,
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) descriptor: Descriptor,
    pub(crate) context: *mut c_void,
}

/// The address, length and descriptor of some local bytes, and where they are written.
type Segment = (usize, usize, Descriptor, Remote);

/// Which transmits need no `FI_DELIVERY_COMPLETE` to succeed only once the peer has them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConfirmsDelivery {
    pub(crate) of_sends: bool,
    pub(crate) of_writes: bool,
}

/// An endpoint that is bound to its queues.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(super) fid: ManuallyDrop<Fid<sys::fid_ep>>,
    confirms_delivery: ConfirmsDelivery,
    close_lock: Option<&'static RwLock<()>>,
    queues: Arc<Queues>,
}

impl Endpoint {
    /// Opens an endpoint in the traffic class `tclass`. It takes options until it is [enabled](Self::enable).
    ///
    /// The endpoint holds `close_lock` for reading while it closes.
    pub(crate) fn open(
        queues: &Arc<Queues>,
        tclass: u32,
        confirms_delivery: ConfirmsDelivery,
        close_lock: Option<&'static RwLock<()>>,
    ) -> Result<Self> {
        let (domain, info) = (queues.domain.fid.as_ptr(), queues.domain.info.try_clone()?);
        if tclass != DEFAULT_CLASS {
            // SAFETY: the copy is ours alone, and has its attributes.
            unsafe { (*(*info.as_ptr()).tx_attr).tclass = tclass };
        }
        // SAFETY: the domain was opened from this same entry.
        let open = |out| unsafe { sys::fi_endpoint(domain, info.as_ptr(), out, null_mut()) };
        let endpoint = Self {
            // SAFETY: that call stores a new endpoint.
            fid: ManuallyDrop::new(unsafe { Fid::open("fi_endpoint", open) }?),
            confirms_delivery,
            close_lock,
            queues: Arc::clone(queues),
        };
        let both_directions = sys::FI_TRANSMIT | sys::FI_RECV;
        for (object, flags) in [
            (queues.completions.as_fid(), both_directions),
            (queues.addresses.as_fid(), 0),
            (queues.events.as_fid(), 0),
        ] {
            // SAFETY: the endpoint keeps each of these open.
            let status = unsafe { sys::fi_ep_bind(endpoint.fid.as_ptr(), object, flags.into()) };
            check("fi_ep_bind", status)?;
        }
        Ok(endpoint)
    }

    /// Enables the endpoint, and returns its name.
    pub(crate) fn enable(&self) -> Result<Address> {
        // SAFETY: it is open and bound.
        check("fi_enable", unsafe { sys::fi_enable(self.fid.as_ptr()) })?;
        let mut name = [0; Address::MAX_LEN];
        let (room, mut len) = (name.as_mut_ptr().cast(), Address::MAX_LEN);
        // SAFETY: there is as much room as we say.
        let status = unsafe { sys::fi_getname(self.fid.as_fid(), room, &raw mut len) };
        let reason = "the endpoint's name is empty or too long";
        let too_long = RailError::new("fi_getname", sys::FI_ETOOSMALL as i32, reason);
        let name = name.get(..len).and_then(Address::new).ok_or(too_long)?;
        check("fi_getname", status).map(|()| name)
    }

    /// Sets a boolean option, and returns libfabric's status.
    pub(crate) fn set_option(&self, option: i32, value: bool) -> i32 {
        let (level, value) = (sys::FI_OPT_ENDPOINT as i32, ptr::from_ref(&value).cast());
        // SAFETY: the value is as long as we say.
        unsafe { sys::fi_setopt(self.fid.as_fid(), level, option, value, size_of::<bool>()) }
    }

    /// Reads an option, if the provider has it. `T` is an integer of the option's size.
    pub(crate) fn option<T: Default + Into<usize>>(&self, option: i32) -> Option<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let (level, room) = (sys::FI_OPT_ENDPOINT as i32, (&raw mut value).cast());
        // SAFETY: there is as much room as we say, and any bytes make an integer.
        let status =
            unsafe { sys::fi_getopt(self.fid.as_fid(), level, option, room, &raw mut len) };
        (status == 0).then_some(value)
    }

    /// Posts `request`. Each caller's `op` is a constant, so only its own arms are compiled in.
    ///
    /// # Safety
    ///
    /// The endpoint is enabled. Until the operation's completion has been read, or the endpoint is
    /// closed:
    ///
    /// - the bytes lie in a live registration of this domain, whose descriptor the request carries;
    /// - the peer is in this endpoint's address vector;
    /// - the context is an `fi_context2` that nothing else uses.
    #[inline(always)]
    pub(crate) unsafe fn post(&self, request: Request) -> Result<Post> {
        let (ep, peer, context) = (self.fid.as_ptr(), request.peer.0, request.context);
        let buf = ptr::with_exposed_provenance_mut(request.address);
        let (len, desc) = (request.len, request.descriptor.0);
        let iovec = || libc::iovec {
            iov_base: buf,
            iov_len: len,
        };
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV`, providers copy the vectors.
        let status = unsafe {
            match request.op {
                Op::Receive => sys::fi_recv(ep, buf, len, desc, peer, context),
                Op::TaggedReceive(tag) => sys::fi_trecv(ep, buf, len, desc, peer, tag, 0, context),
                Op::Read(Remote { address, key }) => {
                    sys::fi_read(ep, buf, len, desc, peer, address, key, context)
                }
                Op::ControlWrite(Remote { address, key }) => {
                    sys::fi_write(ep, buf, len, desc, peer, address, key, context)
                }
                Op::Send(confirm)
                    if confirm == Confirm::Sent || self.confirms_delivery.of_sends =>
                {
                    sys::fi_send(ep, buf, len, desc, peer, context)
                }
                Op::TaggedSend(tag) if self.confirms_delivery.of_sends => {
                    sys::fi_tsend(ep, buf, len, desc, peer, tag, context)
                }
                Op::Write(Remote { address, key }, None) if self.confirms_delivery.of_writes => {
                    sys::fi_write(ep, buf, len, desc, peer, address, key, context)
                }
                Op::Write(Remote { address, key }, Some(data))
                    if self.confirms_delivery.of_writes =>
                {
                    sys::fi_writedata(ep, buf, len, desc, data.into(), peer, address, key, context)
                }
                // Only the calls that take a structure also take flags.
                Op::Send(_) | Op::ReceiveWithMore => {
                    let message = sys::fi_msg {
                        msg_iov: &iovec(),
                        desc: &mut { desc },
                        iov_count: 1,
                        addr: peer,
                        context,
                        data: 0,
                    };
                    match request.op {
                        Op::Send(_) => sys::fi_sendmsg(ep, &raw const message, DELIVERY_COMPLETE),
                        _ => sys::fi_recvmsg(ep, &raw const message, MORE),
                    }
                }
                Op::TaggedSend(tag) => {
                    let message = sys::fi_msg_tagged {
                        msg_iov: &iovec(),
                        desc: &mut { desc },
                        iov_count: 1,
                        addr: peer,
                        tag,
                        ignore: 0,
                        context,
                        data: 0,
                    };
                    sys::fi_tsendmsg(ep, &raw const message, DELIVERY_COMPLETE)
                }
                Op::Write(target, immediate) => {
                    let segment = (request.address, len, request.descriptor, target);
                    return self.write_segments(
                        request.peer,
                        [segment].into_iter(),
                        immediate,
                        context,
                    );
                }
            }
        };
        outcome(request.op.call(), status)
    }

    /// Posts one write of `segments`, which succeeds only once all are delivered.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post). There are no more segments than the provider takes.
    #[inline]
    pub(crate) unsafe fn write_segments(
        &self,
        peer: FiAddr,
        segments: impl Iterator<Item = Segment>,
        immediate: Option<u32>,
        context: *mut c_void,
    ) -> Result<Post> {
        let mut sources = ArrayVec::<_, MAX_WRITE_SEGMENTS>::new();
        let mut descriptors = ArrayVec::<_, MAX_WRITE_SEGMENTS>::new();
        let mut targets = ArrayVec::<_, MAX_WRITE_SEGMENTS>::new();
        for (address, len, descriptor, Remote { address: addr, key }) in segments {
            sources.push(libc::iovec {
                iov_base: ptr::with_exposed_provenance_mut(address),
                iov_len: len,
            });
            descriptors.push(descriptor.0);
            targets.push(sys::fi_rma_iov { addr, len, key });
        }
        let message = sys::fi_msg_rma {
            msg_iov: sources.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: sources.len(),
            addr: peer.0,
            rma_iov: targets.as_ptr(),
            rma_iov_count: targets.len(),
            context,
            data: immediate.unwrap_or(0).into(),
        };
        let flags = DELIVERY_COMPLETE | immediate.map_or(0, |_| sys::FI_REMOTE_CQ_DATA.into());
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV`, providers copy the vectors.
        let status = unsafe { sys::fi_writemsg(self.fid.as_ptr(), &raw const message, flags) };
        outcome("fi_write", status)
    }

    /// Injects a write of no bytes to the peer of `next`, ahead of that request. The write reports only
    /// a failure, and that without a context. An error is returned under the name of `next`'s call.
    ///
    /// # Safety
    ///
    /// The endpoint is enabled, and the peer is in its address vector and is never removed.
    pub(crate) unsafe fn inject_empty_write(&self, next: Request, to: Remote) -> Result<Post> {
        let (ep, nothing) = (self.fid.as_ptr(), ptr::dangling::<u8>().cast());
        let Remote { address, key } = to;
        // SAFETY: the caller's promise. The write touches no memory at either end.
        let status = unsafe { sys::fi_inject_write(ep, nothing, 0, next.peer.0, address, key) };
        outcome(next.op.call(), status)
    }

    /// Asks that the receive with `context` fail. If it does, the completion queue says so.
    pub(crate) fn cancel(&self, context: *mut c_void) {
        // SAFETY: providers only compare the context with those of their posted receives.
        unsafe { sys::fi_cancel(self.fid.as_fid(), context) };
    }

    /// Drives the provider, without taking a completion.
    pub(crate) fn progress(&self) {
        self.queues.read(&mut []);
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // A poisoned lock's error holds the guard too.
        let _closing = self.close_lock.map(RwLock::read);
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::drop(&mut self.fid) };
    }
}

#[inline]
fn outcome(call: &'static str, status: isize) -> Result<Post> {
    match status {
        0 => Ok(Post::Accepted),
        AGAIN => {
            cold_path();
            Ok(Post::Refused)
        }
        _ => {
            cold_path();
            Err(from_code(call, status as i32))
        }
    }
}
