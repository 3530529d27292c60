//! aws-ofi-nccl's variables that are accepted and have no effect.

/// Groups of variables, each with its reason for having no effect. They take any value.
#[doc(hidden)]
pub const IGNORED: &[(&[&str], &str)] = &[
    (
        &["OFI_NCCL_DISABLE_NATIVE_RDMA_CHECK"],
        "RDMA always needs the NIC's own writes, and SENDRECV serves the NICs that have none",
    ),
    (
        &["OFI_NCCL_PROGRESS_MODEL"],
        "multirail drives progress itself, whichever model the provider has",
    ),
    (
        &["OFI_NCCL_MR_KEY_SIZE"],
        "memory keys take the size that the provider has",
    ),
    (
        &["OFI_NCCL_SCHED_MAX_SMALL_RR_SIZE", "OFI_NCCL_RR_CTRL_MSG"],
        "multirail chooses rails by their load and health",
    ),
    (
        &[
            "OFI_NCCL_CQ_READ_COUNT",
            "OFI_NCCL_CM_NUM_RX_BUFFERS",
            "OFI_NCCL_RDMA_MIN_POSTED_EAGER_BUFFERS",
            "OFI_NCCL_RDMA_MAX_POSTED_EAGER_BUFFERS",
            "OFI_NCCL_RDMA_MIN_POSTED_CONTROL_BUFFERS",
            "OFI_NCCL_RDMA_MAX_POSTED_CONTROL_BUFFERS",
            "OFI_NCCL_RDMA_MIN_POSTED_BOUNCE_BUFFERS",
            "OFI_NCCL_RDMA_MAX_POSTED_BOUNCE_BUFFERS",
        ],
        "multirail sizes its own batches and buffer pools",
    ),
    (
        &[
            "OFI_NCCL_EARLY_COMPLETION",
            "OFI_NCCL_DISABLE_CLOSE_MESSAGE",
            "OFI_NCCL_ENDPOINT_PER_COMM",
            "OFI_NCCL_ERRORCHECK_MUTEX",
        ],
        "it belongs to aws-ofi-nccl's internals",
    ),
    (
        &["OFI_NCCL_NVTX_TRACE_DIMENSION"],
        "MULTIRAIL_NVTX gives ranges by connection",
    ),
    (
        &["OFI_NCCL_TUNER_NET_LATENCY"],
        "AWS's tuner does not use it either",
    ),
    (
        &["OFI_NCCL_GIN_CQ_PROCESS_MAX_ITER"],
        "multirail bounds each poll by itself",
    ),
    (
        &["OFI_NCCL_GDAKI_EFA_HW_COUNTER"],
        "multirail's GIN runs only through NCCL's proxy",
    ),
];
