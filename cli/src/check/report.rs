//! The outcome of a check. All text in it from other hosts has been escaped.

use std::collections::BTreeMap;

use serde::Serialize;

use super::blame::{self, Verdict};
use super::evidence::{Evidence, Record, Records};
use super::fleet::{self, Difference, Host, Layout};
use super::inventory::{Finding, Slot};
use crate::bench::Rates;

/// Scripts rely on the field names here and in the types below: add, but never rename.
#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub(super) ok: bool,
    /// The ranks that are lost, or have a NIC that is at fault.
    pub(super) replace: Vec<usize>,
    pub(super) median_bytes_per_second: Option<f64>,
    pub(super) min_bytes_per_second: f64,
    pub(super) hosts: Vec<HostReport>,
    pub(super) differences: Vec<Difference>,
    pub(super) bad_paths: Vec<BadPath>,
}

#[derive(Debug, Serialize)]
pub(super) struct HostReport {
    pub(super) rank: usize,
    pub(super) name: String,
    pub(super) lost: Option<String>,
    pub(super) doctor: Vec<Finding>,
    facts: BTreeMap<String, String>,
    pub(super) rails: Vec<Rail>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    Slow,
    Failed,
    Missing,
    Suspect,
    Unmeasured,
}

#[derive(Debug, Serialize)]
pub(super) struct Rail {
    #[serde(flatten)]
    pub(super) slot: Slot,
    pub(super) nic: String,
    pub(super) status: Status,
    pub(super) gpu: Option<String>,
    #[serde(flatten)]
    pub(super) figures: Figures,
    pub(super) partners: Vec<usize>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Figures {
    pub(super) send_bytes_per_second: Option<f64>,
    pub(super) receive_bytes_per_second: Option<f64>,
    pub(super) error: Option<String>,
}

/// Its figures are as the first rank sees them.
#[derive(Debug, Serialize)]
pub(super) struct BadPath {
    #[serde(flatten)]
    pub(super) slot: Slot,
    pub(super) ranks: [usize; 2],
    #[serde(flatten)]
    pub(super) figures: Figures,
}

impl Status {
    /// Whether the NIC is known to be at fault.
    pub(super) fn is_fault(self) -> bool {
        matches!(self, Self::Slow | Self::Failed | Self::Missing)
    }
}

impl Figures {
    fn new(rates: Option<Rates>, error: Option<String>) -> Self {
        Self {
            send_bytes_per_second: rates.map(|it| it.out),
            receive_bytes_per_second: rates.map(|it| it.back),
            error,
        }
    }
}

impl Rail {
    fn new(slot: Slot, nic: &str, status: Status) -> Self {
        Self {
            slot,
            nic: nic.into(),
            status,
            gpu: None,
            figures: Figures::default(),
            partners: Vec::new(),
        }
    }

    fn judge(&mut self, records: &Records, record: &Record) {
        let verdict = blame::verdict(records, record);
        // A NIC is not to answer for an error that its partner may have caused.
        let error = record
            .paths
            .iter()
            .find_map(|(partner, path)| match verdict {
                Verdict::Faulty if records[partner].is_proven => path.error.clone(),
                Verdict::Suspect => path.error.clone(),
                _ => None,
            });
        self.status = match verdict {
            Verdict::Unmeasured => Status::Unmeasured,
            Verdict::Good => Status::Ok,
            Verdict::Faulty if error.is_some() => Status::Failed,
            Verdict::Faulty => Status::Slow,
            Verdict::Suspect => Status::Suspect,
        };
        self.figures = Figures::new(record.rates(), error);
        self.partners = record.paths.keys().copied().collect();
    }
}

impl HostReport {
    fn new(rank: usize, host: &Host, layout: &Layout, evidence: &Evidence) -> Self {
        let inventory = host.inventory.clone().unwrap_or_default();
        let mut rails = Vec::new();
        for (index, nic) in inventory.nics.iter().enumerate() {
            let placed = layout
                .slots
                .iter()
                .find(|(_, it)| it.get(&rank) == Some(&index));
            let slot = placed.map_or(nic.slot, |(&slot, _)| slot);
            let mut rail = Rail::new(slot, &nic.name, Status::Unmeasured);
            rail.gpu.clone_from(&nic.gpu);
            if let Some(records) = placed.and(evidence.slots.get(&slot))
                && let Some(record) = records.get(&rank)
            {
                rail.judge(records, record);
            }
            rails.push(rail);
        }
        let missing = layout.missing.iter().filter(|it| it.0 == rank);
        rails.extend(missing.map(|(_, slot, name)| Rail::new(*slot, name, Status::Missing)));
        rails.sort_by_key(|rail| rail.slot);
        Self {
            rank,
            name: host.name.clone(),
            lost: host.lost.clone(),
            doctor: inventory.doctor,
            facts: inventory.facts,
            rails,
        }
    }

    fn is_well(&self) -> bool {
        self.lost.is_none()
            && !self.doctor.iter().any(Finding::is_failure)
            && !self.rails.is_empty()
            && self.rails.iter().all(|rail| rail.status == Status::Ok)
    }
}

impl Report {
    pub(super) fn new(
        hosts: &[Host],
        layout: &Layout,
        evidence: &Evidence,
        may_differ: &[String],
    ) -> Self {
        let differences = fleet::differences(hosts, may_differ);
        let report = |(rank, host)| HostReport::new(rank, host, layout, evidence);
        let hosts = Vec::from_iter(hosts.iter().enumerate().map(report));
        let bad_paths = Vec::from_iter(evidence.slots.iter().flat_map(|(&slot, records)| {
            blame::bad_paths(records).map(move |(ranks, path)| BadPath {
                slot,
                ranks,
                figures: Figures::new(path.rates, path.error.clone()),
            })
        }));
        let is_broken = |host: &&HostReport| {
            host.lost.is_some() || host.rails.iter().any(|it| it.status.is_fault())
        };
        Self {
            ok: differences.is_empty()
                && bad_paths.is_empty()
                && hosts.iter().all(HostReport::is_well),
            replace: hosts
                .iter()
                .filter(is_broken)
                .map(|host| host.rank)
                .collect(),
            median_bytes_per_second: evidence.median,
            min_bytes_per_second: evidence.limit,
            hosts,
            differences,
            bad_paths,
        }
    }
}
