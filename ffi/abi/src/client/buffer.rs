//! Registered memory.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fmt::Debug;
use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::{mem, ptr, slice};

use memmap2::{MmapOptions, MmapRaw};

use super::comm::SharedComm;
use super::{Error, GARBAGE_PTR, Opaque, Result};
use crate::PtrKind;

/// An allocation on a GPU, which dropping frees.
///
/// # Safety
///
/// The addresses never change, and are GPU memory that belongs to this value alone.
pub unsafe trait GpuMemory: Debug + Send + Sync + 'static {
    /// The addresses to register.
    fn addresses(&self) -> Range<usize>;
}

#[derive(Debug)]
pub(super) enum Pages {
    Host(MmapRaw),
    Gpu(Box<dyn GpuMemory>),
}

impl Pages {
    pub(super) fn anonymous(len: usize) -> Result<Self> {
        let mapping = MmapOptions::new().len(len).map_anon().map_err(Error::Map)?;
        Ok(Self::Host(mapping.into()))
    }

    #[inline]
    pub(super) fn span(&self) -> (*mut u8, usize) {
        match self {
            Self::Host(mapping) => (mapping.as_mut_ptr(), mapping.len()),
            Self::Gpu(memory) => {
                let addresses = memory.addresses();
                (
                    ptr::without_provenance_mut(addresses.start),
                    addresses.len(),
                )
            }
        }
    }

    #[inline]
    pub(super) fn kind(&self) -> PtrKind {
        match self {
            Self::Host(_) => PtrKind::HOST,
            Self::Gpu(_) => PtrKind::CUDA,
        }
    }
}

/// Memory that is registered with one end of a connection.
///
/// It is unmapped or freed as soon as it is deregistered, so a late access by the plugin faults.
/// Deregistering with requests in flight is how NCCL aborts.
#[derive(Debug)]
pub struct Buffer {
    /// `None` once deregistered.
    pages: Option<Pages>,
    mhandle: Opaque,
    /// Each request in flight holds a clone.
    loan: Arc<Loan>,
}

/// The plugin's right to a buffer's bytes.
#[derive(Debug)]
pub(super) struct Loan {
    pub(super) comm: Arc<SharedComm>,
    abandoned: AtomicBool,
}

impl Loan {
    /// Records that nobody will learn when the plugin is finished with the bytes.
    pub(super) fn abandon(&self) {
        // Published by the release of this loan's `Arc`, which `idle_host_span` acquires.
        self.abandoned.store(true, Ordering::Relaxed);
    }
}

/// A tagged part of a [`Buffer`] to receive into.
#[derive(Debug)]
pub struct Slot<'a> {
    pub(super) buffer: &'a mut Buffer,
    pub(super) data: *mut c_void,
    pub(super) size: usize,
    pub(super) tag: c_int,
}

impl Buffer {
    pub(super) fn anonymous(comm: &Arc<SharedComm>, len: usize) -> Result<Self> {
        Self::register(comm, Pages::anonymous(len)?, None)
    }

    pub(super) fn on_gpu(
        comm: &Arc<SharedComm>,
        memory: Box<dyn GpuMemory>,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        Self::register(comm, Pages::Gpu(memory), dma_buf)
    }

    fn register(
        comm: &Arc<SharedComm>,
        pages: Pages,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> Result<Self> {
        let ((data, len), kind, mut mhandle) = (pages.span(), pages.kind(), GARBAGE_PTR);
        let (table, _service) = (comm.context.table(), comm.context.lock_service());
        // SAFETY: rules 1 and 2 hold, and the buffer will keep rule 3.
        unsafe {
            match dma_buf {
                None => table.reg_mr(comm.raw.0, data.cast(), len, kind, &mut mhandle),
                Some(fd) => table.reg_mr_dma_buf(
                    comm.raw.0,
                    data.cast(),
                    len,
                    kind,
                    0,
                    fd.as_raw_fd(),
                    &mut mhandle,
                ),
            }
        }?;
        let loan = Loan {
            comm: Arc::clone(comm),
            abandoned: AtomicBool::new(false),
        };
        Ok(Self {
            pages: Some(pages),
            mhandle: Opaque(mhandle),
            loan: Arc::new(loan),
        })
    }

    /// Where the memory is.
    pub fn kind(&self) -> PtrKind {
        self.pages().kind()
    }

    /// The contents.
    ///
    /// # Panics
    ///
    /// Unless this is host memory, and every request on it was tested until done.
    pub fn bytes(&self) -> &[u8] {
        let (start, len) = self.idle_host_span();
        // SAFETY: the pages are mapped, no request is in flight, and a receive needs `&mut self`.
        unsafe { slice::from_raw_parts(start, len) }
    }

    /// The contents, for writing.
    ///
    /// # Panics
    ///
    /// As [`Self::bytes`].
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.idle_host_span();
        // SAFETY: the pages are mapped, no request is in flight, and any request needs `self`.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Offers `range` to the send with this `tag`.
    ///
    /// # Panics
    ///
    /// If the range lies outside the buffer.
    pub fn slot(&mut self, range: impl RangeBounds<usize>, tag: c_int) -> Slot<'_> {
        let (data, size) = self.locate(range);
        Slot {
            buffer: self,
            data,
            size,
            tag,
        }
    }

    /// Calls `deregMr`, and unmaps or frees the memory.
    pub fn deregister(mut self) -> Result<()> {
        self.deregister_once()
    }

    /// The first byte, for calls through [`Table`](super::Table) and for watching data arrive.
    pub fn as_ptr(&self) -> *mut u8 {
        self.pages().span().0
    }

    /// The plugin's registration, for calls through [`Table`](super::Table).
    pub fn mhandle(&self) -> *mut c_void {
        self.mhandle.0
    }

    pub(super) fn locate(&self, range: impl RangeBounds<usize>) -> (*mut c_void, usize) {
        let (_, len) = self.pages().span();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        assert!(
            start <= end && end <= len,
            "{start}..{end} is outside a buffer of {len} bytes"
        );
        (self.as_ptr().wrapping_add(start).cast(), end - start)
    }

    pub(super) fn lend_to(&self, comm: &Arc<SharedComm>) -> Arc<Loan> {
        assert!(
            Arc::ptr_eq(&self.loan.comm, comm),
            "the buffer belongs to another connection"
        );
        Arc::clone(&self.loan)
    }

    fn idle_host_span(&self) -> (*mut u8, usize) {
        assert_eq!(
            self.kind(),
            PtrKind::HOST,
            "the CPU cannot reach the buffer"
        );
        assert_eq!(
            Arc::strong_count(&self.loan),
            1,
            "a request is using the buffer"
        );
        // Pairs with the release by which the last request dropped its clone.
        fence(Ordering::Acquire);
        assert!(
            !self.loan.abandoned.load(Ordering::Relaxed),
            "a request on the buffer never finished"
        );
        self.pages().span()
    }

    fn pages(&self) -> &Pages {
        self.pages
            .as_ref()
            .expect("deregistering consumes the buffer")
    }

    fn deregister_once(&mut self) -> Result<()> {
        let Some(pages) = self.pages.take() else {
            return Ok(());
        };
        let comm = &self.loan.comm;
        let _service = comm.context.lock_service();
        // SAFETY: rules 1 and 2 hold, and the registration is not used again.
        let result = unsafe { comm.context.table().dereg_mr(comm.raw.0, self.mhandle.0) };
        if result.is_err() {
            // The plugin may still write there.
            mem::forget(pages);
        }
        result
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let _ = self.deregister_once();
    }
}
