//! How providers differ, decided in one place.

use multirail_core::rdma::Protocol;

use crate::nic::{Description, Nic, Version};
use crate::ofi::Attributes;

/// EFA binds only one endpoint to an address vector before libfabric 2.2, which its providers
/// report as 202.0.
const EFA_SHARES_ADDRESS_VECTORS: Version = Version::new(202, 0);

/// Before libfabric 2.0, the `efa` fabric gives receive buffers only to the endpoints that a
/// completion queue has when it is first read. A later one never answers a handshake.
const EFA_SERVES_LATE_ENDPOINTS: Version = Version::new(200, 0);

/// Before libfabric 2.6, EFA removes an address by its queue pair number alone. If a peer has
/// reused that number, the newer address loses its record, and removing it in turn crashes.
const EFA_REMOVES_THE_RIGHT_ADDRESS: Version = Version::new(206, 0);

/// From libfabric 2.2, the `efa` fabric can be told that no peer's features differ. Then it emulates
/// no write, and a landing endpoint has no handshake to answer, for which closing it might wait.
const EFA_TAKES_PEERS_ON_TRUST: Version = Version::new(202, 0);

/// What a NIC's provider needs of us, beyond the letter of libfabric's API.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    /// A write succeeds only once it is placed, without `FI_DELIVERY_COMPLETE`.
    pub(crate) writes_confirm_delivery: bool,
    /// The device carries out writes, with no help from either process.
    pub(crate) is_offloaded: bool,
    /// The provider is done with a write or read once the device has it, so its region may be closed.
    pub(crate) lets_go_of_regions: bool,
    /// For that, it must be told that all peers are like us. Then it needs no handshake to write.
    pub(crate) assumes_like_peers: bool,
    /// Where it cannot be told so, we hold writes back until their handshake has ended.
    pub(crate) waits_for_handshakes: bool,
    /// After a lost message, only a new endpoint gets through to that peer, and failover needs one.
    pub(crate) needs_couriers: bool,
    /// A send succeeds only once the peer has it, without `FI_DELIVERY_COMPLETE`.
    pub(crate) sends_confirm_delivery: bool,
    /// Endpoints shake hands before the first write, by operations of the provider's own.
    pub(crate) shakes_hands: bool,
    /// Each immediate takes a receive from the endpoint that it lands on (`FI_RX_CQ_DATA`).
    pub(crate) immediates_consume_receives: bool,
    /// Both endpoints of a rail can use one address vector.
    pub(crate) shares_address_vector: bool,
    /// The peer's NIC answers a message for an endpoint that does not exist.
    pub(crate) answers_knocks: bool,
    /// An endpoint works even if it joins a completion queue that has already been read.
    pub(crate) serves_late_endpoints: bool,
    /// An address can be removed, and inserted again later, without the peer noticing.
    pub(crate) forgets_addresses: bool,
    /// Control messages go from an endpoint of their own, in the low-latency class.
    pub(crate) favours_control: bool,
    /// How many tagged messages each connection may send ahead of their receives.
    pub(crate) unexpected_messages: usize,
    /// Endpoints are listening sockets, which outlive their half-made connections badly.
    pub(crate) listens_on_tcp: bool,
}

impl Profile {
    pub(crate) fn new(nic: &Description, attributes: &Attributes) -> Self {
        let (tcp, version) = (nic.provider == "tcp", attributes.provider_version);
        let shares_address_vector = !nic.is_efa() || version >= EFA_SHARES_ADDRESS_VECTORS;
        let is_rdma_on_efa = nic.is_efa() && nic.protocol == Protocol::Rdma;
        let shakes_hands = nic.is_efa() && !nic.is_efa_direct();
        let is_rdma_on_efa_fabric = is_rdma_on_efa && shakes_hands;
        let takes_peers_on_trust = version >= EFA_TAKES_PEERS_ON_TRUST;
        Self {
            // An EFA device completes an operation on the far device's acknowledgement.
            writes_confirm_delivery: nic.is_efa(),
            is_offloaded: nic.is_efa_direct(),
            lets_go_of_regions: is_rdma_on_efa,
            assumes_like_peers: is_rdma_on_efa_fabric && takes_peers_on_trust,
            waits_for_handshakes: is_rdma_on_efa_fabric && !takes_peers_on_trust,
            needs_couriers: is_rdma_on_efa_fabric,
            sends_confirm_delivery: nic.is_efa(),
            shakes_hands,
            immediates_consume_receives: attributes.immediates_consume_receives,
            shares_address_vector,
            answers_knocks: nic.is_efa(),
            serves_late_endpoints: !nic.is_efa() || version >= EFA_SERVES_LATE_ENDPOINTS,
            // `efa-direct` keeps no state per peer, and `tcp` ties its connections to addresses
            // rather than to slots. `efa` would lose its half of the handshake and its message
            // numbers while the peer kept the other half, and the next write would wait forever.
            forgets_addresses: tcp
                || (nic.is_efa_direct() && version >= EFA_REMOVES_THE_RIGHT_ADDRESS),
            // SENDRECV's credits are sent ahead of need, and are not worth an endpoint.
            favours_control: is_rdma_on_efa && shares_address_vector,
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
    // `efa-direct` accepts a write only from a peer in the landing endpoint's address vector, so it
    // must share the stable one's. Where it cannot, the `efa` fabric serves.
    nic.profile.shares_address_vector || !description.is_efa_direct()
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
    fn efa_serves_late_endpoints_from_libfabric_2() {
        assert!(!efa("efa", 122).serves_late_endpoints);
        assert!(efa("efa", 200).serves_late_endpoints);
    }

    #[test]
    fn efa_writes_without_a_handshake_from_libfabric_2_2() {
        let ways = |it: Profile| (it.waits_for_handshakes, it.assumes_like_peers);
        assert_eq!(ways(efa("efa", 201)), (true, false));
        assert_eq!(ways(efa("efa", 202)), (false, true));
        assert_eq!(ways(efa("efa-direct", 202)), (false, false));
    }

    #[test]
    fn efa_forgets_addresses_only_where_that_is_safe() {
        assert!(efa("efa-direct", 206).forgets_addresses);
        assert!(!efa("efa-direct", 205).forgets_addresses);
        assert!(!efa("efa", 206).forgets_addresses);
    }
}
