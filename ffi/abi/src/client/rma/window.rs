//! Memory that every rank of a group has registered.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::{mem, slice};

use super::CollComm;
use crate::PtrKind;
use crate::client::buffer::Pages;
use crate::client::{GARBAGE_PTR, GpuMemory, Opaque, Result};
use crate::rma::MrFlags;

impl CollComm {
    /// Maps `len` bytes of zeroes, and calls `regMrSym`, which returns once every rank has called it.
    pub fn register(&self, len: usize, flags: MrFlags) -> Result<Window> {
        self.register_pages(Pages::anonymous(len)?, None, flags)
    }

    /// Calls `regMrSym` for GPU memory.
    pub fn register_gpu(&self, memory: impl GpuMemory, flags: MrFlags) -> Result<Window> {
        self.register_pages(Pages::Gpu(Box::new(memory)), None, flags)
    }

    /// Calls `regMrSymDmaBuf` for GPU memory, and then closes `fd` as NCCL does.
    ///
    /// # Safety
    ///
    /// `fd` is a dmabuf of exactly that memory.
    pub unsafe fn register_dma_buf(
        &self,
        memory: impl GpuMemory,
        fd: OwnedFd,
        flags: MrFlags,
    ) -> Result<Window> {
        self.register_pages(Pages::Gpu(Box::new(memory)), Some(fd), flags)
    }

    fn register_pages(&self, pages: Pages, fd: Option<OwnedFd>, flags: MrFlags) -> Result<Window> {
        let ((data, len), kind, mut mhandle) = (pages.span(), pages.kind(), GARBAGE_PTR);
        let (span, raw_fd) = ((data.cast(), len), fd.as_ref().map(AsRawFd::as_raw_fd));
        // SAFETY: rules 1 and 2 hold, and the window keeps the pages until they are deregistered.
        self.set_up(|comm| unsafe {
            (self.table()).reg_mr_sym(comm, span, kind, raw_fd, flags, &mut mhandle)
        })?;
        Ok(Window {
            pages: Some(pages),
            mhandle: Opaque(mhandle),
            comm: self.clone(),
        })
    }
}

/// This rank's part of a window, and its name for the other ranks' parts.
///
/// It is unmapped or freed as soon as it is deregistered, so a late access by the plugin faults.
/// The methods that reach its bytes panic unless they are host memory, and in range.
#[derive(Debug)]
pub struct Window {
    /// `None` once deregistered.
    pages: Option<Pages>,
    mhandle: Opaque,
    comm: CollComm,
}

/// An offset into some rank's part of a window. Only the plugin checks it.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a> {
    window: &'a Window,
    offset: u64,
}

impl Place<'_> {
    #[inline(always)]
    pub(super) fn for_use_by(self, comm: &CollComm) -> (u64, *mut c_void) {
        comm.assert_is(&self.window.comm);
        (self.offset, self.window.mhandle.0)
    }
}

impl Window {
    /// The place at `offset`.
    #[inline]
    pub fn at(&self, offset: usize) -> Place<'_> {
        Place {
            window: self,
            offset: offset as u64,
        }
    }

    /// Stores `bytes` at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        for (cell, &byte) in self.cells(offset, bytes.len()).iter().zip(bytes) {
            cell.store(byte, Ordering::Relaxed);
        }
    }

    /// Copies `len` bytes from `offset`.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let cells = self.cells(offset, len).iter();
        cells.map(|cell| cell.load(Ordering::Relaxed)).collect()
    }

    /// The counter at `offset`, which is a multiple of 8. What its signals vouch for can be read next.
    #[inline]
    pub fn counter(&self, offset: usize) -> u64 {
        assert!(offset.is_multiple_of(8), "a counter is aligned");
        let first = self.cells(offset, 8).as_ptr().cast_mut();
        // SAFETY: the eight bytes are mapped and aligned, and are only ever reached atomically.
        unsafe { AtomicU64::from_ptr(first.cast()) }.load(Ordering::Acquire)
    }

    /// Calls `deregMrSym`, and unmaps or frees the memory.
    pub fn deregister(mut self) -> Result<()> {
        self.deregister_once()
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.pages().span().0
    }

    /// The plugin's registration, for calls through [`Table`](super::Table).
    pub fn mhandle(&self) -> *mut c_void {
        self.mhandle.0
    }

    #[inline]
    fn cells(&self, offset: usize, len: usize) -> &[AtomicU8] {
        let pages = self.pages();
        assert_eq!(pages.kind(), PtrKind::HOST, "the CPU cannot reach it");
        let (start, size) = pages.span();
        // SAFETY: the pages stay mapped while `self` is borrowed, and atomics allow other writers.
        let all = unsafe { slice::from_raw_parts(start.cast::<AtomicU8>(), size) };
        &all[offset..][..len]
    }

    #[inline]
    fn pages(&self) -> &Pages {
        (self.pages.as_ref()).expect("deregistering consumes the window")
    }

    fn deregister_once(&mut self) -> Result<()> {
        let Some(pages) = self.pages.take() else {
            return Ok(());
        };
        let (table, mhandle) = (self.comm.table(), self.mhandle.0);
        // SAFETY: rules 1 and 2 hold, and the registration is not used again.
        let outcome = (self.comm).set_up(|comm| unsafe { table.dereg_mr_sym(comm, mhandle) });
        // After a failure the plugin may still write there.
        outcome.inspect_err(|_| mem::forget(pages))
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        let _ = self.deregister_once();
    }
}
