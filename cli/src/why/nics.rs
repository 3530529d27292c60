//! Tells which end of each broken path is at fault, from the reports of all hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use multirail_telemetry::tag::{Kind, Tag};

use super::answer::{Finding, Nic, What};

/// A host and a rail's index. A report does not say which device the peer uses.
type End<'a> = (&'a str, usize);

/// Where the network is broken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Break<'a> {
    /// At a NIC of this host, on that rail if it is known.
    Nic(&'a str, Option<usize>),
    /// Between these hosts, which are sorted.
    Path([&'a str; 2], Option<usize>),
}

/// Why an end is blamed.
#[derive(Clone, Copy)]
enum Sign {
    OwnReport,
    ManyHosts(usize),
    PeerReport,
}

#[derive(Default)]
pub(super) struct Nics<'a> {
    /// The hosts that each end does not reach, or that do not reach it.
    partners: BTreeMap<End<'a>, BTreeSet<&'a str>>,
    /// By pair of hosts, a rail on which something waits.
    stalled_rails: BTreeMap<[&'a str; 2], usize>,
    names: BTreeMap<End<'a>, BTreeSet<&'a str>>,
    blamed: BTreeMap<End<'a>, Sign>,
}

fn hosts_of(tag: &Tag) -> [&str; 2] {
    let own = &tag.from.process.host;
    [own, tag.peer.as_ref().map_or(own, |peer| &peer.host)]
}

fn sorted(mut hosts: [&str; 2]) -> [&str; 2] {
    hosts.sort_unstable();
    hosts
}

impl<'a> Nics<'a> {
    /// Each of `tags` tells of a rail that is down, or of a wait that a running peer does not explain.
    pub(super) fn judge(tags: impl Iterator<Item = &'a Tag>) -> Self {
        let (mut nics, mut accused) = (Self::default(), Vec::new());
        let mut names_at_fault = BTreeMap::new();
        for (tag, rail) in tags.filter_map(|tag| Some((tag, tag.rail?))) {
            let [own, peer] = hosts_of(tag);
            let names = match tag.kind {
                Kind::NicDown => &mut names_at_fault,
                _ => &mut nics.names,
            };
            let names = names.entry((own, rail)).or_default();
            names.extend(tag.nic.as_deref());
            match tag.kind {
                Kind::NicDown => _ = nics.blamed.insert((own, rail), Sign::OwnReport),
                Kind::PeerNicDown => accused.push([(own, rail), (peer, rail)]),
                Kind::RailDown => {}
                _ => _ = nics.stalled_rails.insert(sorted([own, peer]), rail),
            }
            if own != peer {
                nics.partners.entry((own, rail)).or_default().insert(peer);
                nics.partners.entry((peer, rail)).or_default().insert(own);
            }
        }
        // The same rail of the host's other devices may only be leading to a NIC that is down.
        nics.names.append(&mut names_at_fault);
        // The end that most broken paths share explains them best.
        let mut ends = Vec::from_iter(&nics.partners);
        ends.sort_by_key(|(_, partners)| Reverse(partners.len()));
        for (&end @ (_, rail), partners) in ends {
            let is_unexplained = |host: &&&str| !nics.blamed.contains_key(&(**host, rail));
            let count = partners.iter().filter(is_unexplained).count();
            if count > 1 {
                nics.blamed.entry(end).or_insert(Sign::ManyHosts(count));
            }
        }
        for [own, peer] in accused {
            if !nics.blamed.contains_key(&own) {
                nics.blamed.entry(peer).or_insert(Sign::PeerReport);
            }
        }
        nics
    }

    /// The break of which `tag` tells.
    pub(super) fn break_of(&self, tag: &'a Tag) -> Break<'a> {
        let hosts @ [own, _] = hosts_of(tag);
        if matches!(tag.kind, Kind::NicStall | Kind::NicDown) {
            let blamed = self.blamed.range((own, 0)..=(own, usize::MAX)).next();
            return Break::Nic(own, tag.rail.or(blamed.map(|(end, _)| end.1)));
        }
        let rail = (tag.rail).or_else(|| self.stalled_rails.get(&sorted(hosts)).copied());
        let is_blamed = |host: &&str| rail.is_some_and(|it| self.blamed.contains_key(&(*host, it)));
        match hosts.into_iter().find(is_blamed) {
            Some(host) => Break::Nic(host, rail),
            None => Break::Path(sorted(hosts), rail),
        }
    }

    pub(super) fn describe(&self, found: Break<'a>) -> Finding {
        let nic = |host: &'a str, rail: Option<usize>| {
            let names = rail.and_then(|rail| self.names.get(&(host, rail)));
            Nic {
                host: host.into(),
                rail,
                names: names.into_iter().flatten().map(|&it| it.into()).collect(),
            }
        };
        match found {
            Break::Nic(host, rail) => {
                let sign = match rail.and_then(|rail| self.blamed.get(&(host, rail))) {
                    None | Some(Sign::OwnReport) => "Its own host finds it at fault.".into(),
                    Some(Sign::ManyHosts(count)) => format!("Its paths to {count} hosts fail."),
                    Some(Sign::PeerReport) => {
                        "The NIC at the other end works with other peers, so it is this one or the path.".into()
                    }
                };
                let nic = nic(host, rail);
                let advice = format!(
                    "{sign} Run `multirail doctor` there, and replace the host if it lasts."
                );
                Finding {
                    nics: vec![nic.clone()],
                    ..Finding::new(What::Nic, nic.to_string(), advice)
                }
            }
            Break::Path(hosts, rail) => {
                let [one, other] = hosts.map(|host| nic(host, rail));
                let name = format!("the path between {one} and {other}");
                let advice = "The reports cannot tell which end is at fault. \
                              Run `multirail bench --each-rail` from each to a third host.";
                Finding {
                    nics: vec![one, other],
                    ..Finding::new(What::Path, name, advice.into())
                }
            }
        }
    }
}
