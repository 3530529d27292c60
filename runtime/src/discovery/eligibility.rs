//! Whether a NIC that libfabric offers may be used, and how its provider ranks.

use std::fmt;

use multirail_core::rail::RailError;
use multirail_fabric::{AddressFamily, Description};

use crate::config::Config;

/// A NIC that was offered and not taken.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The provider that offered it.
    pub provider: String,
    /// Its domain, which for an IP provider is the interface.
    pub domain: String,
    /// What was wrong with it.
    pub reason: Reason,
}

impl Refusal {
    pub(super) fn new(nic: &Description, reason: Reason) -> Self {
        Self {
            provider: nic.provider.clone(),
            domain: nic.domain.clone(),
            reason,
        }
    }

    /// Adds it unless it is there already, since libfabric offers each NIC many times.
    pub(super) fn add_to(self, refusals: &mut Vec<Self>) {
        if !refusals.contains(&self) {
            refusals.push(self);
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} {}", self.provider, self.domain, self.reason)
    }
}

/// Why a NIC was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Reason {
    /// It works only within one host.
    #[error("does not reach other hosts")]
    LocalOnly,
    /// [`Config::tcp_interface`] names another.
    #[error("is not the interface that FI_TCP_IFACE names")]
    NotNamed,
    /// It is in [`Config::excluded_tcp_interfaces`].
    #[error("is listed in OFI_NCCL_EXCLUDE_TCP_IF")]
    Excluded,
    /// [`Config::use_ipv6_tcp`] is off.
    #[error("has an IPv6 address, which needs OFI_NCCL_USE_IPV6_TCP=1")]
    Ipv6,
    /// It could not do what it had offered.
    #[error("was tried: {}", .0.reason)]
    Unfit(RailError),
}

pub(super) fn reason_to_refuse(nic: &Description, config: &Config) -> Option<Reason> {
    if !nic.reaches_other_hosts {
        return Some(Reason::LocalOnly);
    }
    if !uses_sockets(nic) {
        return None;
    }
    let is_excluded =
        config.interfaces.is_empty() && config.excluded_tcp_interfaces.contains(&nic.domain);
    match &config.tcp_interface {
        Some(named) if *named != nic.domain => Some(Reason::NotNamed),
        None if is_excluded => Some(Reason::Excluded),
        _ => (nic.family == AddressFamily::Ipv6 && !config.use_ipv6_tcp).then_some(Reason::Ipv6),
    }
}

/// Whether its traffic goes through the kernel's IP stack, and its domain is an interface.
pub(super) fn uses_sockets(nic: &Description) -> bool {
    matches!(
        nic.provider.split(';').next(),
        Some("tcp" | "udp" | "net" | "sockets")
    )
}

/// Lower is better. libfabric's own order breaks ties, but puts layers over `tcp` before `tcp`.
pub(super) fn rank(nic: &Description) -> u8 {
    match &*nic.provider {
        _ if nic.is_efa() => 0,
        _ if !uses_sockets(nic) => 1,
        "tcp" => 2,
        _ => 3,
    }
}
