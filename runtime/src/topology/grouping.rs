//! Shares out the NICs among the GPUs.

use std::collections::BTreeMap;

use multirail_core::rail::MAX_RAILS;
use multirail_fabric::PciAddress;

use super::pci::{Bridge, Topology};

/// The NICs of one device.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Group {
    /// Indexes of the NICs, in rail order. At least one, and at most [`MAX_RAILS`].
    pub(crate) nics: Vec<usize>,
    /// The GPU that they are beside, if any is.
    pub(crate) gpu: Option<PciAddress>,
}

impl Group {
    /// Orders the NICs so that their indexes on their cards alternate: 0, 1, 0, 1. NICs with the
    /// same index talk a little faster, and PCI order within a card differs from host to host.
    pub(crate) fn alternate(&mut self, index_on_card: impl Fn(usize) -> Option<u8>) {
        let mut turns = BTreeMap::<u8, usize>::new();
        let placed = self.nics.iter().map(|&nic| {
            let index = index_on_card(nic)?;
            let turn = turns
                .entry(index)
                .and_modify(|turn| *turn += 1)
                .or_default();
            Some(((*turn, index), nic))
        });
        if let Some(placed) = placed.collect::<Option<BTreeMap<_, _>>>() {
            self.nics = placed.into_values().collect();
        }
    }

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
    /// A container sees every GPU in the tree, whichever it may use. So the EFA NICs that it may
    /// not use take part too, or a GPU's own NICs would be shared with its neighbour.
    pub(crate) fn group(&self, nics: &[Option<PciAddress>]) -> Vec<Group> {
        let (offered, withheld): (Vec<_>, Vec<_>) = self
            .efa_nics()
            .map(Some)
            .partition(|nic| nics.contains(nic));
        if offered.is_empty() {
            return self.share_out(nics);
        }
        let mut groups = self.share_out(&[nics, &withheld].concat());
        groups.retain_mut(|group| {
            group.nics.retain(|&nic| nic < nics.len());
            !group.nics.is_empty()
        });
        groups
    }

    /// Whether a GPU is on the same switch as `nic`, or beside it on the same host bridge.
    pub(crate) fn has_gpu_beside(&self, nic: Option<PciAddress>) -> bool {
        let switch = |function| self.above(function).get(1);
        switch(nic).is_some() && self.gpus().any(|gpu| switch(Some(gpu)) == switch(nic))
    }

    /// The index of the device that is nearest to `gpu`, given each one's first NIC and the GPU that it is beside.
    /// Where GPUs outnumber devices, that is the first of those that share the most bridges with it.
    pub(crate) fn nearest(
        &self,
        gpu: PciAddress,
        devices: impl Iterator<Item = (Option<PciAddress>, Option<PciAddress>)>,
    ) -> usize {
        let ours = self.above(Some(gpu));
        let nearest = devices.enumerate().min_by_key(|&(_, (nic, beside))| {
            let unshared = ours.iter().filter(|it| !self.above(nic).contains(it));
            (beside != Some(gpu), unshared.count())
        });
        nearest.map_or(0, |it| it.0)
    }

    /// A GPU belongs to the nearest bridge that has a NIC below it, and a NIC to the nearest bridge
    /// that a GPU belongs to. Each bridge's NICs are shared out evenly among its GPUs. Any other
    /// NIC stands alone.
    fn share_out(&self, nics: &[Option<PciAddress>]) -> Vec<Group> {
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
        for gpu in self.gpus() {
            if let Some(&bridge) = self.above(Some(gpu)).iter().find(has_nic) {
                gpus_at.entry(bridge).or_default().push(gpu);
            }
        }
        gpus_at
    }

    fn above(&self, function: Option<PciAddress>) -> &[Bridge] {
        self.function(function).map_or(&[], |it| &it.bridges)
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
