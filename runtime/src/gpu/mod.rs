//! GPUDirect RDMA: NICs that read and write a GPU's memory themselves.

mod counters;
mod driver;
mod gdrcopy;

use std::hash::{DefaultHasher, Hasher};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use multirail_core::memory::{Memory, MemoryKind, Pages};
use multirail_core::platform::Platform;
use multirail_core::rdma::Counters;
use multirail_fabric::PciAddress;

pub(crate) use self::counters::GpuCounters;
pub use self::driver::CudaError;
use self::driver::{Allocation, DeviceAttribute, Driver};
use self::gdrcopy::GdrCopy;
pub use self::gdrcopy::NoGdrCopy;
use crate::config::Config;
use crate::system::System;

/// The first kernel that registers dmabufs with RDMA devices.
const DMABUF_KERNEL: [u32; 2] = [5, 12];

/// How what was received into a GPU's memory is made visible to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flush {
    /// [`Receiver::flush`](multirail_core::rdma::Receiver::flush) reads on every rail.
    Read,
    /// `Receiver::flush` does nothing, and [`GpuDirect::flush_by_cuda`] asks the driver instead.
    Cuda,
    /// Nothing is flushed.
    Off,
}

/// How a device reaches GPU memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GpuDirect {
    /// Whether memory may be registered through a dmabuf.
    pub dmabuf: bool,
    /// How it is flushed.
    pub flush: Flush,
    driver: &'static Driver,
}

impl GpuDirect {
    /// What the GPUs, their driver and the kernel allow. The caller checks the NICs.
    pub(crate) fn of_this_host(config: &Config) -> Option<Self> {
        let driver = Driver::get()
            .inspect_err(|cause| log::info!("GPUDirect RDMA is off, for want of CUDA: {cause}"))
            .ok()?;
        let flush = match (config.gdr_flush_disabled, config.cuda_flush_enabled) {
            (true, _) => Flush::Off,
            (_, false) => Flush::Read,
            _ if driver.all_have(DeviceAttribute::FlushOptions) => Flush::Cuda,
            _ => {
                multirail_telemetry::warn!(
                    "OFI_NCCL_CUDA_FLUSH_ENABLE has no effect, as a GPU cannot be flushed so"
                );
                Flush::Read
            }
        };
        let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Some(Self {
            dmabuf: !config.dmabuf_disabled
                && takes_dmabufs(&kernel)
                && driver.all_have(DeviceAttribute::DmaBuf),
            flush,
            driver,
        })
    }

    /// The kind to register the memory at `address` as, or `None` if it is no GPU's.
    pub fn kind_at(&self, address: usize) -> Option<MemoryKind> {
        self.driver.owner_of(address).map(MemoryKind::Cuda)
    }

    /// Describes the `len` bytes at `start` to register them, or gives `None` if they are no GPU's.
    ///
    /// The result names the allocations behind the range, so the registration cache never confuses
    /// it with freed memory at the same addresses. Call it with a CUDA context current, or it never
    /// hits in the cache.
    pub fn memory_at(&self, start: usize, len: usize) -> Option<Memory> {
        let mut memory = Memory::new(start, len, self.kind_at(start)?);
        // If the driver cannot name the allocations, a random id makes the cache miss.
        memory.allocation = self
            .hash_allocations(&memory)
            .unwrap_or_else(|| System.random());
        Some(memory)
    }

    /// Hashes the id of every mapping in the range, since each can be replaced on its own.
    pub(crate) fn hash_allocations(&self, memory: &Memory) -> Option<u64> {
        let (mut hasher, mut address) = (DefaultHasher::new(), memory.start);
        while address - memory.start < memory.len {
            let (id, Range { end, .. }) = self.allocation_at(address)?;
            hasher.write_u64(id);
            // NCCL registers whole pages, and a page stays the same while any allocation is in it.
            address = end.checked_next_multiple_of(System.page_size())?;
        }
        Some(hasher.finish())
    }

    /// The allocations that cover `addresses`, in order, or `None` if some of those are not CUDA's.
    /// Call it with a CUDA context current.
    pub(crate) fn allocations(&self, addresses: &Range<usize>) -> Option<Vec<Allocation>> {
        let (mut all, mut address) = (Vec::new(), addresses.start);
        while address < addresses.end {
            let gpu = self.driver.owner_of(address);
            let (id, addresses) = self.allocation_at(address)?;
            address = addresses.end;
            all.push(Allocation { id, addresses, gpu });
        }
        Some(all)
    }

    /// Whether `addresses` lie in one allocation, or in mappings of one GPU's memory. Two allocations that are
    /// side by side cannot be registered as one. Call it with a CUDA context current.
    pub(crate) fn is_one_buffer(&self, addresses: &Range<usize>) -> bool {
        match self.allocations(addresses).as_deref() {
            Some([_]) => true,
            Some(all) => (all.iter())
                .all(|it| it.gpu == all[0].gpu && self.driver.is_mapping(it.addresses.start)),
            None => false,
        }
    }

    fn allocation_at(&self, address: usize) -> Option<(u64, Range<usize>)> {
        (self.driver.allocation_at(address)).filter(|it| it.1.end > address)
    }

    /// Runs `work` with a context of the GPU with this ordinal current.
    pub(crate) fn with_context<T>(
        &self,
        ordinal: u32,
        work: impl FnOnce() -> T,
    ) -> Result<T, CudaError> {
        self.driver.with_context(ordinal, work)
    }

    /// A dmabuf that holds `addresses`, and where they start in it. It is `None` where dmabufs are not in use.
    #[doc(hidden)]
    pub fn export_dmabuf(
        &self,
        addresses: Range<usize>,
    ) -> Result<Option<(OwnedFd, u64)>, CudaError> {
        let offset = addresses.start % System.page_size();
        let pages = addresses.start - offset..addresses.end.next_multiple_of(System.page_size());
        let file = self.dmabuf.then(|| self.driver.export_dmabuf(pages));
        Ok(file.transpose()?.map(|it| (it, offset as u64)))
    }

    /// The counters in the GPU memory at `addresses`, as signals reach them. It is for `multirail qualify`.
    #[doc(hidden)]
    pub fn counters(&self, addresses: &Range<usize>) -> io::Result<impl Counters + use<>> {
        // A counter in host memory would be reached through a pointer that nobody has vouched for.
        let on_gpu = |all: &Vec<Allocation>| all.iter().all(|it| it.gpu.is_some());
        let allocations = self.allocations(addresses).filter(on_gpu);
        let allocations = allocations.ok_or(io::ErrorKind::InvalidInput)?;
        GpuCounters::new(addresses, &allocations, false)
    }

    /// Whether a put into the memory of the GPU with this ordinal must be flushed before its signal.
    pub(crate) fn needs_flush(&self, ordinal: u32) -> bool {
        self.flush != Flush::Off && !self.driver.orders_writes(ordinal)
    }

    /// Under [`Flush::Cuda`], flushes the GPU of this thread's CUDA context.
    pub fn flush_by_cuda(&self) -> Result<(), CudaError> {
        match self.flush {
            Flush::Cuda => self.driver.flush(),
            Flush::Read | Flush::Off => Ok(()),
        }
    }
}

/// Whether this host has a CUDA driver that works.
pub(crate) fn has_driver() -> bool {
    Driver::get().is_ok()
}

/// Where the GPU with this ordinal is, if CUDA has one.
pub(crate) fn pci_address(ordinal: u32) -> Option<PciAddress> {
    Driver::get().ok()?.pci_address(ordinal)
}

/// The ordinal of the GPU whose memory is at `address`, if it is any GPU's.
pub(crate) fn owner_of(address: usize) -> Option<u32> {
    Driver::get().ok()?.owner_of(address)
}

/// Checks that the CPU can reach counters in GPU memory.
pub(crate) fn check_gdrcopy() -> Result<(), NoGdrCopy> {
    GdrCopy::get().map(drop)
}

/// Runs `work`, in which libfabric may open a NIC, without disturbing a stream capture. The `efa`
/// provider allocates GPU memory to test GPUDirect, which would otherwise invalidate the capture.
pub(crate) fn with_relaxed_capture<T>(work: impl FnOnce() -> T) -> T {
    match Driver::get() {
        Ok(driver) => driver.with_relaxed_capture(work),
        Err(_) => work(),
    }
}

fn takes_dmabufs(kernel_release: &str) -> bool {
    let numbers = kernel_release.split(|letter: char| !letter.is_ascii_digit());
    numbers
        .map_while(|number| number.parse::<u32>().ok())
        .take(2)
        .ge(DMABUF_KERNEL)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dmabufs_need_linux_5_12() {
        for release in [
            "5.12",
            "5.15.0-1055-aws\n",
            "6.1.72-96.166.amzn2023.x86_64",
            "10.0-rc1",
        ] {
            assert!(takes_dmabufs(release), "{release}");
        }
        for release in [
            "5.10.205-195.807.amzn2.x86_64",
            "5.4.200",
            "4.18.0",
            "5",
            "",
        ] {
            assert!(!takes_dmabufs(release), "{release}");
        }
    }
}
