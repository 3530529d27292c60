//! An endpoint's options. Each is asked of the provider at hand, whatever its release.

use std::ptr;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;
use multirail_core::rdma::Protocol;

use super::Endpoint;
use crate::error::{check, refusal};
use crate::nic::Nic;

/// The call that a refusal of [`ordered_blocks`](crate::Description::ordered_blocks) is reported under.
pub(crate) const IN_ORDER_CALL: &str = "fi_setopt(IN_ORDER_ALIGNED_128_BYTES)";

/// `FI_OPT_EFA_HOMOGENEOUS_PEERS`, which libfabric 1.22's headers lack.
const EFA_HOMOGENEOUS_PEERS: i32 = sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES + 1;

impl Endpoint {
    /// Sets the options, which must be done before it is enabled.
    pub(super) fn configure(&self, nic: &Nic) -> Result<(), RailError> {
        let (profile, nic) = (&nic.profile, nic.description());
        // A write through shared memory would escape both the flush and the fence. Providers that
        // do not know the option have no such path.
        let no_shared_memory = self.set(sys::FI_OPT_SHARED_MEMORY_PERMITTED as i32, false);
        if nic.is_efa() {
            check("fi_setopt(SHARED_MEMORY_PERMITTED)", no_shared_memory)?;
            let emulated = self.option::<u8>(sys::FI_OPT_EFA_EMULATED_WRITE);
            if nic.protocol == Protocol::Rdma && emulated.is_some_and(|on| on != 0) {
                let reason = "this EFA device has no RDMA write, which the RDMA protocol needs";
                return Err(refusal("fi_getopt", sys::FI_EOPNOTSUPP, reason));
            }
        }
        if profile.assumes_like_peers {
            let status = self.set(EFA_HOMOGENEOUS_PEERS, true);
            check("fi_setopt(HOMOGENEOUS_PEERS)", status)?;
        }
        // A provider's CUDA calls can deadlock NCCL. One that will not forswear them would copy.
        let no_cuda_calls = self.set(sys::FI_OPT_CUDA_API_PERMITTED as i32, false);
        if nic.gpu_memory && no_cuda_calls != 0 {
            let reason = "the NIC cannot reach GPU memory: GPUDirect RDMA is not available";
            return Err(refusal("fi_setopt", sys::FI_EOPNOTSUPP, reason));
        }
        if nic.ordered_blocks {
            let option = match nic.protocol {
                Protocol::Rdma => sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES,
                _ => sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES,
            };
            check(IN_ORDER_CALL, self.set(option, true))?;
        }
        Ok(())
    }

    fn set<T>(&self, option: i32, value: T) -> i32 {
        let (level, value) = (sys::FI_OPT_ENDPOINT as i32, ptr::from_ref(&value).cast());
        // SAFETY: the value is as long as we say.
        unsafe { sys::fi_setopt(self.fid.as_fid(), level, option, value, size_of::<T>()) }
    }

    /// Reads an option, if the provider has it. `T` is an integer of the option's size.
    fn option<T: Default + Into<usize>>(&self, option: i32) -> Option<T> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        let (level, room) = (sys::FI_OPT_ENDPOINT as i32, (&raw mut value).cast());
        // SAFETY: there is as much room as we say, and any bytes make an integer.
        let status =
            unsafe { sys::fi_getopt(self.fid.as_fid(), level, option, room, &raw mut len) };
        (status == 0).then_some(value)
    }

    /// The longest message, if the provider has a limit apart from the one in its `fi_info`.
    pub(crate) fn message_bytes(&self) -> Option<usize> {
        self.option(sys::FI_OPT_MAX_MSG_SIZE as i32)
    }

    /// Likewise, the longest write.
    pub(crate) fn write_bytes(&self) -> Option<usize> {
        self.option(sys::FI_OPT_MAX_RMA_SIZE as i32)
    }
}
