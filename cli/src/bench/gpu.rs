//! GPU memory, through the CUDA driver.
//!
//! # Access rules
//!
//! The driver gets pointers only to locals and slices, with their lengths. `memory` keeps each copy within a
//! buffer on the GPU.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use multirail_nccl_abi::client::{Buffer, Comm, GpuMemory};

use crate::cuda::Device;
use crate::{child, cuda_call};

/// Allocations of a multiple of this start and end on a page, as a dmabuf must.
const ALLOCATION_ALIGN: usize = 2 << 20;
const HANDLE_DMA_BUF: c_int = 1;

/// Publishes the PCI address of each GPU that CUDA shows.
pub fn list_gpus() -> Result<()> {
    let addresses = Device::all()?.into_iter().map(|(_, address)| address);
    child::publish(&Vec::from_iter(addresses))
}

/// Shows that a GPU's context is current on this thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gpu(PhantomData<*const ()>);

impl Gpu {
    pub(super) fn enter(pci_address: &str) -> Result<Self> {
        let found = Device::all()?.into_iter().find(|(_, it)| it == pci_address);
        let (gpu, _) = found.with_context(|| format!("CUDA shows no GPU at {pci_address}"))?;
        gpu.enter()?;
        Ok(Self(PhantomData))
    }

    /// Allocates at least `len` bytes and registers them. As NCCL does, it prefers a dmabuf if the
    /// plugin takes one and the driver makes one.
    pub(super) fn register<D>(self, comm: &Comm<D>, len: usize, dma_buf: bool) -> Result<Buffer> {
        let (len, mut start) = (len.max(1).next_multiple_of(ALLOCATION_ALIGN), 0);
        let mut fd = -1;
        // SAFETY: see the access rules. The descriptor is new, and is of exactly that allocation.
        unsafe {
            cuda_call!(cuMemAlloc_v2(&raw mut start => *mut usize, len => usize))?;
            let memory = Allocation(start..start + len);
            let is_exported = dma_buf
                && cuda_call!(cuMemGetHandleForAddressRange(
                    &raw mut fd => *mut c_int, start => usize, len => usize, HANDLE_DMA_BUF => c_int, 0 => u64
                ))
                .is_ok();
            Ok(match is_exported {
                true => comm.register_dma_buf(memory, OwnedFd::from_raw_fd(fd))?,
                false => comm.register_gpu(memory)?,
            })
        }
    }

    /// Returns once `bytes` are at the start of `buffer`.
    pub(super) fn upload(self, bytes: &[u8], buffer: &Buffer) -> Result<()> {
        let Some(last) = bytes.len().checked_sub(1) else {
            return Ok(());
        };
        let (start, mut byte) = (buffer.as_ptr().addr(), 0);
        // SAFETY: see the access rules.
        unsafe {
            cuda_call!(cuMemcpyHtoD_v2(start => usize, bytes.as_ptr() => *const u8, bytes.len() => usize))?;
            // That copy may return once it is staged. One in the other direction waits for it.
            cuda_call!(cuMemcpyDtoH_v2(&raw mut byte => *mut u8, start + last => usize, 1 => usize))
        }
    }

    /// Fills `bytes` from the start of `buffer`.
    pub(super) fn download(self, buffer: &Buffer, bytes: &mut [u8]) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let (start, len) = (buffer.as_ptr().addr(), bytes.len());
        // SAFETY: see the access rules.
        unsafe {
            cuda_call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, start => usize, len => usize))
        }
    }
}

/// It is freed only as the process ends, since a process makes one run.
#[derive(Debug)]
struct Allocation(Range<usize>);

// SAFETY: the driver gave these addresses to this value alone.
unsafe impl GpuMemory for Allocation {
    fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }
}
