//! Whether each rail carries data to itself.

use super::host::{Host, SurveyOutcome};
use super::report::Finding;
use crate::units::counted;

const FIX_NIC: &str = "see what dmesg says of that NIC, and reboot or replace the host; if all fail, start with the failures above";

pub(super) fn check(
    host: &Host,
    SurveyOutcome {
        survey,
        helper_error,
        ..
    }: &SurveyOutcome,
) -> Vec<Finding> {
    match (&survey.devices, helper_error) {
        (Some(Ok(_)), _) => {}
        (Some(Err(_)), _) if !host.hardware.efa_nics.is_empty() => {
            return vec![Finding::skipped("there are none, as EFA is refused")];
        }
        (Some(Err(error)), _) => {
            let fix = "start with the failures above; on a host with only loopback, export FI_TCP_IFACE=lo";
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

    let mut findings = Vec::new();
    for nic in survey.nics() {
        let cause = match survey.loopbacks.get(nic) {
            Some(Ok(())) => continue,
            Some(Err(error)) => error,
            None => helper_error
                .as_deref()
                .unwrap_or("its transfer never ended"),
        };
        findings.push(Finding::failed(
            format!("{nic} cannot carry data to itself: {cause}"),
            FIX_NIC,
        ));
    }
    let working = survey.nics().len() - findings.len();
    if working > 0 {
        let devices = counted(survey.devices().len(), "device");
        findings.push(Finding::ok(format!(
            "a checked loopback transfer passed on {}, in {devices}",
            counted(working, "NIC")
        )));
    }
    findings
}
