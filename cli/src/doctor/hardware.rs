//! The NICs and GPUs that the kernel knows of, and whether the NICs are all there and can be opened.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::report::Finding;
use crate::environment::Environment;
use crate::survey::Survey;
use crate::units::counted;

const AMAZON: &str = "0x1d0f";
const NVIDIA: &str = "0x10de";
/// EFA's PCI device ids are `0xefa0`, `0xefa1` and so on.
const EFA_DEVICE_PREFIX: &str = "0xefa";
const DISPLAY_CLASS_PREFIX: &str = "0x03";

#[derive(Debug)]
pub(super) struct Hardware {
    pub(super) efa_nics: Vec<EfaNic>,
    pub(super) gpus: usize,
}

#[derive(Debug)]
pub(super) struct EfaNic {
    address: String,
    /// Its device file, if a driver has it, and whether that opens.
    file: Option<(PathBuf, io::Result<()>)>,
}

impl Hardware {
    /// Scans the PCI bus. A device that cannot be read counts as absent.
    pub(super) fn read(sysfs: &Path, dev: &Path) -> Self {
        let mut hardware = Self {
            efa_nics: Vec::new(),
            gpus: 0,
        };
        for function in entries(&sysfs.join("bus/pci/devices")) {
            let attribute = |name| first_line(&function.join(name)).unwrap_or_default();
            match &*attribute("vendor") {
                AMAZON if attribute("device").starts_with(EFA_DEVICE_PREFIX) => {
                    hardware.efa_nics.push(EfaNic::read(dev, &function));
                }
                NVIDIA if attribute("class").starts_with(DISPLAY_CLASS_PREFIX) => {
                    hardware.gpus += 1
                }
                _ => {}
            }
        }
        hardware
    }

    pub(super) fn open_nics(&self) -> impl Iterator<Item = &EfaNic> {
        self.efa_nics
            .iter()
            .filter(|nic| matches!(nic.file, Some((_, Ok(())))))
    }

    pub(super) fn check_nics(&self, survey: &Survey, environment: &Environment) -> Finding {
        let found = counted(self.efa_nics.len(), "EFA NIC");
        let known = survey.expected_nics.as_ref();
        if let Some((name, expected)) =
            known.filter(|(_, expected)| self.efa_nics.len() < *expected)
        {
            return Finding::failed(
                format!("found {found}, where a {name} takes {expected}"),
                format!(
                    "launch it with {expected} EFA interfaces; if it was, a NIC has failed, so replace the instance"
                ),
            );
        }
        // If libfabric offers no NIC at all, the `efa` check says why.
        let lost: Vec<_> = self
            .open_nics()
            .map(|nic| &nic.address)
            .filter(|address| !survey.efa_nics.contains(*address))
            .collect();
        if !lost.is_empty() && !survey.efa_nics.is_empty() {
            return Finding::failed(
                format!(
                    "found {found}, but libfabric does not offer {}",
                    some_of(lost)
                ),
                match environment
                    .get("FI_EFA_IFACE")
                    .is_some_and(|it| it != "all")
                {
                    true => "unset FI_EFA_IFACE",
                    false => "see what dmesg says of efa, and reboot or replace the instance",
                },
            );
        }
        match known {
            Some((name, _)) => Finding::ok(format!("found {found}, as a {name} should have")),
            None => Finding::skipped(format!(
                "found {found}; how many this host should have is not known"
            )),
        }
    }

    pub(super) fn check_device_files(&self) -> Finding {
        let total = self.efa_nics.len();
        let unbound: Vec<_> = self
            .efa_nics
            .iter()
            .filter(|nic| nic.file.is_none())
            .collect();
        if !unbound.is_empty() {
            return Finding::failed(
                format!(
                    "the efa driver has made no device for {}",
                    some_of(unbound.iter().map(|nic| &nic.address))
                ),
                "sudo modprobe -a efa ib_uverbs; if that fails, run AWS's EFA installer, and see what dmesg says of efa",
            );
        }
        let unopened: Vec<_> = (self.efa_nics.iter().filter_map(|nic| nic.file.as_ref()))
            .filter_map(|(path, opened)| Some((path, opened.as_ref().err()?)))
            .collect();
        let Some((path, error)) = unopened.first() else {
            return match total {
                0 => Finding::skipped("there is no EFA"),
                _ => Finding::ok(format!("opened {}", counted(total, "EFA device file"))),
            };
        };
        let finding = Finding::failed(
            format!(
                "cannot open {} of {total}, such as {}: {error}",
                unopened.len(),
                path.display()
            ),
            "give a container the devices (docker run --device /dev/infiniband, or vpc.amazonaws.com/efa in Kubernetes); on a host, their mode should be 666",
        );
        // A container may have been given only some of the NICs.
        if unopened.len() < total {
            finding.into_warning()
        } else {
            finding
        }
    }
}

impl EfaNic {
    fn read(dev: &Path, function: &Path) -> Self {
        let names = entries(&function.join("infiniband_verbs"));
        let path = names
            .first()
            .and_then(|name| name.file_name())
            .map(|name| dev.join("infiniband").join(name));
        Self {
            address: function
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into(),
            file: path.map(|path| {
                // Only opening shows what a container's device rules allow.
                let opened = File::options().read(true).write(true).open(&path);
                (path, opened.map(drop))
            }),
        }
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn first_line(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.lines().next()?.trim().into())
}

/// The first few of `names`, and how many more there are.
fn some_of(names: impl IntoIterator<Item: AsRef<str>>) -> String {
    const SHOWN_MAX: usize = 4;
    let names: Vec<_> = names
        .into_iter()
        .map(|name| name.as_ref().to_owned())
        .collect();
    match names.split_at_checked(SHOWN_MAX) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
