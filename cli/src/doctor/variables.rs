//! Variables that are wrong, that conflict, or that do harm.

use super::host::Host;
use super::plugin::{Search, is_wanted};
use super::report::Finding;
use crate::survey::Survey;

const OFF: &[&str] = &["0", "no", "off", "false"];
const ON: &[&str] = &["1", "yes", "on", "true"];

/// A variable, the values that do harm, and the harm. An empty list means that any value does harm.
const HARMFUL: [(&str, &[&str], &str); 9] = [
    (
        "FI_EFA_FORK_SAFE",
        OFF,
        "lets EFA abort a process that forks, on an old kernel or rdma-core",
    ),
    (
        "FI_EFA_USE_DEVICE_RDMA",
        OFF,
        "keeps EFA from reading and writing memory by itself",
    ),
    ("FI_LOG_LEVEL", &["debug", "trace"], "floods the log"),
    (
        "NCCL_DMABUF_ENABLE",
        &["0"],
        "keeps NCCL from using dmabuf, without which GPUDirect may be off",
    ),
    (
        "NCCL_NET_GDR_LEVEL",
        &["0", "LOC"],
        "turns GPUDirect RDMA off",
    ),
    (
        "NCCL_P2P_DISABLE",
        &["1"],
        "keeps the GPUs of a host from using NVLink",
    ),
    (
        "OFI_NCCL_GDR_FLUSH_DISABLE",
        ON,
        "lets GPUs older than Hopper read data before it is there",
    ),
    (
        "OFI_NCCL_MR_CACHE_DISABLE",
        ON,
        "registers memory anew each time",
    ),
    (
        "RDMAV_FORK_SAFE",
        &[],
        "is not the same as FI_EFA_FORK_SAFE, and AWS advises against it",
    ),
];

pub(super) fn check(host: &Host, search: &Search<'_>, survey: &Survey) -> Vec<Finding> {
    let bad_values = survey
        .bad_values
        .iter()
        .map(|error| Finding::failed(error, "correct it, or unset it"));
    let misspellings = survey
        .misspellings
        .iter()
        .map(|note| Finding::warning(note, "correct the name, or unset it"));
    let mut findings: Vec<_> = bad_values.chain(misspellings).collect();
    findings.extend(network_name(host, search));

    findings.extend(HARMFUL.iter().filter_map(|&(name, values, harm)| {
        let value = host.environment.text(name)?;
        let does_harm =
            values.is_empty() || values.iter().any(|bad| bad.eq_ignore_ascii_case(value));
        does_harm.then(|| {
            Finding::warning(
                format!("{} {harm}", host.environment.quote(name)),
                format!("unset {name}"),
            )
        })
    }));
    let tuning = survey.tuning.iter().flatten();
    let told = (survey.misspellings.iter()).chain(tuning.filter_map(|it| it.fault.as_ref()));
    let is_new = |warning: &&String| !told.clone().any(|note| warning.contains(note));
    findings.extend(
        search
            .warnings()
            .iter()
            .filter(is_new)
            .map(|warning| from_plugin(warning)),
    );
    if survey.libfabric.is_none() {
        findings.push(Finding::skipped(
            "multirail's own were not read, as its helper did not start",
        ));
    } else if findings.is_empty() {
        findings.push(Finding::ok("none conflicts or is known to do harm"));
    }
    findings
}

fn network_name(host: &Host, search: &Search<'_>) -> Option<Finding> {
    let plugin = search.library()?;
    let name = plugin.name.as_ref()?;
    let fix = format!("export NCCL_NET={}", shlex::try_quote(name).ok()?);
    if host.environment.get("NCCL_NET").is_none() {
        let message = "NCCL_NET is unset, so if the plugin fails to start, NCCL falls back to sockets and the job crawls on";
        return Some(Finding::warning(message, fix));
    }
    let message = format!(
        "{} makes NCCL pass over the plugin, whose name is {name}",
        host.environment.quote("NCCL_NET")
    );
    (!is_wanted(host, plugin)).then(|| Finding::failed(message, fix))
}

/// Makes a finding of a plugin's warning. Only the plugin knows which of its settings conflict, and
/// which protocols its fabric can carry.
fn from_plugin(warning: &str) -> Finding {
    let message = format!(
        "the plugin warns: {}",
        warning.trim_start_matches("NET/OFI ")
    );
    let fixes = [("NCCL_PROTO", "simple"), ("NCCL_P2P_LL_THRESHOLD", "0")];
    match fixes
        .iter()
        .find(|(name, _)| warning.contains(&format!(" {name}=")))
    {
        Some((name, safe)) => {
            Finding::failed(message, format!("unset {name}, or set it to {safe}"))
        }
        None => Finding::warning(message, "change or unset what it names"),
    }
}
