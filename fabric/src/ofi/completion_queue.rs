//! `fid_cq`.
//!
//! Completion queues are always opened with `FI_CQ_FORMAT_DATA`, so each entry is an [`Entry`].

use std::ffi::c_void;
use std::hint::cold_path;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::slice;

use libfabric_sys::bindgen as sys;

use super::domain::Domain;
use super::fid::Fid;
use crate::error::{AGAIN, ERROR_AVAILABLE, RailError, Result, from_code};

/// A successful completion.
#[repr(transparent)]
pub(crate) struct Entry(sys::fi_cq_data_entry);

impl Entry {
    /// The context that the operation was posted with. It may be anything if a peer posted it.
    pub(crate) fn context(&self) -> *mut c_void {
        self.0.op_context
    }

    /// The length of what was received or written here. A rail's limits keep it within 32 bits.
    pub(crate) fn len(&self) -> u32 {
        self.0.len as u32
    }

    /// The immediate data, if this reports a peer's write.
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
    /// No entry can be read until [`CompletionQueue::read_error`] has been called.
    ErrorAvailable,
    Broken(RailError),
}

/// A failed completion.
pub(crate) struct ErrorEntry {
    pub(crate) context: *mut c_void,
    pub(crate) error: RailError,
    flags: u64,
}

impl ErrorEntry {
    /// Whether the entry has all of `flags`, such as `FI_TAGGED | FI_RECV`.
    pub(crate) fn has(&self, flags: u32) -> bool {
        self.flags as u32 & flags == flags
    }
}

/// Where operations end.
#[derive(Debug)]
pub(crate) struct CompletionQueue(pub(super) Fid<sys::fid_cq>);

impl CompletionQueue {
    pub(super) fn open(domain: &Domain, depth: usize) -> Result<Self> {
        let mut attributes = sys::fi_cq_attr {
            size: depth,
            format: sys::fi_cq_format_FI_CQ_FORMAT_DATA,
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        let domain = domain.fid.as_ptr();
        // SAFETY: the domain is open.
        let open = |out| unsafe { sys::fi_cq_open(domain, &raw mut attributes, out, null_mut()) };
        // SAFETY: that call stores a new queue.
        unsafe { Fid::open("fi_cq_open", open) }.map(Self)
    }

    /// Drives the provider, and reads as many entries as fit in `room`.
    #[inline(always)]
    pub(crate) fn read<'a>(&self, room: &'a mut [MaybeUninit<Entry>]) -> Read<'a> {
        let start = room.as_mut_ptr();
        // SAFETY: there is room for that many entries of the queue's format.
        match unsafe { sys::fi_cq_read(self.0.as_ptr(), start.cast(), room.len()) } {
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
    pub(crate) fn read_error(&self) -> Result<Option<ErrorEntry>> {
        // The entry must be fresh: unless `err_data_size` is zero,
        // a provider may write through `err_data`.
        let mut entry = sys::fi_cq_err_entry::default();
        // SAFETY: the entry is ours to write, and offers no buffer.
        match unsafe { sys::fi_cq_readerr(self.0.as_ptr(), &raw mut entry, 0) } {
            AGAIN | 0 => Ok(None),
            1.. => Ok(Some(ErrorEntry {
                context: entry.op_context,
                error: from_code(operation_name(entry.flags), entry.err)
                    .with_provider_code(entry.prov_errno),
                flags: entry.flags,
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
