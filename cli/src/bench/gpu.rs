//! GPU memory, through the CUDA driver.
//!
//! # Access rules
//!
//! The driver is never unloaded, and is called with the signatures of `cuda.h`. It gets pointers only
//! to locals and slices, with their lengths. `memory` keeps each copy within a buffer on the GPU.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use libloading::Library;
use multirail_nccl_abi::client::{Buffer, Comm, GpuMemory};

use crate::child;

/// Allocations of a multiple of this start and end on a page, as a dmabuf must.
const ALLOCATION_ALIGN: usize = 2 << 20;
/// `CUdevice_attribute`s: the domain, bus and device of a PCI address.
const PCI_ATTRIBUTES: [c_int; 3] = [50, 33, 34];
const HANDLE_DMA_BUF: c_int = 1;

static DRIVER: LazyLock<Result<Library, libloading::Error>> =
    // SAFETY: the driver may be loaded at any time.
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") });

/// Calls the driver, and gives an error that names the call.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let driver = DRIVER.as_ref().map_err(|error| anyhow!("{error}"))?;
        let name = stringify!($name);
        match driver.get::<unsafe extern "C" fn($($type),*) -> c_int>(name.as_bytes())?($($argument),*) {
            0 => Ok(()),
            code => Err(anyhow!("{name} gave CUDA error {code}")),
        }
    }};
}

/// Publishes the PCI address of each GPU that CUDA shows.
pub fn list_gpus() -> Result<()> {
    let addresses = visible()?.into_iter().map(|(_, address)| address);
    child::publish(&Vec::from_iter(addresses))
}

/// Each GPU's handle and PCI address.
fn visible() -> Result<Vec<(c_int, String)>> {
    let (mut count, mut gpus) = (0, Vec::new());
    // SAFETY: see the access rules.
    unsafe {
        call!(cuInit(0 => c_uint))?;
        call!(cuDeviceGetCount(&raw mut count => *mut c_int))?;
        for ordinal in 0..count {
            let (mut gpu, mut parts) = (0, [0; 3]);
            call!(cuDeviceGet(&raw mut gpu => *mut c_int, ordinal => c_int))?;
            for (part, attribute) in parts.iter_mut().zip(PCI_ATTRIBUTES) {
                call!(cuDeviceGetAttribute(part => *mut c_int, attribute => c_int, gpu => c_int))?;
            }
            let [domain, bus, device] = parts;
            gpus.push((gpu, format!("{domain:04x}:{bus:02x}:{device:02x}.0")));
        }
    }
    Ok(gpus)
}

/// Shows that a GPU's context is current on this thread.
#[derive(Clone, Copy, Debug)]
pub(super) struct Gpu(PhantomData<*const ()>);

impl Gpu {
    pub(super) fn enter(pci_address: &str) -> Result<Self> {
        let found = visible()?.into_iter().find(|(_, it)| it == pci_address);
        let (gpu, _) = found.with_context(|| format!("CUDA shows no GPU at {pci_address}"))?;
        let mut context = ptr::null_mut();
        // SAFETY: see the access rules. The context is never released.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&raw mut context => *mut *mut c_void, gpu => c_int))?;
            call!(cuCtxSetCurrent(context => *mut c_void))?;
        }
        Ok(Self(PhantomData))
    }

    /// Allocates at least `len` bytes and registers them. As NCCL does, it prefers a dmabuf if the
    /// plugin takes one and the driver makes one.
    pub(super) fn register<D>(self, comm: &Comm<D>, len: usize, dma_buf: bool) -> Result<Buffer> {
        let (len, mut start) = (len.max(1).next_multiple_of(ALLOCATION_ALIGN), 0);
        let mut fd = -1;
        // SAFETY: see the access rules. The descriptor is new, and is of exactly that allocation.
        unsafe {
            call!(cuMemAlloc_v2(&raw mut start => *mut usize, len => usize))?;
            let memory = Allocation(start..start + len);
            let is_exported = dma_buf
                && call!(cuMemGetHandleForAddressRange(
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
            call!(cuMemcpyHtoD_v2(start => usize, bytes.as_ptr() => *const u8, bytes.len() => usize))?;
            // That copy may return once it is staged. One in the other direction waits for it.
            call!(cuMemcpyDtoH_v2(&raw mut byte => *mut u8, start + last => usize, 1 => usize))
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
            call!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, start => usize, len => usize))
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
