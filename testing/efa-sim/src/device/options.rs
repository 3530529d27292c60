//! What an endpoint may do, as its fabric, its hints and its options have settled it.

use libfabric_sys::bindgen as sys;

use crate::settings::{Fabric, Release};

/// The limits that third parties have published for device `0xefa1`.
pub(crate) mod limits {
    pub(crate) const PACKET_BYTES: usize = 8928;
    pub(crate) const TRANSMITS: usize = 4096;
    pub(crate) const RECEIVES: usize = 8192;
    pub(crate) const ENDPOINTS: usize = 256;
    pub(crate) const COMPLETION_QUEUES: usize = 512;
    pub(crate) const REGIONS: usize = 262_144;
}

/// The largest operations.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub(crate) message_bytes: usize,
    pub(crate) tagged_bytes: usize,
    pub(crate) rma_bytes: usize,
    pub(crate) inject_message_bytes: usize,
    pub(crate) inject_tagged_bytes: usize,
    pub(crate) inject_rma_bytes: usize,
    pub(crate) send_buffers: usize,
    /// For receives and RMA.
    pub(crate) other_buffers: usize,
}

impl Sizes {
    pub(crate) fn of(fabric: Fabric) -> Self {
        match fabric {
            Fabric::Efa => Self {
                message_bytes: usize::MAX,
                tagged_bytes: usize::MAX,
                rma_bytes: usize::MAX,
                inject_message_bytes: 4096,
                inject_tagged_bytes: 4096,
                inject_rma_bytes: 4096,
                send_buffers: 4,
                other_buffers: 4,
            },
            Fabric::Direct => Self {
                message_bytes: limits::PACKET_BYTES,
                tagged_bytes: 0,
                rma_bytes: 1 << 30,
                inject_message_bytes: 32,
                inject_tagged_bytes: 0,
                inject_rma_bytes: 0,
                send_buffers: 2,
                other_buffers: 1,
            },
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) fabric: Fabric,
    pub(crate) caps: u64,
    pub(crate) mode: u64,
    pub(crate) sizes: Sizes,
    /// Immediates take no receive.
    pub(crate) unsolicited_writes: bool,
    /// Order and single delivery within each aligned 128-byte block, for writes and for messages.
    pub(crate) write_order: bool,
    pub(crate) message_order: bool,
    /// `FI_ORDER_SAS`.
    pub(crate) matches_in_order: bool,
    pub(crate) homogeneous_peers: bool,
    /// `FI_TC_LOW_LATENCY`, which only a flaw tells from the default class.
    pub(crate) is_low_latency: bool,
    pub(crate) cuda_api_permitted: bool,
    pub(crate) shared_memory_permitted: bool,
    /// How often the NIC tries again when a receiver is not ready.
    pub(crate) not_ready_retries: usize,
    /// Whether `efa` goes on retrying in software after that (`FI_RM_ENABLED`).
    pub(crate) manages_resources: bool,
}

impl Options {
    pub(crate) const RETRY_FOREVER: usize = 7;

    pub(crate) fn has(&self, capability: impl Into<u64>) -> bool {
        self.caps & capability.into() != 0
    }

    /// Whether old `efa` hands the client's receives straight to the NIC.
    pub(super) fn is_zero_copy(&self, release: Release) -> bool {
        (self.fabric, release) == (Fabric::Efa, Release::V1_22)
            && !self.has(u64::from(sys::FI_TAGGED) | sys::FI_DIRECTED_RECV)
            && self.sizes.message_bytes <= limits::PACKET_BYTES
            && !self.matches_in_order
    }

    /// Whether `efa` would serve a self read without the NIC, and so flush nothing.
    pub(super) fn bypasses_nic_locally(&self) -> bool {
        self.fabric == Fabric::Efa && self.shared_memory_permitted && self.cuda_api_permitted
    }
}
