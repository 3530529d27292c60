//! An endpoint's tagged messages.

use std::ffi::c_void;

use libfabric_sys::bindgen as sys;

use super::endpoint::DELIVERY_COMPLETE;
use super::{Buffer, Descriptor, Endpoint, Slot, Status};

impl Endpoint {
    /// # Safety
    ///
    /// See [posting](super::endpoint#posting).
    #[inline(always)]
    pub(crate) unsafe fn receive_tagged(
        &self,
        buffer: Buffer,
        tag: u64,
        context: *mut c_void,
    ) -> Status {
        let (endpoint, Descriptor(descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        let (start, len, anyone) = (buffer.start(), buffer.len, Slot::NONE.0);
        // SAFETY: the caller's promise.
        Status(unsafe { sys::fi_trecv(endpoint, start, len, descriptor, anyone, tag, 0, context) })
    }

    /// Sends, with `FI_DELIVERY_COMPLETE` if `await_delivery`.
    ///
    /// # Safety
    ///
    /// See [posting](super::endpoint#posting).
    #[inline(always)]
    pub(crate) unsafe fn send_tagged(
        &self,
        to: Slot,
        buffer: Buffer,
        tag: u64,
        await_delivery: bool,
        context: *mut c_void,
    ) -> Status {
        let (endpoint, Descriptor(mut descriptor)) = (self.fid.as_ptr(), buffer.descriptor);
        if !await_delivery {
            let (start, len) = (buffer.start(), buffer.len);
            // SAFETY: the caller's promise.
            return Status(unsafe {
                sys::fi_tsend(endpoint, start, len, descriptor, to.0, tag, context)
            });
        }
        let message = sys::fi_msg_tagged {
            msg_iov: &buffer.iovec(),
            desc: &raw mut descriptor,
            iov_count: 1,
            addr: to.0,
            tag,
            ignore: 0,
            context,
            data: 0,
        };
        // SAFETY: the caller's promise. Without `FI_ASYNC_IOV`, providers copy the vectors.
        Status(unsafe { sys::fi_tsendmsg(endpoint, &raw const message, DELIVERY_COMPLETE) })
    }

    /// Asks that the receive with `context` fail. If it does, the completion queue says so.
    pub(crate) fn cancel(&self, context: *mut c_void) {
        // SAFETY: providers only compare the context with those of their posted receives.
        unsafe { sys::fi_cancel(self.fid.as_fid(), context) };
    }
}
