//! Posting operations on an endpoint.

use std::ffi::c_void;
use std::hint::cold_path;
use std::ptr;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Confirm, Post, Remote};

use super::endpoint::Endpoint;
use super::queues::FiAddr;
use super::registration::Descriptor;
use crate::error::{AGAIN, Result, from_code};

const DELIVERY_COMPLETE: u64 = (sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE) as u64;

/// The kind of an operation. A write or a tagged send succeeds only once it is delivered.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Op {
    Receive,
    Send(Confirm),
    /// A write to that place, with optional immediate data.
    Write(Remote, Option<u32>),
    Read(Remote),
    TaggedReceive(u64),
    TaggedSend(u64),
}

impl Op {
    /// The call that its errors are reported under.
    pub(crate) fn call(self) -> &'static str {
        match self {
            Self::Receive => "fi_recv",
            Self::Send(_) => "fi_send",
            Self::Write(..) => "fi_write",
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

impl Endpoint {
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
                Op::Send(confirm) if confirm == Confirm::Sent || self.confirms_delivery => {
                    sys::fi_send(ep, buf, len, desc, peer, context)
                }
                Op::TaggedSend(tag) if self.confirms_delivery => {
                    sys::fi_tsend(ep, buf, len, desc, peer, tag, context)
                }
                Op::Write(Remote { address, key }, None) if self.confirms_delivery => {
                    sys::fi_write(ep, buf, len, desc, peer, address, key, context)
                }
                Op::Write(Remote { address, key }, Some(data)) if self.confirms_delivery => {
                    sys::fi_writedata(ep, buf, len, desc, data.into(), peer, address, key, context)
                }
                // Only the calls that take a structure also take flags.
                Op::Send(_) => {
                    let message = sys::fi_msg {
                        msg_iov: &iovec(),
                        desc: &mut { desc },
                        iov_count: 1,
                        addr: peer,
                        context,
                        data: 0,
                    };
                    sys::fi_sendmsg(ep, &raw const message, DELIVERY_COMPLETE)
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
                Op::Write(Remote { address: addr, key }, immediate) => {
                    let message = sys::fi_msg_rma {
                        msg_iov: &iovec(),
                        desc: &mut { desc },
                        iov_count: 1,
                        addr: peer,
                        rma_iov: &sys::fi_rma_iov { addr, len, key },
                        rma_iov_count: 1,
                        context,
                        data: immediate.unwrap_or(0).into(),
                    };
                    let has_data = immediate.map_or(0, |_| sys::FI_REMOTE_CQ_DATA.into());
                    sys::fi_writemsg(ep, &raw const message, DELIVERY_COMPLETE | has_data)
                }
            }
        };
        outcome(request.op.call(), status)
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
}

#[inline(always)]
fn outcome(call: &'static str, status: isize) -> Result<Post> {
    match status {
        0 => Ok(Post::Accepted),
        AGAIN => {
            cold_path();
            Ok(Post::Refused)
        }
        _ => Err(from_code(call, status as i32)),
    }
}
