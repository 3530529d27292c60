//! Which tuning a job would get, and whether a tuner that it names would load and take its variables.

use std::ffi::OsStr;

use anyhow::Result;

use super::host::Host;
use super::plugin::spellings;
use super::report::Finding;
use crate::survey::Survey;

const VARIABLE: &str = "NCCL_TUNER_PLUGIN";
/// The settings of aws-ofi-nccl's that accept `on` and `off`, or any text.
const TAKE_WORDS: [&str; 4] = [
    "OFI_NCCL_EXCLUDE_TCP_IF",
    "OFI_NCCL_FORCE_PRODUCT_NAME",
    "OFI_NCCL_GDAKI_EFA_HW_COUNTER",
    "OFI_NCCL_PLATFORM",
];

pub(super) fn check(host: &Host, survey: &Survey) -> Result<Vec<Finding>> {
    let mut findings = match &survey.tuning {
        None => vec![Finding::skipped("multirail's helper did not get that far")],
        Some(Err(error)) => vec![Finding::failed(
            error,
            "correct the table, or unset MULTIRAIL_TUNING",
        )],
        Some(Ok(forecast)) => {
            let fix = match host.environment.text(VARIABLE) {
                Some(_) => format!("unset {VARIABLE}, since multirail's tuner asks AWS's itself"),
                None => "repair or remove what it names".into(),
            };
            let fault = forecast.fault.iter().map(|it| Finding::warning(it, &fix));
            let lines = [&forecast.sources, &forecast.protocols].map(Finding::ok);
            lines.into_iter().chain(fault).collect()
        }
    };
    findings.extend(check_named(host, survey)?);
    Ok(findings)
}

fn check_named(host: &Host, survey: &Survey) -> Result<Vec<Finding>> {
    let environment = &host.environment;
    let is_named = |name: &&OsStr| !name.is_empty() && !name.eq_ignore_ascii_case("none");
    let Some(name) = environment.get(VARIABLE).filter(is_named) else {
        return Ok(Vec::new());
    };
    let mut files = spellings("libnccl-tuner-", name).into_iter();
    let Some(path) = files
        .find_map(|file| host.locate(file).transpose())
        .transpose()?
    else {
        return Ok(vec![Finding::warning(
            format!(
                "{} names no library that loads, so NCCL would take the net plugin's tuner instead",
                environment.quote(VARIABLE)
            ),
            "unset it, or add its folder to the end of LD_LIBRARY_PATH",
        )]);
    };
    // We have a link named libnccl-net-ofi.so too.
    let file = path.canonicalize().unwrap_or(path);
    if !(file.file_name().unwrap_or_default().to_string_lossy()).contains("ofi") {
        return Ok(Vec::new());
    }
    let findings = environment.variables().filter_map(|(name, value)| {
        let name = name
            .to_str()
            .filter(|name| name.starts_with("OFI_NCCL_") && !TAKE_WORDS.contains(name))
            .filter(|name| !survey.unread.contains(*name))?;
        is_our_spelling(&value.to_string_lossy()).then(|| {
            Finding::failed(
                format!(
                    "AWS's tuner reads {} too, and would fail the job on it",
                    environment.quote(name)
                ),
                "unset NCCL_TUNER_PLUGIN, and multirail passes it values that it takes",
            )
        })
    });
    Ok(findings.collect())
}

/// Whether it is one of the forms that multirail takes and aws-ofi-nccl does not.
fn is_our_spelling(value: &str) -> bool {
    let has_unit = value.starts_with(|first: char| first.is_ascii_digit())
        && value.ends_with(char::is_alphabetic);
    has_unit
        || ["", "yes", "no", "on", "off"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(value))
}
