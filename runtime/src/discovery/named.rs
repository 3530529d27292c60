//! The NICs that the user has named in [`Config::interfaces`].

use std::collections::BTreeSet;

use multirail_core::rail::MAX_RAILS;
use multirail_fabric::Description;

use super::device::nic_name;
use super::eligibility::{Reason, rank, reason_to_refuse, uses_sockets};
use super::interfaces::DeadInterface;
use crate::config::Config;

/// Why the NICs that were named cannot form a device.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("MULTIRAIL_INTERFACES {flaw}; on offer: {}", list(offered))]
#[non_exhaustive]
pub struct BadInterfaces {
    /// What is wrong with the names.
    pub flaw: Flaw,
    /// The names that could be given.
    pub offered: BTreeSet<String>,
}

/// What is wrong with a list of names.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Flaw {
    /// There are this many.
    #[error("has {0} names, and a device has at most {MAX_RAILS} rails")]
    TooMany(usize),
    /// This name, or another for the same NIC, comes earlier too.
    #[error("names {0:?} twice (OFI_NCCL_FORCE_NUM_RAILS puts several rails on one NIC)")]
    Repeated(String),
    /// [`Config::tcp_interface`] rules this one out.
    #[error("names {0:?}, but FI_TCP_IFACE allows only {1:?}: unset FI_TCP_IFACE")]
    Conflict(String, String),
    /// This one is offered, and cannot be used.
    #[error("names {0:?}, which {1}")]
    Refused(String, Reason),
    /// libfabric knows nothing of this one.
    #[error("names {0:?}, which is not on offer")]
    Unknown(String),
    /// Each could be used, but not beside the others.
    #[error("names NICs that have no provider and address family in common")]
    Mixed,
}

fn list(names: &BTreeSet<String>) -> String {
    if names.is_empty() {
        return "nothing".into();
    }
    Vec::from_iter(names.iter().map(String::as_str)).join(", ")
}

fn answers_to(nic: &Description, wanted: &str) -> bool {
    nic.domain == wanted || nic.device.as_deref() == Some(wanted)
}

/// `config` with only the names that can carry traffic, and the interfaces that were taken out. If none
/// can, the error is the first.
pub(super) fn without_dead(config: &Config) -> Result<(Config, Vec<DeadInterface>), DeadInterface> {
    let mut working = config.clone();
    if !(1..=MAX_RAILS).contains(&config.interfaces.len()) {
        return Ok((working, Vec::new()));
    }
    let dead = DeadInterface::wanted_by(config);
    working.interfaces.retain(|name| !is_among(name, &dead));
    match working.interfaces.is_empty() {
        true => Err(dead[0].clone()),
        false => Ok((working, dead)),
    }
}

fn is_among(name: &str, dead: &[DeadInterface]) -> bool {
    dead.iter().any(|it| it.name == name)
}

/// For each of `names`, its index among those that work. A dead one gets the next that works, so the
/// two ends of a dead cable choose alike.
pub(super) fn rails(names: &[String], dead: &[DeadInterface]) -> Vec<usize> {
    let working = |names: &[String]| names.iter().filter(|it| !is_among(it, dead)).count();
    let index = |rail| working(&names[..rail]) % working(names);
    (0..names.len()).map(index).collect()
}

/// One NIC for each of `names`, in their order, from the best provider that has them all.
pub(super) fn pick<N: AsRef<Description> + Clone>(nics: &[N], names: &[String]) -> Option<Vec<N>> {
    let all_like = |model: &Description| {
        let mut picked: Vec<N> = Vec::new();
        for wanted in names {
            let nic = (nics.iter())
                .find(|nic| answers_to(nic.as_ref(), wanted) && is_like(nic.as_ref(), model))?;
            if (picked.iter()).any(|other| other.as_ref().domain == nic.as_ref().domain) {
                return None;
            }
            picked.push(nic.clone());
        }
        Some(picked)
    };
    (nics.iter().filter_map(|model| all_like(model.as_ref())))
        .filter(|picked| picked.len() <= MAX_RAILS)
        .min_by_key(|picked| rank(picked[0].as_ref()))
}

/// Whether `nic` can be a rail of the same device as `model`. A rail talks only to the peer's rail
/// of the same index, so IP interfaces may be on different subnets.
fn is_like(nic: &Description, model: &Description) -> bool {
    (&nic.provider, nic.family, nic.shares_regions)
        == (&model.provider, model.family, model.shares_regions)
        && (uses_sockets(nic) || nic.fabric == model.fabric)
}

/// Says why no device can be picked from `offers`, if the names are to blame.
pub(super) fn check(offers: &[Description], config: &Config) -> Result<(), BadInterfaces> {
    let usable: Vec<_> = (offers.iter())
        .filter(|nic| reason_to_refuse(nic, config).is_none())
        .collect();
    find_flaw(offers, &usable, config).map_or(Ok(()), |flaw| {
        let offered = usable.iter().map(|nic| nic_name(nic).to_owned()).collect();
        Err(BadInterfaces { flaw, offered })
    })
}

fn find_flaw(offers: &[Description], usable: &[&Description], config: &Config) -> Option<Flaw> {
    let names = &config.interfaces;
    if names.len() > MAX_RAILS {
        return Some(Flaw::TooMany(names.len()));
    }
    let mut domains = BTreeSet::new();
    for wanted in names {
        let Some(nic) = usable.iter().find(|nic| answers_to(nic, wanted)) else {
            return Some(why_unusable(wanted, offers, config));
        };
        if !domains.insert(&nic.domain) {
            return Some(Flaw::Repeated(wanted.clone()));
        }
    }
    let serves_all = |model: &&Description| {
        let has =
            |wanted| (usable.iter()).any(|nic| answers_to(nic, wanted) && is_like(nic, model));
        names.iter().map(String::as_str).all(has)
    };
    (!usable.iter().any(serves_all)).then_some(Flaw::Mixed)
}

fn why_unusable(wanted: &str, offers: &[Description], config: &Config) -> Flaw {
    let offer = offers.iter().find(|nic| answers_to(nic, wanted));
    let reason = offer.and_then(|nic| reason_to_refuse(nic, config));
    match (reason, &config.tcp_interface) {
        // libfabric reads that variable too, and then hides the other interfaces.
        (None | Some(Reason::NotNamed), Some(only)) if only != wanted => {
            Flaw::Conflict(wanted.into(), only.clone())
        }
        (Some(reason), _) => Flaw::Refused(wanted.into(), reason),
        (None, _) => Flaw::Unknown(wanted.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::discovery::selection::tests::{chosen, offer};

    const HOST: [&str; 12] = [
        "efa efa-direct rdmap1-rdm",
        "efa efa-direct rdmap2-rdm",
        "efa efa rdmap1-rdm",
        "efa efa rdmap2-rdm",
        "tcp;ofi_rxm 10.0.0.0/24 eth0",
        "tcp;ofi_rxm 10.0.1.0/24 eth1",
        "tcp fe80::/64 eth0",
        "tcp 10.0.0.0/24 eth0",
        "tcp 10.0.1.0/24 eth1",
        "tcp fe80::/64 eth2",
        "tcp 127.0.0.1/32 lo",
        "shm shm shm",
    ];

    fn naming(names: &str, tcp_interface: Option<&str>) -> Config {
        Config {
            interfaces: names.split(',').map(String::from).collect(),
            tcp_interface: tcp_interface.map(String::from),
            ..Config::default()
        }
    }

    #[test]
    fn names_are_taken_in_order_across_subnets_and_from_the_list_to_skip() {
        for (names, tcp_interface, expected) in [
            ("eth1,lo,eth0", None, &[HOST[8], HOST[10], HOST[7]][..]),
            ("eth1", Some("eth1"), &[HOST[8]]),
            ("rdmap2,rdmap1-rdm", Some("eth0"), &[HOST[1], HOST[0]]),
        ] {
            let config = naming(names, tcp_interface);
            assert_eq!(chosen(&HOST, &config).unwrap(), expected);
            assert_eq!(check(&HOST.map(offer), &config), Ok(()));
        }
    }

    #[test]
    fn each_flaw_is_told_with_what_is_on_offer() {
        let refusal = |names, tcp_interface| {
            let config = naming(names, tcp_interface);
            assert!(chosen(&HOST, &config).is_err(), "{names}");
            check(&HOST.map(offer), &config).unwrap_err().to_string()
        };
        for (names, words) in [
            ("eth0,eth9", r#""eth9", which is not on offer"#),
            ("eth0,eth1,eth0", r#""eth0" twice"#),
            ("rdmap1,rdmap1-rdm", r#""rdmap1-rdm" twice"#),
            ("a,b,c,d,e", "has 5 names, and a device has at most 4 rails"),
            ("eth2", r#""eth2", which has an IPv6 address"#),
            ("shm", "does not reach other hosts"),
            ("rdmap1,eth0", "no provider and address family in common"),
        ] {
            let text = refusal(names, None);
            let lists = text.ends_with("on offer: eth0, eth1, lo, rdmap1, rdmap2");
            assert!(text.contains(words) && lists, "{text}");
        }
        assert_eq!(
            refusal("eth0,eth1", Some("eth0")),
            "MULTIRAIL_INTERFACES names \"eth1\", but FI_TCP_IFACE allows only \"eth0\": \
             unset FI_TCP_IFACE; on offer: eth0, rdmap1, rdmap2"
        );
    }
}
