//! What a host says of itself: doctor's findings, its NICs, and all that hosts should agree on.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::args::Args;
use super::job::SECRET_VARIABLE;
use crate::child::{self, Output};
use crate::environment::Environment;
use crate::survey::Survey;
use crate::terminal::escape;
use crate::{helper, units};

/// Limits on what a host may say. A text is cut to its limit, and a list ends at its own.
const TEXT_CHARS_MAX: usize = 400;
const FACTS_MAX: usize = 256;
const FINDINGS_MAX: usize = 64;
pub(super) const NICS_MAX: usize = 64;

/// How many `--timeout`s doctor may take, and how many a whole inventory.
const DOCTOR_TIMEOUTS: u32 = 4;
pub(super) const INVENTORY_TIMEOUTS: u32 = DOCTOR_TIMEOUTS + 3;

const SETTING_PREFIXES: [&str; 4] = ["NCCL_", "OFI_NCCL_", "MULTIRAIL_", "FI_"];
/// These differ between healthy hosts, or must not be shown.
const NOT_COMPARED: [&str; 4] = [
    "NCCL_HOSTID",
    "NCCL_DEBUG_FILE",
    "MULTIRAIL_TRACE_DIR",
    SECRET_VARIABLE,
];
/// Facts that are the first line of a file.
const FILES: [(&str, &str); 3] = [
    ("kernel", "/proc/sys/kernel/osrelease"),
    ("efa-driver", "/sys/module/efa/version"),
    ("nvidia-driver", "/sys/module/nvidia/version"),
];
/// Hosts that differ in one of these cannot be relied on to connect.
pub(super) const NEEDED_TO_CONNECT: [&str; 4] = ["multirail", "provider", "fabric", "protocol"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Inventory {
    pub(super) facts: BTreeMap<String, String>,
    /// Its warnings and failures.
    pub(super) doctor: Vec<Finding>,
    pub(super) nics: Vec<Nic>,
}

/// A line of `multirail doctor --json`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) status: String,
    pub(super) check: String,
    pub(super) message: String,
    pub(super) fix: Option<String>,
}

/// A rail's place on a host. As in a job, it talks to the rails in the same place on others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Slot {
    pub(super) device: u8,
    pub(super) rail: u8,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Nic {
    #[serde(flatten)]
    pub(super) slot: Slot,
    pub(super) name: String,
    /// The PCI address of the GPU in whose memory it is measured.
    pub(super) gpu: Option<String>,
}

/// Another host's text, made short and safe to print.
pub(super) fn tidy(text: &str) -> String {
    escape(text).chars().take(TEXT_CHARS_MAX).collect()
}

impl Finding {
    pub(super) fn is_failure(&self) -> bool {
        self.status == "failed"
    }

    fn failure(check: &str, error: &anyhow::Error) -> Self {
        Self {
            status: "failed".into(),
            check: check.into(),
            message: format!("{error:#}"),
            fix: None,
        }
    }
}

impl Inventory {
    pub(super) fn of_this_host(args: &Args, environment: &Environment) -> Self {
        let mut inventory = Self::default();
        inventory.add("multirail", env!("CARGO_PKG_VERSION"));
        for (name, path) in FILES {
            if let Ok(text) = fs::read_to_string(path) {
                inventory.add(name, text.trim());
            }
        }
        for (name, value) in environment.variables() {
            let name = name.to_string_lossy();
            let is_setting = SETTING_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix));
            if is_setting && !NOT_COMPARED.contains(&&*name) {
                inventory.add(&name, value.to_string_lossy());
            }
        }
        let doctor = inventory
            .run_doctor(args)
            .map_err(|error| ("doctor", error));
        let survey = inventory
            .survey(environment, args.timeout)
            .map_err(|error| ("rails", error));
        // Where doctor has failed too, it says more of the cause.
        if let (Err((check, error)), false) = (doctor.and(survey), inventory.has_failure()) {
            inventory.doctor.push(Finding::failure(check, &error));
        }
        inventory
    }

    pub(super) fn has_failure(&self) -> bool {
        self.doctor.iter().any(Finding::is_failure)
    }

    fn add(&mut self, name: &str, value: impl ToString) {
        self.facts.insert(name.into(), value.to_string());
    }

    fn run_doctor(&mut self, args: &Args) -> Result<()> {
        #[derive(Deserialize)]
        struct Report {
            checks: Vec<Finding>,
        }
        let mut command = Command::new(helper::this_program()?);
        command
            .args(["doctor", "--json"])
            .env_remove(SECRET_VARIABLE);
        command.arg(format!("--timeout={}", args.timeout.as_secs_f64()));
        command.args(
            args.nccl
                .iter()
                .flat_map(|path| [Path::new("--nccl"), path]),
        );
        let output = Output::of(&mut command, DOCTOR_TIMEOUTS * args.timeout)?;
        let report: Report = serde_json::from_str(&output.stdout)
            .map_err(|_| anyhow!("doctor {}", output.describe_ending()))?;
        let releases = report.checks.iter().filter(|it| it.check == "nccl");
        let releases = Vec::from_iter(releases.filter_map(|it| nccl_release(&it.message)));
        if !releases.is_empty() {
            self.add("nccl", releases.join(" and "));
        }
        self.doctor = report.checks;
        self.doctor
            .retain(|it| it.is_failure() || it.status == "warning");
        Ok(())
    }

    fn survey(&mut self, environment: &Environment, timeout: Duration) -> Result<()> {
        let mut command = Survey::command(|name| environment.get(name).map(OsStr::to_owned))?;
        command.envs(
            environment
                .variables()
                .filter(|(name, _)| environment.file_of(&name.to_string_lossy()).is_some()),
        );
        let output = Output::of(&mut command, timeout)?;
        let survey: Survey = output.findings().unwrap_or_default();
        if let Some((major, minor)) = survey.libfabric.as_ref().map(|it| it.version) {
            self.add("libfabric", format!("{major}.{minor}"));
        }
        if let Some((instance_type, _)) = &survey.expected_nics {
            self.add("instance-type", instance_type);
        }
        if let Some(Ok(tuning)) = &survey.tuning {
            self.add("tuning", &tuning.sources);
        }
        let first = (survey.devices().first()).with_context(|| {
            format!(
                "none was found by a search that {}",
                output.describe_ending()
            )
        })?;
        self.add("provider", &first.provider);
        // An IP provider's fabric is its subnet, in which hosts may differ.
        if first.provider == "efa" {
            self.add("fabric", &first.fabric);
        }
        self.add("protocol", &first.protocol);
        self.add("gpudirect", first.gpudirect);
        self.add("dmabuf", first.dmabuf);
        self.add("failover", first.failover.is_ok());
        let rails = survey.devices().iter().map(|it| it.rails.len().to_string());
        self.add("rails-per-device", Vec::from_iter(rails).join(","));

        let mut gpus: Vec<String> = Vec::new();
        if first.gpudirect {
            let mut command = child::task(&helper::this_program()?, "gpus");
            let output = Output::of(&mut command, timeout)?;
            gpus = (output.findings())
                .with_context(|| format!("listing the GPUs {}", output.describe_ending()))?;
            self.add("gpus", units::counted(gpus.len(), "GPU"));
        }
        for (device, spec) in (0..=u8::MAX).zip(survey.devices()) {
            // A GPU on another PCIe switch would make the rail seem slow.
            let is_near = |gpu: &&String| spec.nearest_gpu.as_ref().is_none_or(|it| it == *gpu);
            let gpu = gpus.iter().find(is_near);
            for (rail, name) in (0..=u8::MAX).zip(&spec.rails) {
                if self.nics.iter().all(|nic| nic.name != *name) {
                    let (slot, name, gpu) = (Slot { device, rail }, name.clone(), gpu.cloned());
                    self.nics.push(Nic { slot, name, gpu });
                }
            }
        }
        Ok(())
    }

    /// Brings it within the limits, and makes its texts safe to print.
    pub(super) fn tidied(mut self) -> Self {
        self.doctor.sort_by_key(|it| !it.is_failure());
        self.doctor.truncate(FINDINGS_MAX);
        self.nics.truncate(NICS_MAX);
        let findings = self.doctor.iter_mut().flat_map(|it| {
            [&mut it.status, &mut it.check, &mut it.message]
                .into_iter()
                .chain(&mut it.fix)
        });
        let nics = self
            .nics
            .iter_mut()
            .flat_map(|it| [&mut it.name].into_iter().chain(&mut it.gpu));
        findings.chain(nics).for_each(|text| *text = tidy(text));
        let facts = self.facts.iter().rev().take(FACTS_MAX);
        self.facts = facts
            .map(|(name, value)| (tidy(name), tidy(value)))
            .collect();
        self
    }
}

/// Doctor's lines about a library start as `PyTorch's NCCL 2.27.3 at PATH`.
fn nccl_release(message: &str) -> Option<&str> {
    let (release, _) = message.split_once("NCCL ")?.1.split_once(" at ")?;
    (!release.contains(' ')).then_some(release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_hosts_inventory_is_bounded_and_stays_text() {
        let text = "\x1b[2J\n".repeat(1000);
        let nic = Nic {
            slot: Slot { device: 0, rail: 0 },
            name: text.clone(),
            gpu: Some(text.clone()),
        };
        let inventory = Inventory {
            facts: (0..1000)
                .map(|it| (format!("{it}{text}"), text.clone()))
                .collect(),
            doctor: vec![Finding::failure(&text, &anyhow!("{text}")); 1000],
            nics: vec![nic; 1000],
        };
        let inventory = inventory.tidied();
        let counts = [
            inventory.facts.len(),
            inventory.doctor.len(),
            inventory.nics.len(),
        ];
        assert_eq!(counts, [FACTS_MAX, FINDINGS_MAX, NICS_MAX]);
        assert_eq!(inventory.nics[0].name.len(), TEXT_CHARS_MAX);
        assert!(!serde_json::to_string(&inventory).unwrap().contains("u001b"));
    }

    #[test]
    fn nccls_release_is_taken_from_doctors_line() {
        assert_eq!(
            nccl_release("PyTorch's NCCL 2.27.3 at /a would call"),
            Some("2.27.3")
        );
        assert_eq!(nccl_release("cannot read NCCL from /a at all"), None);
    }
}
