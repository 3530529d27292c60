//! `fid_ep`.
//!
//! # Posting
//!
//! The operations share one safety contract. Until the operation's completion has been read,
//! or the endpoint is closed:
//!
//! - the buffer lies in a live registration of this domain, whose descriptor it carries;
//! - the slot is taken in this endpoint's address vector;
//! - the context is an `fi_context2` that nothing else uses.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, RailError, Remote};

use super::listener::Listener;
use super::{
    AddressVector, Class, CompletionQueue, Descriptor, Domain, EventQueue, Fid, Slot, tcp,
};
use crate::error::{check, from_code, refusal};
use crate::ledger::Ledger;
use crate::nic::Nic;

pub(super) const DELIVERY_COMPLETE: u64 = (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE) as u64;

/// The local side of an operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) address: usize,
    pub(crate) len: usize,
    pub(crate) descriptor: Descriptor,
}

impl Buffer {
    #[inline]
    pub(super) fn start(self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    #[inline]
    pub(super) fn iovec(self) -> libc::iovec {
        libc::iovec {
            iov_base: self.start(),
            iov_len: self.len,
        }
    }
}

/// What a post returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) struct Status(pub(super) isize);

impl Status {
    pub(crate) const ACCEPTED: Self = Self(0);
    pub(crate) const AGAIN: Self = Self(-(sys::FI_EAGAIN as isize));

    /// The error that any other status stands for.
    pub(crate) fn error(self, call: &'static str) -> RailError {
        from_code(call, self.0 as i32)
    }
}

/// An enabled endpoint.
#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(super) fid: ManuallyDrop<Fid<sys::fid_ep>>,
    completions: Arc<CompletionQueue>,
    _events: Arc<EventQueue>,
    _addresses: Arc<AddressVector>,
    /// Set if this is a listening socket of the `tcp` provider.
    listener: Option<std::net::SocketAddr>,
    /// Set if no other endpoint of its NIC may open while it closes.
    ledger: Option<&'static Ledger>,
    socket: Option<Listener>,
}

impl Endpoint {
    /// Opens an endpoint, and returns it with its name. The other objects come from `domain`.
    pub(crate) fn open(
        (nic, class): (&Nic, Class),
        domain: &Domain,
        completions: &Arc<CompletionQueue>,
        events: &Arc<EventQueue>,
        addresses: &Arc<AddressVector>,
    ) -> Result<(Self, Address), RailError> {
        let info = domain.info.try_clone()?.in_class(class);
        // SAFETY: the domain was opened from this same entry.
        let fid = unsafe {
            Fid::open("fi_endpoint", |endpoint| {
                sys::fi_endpoint(
                    domain.fid.as_ptr(),
                    info.as_ptr(),
                    endpoint,
                    ptr::null_mut(),
                )
            })
        }?;
        let mut endpoint = Self {
            fid: ManuallyDrop::new(fid),
            completions: Arc::clone(completions),
            _events: Arc::clone(events),
            _addresses: Arc::clone(addresses),
            listener: None,
            ledger: nic.profile.close_races_open.then_some(nic.ledger),
            socket: None,
        };
        for (object, flags) in [
            (completions.fid.as_fid(), sys::FI_TRANSMIT | sys::FI_RECV),
            (addresses.fid.as_fid(), 0),
            (events.fid.as_fid(), 0),
        ] {
            // SAFETY: the endpoint keeps each of these open.
            let status = unsafe { sys::fi_ep_bind(endpoint.fid.as_ptr(), object, flags.into()) };
            check("fi_ep_bind", status)?;
        }
        // Options make a queue pair too, to query it. On failure this is dropped before the endpoint.
        let _opening = endpoint.ledger.map(Ledger::opening);
        endpoint.configure(nic)?;
        // SAFETY: it is open and bound.
        check("fi_enable", unsafe {
            sys::fi_enable(endpoint.fid.as_ptr())
        })?;

        let name = endpoint.name()?;
        if nic.profile.listens_on_tcp {
            endpoint.listener = tcp::socket_address(&name);
            endpoint.socket = endpoint.listener.and_then(Listener::adopt);
        }
        Ok((endpoint, name))
    }

    /// Fails if peers cannot connect to it, for want of descriptors.
    pub(crate) fn check_accepts(&self) -> Result<(), RailError> {
        self.socket.as_ref().map_or(Ok(()), Listener::check)
    }

    fn name(&self) -> Result<Address, RailError> {
        let mut name = [0; Address::MAX_LEN];
        let mut len = name.len();
        // SAFETY: there is as much room as we say.
        let status =
            unsafe { sys::fi_getname(self.fid.as_fid(), name.as_mut_ptr().cast(), &raw mut len) };
        let reason = "the endpoint's name is empty or too long";
        let name = name.get(..len).and_then(Address::new);
        let name = name.ok_or(refusal("fi_getname", sys::FI_ETOOSMALL, reason))?;
        check("fi_getname", status).map(|()| name)
    }

    /// # Safety
    ///
    /// See [posting](self#posting).
    #[inline(always)]
    pub(crate) unsafe fn receive(&self, buffer: Buffer, context: *mut c_void) -> Status {
        let (endpoint, Descriptor(descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        // SAFETY: the caller's promise.
        Status(unsafe {
            sys::fi_recv(
                endpoint,
                buffer.start(),
                buffer.len,
                descriptor,
                Slot::NONE.0,
                context,
            )
        })
    }

    /// Sends, with `FI_DELIVERY_COMPLETE` if `await_delivery`.
    ///
    /// # Safety
    ///
    /// See [posting](self#posting).
    #[inline(always)]
    pub(crate) unsafe fn send(
        &self,
        to: Slot,
        buffer: Buffer,
        await_delivery: bool,
        context: *mut c_void,
    ) -> Status {
        let (endpoint, Descriptor(mut descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        if !await_delivery {
            // SAFETY: the caller's promise.
            return Status(unsafe {
                sys::fi_send(
                    endpoint,
                    buffer.start(),
                    buffer.len,
                    descriptor,
                    to.0,
                    context,
                )
            });
        }
        let message = sys::fi_msg {
            msg_iov: &buffer.iovec(),
            desc: &raw mut descriptor,
            iov_count: 1,
            addr: to.0,
            context,
            data: 0,
        };
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV`, providers copy the vectors.
        Status(unsafe { sys::fi_sendmsg(endpoint, &raw const message, DELIVERY_COMPLETE) })
    }

    /// Injects a write of no bytes, which reports only a failure, and that without a context.
    ///
    /// # Safety
    ///
    /// The slot is taken in this endpoint's address vector, and is never freed.
    pub(crate) unsafe fn write_nothing(&self, to: Slot, Remote { address, key }: Remote) -> Status {
        let nothing = ptr::dangling::<u8>().cast();
        // SAFETY: the caller's promise. It touches no memory at either end.
        Status(unsafe { sys::fi_inject_write(self.fid.as_ptr(), nothing, 0, to.0, address, key) })
    }

    /// Writes, with `FI_DELIVERY_COMPLETE` if `await_delivery`.
    ///
    /// # Safety
    ///
    /// See [posting](self#posting).
    #[inline(always)]
    pub(crate) unsafe fn write(
        &self,
        to: Slot,
        buffer: Buffer,
        Remote { address, key }: Remote,
        immediate: Option<u32>,
        await_delivery: bool,
        context: *mut c_void,
    ) -> Status {
        let (endpoint, Descriptor(mut descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        let (start, len) = (buffer.start(), buffer.len);
        if !await_delivery {
            // SAFETY: the caller's promise.
            return Status(unsafe {
                match immediate {
                    Some(data) => sys::fi_writedata(
                        endpoint,
                        start,
                        len,
                        descriptor,
                        data.into(),
                        to.0,
                        address,
                        key,
                        context,
                    ),
                    None => sys::fi_write(
                        endpoint, start, len, descriptor, to.0, address, key, context,
                    ),
                }
            });
        }
        let message = sys::fi_msg_rma {
            msg_iov: &buffer.iovec(),
            desc: &raw mut descriptor,
            iov_count: 1,
            addr: to.0,
            rma_iov: &sys::fi_rma_iov {
                addr: address,
                len,
                key,
            },
            rma_iov_count: 1,
            context,
            data: immediate.unwrap_or(0).into(),
        };
        let flags = DELIVERY_COMPLETE | immediate.map_or(0, |_| sys::FI_REMOTE_CQ_DATA.into());
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV`, providers copy the vectors.
        Status(unsafe { sys::fi_writemsg(endpoint, &raw const message, flags) })
    }

    /// # Safety
    ///
    /// See [posting](self#posting).
    #[inline]
    pub(crate) unsafe fn read(
        &self,
        from: Slot,
        buffer: Buffer,
        Remote { address, key }: Remote,
        context: *mut c_void,
    ) -> Status {
        let (endpoint, Descriptor(descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        let (start, len) = (buffer.start(), buffer.len);
        // SAFETY: the caller's promise.
        Status(unsafe {
            sys::fi_read(
                endpoint, start, len, descriptor, from.0, address, key, context,
            )
        })
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.socket = None;
        if let Some(listener) = self.listener {
            tcp::end_half_made_connections(listener, || _ = self.completions.read(&mut []));
        }
        let _closing = self.ledger.map(Ledger::closing);
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.fid) };
    }
}
