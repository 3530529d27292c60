//! Whether each rail carries data to itself.

use super::host::{Host, SurveyOutcome, blame_damaged};
use super::limits::{RAISE_OPEN_FILES, allows_few_files};
use super::report::Finding;
use crate::survey::Survey;
use crate::units::counted;

const FIX_NIC: &str = "see what dmesg says of that NIC, and reboot or replace the host; if all fail, start with the failures above";

pub(super) fn check(
    host: &Host,
    SurveyOutcome {
        survey,
        helper_error,
        damaged,
        ..
    }: &SurveyOutcome,
) -> Vec<Finding> {
    if let Some(damaged) = damaged {
        return vec![blame_damaged("none could be tried", damaged)];
    }
    match (&survey.devices, helper_error) {
        (Some(Ok(_)), _) => {}
        (Some(Err(_)), _) if !host.hardware.efa_nics.is_empty() => {
            return vec![Finding::skipped("there are none, as EFA is refused")];
        }
        (Some(Err(error)), _) => {
            let fix = fix_for_none(host, survey);
            return vec![Finding::failed(format!("there are none: {error}"), fix)];
        }
        (None, Some(helper_error)) => {
            let fix = "start with the failures above; if there are none, install multirail again";
            return vec![Finding::failed(
                format!("none could be tried: {helper_error}"),
                fix,
            )];
        }
        (None, None) => {
            return vec![Finding::skipped(
                "none can be tried while a setting is wrong",
            )];
        }
    }

    let shortfalls = survey.shortfalls.iter();
    let mut findings = Vec::from_iter(shortfalls.map(|it| Finding::warning(&it.cause, &it.fix)));
    let mut working = 0;
    for nic in survey.nics() {
        let cause = match survey.loopbacks.get(nic) {
            Some(Ok(())) => {
                working += 1;
                continue;
            }
            // The job starts without it, and it has its warning.
            _ if matches!(survey.interfaces.get(nic), Some(Some(_))) => continue,
            Some(Err(error)) => error,
            None => helper_error
                .as_deref()
                .unwrap_or("its transfer never ended"),
        };
        findings.push(Finding::failed(
            format!("{nic} cannot carry data to itself: {cause}"),
            fix_for_one(host, survey),
        ));
    }
    if working > 0 {
        let devices = counted(survey.devices().len(), "device");
        findings.push(Finding::ok(format!(
            "a checked loopback transfer passed on {}, in {devices}",
            counted(working, "NIC")
        )));
    }
    findings
}

fn fix_for_none(host: &Host, survey: &Survey) -> &'static str {
    let has_only_loopback =
        (survey.interfaces.iter()).all(|(name, fault)| name == "lo" || fault.is_some());
    match host.environment.text("FI_TCP_IFACE") {
        Some(name) if !survey.interfaces.contains_key(name) => "correct FI_TCP_IFACE, or unset it",
        None if has_only_loopback && survey.providers.contains("tcp") => "export FI_TCP_IFACE=lo",
        _ => "start with the failures above",
    }
}

/// For an error that names no cause. The NIC is blamed last.
fn fix_for_one<'a>(host: &Host, survey: &'a Survey) -> &'a str {
    let is_tcp = (survey.devices().iter()).any(|it| it.provider.starts_with("tcp"));
    match survey.interfaces.get("lo") {
        // `tcp` reports a lack of descriptors as an I/O error.
        _ if allows_few_files(host) => RAISE_OPEN_FILES,
        // Linux sends what an interface has for itself through loopback.
        Some(Some(fault)) if is_tcp => &fault.fix,
        _ => FIX_NIC,
    }
}
