//! Variables that are wrong, that conflict, or that do harm.

use anyhow::Result;

use super::host::Host;
use super::nccl::Nccl;
use super::plugin::{Search, is_wanted};
use super::report::Finding;
use super::{harmful, names};
use crate::survey::Survey;

pub(super) fn check(
    host: &Host,
    nccl: Option<&Nccl>,
    search: &Search<'_>,
    survey: &Survey,
) -> Result<Vec<Finding>> {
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
    findings.extend(harmful::check(host, nccl));
    findings.extend(names::check(host, survey)?);

    let tuning = survey.tuning.iter().flatten();
    let told = (survey.misspellings.iter())
        .chain(tuning.filter_map(|it| it.fault.as_ref()))
        .chain(survey.shortfalls.iter().map(|it| &it.cause));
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
    Ok(findings)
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
