//! How providers differ, decided in one place.

use std::env;

use multirail_core::rdma::Protocol;

use crate::nic::{Description, Nic, Version};
use crate::ofi::Attributes;
use crate::retired::Avoid;

/// EFA binds only one endpoint to an address vector before libfabric 2.2, which its providers
/// report as 202.0. With the rdma-core of those days, replacing an endpoint can also corrupt the
/// request pool of another on its completion queue.
const EFA_DIRECT_FENCES: Version = Version::new(202, 0);

/// Before libfabric 2.6, EFA removes an address by its queue pair number alone. If a peer has
/// reused that number, the newer address loses its record, and removing it in turn crashes.
const EFA_REMOVES_THE_RIGHT_ADDRESS: Version = Version::new(206, 0);

/// From libfabric 2.2, the `efa` fabric can be told that no peer's features differ. Then a write waits
/// for no handshake, whose loss its later releases would report to nobody.
const EFA_TAKES_PEERS_ON_TRUST: Version = Version::new(202, 0);

/// Earlier EFA providers break `FI_THREAD_SAFE` in two places.
const EFA_IS_THREAD_SAFE: Version = Version::new(205, 0);

/// What a NIC's provider needs of us, beyond the letter of libfabric's API.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    /// A write succeeds only once it is placed, without `FI_DELIVERY_COMPLETE`.
    pub(crate) writes_confirm_delivery: bool,
    /// The device carries out writes, with no help from either process.
    pub(crate) is_offloaded: bool,
    /// Writes leave from one endpoint and land on another, and both can be replaced.
    pub(crate) fences: bool,
    /// The ports that a new endpoint keeps clear of.
    pub(crate) avoids: Avoid,
    /// A send succeeds only once the peer has it, without `FI_DELIVERY_COMPLETE`.
    pub(crate) sends_confirm_delivery: bool,
    /// Endpoints shake hands before the first write, and number their messages to each other.
    pub(crate) shakes_hands: bool,
    /// It is told that all peers are like us, so that writes need no handshake.
    pub(crate) assumes_like_peers: bool,
    /// Where it cannot be told so, we hold writes back until their handshake has ended.
    pub(crate) waits_for_handshakes: bool,
    /// Each immediate takes a receive from the endpoint that it lands on (`FI_RX_CQ_DATA`).
    pub(crate) immediates_consume_receives: bool,
    /// An address can be removed, and inserted again later, without the peer noticing.
    pub(crate) forgets_addresses: bool,
    /// Inserting an address changes tables that posts and polls read without a lock.
    pub(crate) insert_races_data_path: bool,
    /// Closing an endpoint can erase the provider's record of another that opens meanwhile.
    pub(crate) close_races_open: bool,
    /// The stable endpoint, which carries messages alone, is in the low-latency class.
    pub(crate) favours_control: bool,
    /// How many tagged messages each connection may send ahead of their receives.
    pub(crate) unexpected_messages: usize,
    /// Endpoints are listening sockets, which outlive their half-made connections badly.
    pub(crate) listens_on_tcp: bool,
}

impl Profile {
    pub(crate) fn new(nic: &Description, attributes: &Attributes) -> Self {
        let (tcp, version) = (nic.provider == "tcp", attributes.provider_version);
        // The `efa` fabric keeps state for each peer, which neither a fence nor a loss leaves whole.
        let replaces_endpoints =
            !nic.is_efa() || (nic.is_efa_direct() && version >= EFA_DIRECT_FENCES);
        let fences = nic.protocol == Protocol::Rdma && nic.shares_regions && replaces_endpoints;
        let shakes_hands = nic.is_efa() && !nic.is_efa_direct();
        let writes_after_handshake = shakes_hands && nic.protocol == Protocol::Rdma;
        Self {
            // An EFA device completes an operation on the far device's acknowledgement.
            writes_confirm_delivery: nic.is_efa(),
            is_offloaded: nic.is_efa_direct(),
            fences,
            avoids: match (nic.is_efa(), fences) {
                (false, _) => Avoid::SOCKETS,
                (true, true) => Avoid::QUEUE_PAIRS,
                // A second try would bind a second endpoint, which old address vectors refuse.
                (true, false) => Avoid::NONE,
            },
            sends_confirm_delivery: nic.is_efa(),
            shakes_hands,
            assumes_like_peers: writes_after_handshake && version >= EFA_TAKES_PEERS_ON_TRUST,
            waits_for_handshakes: writes_after_handshake && version < EFA_TAKES_PEERS_ON_TRUST,
            immediates_consume_receives: attributes.immediates_consume_receives
                || (nic.is_efa_direct() && are_unsolicited_writes_switched_off()),
            // `efa-direct` keeps no state per peer, and `tcp` ties its connections to addresses
            // rather than to slots. `efa` would lose its half of the handshake and its message
            // numbers while the peer kept the other half, and the next write would wait forever.
            forgets_addresses: tcp
                || (nic.is_efa_direct() && version >= EFA_REMOVES_THE_RIGHT_ADDRESS),
            insert_races_data_path: shakes_hands && version < EFA_IS_THREAD_SAFE,
            close_races_open: nic.is_efa() && version < EFA_IS_THREAD_SAFE,
            // On a rail's only endpoint, bulk data would share that class.
            favours_control: nic.is_efa() && fences,
            // EFA sets them aside. `tcp` does so for 64 per peer, and then stops reading the socket
            // that all connections with that peer share.
            unexpected_messages: if nic.is_efa() { 16 } else { 0 },
            listens_on_tcp: tcp,
        }
    }
}

pub(crate) fn is_usable(nic: &Nic) -> bool {
    let description = nic.description();
    // cxi offers immediate data to all who ask, and then rejects it on a write that confirms delivery.
    if description.provider == "cxi" {
        return description.protocol != Protocol::Rdma;
    }
    // On a rail's only endpoint, immediates would take the receives that are meant for messages.
    nic.profile.fences || !nic.profile.immediates_consume_receives
}

/// Before 2.4, libfabric obeys this without asking for `FI_RX_CQ_DATA`.
fn are_unsolicited_writes_switched_off() -> bool {
    let value = env::var("FI_EFA_USE_UNSOLICITED_WRITE_RECV").unwrap_or_default();
    ["0", "no", "off", "false"].contains(&value.to_ascii_lowercase().as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::loopback;

    fn efa(fabric: &str, version: u16) -> Profile {
        let nic = Description {
            provider: "efa".into(),
            fabric: fabric.into(),
            protocol: Protocol::Rdma,
            shares_regions: true,
            ..Description::default()
        };
        let attributes = Attributes {
            provider_version: Version::new(version, 10),
            ..loopback().info.attributes()
        };
        Profile::new(&nic, &attributes)
    }

    #[test]
    fn cxi_is_left_to_sendrecv() {
        let mut nic = loopback();
        nic.description.provider = "cxi".into();
        assert!(!is_usable(&nic));
        nic.description.protocol = Protocol::SendRecv;
        assert!(is_usable(&nic));
    }

    #[test]
    fn of_efas_fabrics_only_the_direct_one_fences_from_libfabric_2_2() {
        assert!(efa("efa-direct", 202).fences);
        assert!(!efa("efa-direct", 201).fences);
        assert!(!efa("efa", 206).fences);
    }

    #[test]
    fn efa_forgets_addresses_only_where_that_is_safe() {
        assert!(efa("efa-direct", 206).forgets_addresses);
        assert!(!efa("efa-direct", 205).forgets_addresses);
        assert!(!efa("efa", 206).forgets_addresses);
    }
}
