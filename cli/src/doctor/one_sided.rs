//! Whether NCCL gets RMA and GIN, which windows across hosts and expert parallelism need.

use super::host::Host;
use super::nccl::Nccl;
use super::report::Finding;
use crate::survey::Survey;

const GIN_TYPE: &str = "NCCL_GIN_TYPE";
/// The values of [`GIN_TYPE`] that ask for no kind: the default, and no GIN at all.
const NO_TYPE: [i64; 2] = [-1, 0];
const PROXY_TYPE: i64 = 2;

const INSTALL_GDRCOPY: &str = "install GDRCopy 2.5 or later, both its library and its gdrdrv module; a container needs the library, and docker run --device /dev/gdrdrv";

pub(super) fn check(host: &Host, nccl: Option<&Nccl>, survey: &Survey) -> Vec<Finding> {
    let environment = &host.environment;
    let is_read =
        nccl.is_none_or(|it| it.has_gin) && environment.nccl_number("NCCL_GIN_ENABLE") != Some(0);
    let number = environment.nccl_number(GIN_TYPE).filter(|_| is_read);
    let wanted = number.filter(|it| !NO_TYPE.contains(it));
    let mut findings = vec![support(survey, wanted.is_some())];
    if number == Some(0) && environment.text(GIN_TYPE) != Some("0") {
        findings.push(Finding::warning(
            format!(
                "{} is 0 to NCCL, which turns GIN off",
                environment.quote(GIN_TYPE)
            ),
            format!("unset {GIN_TYPE}, or set it to {PROXY_TYPE}"),
        ));
    }
    if wanted.is_some_and(|it| it != PROXY_TYPE) {
        findings.push(Finding::failed(
            format!(
                "{} asks for a kind of GIN that multirail does not offer: it has only the proxy, and no kernel drives its NICs",
                host.environment.quote(GIN_TYPE)
            ),
            format!("unset {GIN_TYPE}, or set it to {PROXY_TYPE}"),
        ));
    }
    findings
}

/// Most jobs need neither RMA nor GIN, so their absence is a failure only if a variable asks for them.
fn support(survey: &Survey, is_wanted: bool) -> Finding {
    let Some(device) = survey.devices().first() else {
        return Finding::skipped("there is no device to ask");
    };
    let Some(lack) = &survey.no_one_sided else {
        return Finding::ok(match device.gpudirect {
            true => "RMA and GIN are on offer, with signals through GDRCopy",
            false => "RMA and GIN are on offer, in host memory",
        });
    };
    let message = format!(
        "RMA and GIN are off, so NCCL has no windows across hosts: {}",
        lack.reason
    );
    match (lack.is_gdrcopy, is_wanted) {
        (true, true) => Finding::failed(message, INSTALL_GDRCOPY),
        (true, false) => Finding::warning(message, INSTALL_GDRCOPY),
        (false, true) => Finding::failed(
            message,
            format!("see the efa and gpudirect lines, or unset {GIN_TYPE} if the job needs no GIN"),
        ),
        (false, false) => Finding::skipped(message),
    }
}
