//! The defaults for each instance type. They are those of aws-ofi-nccl 1.21, so that a job keeps its
//! tuning.

use glob::Pattern;
use multirail_core::rdma::Protocol::{self, Rdma, SendRecv};

use crate::topology::Hidden;

/// The defaults for some instance types. Whatever the user sets wins over them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct InstanceDefaults {
    /// The instance types, as shell patterns.
    pub instance_types: &'static [&'static str],
    /// The protocol to use on EFA, or `None` for the best that the NICs can do.
    pub protocol: Option<Protocol>,
    /// The latency to tell NCCL, in microseconds.
    pub latency_us: f32,
    /// Whether it is an error if the host has a GPU that EFA cannot reach.
    pub requires_gpudirect: bool,
    /// How many times each NIC is listed under SENDRECV. 0 is once.
    pub duplicate_connections: usize,
    /// Whether NICs with no GPU on their PCI switch are left out.
    pub skips_nics_without_gpu: bool,
    /// Whether its EFA NICs keep the write order that LL and LL128 need under RDMA, although they
    /// do not advertise it.
    pub keeps_write_order: bool,
    nccl_defaults: &'static [&'static [Assignment]],
    /// Each NIC's speed, where old drivers report a wrong one.
    pub(crate) nic_mbps: Option<u32>,
    pub(crate) hidden: Option<Hidden>,
}

type Assignment = (&'static str, &'static str);

impl InstanceDefaults {
    /// NCCL's own variables that the plugin sets, with their values.
    pub fn nccl_defaults(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.nccl_defaults.iter().copied().flatten().copied()
    }

    pub(super) fn covers(&self, instance_type: &str) -> bool {
        matches_any(self.instance_types, instance_type)
    }
}

pub(super) fn matches_any(patterns: &[&str], instance_type: &str) -> bool {
    let mut patterns = patterns.iter().flat_map(|it| Pattern::new(it));
    patterns.any(|pattern| pattern.matches(instance_type))
}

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
/// Where two GPUs and two devices share a switch, each GPU should use only one of the devices.
const OWN_DEVICE: &[Assignment] = &[("NCCL_NETDEVS_POLICY", "max:1")];

const UNLISTED: InstanceDefaults = InstanceDefaults {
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
const SENDRECV: InstanceDefaults = InstanceDefaults {
    protocol: Some(SendRecv),
    ..UNLISTED
};
const RDMA: InstanceDefaults = InstanceDefaults {
    protocol: Some(Rdma),
    requires_gpudirect: true,
    ..UNLISTED
};
const AFTER_P5: InstanceDefaults = InstanceDefaults {
    latency_us: 35.0,
    nccl_defaults: &[BUFFERS, HOPPER],
    ..RDMA
};

/// An instance type takes the first row that matches it. The last row matches every type.
pub static INSTANCE_DEFAULTS: &[InstanceDefaults] = &[
    InstanceDefaults {
        instance_types: &["p3dn.24xlarge"],
        latency_us: 150.0,
        duplicate_connections: 4,
        ..SENDRECV
    },
    InstanceDefaults {
        instance_types: &["p4d.24xlarge", "p4de.24xlarge"],
        hidden: Some(Hidden::Switches),
        requires_gpudirect: true,
        nccl_defaults: &[BUFFERS],
        ..SENDRECV
    },
    InstanceDefaults {
        instance_types: &["p5.4xlarge"],
        ..SENDRECV
    },
    InstanceDefaults {
        instance_types: &["p5.*", "p5e.*"],
        nccl_defaults: &[BUFFERS, HOPPER],
        ..RDMA
    },
    InstanceDefaults {
        instance_types: &["p5en.*"],
        nccl_defaults: &[BUFFERS, HOPPER, OWN_DEVICE],
        nic_mbps: Some(200_000),
        // The NIC withholds the promise only because it may place a write's bytes twice before the
        // write completes. NCCL reuses no buffer until its receive is done, which is after that.
        keeps_write_order: true,
        ..AFTER_P5
    },
    InstanceDefaults {
        instance_types: &["p6-b200.*"],
        nccl_defaults: &[BUFFERS, HOPPER, OWN_DEVICE],
        ..AFTER_P5
    },
    InstanceDefaults {
        instance_types: &["p6e-gb200.*"],
        skips_nics_without_gpu: true,
        ..AFTER_P5
    },
    InstanceDefaults {
        instance_types: &["p[5-9]*", "p[1-9][0-9]*"],
        ..AFTER_P5
    },
    InstanceDefaults {
        instance_types: &["g5.48xlarge"],
        hidden: Some(Hidden::NumaNodes),
        ..SENDRECV
    },
    InstanceDefaults {
        instance_types: &["g7e.8xlarge"],
        latency_us: 35.0,
        nccl_defaults: &[BUFFERS],
        ..SENDRECV
    },
    InstanceDefaults {
        instance_types: &["g7e.12xlarge", "g7e.24xlarge", "g7e.48xlarge"],
        nccl_defaults: &[BUFFERS],
        ..AFTER_P5
    },
    InstanceDefaults {
        instance_types: &["trn*"],
        ..RDMA
    },
    InstanceDefaults {
        instance_types: &["inf*"],
        requires_gpudirect: true,
        ..SENDRECV
    },
    UNLISTED,
];

/// The types with GPUs that no driver lets a NIC reach.
pub(super) const WITHOUT_GPUDIRECT: &[&str] =
    &["g[4-6]*", "gr6*", "g7e.8xlarge", "p3*", "p5.4xlarge"];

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
