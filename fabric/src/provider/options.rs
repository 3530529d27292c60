//! The options that an endpoint is given before it is enabled.

use libfabric_sys::bindgen as sys;
use multirail_core::rdma::Protocol;

use super::profile::Profile;
use crate::error::{RailError, Result, check};
use crate::ofi::Endpoint;

/// The call that a refusal of [`ordered_blocks`](crate::Description::ordered_blocks) is reported under.
const IN_ORDER_CALL: &str = "fi_setopt(IN_ORDER_ALIGNED_128_BYTES)";

/// `FI_OPT_EFA_HOMOGENEOUS_PEERS`, which libfabric 1.22's headers lack.
const EFA_HOMOGENEOUS_PEERS: i32 = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES + 1;

/// Sets the options of a new endpoint.
pub(super) fn configure(endpoint: &Endpoint, profile: &Profile) -> Result<()> {
    let nic = &profile.nic;
    // A write through shared memory would escape both the flush and the fence. Providers that
    // do not know the option have no such path.
    let no_shared_memory = endpoint.set_option(sys::FI_OPT_SHARED_MEMORY_PERMITTED as i32, false);
    if profile.is_efa {
        check("fi_setopt(SHARED_MEMORY_PERMITTED)", no_shared_memory)?;
        let emulated = endpoint.option::<u8>(sys::FI_OPT_EFA_EMULATED_WRITE);
        if nic.protocol == Protocol::Rdma && emulated.is_some_and(|on| on != 0) {
            let reason = "this EFA device has no RDMA write, which the RDMA protocol needs";
            return Err(RailError::new("fi_getopt", libc::EOPNOTSUPP, reason));
        }
    }
    if profile.has_homogeneous_peers {
        let status = endpoint.set_option(EFA_HOMOGENEOUS_PEERS, true);
        check("fi_setopt(HOMOGENEOUS_PEERS)", status)?;
    }
    // A provider's CUDA calls can deadlock NCCL. A provider that refuses to do without them
    // would copy GPU memory through the host.
    let no_cuda_calls = endpoint.set_option(sys::FI_OPT_CUDA_API_PERMITTED as i32, false);
    if nic.gpu_memory && no_cuda_calls != 0 {
        let reason = "the NIC cannot reach GPU memory: GPUDirect RDMA is not available";
        return Err(RailError::new("fi_setopt", libc::EOPNOTSUPP, reason));
    }
    if nic.ordered_blocks {
        let option = match nic.protocol {
            Protocol::Rdma => sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
            _ => sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
        };
        check(IN_ORDER_CALL, endpoint.set_option(option, true))?;
    }
    Ok(())
}

/// Whether `error` is the provider's answer that it cannot keep 128-byte blocks in order.
pub(super) fn denies_order(error: &RailError) -> bool {
    error.call == IN_ORDER_CALL && matches!(error.code, libc::EOPNOTSUPP | libc::ENOPROTOOPT)
}
