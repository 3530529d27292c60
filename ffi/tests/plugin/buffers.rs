//! Buffers in whichever memory the job's setup names.

use std::borrow::Cow;
use std::os::fd::OwnedFd;

use multirail_nccl_abi::PtrKind;
use multirail_nccl_abi::client::{Buffer, Comm, RecvComm, Result};

use crate::cuda::{Allocation, Gpu};
use crate::setup::Setup;
use crate::traffic::finish;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Memory {
    Host,
    GpuPointer,
    GpuDmabuf,
}

impl Memory {
    pub(crate) const ALL: [Self; 3] = [Self::Host, Self::GpuPointer, Self::GpuDmabuf];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::GpuPointer => "gpu-pointer",
            Self::GpuDmabuf => "gpu-dmabuf",
        }
    }
}

/// Zeroes that can be registered with no further call of the CUDA driver.
pub(crate) enum Unregistered {
    Host(usize),
    Gpu(Allocation),
    Exported(Allocation, OwnedFd),
}

impl Unregistered {
    pub(crate) fn new(len: usize) -> Self {
        match Setup::current().memory {
            Memory::Host => Self::Host(len),
            Memory::GpuPointer => Self::Gpu(Gpu::enter().allocate(len)),
            Memory::GpuDmabuf => {
                let pages = Gpu::enter().allocate_pages(len);
                let dmabuf = pages.export();
                Self::Exported(pages, dmabuf)
            }
        }
    }

    pub(crate) fn register<D>(self, comm: &Comm<D>) -> Result<Buffer> {
        match self {
            Self::Host(len) => comm.register(len),
            Self::Gpu(allocation) => comm.register_gpu(allocation),
            // SAFETY: `new` exported it from those pages.
            Self::Exported(pages, dmabuf) => unsafe { comm.register_dma_buf(pages, dmabuf) },
        }
    }
}

/// Registers `len` zeroes, or as a dmabuf the whole pages that hold them.
pub(crate) fn register<D>(comm: &Comm<D>, len: usize) -> Result<Buffer> {
    Unregistered::new(len).register(comm)
}

/// Replaces the first `len` bytes with what `compose` makes.
pub(crate) fn write(buffer: &mut Buffer, len: usize, compose: impl FnOnce(&mut [u8])) {
    if buffer.kind() == PtrKind::HOST {
        return compose(&mut buffer.bytes_mut()[..len]);
    }
    let mut bytes = vec![0; len];
    compose(&mut bytes);
    Gpu::enter().write(buffer.as_ptr().addr(), &bytes);
}

/// The first `len` bytes, as the memory's owner sees them.
pub(crate) fn read(buffer: &Buffer, len: usize) -> Cow<'_, [u8]> {
    match buffer.kind() {
        PtrKind::HOST => buffer.bytes()[..len].into(),
        _ => Gpu::enter().read(buffer.as_ptr().addr(), len).into(),
    }
}

/// Flushes a finished receive of these `sizes`, if NCCL would.
pub(crate) fn flush(comm: &RecvComm, buffers: &mut [Buffer], sizes: &[usize]) -> Result<()> {
    if buffers[0].kind() == PtrKind::HOST || sizes.iter().all(|&size| size == 0) {
        return Ok(());
    }
    let mut slots: Vec<_> = (buffers.iter_mut().zip(sizes))
        .map(|(buffer, &size)| buffer.slot(..size, 0))
        .collect();
    comm.iflush(&mut slots)?.as_mut().map_or(Ok(()), finish)
}
