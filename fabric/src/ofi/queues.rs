//! `fid_cq` and `fid_eq`.
//!
//! Completion queues are always opened with `FI_CQ_FORMAT_DATA`, so each entry is an [`Entry`].

use std::ffi::c_void;
use std::hint::cold_path;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::{ptr, slice};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

use super::domain::Fabric;
use super::{Domain, Fid};
use crate::error::{from_code, from_codes};

const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const ERROR_AVAILABLE: isize = -(sys::FI_EAVAIL as isize);

/// A successful completion.
#[repr(transparent)]
pub(crate) struct Entry(sys::fi_cq_data_entry);

impl Entry {
    /// What the operation was posted with. Null, or anything at all, if it was not posted here.
    #[inline]
    pub(crate) fn context(&self) -> *mut c_void {
        self.0.op_context
    }

    /// The length of what was received or written here. Rails accept none that need more bits.
    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.0.len as u32
    }

    /// The immediate data, if this reports a peer's write.
    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        const LANDED: u64 = (sys::FI_REMOTE_WRITE | sys::FI_REMOTE_CQ_DATA) as u64;
        (self.0.flags & LANDED == LANDED).then_some(self.0.data as u32)
    }
}

/// What reading a completion queue gave.
pub(crate) enum Read<'a> {
    Empty,
    /// At least one entry.
    Entries(&'a [Entry]),
    /// Nothing, until [`CompletionQueue::read_error`] has been called.
    ErrorAvailable,
    Broken(RailError),
}

/// A failed completion.
pub(crate) struct ErrorEntry {
    pub(crate) context: *mut c_void,
    /// It was a write from here, whoever posted it.
    pub(crate) is_write: bool,
    pub(crate) is_tagged: bool,
    pub(crate) is_receive: bool,
    pub(crate) error: RailError,
}

/// Where operations end.
#[derive(Debug)]
pub(crate) struct CompletionQueue {
    pub(super) fid: Fid<sys::fid_cq>,
    _domain: Arc<Domain>,
}

impl CompletionQueue {
    pub(crate) fn open(domain: &Arc<Domain>, depth: usize) -> Result<Arc<Self>, RailError> {
        let mut attributes = sys::fi_cq_attr {
            size: depth,
            format: sys::fi_cq_format_FI_CQ_FORMAT_DATA,
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        // SAFETY: the domain is open.
        let fid = unsafe {
            Fid::open("fi_cq_open", |queue| {
                sys::fi_cq_open(
                    domain.fid.as_ptr(),
                    &raw mut attributes,
                    queue,
                    ptr::null_mut(),
                )
            })
        }?;
        let _domain = Arc::clone(domain);
        Ok(Arc::new(Self { fid, _domain }))
    }

    /// Drives the provider, and reads as many entries as fit in `room`.
    #[inline(always)]
    pub(crate) fn read<'a>(&self, room: &'a mut [MaybeUninit<Entry>]) -> Read<'a> {
        let start = room.as_mut_ptr();
        // SAFETY: there is room for that many entries of the queue's format.
        match unsafe { sys::fi_cq_read(self.fid.as_ptr(), start.cast(), room.len()) } {
            AGAIN | 0 => Read::Empty,
            count @ 1.. => {
                // SAFETY: the provider filled `count` entries, no more than it was asked for.
                Read::Entries(unsafe { slice::from_raw_parts(start.cast(), count as usize) })
            }
            ERROR_AVAILABLE => {
                cold_path();
                Read::ErrorAvailable
            }
            status => {
                cold_path();
                Read::Broken(from_code("fi_cq_read", status as i32))
            }
        }
    }

    /// Takes a failed completion, or `None` if the provider says to try again.
    pub(crate) fn read_error(&self) -> Result<Option<ErrorEntry>, RailError> {
        // A fresh entry each time: unless `err_data_size` is zero, EFA writes through `err_data`.
        let mut entry = sys::fi_cq_err_entry::default();
        // SAFETY: the entry is ours to write, and offers no buffer.
        match unsafe { sys::fi_cq_readerr(self.fid.as_ptr(), &raw mut entry, 0) } {
            AGAIN | 0 => Ok(None),
            1.. => Ok(Some(ErrorEntry {
                context: entry.op_context,
                is_write: entry.flags & u64::from(sys::FI_WRITE) != 0,
                is_tagged: entry.flags & u64::from(sys::FI_TAGGED) != 0,
                is_receive: entry.flags & u64::from(sys::FI_RECV) != 0,
                error: from_codes(operation_name(entry.flags), entry.err, entry.prov_errno),
            })),
            status => Err(from_code("fi_cq_readerr", status as i32)),
        }
    }
}

fn operation_name(flags: u64) -> &'static str {
    [
        (sys::FI_REMOTE_WRITE, "a peer's write"),
        (sys::FI_WRITE, "write"),
        (sys::FI_READ, "read"),
        (sys::FI_SEND, "send"),
        (sys::FI_RECV, "receive"),
    ]
    .into_iter()
    .find_map(|(flag, name)| (flags & u64::from(flag) != 0).then_some(name))
    .unwrap_or("operation")
}

/// Where a provider reports errors that belong to no operation. Without one, EFA calls `abort`.
#[derive(Debug)]
pub(crate) struct EventQueue {
    pub(super) fid: Fid<sys::fid_eq>,
    _fabric: Arc<Fabric>,
}

impl EventQueue {
    pub(crate) fn open(domain: &Domain) -> Result<Arc<Self>, RailError> {
        let fabric = Arc::clone(&domain.fabric);
        let mut attributes = sys::fi_eq_attr {
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        // SAFETY: the fabric is open.
        let fid = unsafe {
            Fid::open("fi_eq_open", |queue| {
                sys::fi_eq_open(
                    fabric.fid.as_ptr(),
                    &raw mut attributes,
                    queue,
                    ptr::null_mut(),
                )
            })
        }?;
        Ok(Arc::new(Self {
            fid,
            _fabric: fabric,
        }))
    }

    /// Takes the next event, and returns it if it is an error. We ask for no other kind.
    pub(crate) fn read_error(&self) -> Option<RailError> {
        let queue = self.fid.as_ptr();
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
        (status > 0).then(|| from_codes("endpoint", entry.err, entry.prov_errno))
    }
}
