//! The objects that the endpoints of one rail are bound to: `fid_cq`, `fid_av` and `fid_eq`.

use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;

use super::address_vector::AddressVector;
use super::completion_queue::CompletionQueue;
use super::domain::Domain;
use super::fid::Fid;
use crate::error::{ERROR_AVAILABLE, RailError, Result, from_code};

/// A rail's two queues and its address vector. It is their only owner, and closes them before
/// their domain.
#[derive(Debug)]
pub(crate) struct Queues {
    pub(crate) completions: CompletionQueue,
    /// Where a provider reports errors that belong to no operation. Without one, it may call `abort`.
    pub(super) events: Fid<sys::fid_eq>,
    pub(crate) addresses: AddressVector,
    pub(super) domain: Arc<Domain>,
}

impl Queues {
    /// A good depth for the completion queue.
    pub(crate) const DEFAULT_DEPTH: usize = 12288;

    pub(crate) fn open(domain: &Arc<Domain>, depth: usize) -> Result<Arc<Self>> {
        let mut attributes = sys::fi_eq_attr {
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        let fabric = domain.fabric.as_ptr();
        // SAFETY: the fabric is open.
        let open = |out| unsafe { sys::fi_eq_open(fabric, &raw mut attributes, out, null_mut()) };
        Ok(Arc::new(Self {
            completions: CompletionQueue::open(domain, depth)?,
            // SAFETY: that call stores a new queue.
            events: unsafe { Fid::open("fi_eq_open", open) }?,
            addresses: AddressVector::open(domain)?,
            domain: Arc::clone(domain),
        }))
    }

    /// Takes the next event, and returns it if it is an error. We ask for no other kind.
    pub(crate) fn read_error_event(&self) -> Option<RailError> {
        let queue = self.events.as_ptr();
        let (mut kind, mut event) = (0, sys::fi_eq_entry::default());
        let (room, len) = ((&raw mut event).cast(), size_of_val(&event));
        // SAFETY: `kind` and the `len` bytes at `room` are ours to write.
        if unsafe { sys::fi_eq_read(queue, &raw mut kind, room, len, 0) } != ERROR_AVAILABLE {
            return None;
        }
        let mut entry = sys::fi_eq_err_entry::default();
        // SAFETY: the entry is ours to write, and offers no buffer.
        let status = unsafe { sys::fi_eq_readerr(queue, &raw mut entry, 0) };
        (status > 0).then(|| from_code("endpoint", entry.err).with_provider_code(entry.prov_errno))
    }
}
