//! How a host's NICs are paired on cards and listed, which varies with the seed (point 18).

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io, process};

use crate::settings::Settings;

const NICS_PER_CARD: usize = 2;

/// Puts `items` in this host's order. Seed 0 leaves them as they are.
fn arrange<T>(settings: &Settings, purpose: u64, items: &mut [T]) {
    if settings.seed != 0 {
        fastrand::Rng::with_seed(settings.seed ^ purpose << 32).shuffle(items);
    }
}

/// The NICs' indexes, which follow the PCI bus, as `fi_getinfo` lists them.
pub(crate) fn listing(settings: &Settings) -> Vec<usize> {
    let mut nics: Vec<_> = (0..settings.profile.nics).collect();
    arrange(settings, 0, &mut nics);
    nics
}

/// Writes each NIC's PCI folder, and its `node_guid`, whose last two bytes are its card's bus and
/// its VF index.
pub(crate) fn write_sysfs(settings: &Settings) -> io::Result<()> {
    let root = settings.folder.join(format!("sys-{}", settings.seed));
    let mut nics: Vec<_> = (0..settings.profile.nics).collect();
    for (card, nics) in (1..).zip(nics.chunks_mut(NICS_PER_CARD)) {
        arrange(settings, card, nics);
        for (function, &nic) in nics.iter().enumerate() {
            let (bus, slot) = (settings.profile.pci_bus(nic), settings.profile.pci_slot);
            write_pci_folder(&root.join(format!("bus/pci/devices/0000:{bus:02x}:{slot:02x}.0")))?;
            let folder = (root.join("class/infiniband")).join(settings.profile.nic_name(nic));
            fs::create_dir_all(&folder)?;
            // Another process with this seed may be reading the file.
            let draft = settings.folder.join(format!("node_guid-{}", process::id()));
            fs::write(
                &draft,
                format!("efa0:{nic:04x}:0000:{card:02x}{function:02x}\n"),
            )?;
            fs::rename(draft, folder.join("node_guid"))?;
        }
    }
    Ok(())
}

/// NCCL knows a PCI function by its link to the bus.
fn write_pci_folder(folder: &Path) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    match symlink("../..", folder.join("subsystem")) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}
