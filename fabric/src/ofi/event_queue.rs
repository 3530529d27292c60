//! `fid_eq`.

use std::ptr::null_mut;

use libfabric_sys::bindgen as sys;

use super::domain::Domain;
use super::fid::Fid;
use crate::error::{ERROR_AVAILABLE, RailError, Result, from_code};

/// Where a provider reports errors that belong to no operation. Without one, it may call `abort`.
#[derive(Debug)]
pub(crate) struct EventQueue(pub(super) Fid<sys::fid_eq>);

impl EventQueue {
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        let mut attributes = sys::fi_eq_attr {
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        let fabric = domain.fabric.as_ptr();
        // SAFETY: the fabric is open.
        let open = |out| unsafe { sys::fi_eq_open(fabric, &raw mut attributes, out, null_mut()) };
        // SAFETY: that call stores a new queue.
        unsafe { Fid::open("fi_eq_open", open) }.map(Self)
    }

    /// Takes the next event, and returns it if it is an error. We ask for no other kind.
    pub(crate) fn read_error(&self) -> Option<RailError> {
        let queue = self.0.as_ptr();
        let mut kind = 0;
        let mut event = sys::fi_eq_entry::default();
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
