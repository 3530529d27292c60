//! Variables that name a folder, an interface or a tuner which is not there.

use std::io;
use std::path::Path;

use anyhow::Result;
use rustix::fs::{Access, access};

use super::host::Host;
use super::plugin::spellings;
use super::report::Finding;
use crate::survey::Survey;

pub(super) fn check(host: &Host, survey: &Survey) -> Result<Vec<Finding>> {
    let mut findings = Vec::from_iter(trace_folder(host));
    findings.extend(library_without_tuner(host)?);
    // The list is empty if the helper did not start.
    if !survey.interfaces.is_empty() {
        findings.extend(absent_interfaces(host, survey));
        findings.extend(bootstrap_interface(host, survey));
    }
    Ok(findings)
}

/// NCCL takes the first library that loads. If that has no tuner, it does not go on to the plugin's.
fn library_without_tuner(host: &Host) -> Result<Option<Finding>> {
    const NAME: &str = "NCCL_TUNER_PLUGIN";
    let (files, fix) = match host.environment.get(NAME).filter(|it| !it.is_empty()) {
        Some(name) if name.eq_ignore_ascii_case("none") => return Ok(None),
        Some(name) => (spellings("libnccl-tuner-", name), format!("unset {NAME}")),
        None => (
            vec!["libnccl-tuner.so".into()],
            "remove that library".into(),
        ),
    };
    let first = files.iter().find_map(|file| host.load(file).transpose());
    let library = first.transpose()?.filter(|it| !it.has_tuner);
    Ok(library.map(|it| {
        let path = it.path.display();
        Finding::warning(
            format!("NCCL would take its tuner from {path}, which has none, and drop to its own tuning in silence"),
            fix,
        )
    }))
}

fn trace_folder(host: &Host) -> Option<Finding> {
    const NAME: &str = "MULTIRAIL_TRACE_DIR";
    let folder = Path::new(host.environment.text(NAME)?).join(".");
    let error = io::Error::from(access(folder, Access::WRITE_OK | Access::EXEC_OK).err()?);
    Some(Finding::warning(
        format!(
            "{} cannot be written, so a stall would leave no trace: {error}",
            host.environment.quote(NAME)
        ),
        "make that folder, and let the job's user write in it",
    ))
}

fn absent_interfaces(host: &Host, survey: &Survey) -> Vec<Finding> {
    let environment = &host.environment;
    let chosen = environment
        .text("FI_TCP_IFACE")
        .map(|it| ("FI_TCP_IFACE", it));
    // A site's list has Docker's bridge whether or not a host does.
    let skipped = (environment.text("OFI_NCCL_EXCLUDE_TCP_IF").into_iter())
        .flat_map(|list| list.split(',').map(str::trim))
        .filter(|name| !["", "docker0"].contains(name))
        .map(|name| ("OFI_NCCL_EXCLUDE_TCP_IF", name));
    let named = chosen.into_iter().chain(skipped);
    let absent = named.filter(|(_, name)| !survey.interfaces.contains_key(*name));
    let warn = |(variable, name)| {
        Finding::warning(
            format!(
                "{}, but this host has no interface {name:?}",
                environment.quote(variable)
            ),
            choose_another(variable, survey),
        )
    };
    absent.map(warn).collect()
}

fn bootstrap_interface(host: &Host, survey: &Survey) -> Option<Finding> {
    const NAME: &str = "NCCL_SOCKET_IFNAME";
    // NCCL ignores a value of one byte.
    let list = host.environment.get(NAME).filter(|it| it.len() > 1)?;
    let list = list.to_string_lossy();
    let mut matching = (survey.interfaces.iter()).filter(|(name, _)| selects(&list, name));
    if matching.clone().any(|(_, fault)| fault.is_none()) {
        return None;
    }
    let message = format!(
        "{} matches no interface that works, so NCCL's ranks could not meet",
        host.environment.quote(NAME)
    );
    Some(match matching.find_map(|(_, fault)| fault.as_ref()) {
        Some(fault) => Finding::warning(format!("{message}: {}", fault.cause), &fault.fix),
        None => Finding::warning(message, choose_another(NAME, survey)),
    })
}

fn choose_another(variable: &str, survey: &Survey) -> String {
    let working = survey.interfaces.iter().filter(|(_, it)| it.is_none());
    let working = Vec::from_iter(working.map(|(name, _)| name.as_str())).join(", ");
    format!("correct {variable}, or unset it; these work: {working}")
}

/// NCCL takes prefixes, or after `=` whole names. A `^` before all turns the choice round.
fn selects(list: &str, interface: &str) -> bool {
    let kept = list.strip_prefix('^').unwrap_or(list);
    let entries = kept.strip_prefix('=').unwrap_or(kept);
    let names = entries.split(',').filter_map(|it| it.split(':').next());
    let mut names = names.filter(|name| !name.is_empty()).peekable();
    let is_listed = names.peek().is_none()
        || names.any(|name| match kept.starts_with('=') {
            true => interface == name,
            false => interface.starts_with(name),
        });
    is_listed != list.starts_with('^')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_are_matched_as_nccl_matches_them() {
        for list in ["eth", "ib,eth1:2", "=eth10", "^docker,lo", "^=eth1"] {
            assert!(selects(list, "eth10"), "{list}");
        }
        for list in ["=eth1", "^eth", "ib, eth", "ETH", "eth10\r"] {
            assert!(!selects(list, "eth10"), "{list}");
        }
    }
}
