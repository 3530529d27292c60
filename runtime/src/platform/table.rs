//! The values are those that aws-ofi-nccl 1.21 uses, so that a job keeps its tuning.

use super::{Assignment, Platform};
use crate::config::Protocol::{Rdma, SendRecv};
use crate::topology::Hidden;

const BUFFERS: &[Assignment] = &[
    ("NCCL_BUFFSIZE", "8388608"),
    ("NCCL_P2P_NET_CHUNKSIZE", "524288"),
];
/// From Hopper on, GPUs have NVLink SHARP and need no flush.
const HOPPER: &[Assignment] = &[
    ("NCCL_NVLSTREE_MAX_CHUNKSIZE", "524288"),
    ("NCCL_NVLS_CHUNKSIZE", "524288"),
    ("NCCL_NET_FORCE_FLUSH", "0"),
];
/// Where two GPUs and two devices share a switch, each GPU keeps to its own.
const OWN_DEVICE: &[Assignment] = &[("NCCL_NETDEVS_POLICY", "max:1")];

const UNLISTED: Platform = Platform {
    instance_types: &["*"],
    protocol: None,
    latency_us: 75.0,
    requires_gpudirect: false,
    duplicate_connections: 0,
    skips_nics_without_gpu: false,
    keeps_write_order: false,
    nccl_defaults: &[],
    nic_mbps: None,
    hidden: None,
};
const SENDRECV: Platform = Platform {
    protocol: Some(SendRecv),
    ..UNLISTED
};
const RDMA: Platform = Platform {
    protocol: Some(Rdma),
    requires_gpudirect: true,
    ..UNLISTED
};
const AFTER_P5: Platform = Platform {
    latency_us: 35.0,
    nccl_defaults: &[BUFFERS, HOPPER],
    ..RDMA
};

/// Every platform. The first that covers an instance type is its own, and the last covers all.
pub static PLATFORMS: &[Platform] = &[
    Platform {
        instance_types: &["p3dn.24xlarge"],
        latency_us: 150.0,
        duplicate_connections: 4,
        ..SENDRECV
    },
    Platform {
        instance_types: &["p4d.24xlarge", "p4de.24xlarge"],
        hidden: Some(Hidden::Switches),
        requires_gpudirect: true,
        nccl_defaults: &[BUFFERS],
        ..SENDRECV
    },
    Platform {
        instance_types: &["p5.4xlarge"],
        ..SENDRECV
    },
    Platform {
        instance_types: &["p5.*", "p5e.*"],
        nccl_defaults: &[BUFFERS, HOPPER],
        ..RDMA
    },
    Platform {
        instance_types: &["p5en.*"],
        nccl_defaults: &[BUFFERS, HOPPER, OWN_DEVICE],
        nic_mbps: Some(200_000),
        // The NIC denies the order only because it may place a write's bytes twice before the write
        // completes. NCCL reuses no buffer until its receive is done, which is after that.
        keeps_write_order: true,
        ..AFTER_P5
    },
    Platform {
        instance_types: &["p6-b200.*"],
        nccl_defaults: &[BUFFERS, HOPPER, OWN_DEVICE],
        ..AFTER_P5
    },
    Platform {
        instance_types: &["p6e-gb200.*"],
        skips_nics_without_gpu: true,
        ..AFTER_P5
    },
    Platform {
        instance_types: &["p[5-9]*", "p[1-9][0-9]*"],
        ..AFTER_P5
    },
    Platform {
        instance_types: &["g5.48xlarge"],
        hidden: Some(Hidden::NumaNodes),
        ..SENDRECV
    },
    Platform {
        instance_types: &["g7e.8xlarge"],
        latency_us: 35.0,
        nccl_defaults: &[BUFFERS],
        ..SENDRECV
    },
    Platform {
        instance_types: &["g7e.12xlarge", "g7e.24xlarge", "g7e.48xlarge"],
        nccl_defaults: &[BUFFERS],
        ..AFTER_P5
    },
    Platform {
        instance_types: &["trn*"],
        ..RDMA
    },
    Platform {
        instance_types: &["inf*"],
        requires_gpudirect: true,
        ..SENDRECV
    },
    UNLISTED,
];

pub(super) const EFA_NICS: &[(&str, usize)] = &[
    ("p3dn.24xlarge", 1),
    ("p4d.24xlarge", 4),
    ("p4de.24xlarge", 4),
    ("p5.4xlarge", 1),
    ("p5.48xlarge", 32),
    ("p5e.48xlarge", 32),
    ("p5en.48xlarge", 16),
    ("p6-b200.48xlarge", 8),
    ("p6-b300.48xlarge", 16),
    ("g5.48xlarge", 1),
    ("trn1.32xlarge", 8),
    ("trn1n.32xlarge", 16),
    ("trn2.48xlarge", 16),
];
