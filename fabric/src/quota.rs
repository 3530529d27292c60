//! How many of an EFA NIC's endpoints this process's rails may hold.
//!
//! The NIC has few, for all processes together. A quarter is left for the endpoints that fences and
//! cancels open, and for other libraries, such as MPI and NVSHMEM.

use std::sync::atomic::{AtomicUsize, Ordering};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::RailError;

use crate::error::{self, refusal};

const ADVICE: &str = "destroy communicators that are no longer needed, \
                      or split them with NCCL_COMM_SPLIT_SHARE_RESOURCES=1";

#[derive(Debug)]
pub(crate) struct Quota {
    /// It only counts, and orders nothing.
    left: AtomicUsize,
    spent_reason: String,
    nic_full_reason: String,
}

/// One rail's endpoints.
#[derive(Debug)]
pub(crate) struct Share {
    quota: &'static Quota,
    endpoints: usize,
}

impl Quota {
    /// For a NIC that has `total` endpoints.
    pub(crate) fn new(total: usize) -> Self {
        let ours = total - total / 4;
        Self {
            left: AtomicUsize::new(ours),
            spent_reason: format!(
                "this process is at its limit of {ours} of the NIC's {total} endpoints; {ADVICE}"
            ),
            nic_full_reason: format!(
                "out of locked memory (check `ulimit -l`), or of the {total} endpoints that the NIC \
                 has for all processes; {ADVICE}"
            ),
        }
    }

    pub(crate) fn take(&'static self, endpoints: usize) -> Result<Share, RailError> {
        let take = |left: usize| left.checked_sub(endpoints);
        match (self.left).fetch_update(Ordering::Relaxed, Ordering::Relaxed, take) {
            Ok(_) => Ok(Share {
                quota: self,
                endpoints,
            }),
            Err(_) => Err(refusal("open_rail", sys::FI_ENOSPC, &self.spent_reason)),
        }
    }

    /// Adds the NIC's limit to the error with which an endpoint failed to open, if it may be the cause.
    pub(crate) fn explain(&'static self, mut error: RailError) -> RailError {
        if error::is(&error, sys::FI_ENOMEM) {
            error.reason = &self.nic_full_reason;
        }
        error
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.quota.left.fetch_add(self.endpoints, Ordering::Relaxed);
    }
}
