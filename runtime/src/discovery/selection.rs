//! Chooses one provider's NICs from all that libfabric offers.

use std::collections::HashSet;

use multirail_fabric::Description;

use super::eligibility::{Refusal, rank, reason_to_refuse};
use super::named;
use crate::config::Config;

/// Returns the NICs that were named, or else those that are like the best one, each once. Otherwise
/// says which were refused.
pub(super) fn select<N: AsRef<Description> + Clone>(
    mut nics: Vec<N>,
    config: &Config,
) -> Result<Vec<N>, Vec<Refusal>> {
    let mut refusals = Vec::new();
    nics.retain(|nic| {
        let nic = nic.as_ref();
        let Some(reason) = reason_to_refuse(nic, config) else {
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

fn kind(nic: &Description) -> impl PartialEq {
    (&nic.provider, &nic.fabric, nic.family, nic.shares_regions)
}

#[cfg(test)]
pub(super) mod tests {
    use multirail_fabric::AddressFamily;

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
