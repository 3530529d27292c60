//! Finds out what kind of memory a range is, and how to register it.

use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use crate::error::{Error, TransferError};
use crate::gpu::{CudaError, GpuDirect};
use crate::raw::{DmaBuf, Memory, MemoryKind};

/// It must stay open while its memory is being registered. Without one, GPU memory is offered by its address.
pub(super) type Export = Result<Option<OwnedFd>, CudaError>;

/// The `len` bytes at `start`, with any dmabuf.
pub(super) fn describe(
    start: usize,
    len: usize,
    gpu: Option<GpuDirect>,
) -> Result<(Memory, Export), Error> {
    let refuse = |cause| Error::Memory { start, len, cause };
    let end = start
        .checked_add(len)
        .ok_or(refuse("they run past the end of the address space"))?;
    let Some((gpu, MemoryKind::Cuda(ordinal))) = gpu.and_then(|it| Some((it, it.kind_at(start)?)))
    else {
        return match (is_writable(start..end), gpu) {
            (true, _) => Ok((Memory::new(start, len, MemoryKind::Host), Ok(None))),
            (false, Some(_)) => Err(refuse("they are neither writable host memory nor a GPU's")),
            (false, None) => Err(refuse(
                "they are not writable host memory, and this device has no GPUDirect RDMA to reach a GPU's",
            )),
        };
    };
    gpu.with_context(ordinal, || {
        let memory = (gpu.memory_at(start, len)).filter(|_| gpu.is_one_buffer(&(start..end)));
        let memory = memory.ok_or(refuse("they run past the end of their GPU allocation"))?;
        Ok(match gpu.export_dmabuf(start..end) {
            Ok(Some((file, offset))) => {
                let fd = file.as_raw_fd();
                (memory.with_dmabuf(DmaBuf { fd, offset }), Ok(Some(file)))
            }
            other => (memory, other.map(|_| None)),
        })
    })?
}

/// Explains why a NIC refused what [`describe`] gave.
pub(super) fn refusal(memory: &Memory, export: &Export, cause: TransferError) -> Error {
    let Memory { start, len, .. } = *memory;
    let is_gpu_address = memory.kind != MemoryKind::Host && memory.dmabuf.is_none();
    match cause {
        TransferError::Rail { cause, .. } if is_gpu_address && cause.code == libc::EFAULT => {
            if let Err(failure) = export {
                return Error::Driver(*failure);
            }
            let cause = "there is no dmabuf of this GPU memory, and the NIC does not take it by address: \
                         is OFI_NCCL_DISABLE_DMABUF set, or the peer-memory module not loaded?";
            Error::Memory { start, len, cause }
        }
        _ => Error::registering(len, cause),
    }
}

/// Whether all of `addresses` are mapped for reading and writing. `tcp` would register them regardless, and
/// fault later. Without `/proc` they are taken to be.
fn is_writable(mut addresses: Range<usize>) -> bool {
    let Ok(maps) = std::fs::read("/proc/self/maps") else {
        return true;
    };
    let writable = |line: &str| {
        let (start, rest) = line.split_once('-')?;
        let (end, _) = rest.split_once(' ').filter(|it| it.1.starts_with("rw"))?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    for mapping in String::from_utf8_lossy(&maps).lines().filter_map(writable) {
        if mapping.contains(&addresses.start) {
            addresses.start = mapping.end;
        }
    }
    addresses.is_empty()
}
