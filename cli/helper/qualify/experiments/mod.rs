//! The experiments. docs/qualify.md describes each, and SAFETY.md names those of each assumption.

mod addresses;
mod closing;
mod gpu;
mod traffic;
mod writes;

use anyhow::{Result, ensure};

use super::lab::{Lab, Verdict};

pub(super) struct Experiment {
    pub(super) name: &'static str,
    pub(super) run: fn(&mut Lab) -> Result<Verdict>,
    /// What to switch off if its assumption is broken.
    pub(super) if_broken: &'static str,
}

const SENDRECV: &str =
    "Set OFI_NCCL_PROTOCOL=SENDRECV, and do not use RMA, GIN or the transfer API.";
const NO_FENCES: &str = "Set MULTIRAIL_FAILOVER=no, and end the process after an abort.";
const NO_ABORTS: &str = "No switch avoids it. End the process after an abort.";
const NO_TRANSFERS: &str = "No switch avoids it. Do not use the transfer API on these hosts.";
const NO_SIGNALS: &str = "No switch avoids it. Do not use RMA or GIN on these hosts.";
const UNUSED: &str = "There is nothing to switch off, since multirail does not rely on it.";
const NO_SWITCH: &str = "No switch avoids it.";

macro_rules! experiments {
    ($($name:literal: $run:expr, $if_broken:expr;)*) => {
        &[$(Experiment { name: $name, run: $run, if_broken: $if_broken },)*]
    };
}

const ALL: &[Experiment] = experiments! {
    "write-after-immediate": writes::after_immediate, SENDRECV;
    "write-after-success": writes::after_success, SENDRECV;
    "write-placed": writes::placed, "Set MULTIRAIL_FAILOVER=no.";
    "write-order": writes::order, "Set NCCL_PROTO=simple.";
    "emulated-write": writes::emulated, NO_TRANSFERS;
    "emulated-read": writes::emulated_read, NO_TRANSFERS;
    "self-write": gpu::self_write, "Set OFI_NCCL_EAGER_MAX_SIZE=-1.";
    "close-under-write": closing::close_under_write, NO_FENCES;
    "deregister-under-write": closing::deregister_under_write, "No switch avoids it. End the process after an abort, and withdraw no region that a peer is writing.";
    "cancel-write": closing::cancel_write, NO_FENCES;
    "cancel-read": closing::cancel_read, NO_ABORTS;
    "cancel-self-write": closing::cancel_self_write, "Set OFI_NCCL_EAGER_MAX_SIZE=-1.";
    "cancel-completions": closing::cancel_completions, NO_FENCES;
    "reused-queue-pair": addresses::reused_queue_pair, NO_FENCES;
    "address-handle": addresses::address_handle, NO_FENCES;
    "empty-address-vector": addresses::empty_address_vector, UNUSED;
    "missing-queue-pair": addresses::missing_queue_pair, UNUSED;
    "late-receiver": traffic::late_receiver, "Set OFI_NCCL_EAGER_MAX_SIZE=-1, so that fewer messages need receives.";
    "low-latency": traffic::low_latency, "Set OFI_NCCL_USE_LOW_LATENCY_TC=no.";
    "teardown": traffic::teardown, "No switch avoids it. Have monitors allow for that counter as jobs end.";
    "buffer-ids": gpu::buffer_ids, "Set OFI_NCCL_MR_CACHE_DISABLE=1.";
    "flush-by-read": gpu::flush_by_read, "Set OFI_NCCL_CUDA_FLUSH_ENABLE=1.";
    "flush-by-peer-read": gpu::flush_by_peer_read, NO_SIGNALS;
    "gdrcopy-order": gpu::gdrcopy_order, NO_SIGNALS;
    "host-window": gpu::host_window, "Set NCCL_ELASTIC_BUFFER_REGISTER=0, so that NCCL refuses such windows.";
    "dying-nic-message": |_| not_testable(DYING_NIC), "Set MULTIRAIL_FAILOVER=no.";
    "dying-nic-self-write": |_| not_testable(DYING_NIC), "Set MULTIRAIL_FAILOVER=no.";
    "leftover-completions": |_| not_testable("it is a race between threads in libfabric 2.2 and 2.3.0, which no call can force"), "Use libfabric 2.3.1 or later.";
    "tcp-ports": |_| not_testable("it concerns tcp, and not EFA"), NO_SWITCH;
    "trusted-peers": |_| not_testable("it is trust in the job's peers, which no experiment can show"), NO_SWITCH;
};

const DYING_NIC: &str = "it takes a NIC that dies, which no program can cause";
const NO_WRITES: &str = "this NIC has no RDMA write";
const NOT_DIRECT: &str =
    "it needs efa-direct, since the efa fabric's software would answer for the NIC";

fn not_testable(reason: &str) -> Result<Verdict> {
    Ok(Verdict::NotTestable(reason.into()))
}

fn is_direct(lab: &Lab) -> bool {
    lab.host.facts.fabric == "efa-direct"
}

/// The experiments with these `names`, or all if there are none.
pub(super) fn choose(names: &[String]) -> Result<Vec<&'static Experiment>> {
    let known: Vec<_> = ALL.iter().map(|it| it.name).collect();
    for name in names {
        ensure!(
            known.contains(&&**name),
            "no experiment is named {name:?}: there are {}",
            known.join(", ")
        );
    }
    let is_chosen = |it: &&Experiment| names.is_empty() || names.iter().any(|name| name == it.name);
    Ok(ALL.iter().filter(is_chosen).collect())
}
