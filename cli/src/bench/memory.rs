//! A registered buffer that the CPU fills and reads, on the host or on a GPU.

use anyhow::Result;
use multirail_nccl_abi::PtrKind;
use multirail_nccl_abi::client::{Buffer, Comm};

use super::gpu::Gpu;
use crate::plugin::Device;

#[derive(Debug)]
pub(super) struct Memory {
    pub(super) buffer: Buffer,
    /// The GPU that it is on, and the host memory through which it is copied. That is no longer than
    /// the buffer, and so bounds each copy.
    gpu: Option<(Gpu, Vec<u8>)>,
}

impl Memory {
    pub(super) fn register<D>(
        device: &Device,
        comm: &Comm<D>,
        gpu: Option<Gpu>,
        len: usize,
    ) -> Result<Self> {
        let buffer = match gpu {
            None => comm.register(len)?,
            Some(gpu) => {
                let kinds = device
                    .context
                    .properties(device.identity.device)?
                    .ptr_support;
                gpu.register(comm, len, kinds.contains(PtrKind::DMABUF))?
            }
        };
        let gpu = gpu.map(|gpu| (gpu, vec![0; len]));
        Ok(Self { buffer, gpu })
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Lets `fill` write all of the first `len` bytes.
    pub(super) fn write(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let Some((gpu, staging)) = &mut self.gpu else {
            fill(&mut self.buffer.bytes_mut()[..len]);
            return Ok(());
        };
        fill(&mut staging[..len]);
        gpu.upload(&staging[..len], &self.buffer)
    }

    /// The first `len` bytes.
    pub(super) fn read(&mut self, len: usize) -> Result<&[u8]> {
        let Some((gpu, staging)) = &mut self.gpu else {
            return Ok(&self.buffer.bytes()[..len]);
        };
        gpu.download(&self.buffer, &mut staging[..len])?;
        Ok(&staging[..len])
    }
}
