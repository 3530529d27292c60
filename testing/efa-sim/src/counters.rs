//! The NICs' error counters, as the files that EFA's driver has in sysfs.

use std::collections::HashMap;
use std::fs;

use crate::settings::Settings;

const NAMES: [&str; 4] = [
    "rx_drops",
    "rdma_write_wr_err",
    "rdma_read_wr_err",
    "retrans_pkts",
];

#[derive(Debug)]
pub(crate) struct Counters {
    settings: &'static Settings,
    values: HashMap<(usize, &'static str), u64>,
}

impl Counters {
    pub(crate) fn new(settings: &'static Settings) -> Self {
        let mut counters = Self {
            settings,
            values: HashMap::new(),
        };
        for nic in 0..settings.profile.nics {
            NAMES
                .into_iter()
                .for_each(|name| counters.add(nic, name, 0));
        }
        counters
    }

    pub(crate) fn raise(&mut self, nic: usize, name: &'static str) {
        self.add(nic, name, 1);
    }

    fn add(&mut self, nic: usize, name: &'static str, amount: u64) {
        if !self.settings.has_counters {
            return;
        }
        let value = self.values.entry((nic, name)).or_default();
        *value += amount;
        let (seed, nic) = (self.settings.seed, self.settings.profile.nic_name(nic));
        let port =
            (self.settings.folder).join(format!("sys-{seed}/class/infiniband/{nic}/ports/1"));
        // It is renamed, so that it is never read half written.
        let (folder, draft) = (port.join("hw_counters"), port.join("draft"));
        (fs::create_dir_all(&folder))
            .and_then(|()| fs::write(&draft, format!("{value}\n")))
            .and_then(|()| fs::rename(draft, folder.join(name)))
            .expect("EFA_SIM_DIR takes the counters");
    }
}
