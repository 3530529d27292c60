//! The hosts side by side: where they differ, and which of their rails can be measured together.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::inventory::{Finding, Inventory, NEEDED_TO_CONNECT, Slot};

/// One host, as the coordinator knows it.
#[derive(Debug, Default)]
pub(super) struct Host {
    pub(super) name: String,
    /// Why it is not, or no longer, part of the check.
    pub(super) lost: Option<String>,
    pub(super) inventory: Option<Inventory>,
}

/// Some hosts have another value than most.
#[derive(Debug, PartialEq, Eq, Serialize)]
pub(super) struct Difference {
    pub(super) name: String,
    pub(super) value: Option<String>,
    pub(super) ranks: Vec<usize>,
    pub(super) usual: Option<String>,
    pub(super) usual_count: usize,
}

/// The ranks that have each value, with the commonest value first. The lowest rank breaks a tie.
fn group<T: Ord>(values: impl Iterator<Item = (usize, T)>) -> Vec<(T, Vec<usize>)> {
    let mut groups = BTreeMap::<T, Vec<usize>>::new();
    for (rank, value) in values {
        groups.entry(value).or_default().push(rank);
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, ranks)| (usize::MAX - ranks.len(), ranks[0]));
    groups
}

fn inventories(hosts: &[Host]) -> impl Iterator<Item = (usize, &Inventory)> + Clone {
    (hosts.iter().enumerate()).filter_map(|(rank, host)| Some((rank, host.inventory.as_ref()?)))
}

/// Two ranks on one host would pass its NICs without a byte having left it.
pub(super) fn fail_shared_names(hosts: &mut [Host]) {
    let names = group(inventories(hosts).map(|(rank, _)| (rank, hosts[rank].name.clone())));
    for (name, ranks) in names.iter().filter(|(_, ranks)| ranks.len() > 1) {
        let finding = Finding {
            status: "failed".into(),
            check: "name".into(),
            message: format!("{} ranks are on a host named {name}", ranks.len()),
            fix: Some("start one on each host, or give each host its own --name".into()),
        };
        for &rank in ranks {
            if let Some(inventory) = &mut hosts[rank].inventory {
                inventory.doctor.push(finding.clone());
            }
        }
    }
}

pub(super) fn differences(hosts: &[Host], may_differ: &[String]) -> Vec<Difference> {
    let names = BTreeSet::from_iter(inventories(hosts).flat_map(|(_, it)| it.facts.keys()));
    let mut differences = Vec::new();
    for name in names.into_iter().filter(|name| !may_differ.contains(name)) {
        let values = inventories(hosts).map(|(rank, it)| (rank, it.facts.get(name)));
        let groups = group(values);
        let (usual, usual_ranks) = &groups[0];
        differences.extend(groups[1..].iter().map(|(value, ranks)| Difference {
            name: name.clone(),
            value: value.cloned(),
            ranks: ranks.clone(),
            usual: usual.cloned(),
            usual_count: usual_ranks.len(),
        }));
    }
    differences
}

/// The NICs to measure.
#[derive(Debug, Default)]
pub(super) struct Layout {
    /// For each slot, the ranks that have a NIC there, and its index in their inventory.
    pub(super) slots: BTreeMap<Slot, BTreeMap<usize, usize>>,
    /// The NICs that most hosts have and these lack: the rank, and the NIC's usual slot and name.
    pub(super) missing: Vec<(usize, Slot, String)>,
}

impl Layout {
    /// It has only hosts of the commonest kind. The others could not connect to those, and their
    /// NICs would be blamed for that.
    pub(super) fn of(hosts: &[Host]) -> Self {
        let with_nics = inventories(hosts).filter(|(_, it)| !it.nics.is_empty());
        let kind = |it: &Inventory| NEEDED_TO_CONNECT.map(|name| it.facts.get(name).cloned());
        let Some((usual, _)) = group(with_nics.clone().map(|(rank, it)| (rank, kind(it))))
            .into_iter()
            .next()
        else {
            return Self::default();
        };
        let alike = BTreeMap::from_iter(with_nics.filter(|(_, it)| kind(it) == usual));
        let counts = group(alike.iter().map(|(&rank, it)| (rank, it.nics.len())));
        // A host may lose a NIC but does not gain one, so the larger count breaks a tie.
        let (_, ranks) = (counts.iter())
            .max_by_key(|(count, ranks)| (ranks.len(), *count))
            .expect("some host is of the commonest kind");
        let model = &alike[&ranks[0]].nics;
        let slot_in_model = |name: &String| Some(model.iter().find(|it| it.name == *name)?.slot);

        let mut layout = Self::default();
        for (&rank, Inventory { nics, .. }) in &alike {
            // The NICs after a missing one have moved up a slot, so such a host's go by their names.
            let by_name: Option<Vec<_>> = nics.iter().map(|it| slot_in_model(&it.name)).collect();
            let slots = match by_name.filter(|_| nics.len() < model.len()) {
                None => nics.iter().map(|it| it.slot).collect(),
                Some(slots) => {
                    let missing = model.iter().filter(|it| !slots.contains(&it.slot));
                    layout
                        .missing
                        .extend(missing.map(|it| (rank, it.slot, it.name.clone())));
                    slots
                }
            };
            for (index, slot) in slots.into_iter().enumerate() {
                layout.slots.entry(slot).or_default().insert(rank, index);
            }
        }
        layout
    }

    /// The slot and rank of each NIC whose host is not lost.
    pub(super) fn live_nics(&self, hosts: &[Host]) -> Vec<(Slot, usize)> {
        let nics = (self.slots.iter())
            .flat_map(|(&slot, ranks)| ranks.keys().map(move |&rank| (slot, rank)));
        nics.filter(|&(_, rank)| hosts[rank].lost.is_none())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::evidence::Evidence;
    use super::super::inventory::Nic;
    use super::super::report::Report;
    use super::*;

    fn host(facts: &[(&str, &str)], nics: &str) -> Host {
        let nic = |(rail, name): (u8, char)| Nic {
            slot: Slot { device: 0, rail },
            name: name.into(),
            gpu: None,
        };
        let inventory = Inventory {
            facts: facts
                .iter()
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
            doctor: Vec::new(),
            nics: (0..).zip(nics.chars()).map(nic).collect(),
        };
        Host {
            inventory: Some(inventory),
            ..Host::default()
        }
    }

    fn fleet() -> Vec<Host> {
        (0..64)
            .map(|_| host(&[("protocol", "RDMA")], "abc"))
            .collect()
    }

    #[test]
    fn the_few_differ_from_the_many_even_if_rank_0_is_among_them() {
        let mut hosts = fleet();
        hosts[0] = host(&[("protocol", "SENDRECV")], "abc");
        hosts[9] = host(&[("protocol", "RDMA"), ("NCCL_PROTO", "ll")], "abc");
        hosts[5] = Host::default();
        let found = differences(&hosts, &[]).into_iter();
        let found = found.map(|it| {
            format!(
                "{} {:?} {:?} {:?} {}",
                it.name, it.value, it.ranks, it.usual, it.usual_count
            )
        });
        let expected = [
            r#"NCCL_PROTO Some("ll") [9] None 62"#,
            r#"protocol Some("SENDRECV") [0] Some("RDMA") 62"#,
        ];
        assert_eq!(Vec::from_iter(found), expected);
        assert_eq!(differences(&hosts, &["protocol".into()]).len(), 1);

        let layout = Layout::of(&hosts);
        let ranks = &layout.slots[&Slot { device: 0, rail: 0 }];
        assert_eq!(
            [0, 5, 9].map(|it| ranks.contains_key(&it)),
            [false, false, true]
        );
    }

    #[test]
    fn a_missing_nic_is_named_and_the_others_keep_their_slots() {
        let mut hosts = fleet();
        hosts[0] = host(&[("protocol", "RDMA")], "ac");
        for size in [2, 64] {
            let (layout, slot) = (Layout::of(&hosts[..size]), |rail| Slot { device: 0, rail });
            assert_eq!(layout.missing, [(0, slot(1), "b".into())]);
            assert_eq!(
                [0, 1, 2].map(|it| layout.slots[&slot(it)].get(&0)),
                [Some(&0), None, Some(&1)]
            );
        }
    }

    #[test]
    fn ranks_that_share_a_host_fail() {
        let mut hosts = fleet();
        for (rank, host) in hosts.iter_mut().enumerate() {
            host.name = format!("node{}", rank % 63);
        }
        fail_shared_names(&mut hosts);
        let failed = inventories(&hosts).filter(|(_, it)| it.has_failure());
        assert_eq!(Vec::from_iter(failed.map(|(rank, _)| rank)), [0, 63]);
    }

    #[test]
    fn hosts_without_a_nic_do_not_pass() {
        let hosts = [host(&[], ""), host(&[], "")];
        let evidence = Evidence::new(&[], &[], None);
        assert!(!Report::new(&hosts, &Layout::of(&hosts), &evidence, &[]).ok);
    }
}
