//! Shares out a rail's completion queue among transmits, receives and immediates, so that it cannot
//! overrun.
//!
//! # Evidence
//!
//! `traffic::limits_fit_the_completion_queue`.

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Limits, TaggedLimits};
use multirail_core::rdma::Protocol;

use crate::nic::Nic;
use crate::ofi::Endpoint;

const MAX_TRANSMITS: usize = 2048;
/// A message that finds no receive waits in the NIC's RNR back-off, so many peers need many receives.
const MAX_OFFLOADED_RECEIVES: usize = 2048;
const MAX_RECEIVES: usize = 64;
/// Under SENDRECV, untagged messages carry only handshakes and credits, and the provider keeps those
/// that find no receive.
const MAX_UNTAGGED_RECEIVES: usize = 4;
const MAX_TAGGED_RECEIVES: usize = 8192;

/// The limits of a rail on `nic` that has `endpoint`, and a completion queue of `depth` entries.
pub(super) fn of(nic: &Nic, endpoint: &Endpoint, depth: usize) -> (Limits, Option<TaggedLimits>) {
    let offered = nic.description();
    let transmits = offered.transmit_depth.min(MAX_TRANSMITS).min(depth / 4);
    let receives = match offered.protocol {
        Protocol::SendRecv => MAX_UNTAGGED_RECEIVES,
        _ if nic.profile.capabilities.is_offloaded => MAX_OFFLOADED_RECEIVES,
        _ => MAX_RECEIVES,
    };
    let receives = offered.receive_depth.min(receives).min(depth / 4);
    // An endpoint's own limit overrides that of the `fi_info`. A completion has 32 bits for a length.
    let bytes = |option: u32| {
        let limit = endpoint.option(option as i32);
        limit.unwrap_or(offered.message_bytes).min(u32::MAX as _)
    };
    let limits = Limits {
        message_bytes: bytes(sys::FI_OPT_MAX_MSG_SIZE),
        write_bytes: bytes(sys::FI_OPT_MAX_RMA_SIZE),
        transmits,
        receives,
        immediates: depth - transmits - receives,
    };
    let tagged = (offered.protocol == Protocol::SendRecv).then(|| TaggedLimits {
        message_bytes: limits.message_bytes,
        receives: (offered.receive_depth - receives)
            .min(limits.immediates)
            .min(MAX_TAGGED_RECEIVES),
        unexpected: nic.profile.unexpected_messages,
    });
    (limits, tagged)
}
