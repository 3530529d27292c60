//! Which bytes NCCL's calls register, transfer and flush.

use super::failure::{Failure, Result};
use crate::error::TransferError;
use crate::gpu::GpuDirect;
use crate::raw::{DmaBuf, Memory, MemoryKind, Registration, Slice};

/// Fails if the devices do not reach GPU memory.
#[inline]
pub(super) fn require_gpudirect(gpu: Option<GpuDirect>) -> Result<GpuDirect> {
    const OFF: &str =
        "CUDA memory cannot be registered, as GPUDirect RDMA is off: NCCL_DEBUG=INFO shows why";
    gpu.ok_or_else(|| Failure::argument(OFF))
}

/// What `regMr` is to register, or `None` if that is no bytes. Without `gpu` it is host memory.
#[inline(always)]
pub fn memory_to_register(
    start: usize,
    len: usize,
    gpu: Option<GpuDirect>,
    dmabuf: Option<DmaBuf>,
) -> Result<Option<Memory>> {
    if let Some(DmaBuf { fd: fd @ ..0, .. }) = dmabuf {
        return Err(Failure::out_of_range("the dmabuf's descriptor", fd));
    }
    if len == 0 {
        return Ok(None);
    }
    if start == 0 {
        return Err(Failure::null("the memory to register"));
    }
    let mut memory = match gpu {
        Some(gpu) => gpu.memory_at(start, len).ok_or_else(|| not_on_gpu(start))?,
        None => Memory::new(start, len, MemoryKind::Host),
    };
    memory.dmabuf = dmabuf;
    Ok(Some(memory))
}

#[cold]
pub(super) fn not_on_gpu(start: usize) -> Failure {
    Failure::argument(format!(
        "{start:#x} was given as CUDA memory, and is in no GPU's"
    ))
}

/// Clears `registration` and returns true, unless it must be dropped instead. With work in flight,
/// clearing is an abort, which may panic and so must come after the handle has left its table. With a
/// closed engine, a spare would keep that engine's packets registered.
#[inline(always)]
pub fn clear_for_reuse(registration: &mut Registration) -> bool {
    let is_reusable = registration.is_idle() && !registration.engine().is_closed();
    if is_reusable {
        registration.clear();
    }
    is_reusable
}

/// The `len` bytes at `start`. A memory handle of no bytes has no registration, and covers nothing.
#[inline(always)]
pub fn slice(registration: Option<&Registration>, start: usize, len: usize) -> Result<Slice<'_>> {
    let registration = registration.ok_or(TransferError::OutsideRegistration { start, len })?;
    Ok(registration.slice(start, len)?)
}

/// Which of a receive's buffers to flush, given each with its size: the last that is not empty. They
/// are all on one GPU, so a read of any one flushes them all.
#[inline]
pub fn buffer_to_flush<B>(buffers: impl Iterator<Item = Result<(B, usize)>>) -> Result<Option<B>> {
    let mut last = None;
    for buffer in buffers {
        if let (buffer, 1..) = buffer? {
            last = Some(buffer);
        }
    }
    Ok(last)
}

/// What to flush for a buffer at `start`: all that is registered from there on.
///
/// NCCL's size is ignored. NCCL 2.20 to 2.23 pass the size just received with the address after it,
/// where only one byte is sure to be registered.
#[inline]
pub fn flush_slice(registration: Option<&Registration>, start: usize) -> Result<Slice<'_>> {
    let end = registration.map_or(0, |it| it.memory().start + it.memory().len);
    slice(registration, start, end.saturating_sub(start).max(1))
}
