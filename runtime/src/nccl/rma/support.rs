//! Whether this host can serve one-sided operations. An `init` that succeeds promises that it can.

use crate::config::Protocol;
use crate::discovery::DeviceSpec;
use crate::gpu::{self, NoGdrCopy};

/// Why NCCL gets no one-sided operations.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unsupported {
    /// The net table has not been started.
    #[error("NCCL is not using multirail's net plugin")]
    OtherNetwork,
    /// The devices cannot write to a peer's memory.
    #[error("the protocol is SENDRECV, and they need RDMA and NICs that have RDMA writes")]
    NoWrites,
    /// There are GPUs, which the NICs cannot reach.
    #[error("GPUDirect RDMA is off")]
    NoGpuDirect,
    /// The CPU cannot add to counters in GPU memory.
    #[error(transparent)]
    GdrCopy(#[from] NoGdrCopy),
}

/// Checks all that one-sided operations need. Without CUDA they serve host memory alone.
pub fn check_support(devices: &[DeviceSpec]) -> Result<(), Unsupported> {
    if devices.iter().any(|it| it.protocol != Protocol::Rdma) {
        return Err(Unsupported::NoWrites);
    }
    if !gpu::has_driver() {
        return Ok(());
    }
    if devices.iter().any(|it| it.gpu.is_none()) {
        return Err(Unsupported::NoGpuDirect);
    }
    Ok(gpu::check_gdrcopy()?)
}
