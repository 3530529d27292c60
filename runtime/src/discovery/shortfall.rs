//! Interfaces that a host has, and that its devices go without.

use std::fmt;

use multirail_core::rail::MAX_RAILS;
use multirail_fabric::{Nic, Query, find_nics};

use super::eligibility::{reason_to_refuse, uses_sockets};
use super::interfaces::DeadInterface;
use crate::config::Config;

/// Why a job starts with less bandwidth than its user may expect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum Shortfall {
    /// A named interface is dead. Its rail keeps its place on another, since peers pair rails by place.
    Dead(DeadInterface),
    /// None was named, and some are on other subnets than the first.
    Unused {
        used: Vec<String>,
        unused: Vec<String>,
    },
}

impl Shortfall {
    /// The interfaces that could have been chosen in place of `nics`, if there are any.
    pub(super) fn of_unnamed(nics: &[Nic], config: &Config) -> Option<Self> {
        let first = nics[0].description();
        if !uses_sockets(first) || !config.interfaces.is_empty() || config.tcp_interface.is_some() {
            return None;
        }
        let query = Query {
            provider: Some(&first.provider),
            protocol: first.protocol,
            ..Query::default()
        };
        let used = Vec::from_iter(nics.iter().map(|nic| nic.description().domain.clone()));
        let offers = find_nics(&query).ok()?;
        let mut unused: Vec<_> = (offers.iter().map(Nic::description))
            .filter(|nic| reason_to_refuse(nic, config).is_none() && !used.contains(&nic.domain))
            .map(|nic| nic.domain.clone())
            .collect();
        unused.sort();
        unused.dedup();
        (!unused.is_empty()).then_some(Self::Unused { used, unused })
    }

    /// What would mend it.
    pub fn fix(&self) -> String {
        match self {
            Self::Dead(interface) => interface.fix(),
            Self::Unused { unused, .. } => format!(
                "name those that reach the other hosts, as in MULTIRAIL_INTERFACES={}",
                unused[..unused.len().min(MAX_RAILS)].join(",")
            ),
        }
    }
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dead(interface) => write!(f, "{interface}, so the others carry its share"),
            Self::Unused { used, unused } => write!(
                f,
                "no interface is named, so traffic takes the subnet of {}, and not {}",
                used.join(", "),
                unused.join(", ")
            ),
        }
    }
}
