//! The causes that can show in any step's error, each with the fix that follows from it.

use super::host::Host;
use super::limits::{RAISE_LOCKED_MEMORY, RAISE_OPEN_FILES};
use super::report::Finding;
use crate::survey::Survey;

/// The words by which an error names a cause, and its fix.
const GENERAL: [(&[&str], &str); 7] = [
    (&["ulimit -n", "Too many open files"], RAISE_OPEN_FILES),
    (&["ulimit -l"], RAISE_LOCKED_MEMORY),
    (
        &[
            "ulimit -v",
            "Cannot allocate memory",
            "memory allocation of",
            "failed to map segment",
        ],
        "ulimit -v unlimited, or free some memory",
    ),
    (
        &["Resource temporarily unavailable"],
        "no thread or process can start, so raise ulimit -u and ulimit -v, or the container's limit on pids",
    ),
    (&[" is not valid: expected "], "correct it, or unset it"),
    (&["but FI_TCP_IFACE allows only"], "unset FI_TCP_IFACE"),
    (
        &["MULTIRAIL_INTERFACES names ", "MULTIRAIL_INTERFACES has "],
        "correct MULTIRAIL_INTERFACES, or unset it",
    ),
];

/// Gives each finding whose message names a known cause the fix for that, in place of its own guess.
pub(super) fn trace(host: &Host, survey: &Survey, findings: Vec<Finding>) -> Vec<Finding> {
    let traced = |finding: Finding| finding.with_fix_from(|message| fix_for(host, survey, message));
    findings.into_iter().map(traced).collect()
}

/// The fix for the cause that `message` names, if it names one that any host can have.
pub(super) fn general_fix(message: &str) -> Option<&'static str> {
    let mut causes = GENERAL.into_iter();
    let (_, fix) = causes.find(|(words, _)| words.iter().any(|it| message.contains(it)))?;
    Some(fix)
}

fn fix_for(host: &Host, survey: &Survey, message: &str) -> Option<String> {
    let mut dead = survey.interfaces.values().flatten();
    if let Some(fault) = dead.find(|fault| message.contains(&fault.cause)) {
        return Some(fault.fix.clone());
    }
    if let Some(fix) = general_fix(message) {
        return Some(fix.into());
    }
    // libfabric aborts over some of its variables, and names them in its last words.
    let (_, last_words) = message.split_once(" died with ")?;
    let mut words = last_words.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let name = words.find(|it| it.starts_with("FI_") && host.environment.get(it).is_some())?;
    Some(format!("unset {name}"))
}
