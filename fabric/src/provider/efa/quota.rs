//! How many of an EFA NIC's endpoints this process's rails may hold.
//!
//! The NIC has few, for all processes together. A quarter is left for the endpoints that fences and
//! cancels open, and for other libraries, such as MPI and NVSHMEM.
//!
//! # Evidence
//!
//! On simulated EFA, `queue_pairs::the_rails_of_a_process_leave_a_quarter_of_a_nic_whichever_domains_they_are_in`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{RailError, Result};

const ADVICE: &str = "destroy communicators that are no longer needed, \
                      or split them with NCCL_COMM_SPLIT_SHARE_RESOURCES=1";

#[derive(Debug)]
pub(crate) struct Quota {
    /// How many endpoints may still be reserved. It orders no memory, so it is relaxed.
    left: AtomicUsize,
    spent_reason: String,
    nic_full_reason: String,
}

/// The endpoints that one rail has reserved, until this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation(&'static Quota, usize);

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

    pub(crate) fn reserve(&'static self, endpoints: usize) -> Result<Reservation> {
        let take = |left: usize| left.checked_sub(endpoints);
        let spent = |_| RailError::new("open_rail", libc::ENOSPC, &self.spent_reason);
        let taken = self.left.fetch_update(Relaxed, Relaxed, take);
        taken.map(|_| Reservation(self, endpoints)).map_err(spent)
    }

    /// Adds the NIC's limit to the error with which an endpoint failed to open, if it may be the cause.
    pub(crate) fn explain(&'static self, mut error: RailError) -> RailError {
        if error.code == libc::ENOMEM {
            error.reason = &self.nic_full_reason;
        }
        error
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self(quota, endpoints) = *self;
        quota.left.fetch_add(endpoints, Relaxed);
    }
}
