//! The objects that the endpoints of one rail are bound to: `fid_cq`, `fid_av` and `fid_eq`.
//!
//! Completion queues are always opened with `FI_CQ_FORMAT_DATA`, so each entry is an [`Entry`].
//!
//! Providers read an address without being told its length, so they are only ever shown a copy that
//! is padded with zeros beyond the longest.

use std::ffi::c_void;
use std::hint::cold_path;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::slice;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::Address;

use super::domain::Domain;
use super::fid::Fid;
use crate::error::{AGAIN, ERROR_AVAILABLE, RailError, Result, check, from_code};

/// An `fi_addr_t`: an address's index in an address vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FiAddr(pub(crate) sys::fi_addr_t);

impl FiAddr {
    /// `FI_ADDR_UNSPEC`, and also `FI_ADDR_NOTAVAIL`.
    pub(crate) const NONE: Self = Self(u64::MAX);
    /// The length of a table that is indexed by these. They count up from 0.
    pub(crate) const TABLE_LEN: usize = 1 << 20;

    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Room for a `sockaddr_storage`, with its alignment.
#[repr(C, align(8))]
struct Padded([u8; 128]);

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
    /// No entry can be read until [`Queues::read_error`] has been called.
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

/// A rail's two queues and its address vector. It is their only owner, and closes them before
/// their domain.
#[derive(Debug)]
pub(crate) struct Queues {
    /// Where operations end.
    pub(super) completions: Fid<sys::fid_cq>,
    /// Where a provider reports errors that belong to no operation. Without one, it may call `abort`.
    pub(super) events: Fid<sys::fid_eq>,
    /// The addresses that the endpoints can reach.
    pub(super) addresses: Fid<sys::fid_av>,
    pub(super) domain: Arc<Domain>,
}

impl Queues {
    /// A good depth for the completion queue.
    pub(crate) const DEFAULT_DEPTH: usize = 12288;

    pub(crate) fn open(domain: &Arc<Domain>, depth: usize) -> Result<Arc<Self>> {
        let mut cq_attr = sys::fi_cq_attr {
            size: depth,
            format: sys::fi_cq_format_FI_CQ_FORMAT_DATA,
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        let mut eq_attr = sys::fi_eq_attr {
            wait_obj: sys::fi_wait_obj_FI_WAIT_NONE,
            ..Default::default()
        };
        let mut av_attr = sys::fi_av_attr::default();
        let (parent, fabric) = (domain.fid.as_ptr(), domain.fabric.as_ptr());
        // SAFETY: the domain is open.
        let open_cq = |out| unsafe { sys::fi_cq_open(parent, &raw mut cq_attr, out, null_mut()) };
        // SAFETY: the fabric is open.
        let open_eq = |out| unsafe { sys::fi_eq_open(fabric, &raw mut eq_attr, out, null_mut()) };
        // SAFETY: the domain is open, and zeroed attributes leave every choice to the provider.
        let open_av = |out| unsafe { sys::fi_av_open(parent, &raw mut av_attr, out, null_mut()) };
        Ok(Arc::new(Self {
            // SAFETY: that call stores a new queue.
            completions: unsafe { Fid::open("fi_cq_open", open_cq) }?,
            // SAFETY: that call stores a new queue.
            events: unsafe { Fid::open("fi_eq_open", open_eq) }?,
            // SAFETY: that call stores a new address vector.
            addresses: unsafe { Fid::open("fi_av_open", open_av) }?,
            domain: Arc::clone(domain),
        }))
    }

    /// Drives the provider, and reads as many completions as fit in `room`.
    #[inline(always)]
    pub(crate) fn read<'a>(&self, room: &'a mut [MaybeUninit<Entry>]) -> Read<'a> {
        let start = room.as_mut_ptr();
        // SAFETY: there is room for that many entries of the queue's format.
        match unsafe { sys::fi_cq_read(self.completions.as_ptr(), start.cast(), room.len()) } {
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
        match unsafe { sys::fi_cq_readerr(self.completions.as_ptr(), &raw mut entry, 0) } {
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

    /// Inserts `address`. Providers differ on whether a repeat is counted.
    ///
    /// # Safety
    ///
    /// The first endpoint bound to the vector is still open: some providers reach through it.
    pub(crate) unsafe fn insert_address(&self, address: &Address) -> Result<FiAddr> {
        let mut padded = Padded([0; 128]);
        padded.0[..address.as_bytes().len()].copy_from_slice(address.as_bytes());
        let mut addr = FiAddr::NONE;
        let (vector, name) = (self.addresses.as_ptr(), (&raw const padded).cast());
        // SAFETY: there is one padded address, and room for one result.
        let inserted =
            unsafe { sys::fi_av_insert(vector, name, 1, &raw mut addr.0, 0, null_mut()) };
        check("fi_av_insert", inserted)?;
        if inserted != 1 || addr == FiAddr::NONE {
            let reason = "the provider refused the peer's address";
            return Err(RailError::new("fi_av_insert", libc::EADDRNOTAVAIL, reason));
        }
        Ok(addr)
    }

    /// Frees `addr` for another address.
    ///
    /// # Safety
    ///
    /// As for [`insert_address`](Self::insert_address). Also, `addr` was inserted, and no operation
    /// uses it, now or later.
    pub(crate) unsafe fn remove_address(&self, mut addr: FiAddr) -> Result<()> {
        // SAFETY: the caller's promise.
        let status = unsafe { sys::fi_av_remove(self.addresses.as_ptr(), &raw mut addr.0, 1, 0) };
        check("fi_av_remove", status)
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
