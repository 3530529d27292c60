//! What each provider and release can do, decided in one place.
//!
//! # Evidence
//!
//! `profile::tests`. The plugin's `races::*` show that both of EFA's races before libfabric 2.5 are
//! avoided.

use std::collections::BTreeMap;
use std::env;
use std::sync::{Mutex, RwLock};

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{Address, Capabilities};
use multirail_core::rdma::Protocol;

use super::efa::quota::{Quota, Reservation};
use super::retired_ports::RetiredPorts;
use crate::error::Result;
use crate::ofi::{DEFAULT_CLASS, Description, Version};
use crate::sync::lock;

/// EFA binds only one endpoint to an address vector before libfabric 2.2, which its providers
/// report as 202.0. With the rdma-core of those days, replacing an endpoint can also corrupt the
/// request pool of another on its completion queue.
const EFA_DIRECT_FENCES: Version = Version(202, 0);

/// Before libfabric 2.6, EFA removes an address by its queue pair number alone. If a peer has
/// reused that number, the newer address loses its record, and removing it in turn crashes.
const EFA_REMOVES_THE_RIGHT_ADDRESS: Version = Version(206, 0);

/// From libfabric 2.2, the `efa` fabric can be told that no peer's features differ. Then a write waits
/// for no handshake. That matters, as later releases do not report a lost handshake.
const EFA_HAS_HOMOGENEOUS_PEERS: Version = Version(202, 0);

/// Before libfabric 2.5, EFA breaks `FI_THREAD_SAFE` twice: closing an endpoint races opening another,
/// and on the `efa` fabric `fi_av_insert` races posts and polls.
const EFA_IS_THREAD_SAFE: Version = Version(205, 0);

/// From libfabric 2.2, `FI_THREAD_COMPLETION` drops only the locks of endpoints and completion queues
/// on `efa-direct`. Elsewhere EFA may drop the lock that guards `fi_av_insert` too.
const EFA_DIRECT_LOCKS_ITS_DOMAIN: Version = Version(202, 0);

impl Description {
    /// Whether this is an EFA device, on either of its fabrics.
    pub fn is_efa(&self) -> bool {
        self.provider == "efa"
    }

    fn is_efa_direct(&self) -> bool {
        self.is_efa() && self.fabric == "efa-direct"
    }

    /// Whether the NIC is listed before the rest.
    pub(crate) fn is_preferred(&self) -> bool {
        self.is_efa_direct()
    }

    /// Whether both describe one NIC on one network. Both of EFA's fabrics are on the same.
    pub(crate) fn is_same_nic(&self, other: &Self) -> bool {
        (&self.provider, &self.domain, self.family)
            == (&other.provider, &other.domain, other.family)
            && (self.is_efa() || self.fabric == other.fabric)
    }

    /// Names what the NIC speaks on the wire. EFA's two fabrics do not understand each other.
    pub(crate) fn wire_protocol(&self) -> &str {
        match self.is_efa() {
            true => &self.fabric,
            false => &self.provider,
        }
    }
}

/// What a NIC's provider can do and needs, beyond the letter of libfabric's API.
///
/// The first fields are what the rest of the crate must know. The others choose this module's own work-arounds.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub(crate) nic: Description,
    /// What its rails tell the core, apart from the limits of tagged messages.
    pub(crate) capabilities: Capabilities,
    /// An address can be removed, and inserted again later, without the peer noticing.
    pub(crate) removes_addresses: bool,
    /// The domain's threading model. `FI_THREAD_SAFE` costs a mutex for each post.
    pub(crate) threading: sys::fi_threading,
    /// The traffic class of the message endpoint.
    pub(crate) message_class: u32,
    /// How many tagged messages each connection may send ahead of their receives.
    pub(crate) unexpected_messages: usize,

    /// How many of the NIC's last retired ports a new endpoint keeps clear of.
    pub(super) avoided_ports: usize,
    /// Endpoints are listening sockets.
    pub(super) is_tcp: bool,
    /// This is the `efa` fabric, whose endpoints shake hands before the first write, and number their
    /// messages to each other.
    pub(super) is_efa_fabric: bool,
    /// `FI_OPT_EFA_HOMOGENEOUS_PEERS` is set, so that writes need no handshake.
    pub(super) has_homogeneous_peers: bool,
    /// The provider lacks that option, so we hold writes back until their handshake has ended.
    pub(super) awaits_handshakes: bool,
    /// The provider may carry writes as messages, and reads too.
    pub(super) may_emulate_writes: bool,
    /// Closing an endpoint can erase the provider's record of another that opens meanwhile.
    pub(super) close_races_open: bool,
    pub(super) nic_state: &'static NicState,
}

impl Profile {
    pub(crate) fn new(mut nic: Description, one_traffic_class: bool) -> Self {
        let (version, is_rdma) = (nic.provider_version, nic.protocol == Protocol::Rdma);
        let (is_efa, is_direct) = (nic.is_efa(), nic.is_efa_direct());
        let is_tcp = nic.provider == "tcp";
        nic.immediates_consume_receives |= is_direct && are_unsolicited_writes_switched_off();
        // The `efa` fabric keeps a handshake and message numbers for each peer. A fence or the removal
        // of an address would lose one side's half, and the next write would wait for ever.
        let is_efa_fabric = is_efa && !is_direct;
        let replaces_endpoints = !is_efa || (is_direct && version >= EFA_DIRECT_FENCES);
        let can_fence = is_rdma && nic.shares_regions && replaces_endpoints;

        let mut capabilities = Capabilities::default();
        capabilities.can_fence = can_fence;
        // On the `efa` fabric, an old `fi_av_insert` changes tables that posts and polls read without a lock.
        capabilities.resolves_concurrently = !is_efa_fabric || version >= EFA_IS_THREAD_SAFE;
        capabilities.is_offloaded = is_direct;
        capabilities.has_control_writes = is_direct;
        // EFA confirms every delivery, at no cost.
        capabilities.confirms_in_order = is_tcp && nic.orders_sends;
        capabilities.has_slow_posts = !is_efa;
        // Each confirmed write costs `tcp` a reply. An EFA device takes one buffer at either end.
        if is_tcp && !may_use_io_uring() {
            capabilities.write_segments = nic.write_segments;
        }
        Self {
            capabilities,
            // `tcp` ties its connections to addresses, and not to their `FiAddr`s.
            removes_addresses: is_tcp || (is_direct && version >= EFA_REMOVES_THE_RIGHT_ADDRESS),
            threading: match is_direct && version >= EFA_DIRECT_LOCKS_ITS_DOMAIN {
                true => sys::fi_threading_FI_THREAD_COMPLETION,
                false => sys::fi_threading_FI_THREAD_SAFE,
            },
            // On a rail's only endpoint, bulk data would share the low-latency class.
            message_class: match is_efa && can_fence && !one_traffic_class {
                true => sys::FI_TC_LOW_LATENCY,
                false => DEFAULT_CLASS,
            },
            // `tcp` sets aside 64 per peer, and then stops reading the socket that all connections
            // with that peer share.
            unexpected_messages: if is_efa { 16 } else { 0 },
            avoided_ports: match (is_efa, can_fence) {
                (false, _) => RetiredPorts::CAPACITY,
                // Each try that is rejected holds one of the NIC's few endpoints meanwhile.
                (true, true) => 8,
                // A second try would bind a second endpoint, which old address vectors refuse.
                (true, false) => 0,
            },
            is_tcp,
            is_efa_fabric,
            has_homogeneous_peers: is_efa_fabric && is_rdma && version >= EFA_HAS_HOMOGENEOUS_PEERS,
            awaits_handshakes: is_efa_fabric && is_rdma && version < EFA_HAS_HOMOGENEOUS_PEERS,
            may_emulate_writes: false,
            close_races_open: is_efa && version < EFA_IS_THREAD_SAFE,
            nic_state: NicState::of(&nic),
            nic,
        }
    }

    /// Lets rails open on an EFA device that has no RDMA write.
    pub(crate) fn allow_emulated_writes(&mut self) {
        self.may_emulate_writes = self.is_efa_fabric;
    }

    /// Reserves `count` of the NIC's endpoints, if it has few.
    pub(crate) fn reserve_endpoints(&self, count: usize) -> Result<Option<Reservation>> {
        let quota = self.nic_state.quota.as_ref();
        quota.map(|quota| quota.reserve(count)).transpose()
    }

    /// The part of an endpoint's `name` that the NIC or the kernel hands out again. On EFA, that is the
    /// GID and queue pair number, without the random Q_Key.
    pub(super) fn port(&self, name: Address) -> Address {
        let port = name.as_bytes().get(..18).filter(|_| self.nic.is_efa());
        port.and_then(Address::new).unwrap_or(name)
    }

    /// On EFA, the GID of `address`. An address vector must keep one address of each GID: removing the
    /// last would destroy the address handle, without which our NIC fails the late writes and probes
    /// that come from that GID.
    pub(crate) fn address_handle(&self, address: &Address) -> Option<[u8; 16]> {
        let gid = address.as_bytes().first_chunk().copied();
        gid.filter(|_| self.nic.is_efa())
    }

    /// Whether rails on the NIC would work.
    pub(crate) fn is_usable(&self) -> bool {
        // cxi offers immediate data to all who ask, and then rejects it on a write that confirms delivery.
        if self.nic.provider == "cxi" {
            return self.nic.protocol != Protocol::Rdma;
        }
        // On a rail's only endpoint, immediates would take the receives that are meant for messages.
        self.capabilities.can_fence || !self.nic.immediates_consume_receives
    }
}

/// What this process's endpoints on one NIC share, whichever domains they are in.
#[derive(Debug, Default)]
pub(super) struct NicState {
    pub(super) retired: RetiredPorts,
    /// Set on EFA. Other providers state a count of endpoints that is only advice.
    pub(super) quota: Option<Quota>,
    /// Where closing an endpoint races opening another, opens write-lock this and closes read-lock it.
    pub(super) queue_pairs: RwLock<()>,
}

impl NicState {
    fn of(nic: &Description) -> &'static Self {
        static NICS: Mutex<BTreeMap<(String, String), &NicState>> = Mutex::new(BTreeMap::new());
        let key = (nic.provider.clone(), nic.domain.clone());
        lock(&NICS).entry(key).or_insert_with(|| {
            Box::leak(Box::new(Self {
                quota: nic.is_efa().then(|| Quota::new(nic.endpoints)),
                ..Self::default()
            }))
        })
    }
}

/// Whether to ask `fi_getinfo` again, offering `FI_RX_CQ_DATA`, after it has `found` these.
///
/// EFA accepts that offer even where the device has no need of it. So the offer comes second, for
/// devices that cannot have `efa-direct` without it.
pub(crate) fn needs_second_offer(found: &[impl AsRef<Description>]) -> bool {
    let has = |test: fn(&Description) -> bool| found.iter().any(|nic| test(nic.as_ref()));
    found.is_empty() || (has(Description::is_efa) && !has(Description::is_efa_direct))
}

/// Before 2.4, libfabric obeys this variable without asking for `FI_RX_CQ_DATA`.
fn are_unsolicited_writes_switched_off() -> bool {
    env::var("FI_EFA_USE_UNSOLICITED_WRITE_RECV").is_ok_and(|it| is_false(&it))
}

/// With io_uring, `tcp` (1.22 to 2.6) cannot receive into several buffers: `ofi_sockapi_recvv_uring` passes its
/// flags as the offset.
fn may_use_io_uring() -> bool {
    env::var("FI_TCP_IO_URING").is_ok_and(|it| !is_false(&it))
}

/// As libfabric reads a variable.
fn is_false(value: &str) -> bool {
    ["0", "no", "off", "false"].contains(&value.to_ascii_lowercase().as_str())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::loopback;

    impl Profile {
        /// Turns on the work-arounds of the `efa` fabric, whatever the provider.
        pub(crate) fn pose_as_efa_fabric(&mut self, awaits_handshakes: bool) {
            (self.is_efa_fabric, self.awaits_handshakes) = (true, awaits_handshakes);
        }
    }

    fn efa(fabric: &str, version: u16) -> Profile {
        let nic = Description {
            provider: "efa".into(),
            fabric: fabric.into(),
            protocol: Protocol::Rdma,
            shares_regions: true,
            provider_version: Version(version, 10),
            ..loopback().profile.nic
        };
        Profile::new(nic, false)
    }

    #[test]
    fn cxi_is_left_to_sendrecv() {
        let mut profile = loopback().profile;
        profile.nic.provider = "cxi".into();
        assert!(!profile.is_usable());
        profile.nic.protocol = Protocol::SendRecv;
        assert!(profile.is_usable());
    }

    #[test]
    fn of_efas_fabrics_only_the_direct_one_fences_from_libfabric_2_2() {
        assert!(efa("efa-direct", 202).capabilities.can_fence);
        assert!(!efa("efa-direct", 201).capabilities.can_fence);
        assert!(!efa("efa", 206).capabilities.can_fence);
    }

    #[test]
    fn only_efa_direct_from_libfabric_2_2_is_spared_the_providers_locks() {
        let is_locked = |it: Profile| it.threading == sys::fi_threading_FI_THREAD_SAFE;
        assert!(!is_locked(efa("efa-direct", 202)));
        assert!(is_locked(efa("efa-direct", 201)));
        assert!(is_locked(efa("efa", 206)) && is_locked(loopback().profile));
    }

    #[test]
    fn efa_removes_addresses_only_where_that_is_safe() {
        assert!(efa("efa-direct", 206).removes_addresses);
        assert!(!efa("efa-direct", 205).removes_addresses);
        assert!(!efa("efa", 206).removes_addresses);
    }
}
