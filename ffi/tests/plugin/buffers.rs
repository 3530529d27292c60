//! Buffers in whichever memory the job's setup names.

use std::borrow::Cow;

use multirail_nccl_abi::PtrKind;
use multirail_nccl_abi::client::{Buffer, Comm, RecvComm, Result};

use crate::cuda::Gpu;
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

/// Registers `len` zeroes.
pub(crate) fn register<D>(comm: &Comm<D>, len: usize) -> Result<Buffer> {
    register_as(Setup::current().memory, comm, len)
}

pub(crate) fn register_as<D>(memory: Memory, comm: &Comm<D>, len: usize) -> Result<Buffer> {
    match memory {
        Memory::Host => comm.register(len),
        Memory::GpuPointer => comm.register_gpu(Gpu::enter().allocate(len)),
        Memory::GpuDmabuf => {
            let pages = Gpu::enter().allocate_pages(len);
            let dmabuf = pages.export();
            // SAFETY: it was just exported from those pages.
            unsafe { comm.register_dma_buf(pages, dmabuf) }
        }
    }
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
