//! Chooses one provider's NICs from all that libfabric offers.

use std::collections::HashSet;
use std::fmt;

use multirail_core::rail::RailError;
use multirail_fabric::{AddressFamily, Description};

use super::named;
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

    /// A NIC is offered many times over, and refused once.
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

/// Returns the NICs that were named, or else those that are like the best one, each once. Otherwise
/// says which were refused.
pub(super) fn select<N: AsRef<Description> + Clone>(
    mut nics: Vec<N>,
    config: &Config,
) -> Result<Vec<N>, Vec<Refusal>> {
    let mut refusals = Vec::new();
    nics.retain(|nic| {
        let nic = nic.as_ref();
        let Some(reason) = objection(nic, config) else {
            return true;
        };
        Refusal::new(nic, reason).add_to(&mut refusals);
        false
    });
    if !config.interfaces.is_empty() {
        return named::pick(&nics, &config.interfaces).ok_or(refusals);
    }
    let best = nics.iter().map(N::as_ref).min_by_key(|nic| rank(nic));
    let best = best.ok_or(refusals)?.clone();

    // Any device may be asked to talk to any other, so all must be on one network.
    let mut domains = HashSet::new();
    nics.retain(|nic| {
        kind(nic.as_ref()) == kind(&best) && domains.insert(nic.as_ref().domain.clone())
    });
    Ok(nics)
}

pub(super) fn objection(nic: &Description, config: &Config) -> Option<Reason> {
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

fn kind(nic: &Description) -> impl PartialEq {
    (&nic.provider, &nic.fabric, nic.family, nic.shares_regions)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    #[derive(Clone, Debug)]
    struct Offer(Description);

    impl AsRef<Description> for Offer {
        fn as_ref(&self) -> &Description {
            &self.0
        }
    }

    /// Reads a line of `provider fabric domain`.
    pub(in crate::discovery) fn offer(line: &str) -> Description {
        let mut nic = Description::default();
        let mut words = line.split(' ').map(String::from);
        [nic.provider, nic.fabric, nic.domain] = std::array::from_fn(|_| words.next().unwrap());
        nic.device = nic.domain.strip_suffix("-rdm").map(String::from);
        nic.reaches_other_hosts = nic.provider != "shm";
        if nic.fabric.contains("::") {
            nic.family = AddressFamily::Ipv6;
        }
        nic
    }

    pub(in crate::discovery) fn chosen(
        offers: &[&str],
        config: &Config,
    ) -> Result<Vec<String>, Vec<String>> {
        let line = |Offer(nic): &Offer| format!("{} {} {}", nic.provider, nic.fabric, nic.domain);
        match select(
            offers.iter().map(|line| Offer(offer(line))).collect(),
            config,
        ) {
            Ok(nics) => Ok(nics.iter().map(line).collect()),
            Err(refusals) => Err(refusals.iter().map(Refusal::to_string).collect()),
        }
    }

    const HOST: [&str; 8] = [
        "shm shm shm",
        "tcp;ofi_rxm 10.0.0.0/8 eth0",
        "tcp fe80::/64 eth0",
        "tcp 127.0.0.1/32 lo",
        "tcp 10.0.0.0/8 eth0",
        "tcp 10.0.0.0/8 eth0",
        "tcp 172.16.0.0/12 eth1",
        "tcp 10.0.0.0/8 eth2",
    ];

    #[test]
    fn efa_wins_on_its_first_fabric() {
        let efa = [
            "efa efa-direct a",
            "efa efa-direct b",
            "efa efa a",
            "efa efa b",
        ];
        let offers = [&HOST[..], &["verbs;ofi_rxm ib mlx5_0"], &efa].concat();
        assert_eq!(chosen(&offers, &Config::default()).unwrap(), efa[..2]);
    }

    #[test]
    fn plain_tcp_gives_each_interface_on_the_first_subnet_once() {
        assert_eq!(
            chosen(&HOST, &Config::default()).unwrap(),
            [HOST[4], HOST[7]]
        );
    }

    #[test]
    fn ipv6_is_used_only_on_request() {
        let config = Config {
            use_ipv6_tcp: true,
            ..Config::default()
        };
        assert_eq!(chosen(&HOST, &config).unwrap(), [HOST[2]]);
    }

    #[test]
    fn a_named_interface_is_used_though_it_is_on_the_list_to_skip() {
        let config = Config {
            tcp_interface: Some("lo".into()),
            ..Config::default()
        };
        assert_eq!(chosen(&HOST, &config).unwrap(), [HOST[3]]);
    }

    #[test]
    fn each_refusal_has_its_reason() {
        assert_eq!(
            chosen(&[HOST[0], HOST[2], HOST[3], HOST[3]], &Config::default()).unwrap_err(),
            [
                "shm on shm does not reach other hosts",
                "tcp on eth0 has an IPv6 address, which needs OFI_NCCL_USE_IPV6_TCP=1",
                "tcp on lo is listed in OFI_NCCL_EXCLUDE_TCP_IF",
            ]
        );
    }
}
