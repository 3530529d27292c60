//! Which NICs are beside which GPU.

mod hwloc;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use multirail_core::rail::MAX_RAILS;
use multirail_fabric::PciAddress;

/// Tells one PCI bridge from another.
type Bridge = u64;

/// A host's PCI tree, as far as it is known.
#[derive(Debug, Default)]
pub(crate) struct Topology {
    /// For each function, the bridges above it, nearest first.
    bridges_above: BTreeMap<PciAddress, Vec<Bridge>>,
    gpus: Vec<PciAddress>,
}

/// The NICs of one device.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Group {
    /// Indexes of the NICs, in rail order. At least one, and at most [`MAX_RAILS`].
    pub(crate) nics: Vec<usize>,
    /// The GPU that they are beside, if any is.
    pub(crate) gpu: Option<PciAddress>,
}

impl Group {
    /// A group for each of its NICs.
    pub(crate) fn split(&self) -> impl Iterator<Item = Self> {
        self.nics.iter().map(|&nic| Self {
            nics: vec![nic],
            gpu: self.gpu,
        })
    }
}

impl Topology {
    /// Puts each of `nics` in one group. Groups come in PCI order, then those with no PCI address.
    ///
    /// A GPU belongs to the nearest bridge that has a NIC below it, and a NIC to the nearest bridge
    /// that a GPU belongs to. Each bridge's NICs are shared out evenly among its GPUs. Any other
    /// NIC stands alone.
    pub(crate) fn group(&self, nics: &[Option<PciAddress>]) -> Vec<Group> {
        let place = |nic: usize| (nics[nic].is_none(), nics[nic], nic);
        let mut in_pci_order: Vec<usize> = (0..nics.len()).collect();
        in_pci_order.sort_by_key(|&nic| place(nic));

        let gpus_at = self.gpus_by_bridge(nics);
        let mut nics_at: BTreeMap<Bridge, Vec<usize>> = BTreeMap::new();
        let mut groups = Vec::new();
        for nic in in_pci_order {
            match self
                .above(nics[nic])
                .iter()
                .find(|bridge| gpus_at.contains_key(bridge))
            {
                Some(&bridge) => nics_at.entry(bridge).or_default().push(nic),
                None => groups.push(Group {
                    nics: vec![nic],
                    gpu: None,
                }),
            }
        }
        for (bridge, nics) in &nics_at {
            let gpus = &gpus_at[bridge];
            for (share, &gpu) in split_evenly(nics, gpus.len()).zip(gpus) {
                let parts = split_evenly(share, share.len().div_ceil(MAX_RAILS));
                groups.extend(parts.map(|nics| Group {
                    nics: nics.to_vec(),
                    gpu: Some(gpu),
                }));
            }
        }
        groups.sort_by_key(|group| place(group.nics[0]));
        groups
    }

    fn gpus_by_bridge(&self, nics: &[Option<PciAddress>]) -> BTreeMap<Bridge, Vec<PciAddress>> {
        let has_nic = |bridge: &&Bridge| nics.iter().any(|&nic| self.above(nic).contains(bridge));
        let mut gpus_at: BTreeMap<Bridge, Vec<PciAddress>> = BTreeMap::new();
        for &gpu in &self.gpus {
            if let Some(&bridge) = self.above(Some(gpu)).iter().find(has_nic) {
                gpus_at.entry(bridge).or_default().push(gpu);
            }
        }
        gpus_at.values_mut().for_each(|gpus| gpus.sort_unstable());
        gpus_at
    }

    fn above(&self, function: Option<PciAddress>) -> &[Bridge] {
        let bridges = function.and_then(|function| self.bridges_above.get(&function));
        bridges.map_or(&[], Vec::as_slice)
    }
}

/// Cuts `items` into at most `parts` runs, none empty, with the longer ones first.
fn split_evenly<T>(mut items: &[T], parts: usize) -> impl Iterator<Item = &[T]> {
    (1..=parts.min(items.len())).rev().map(move |parts_left| {
        let (run, rest) = items.split_at(items.len().div_ceil(parts_left));
        items = rest;
        run
    })
}
