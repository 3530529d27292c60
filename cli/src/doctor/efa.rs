//! Whether EFA would carry the traffic, and if not, why.

use super::host::{Host, SurveyOutcome};
use super::report::Finding;
use crate::survey::Libfabric;

pub(super) fn check(
    host: &Host,
    libfabric: Option<&Libfabric>,
    surveyed: &SurveyOutcome,
) -> Finding {
    let chosen = surveyed.survey.devices().first();
    if let Some(device) = chosen.filter(|device| device.provider == "efa") {
        if host.hardware.efa_nics.is_empty() {
            return Finding::warning(
                "libfabric offers EFA, but the PCI bus has none: it is simulated, or /sys is hidden",
                "unset FI_PROVIDER_PATH, or mount /sys",
            );
        }

        let used = format!(
            "EFA is used, on the fabric {}, with the {} protocol",
            device.fabric, device.protocol
        );
        if libfabric.is_some_and(|it| closes_slowly(&device.fabric, it.version)) {
            return Finding::warning(
                format!("{used}, where this libfabric can delay an abort while a path is silent"),
                "run AWS's current EFA installer, for libfabric 2.5 or later",
            );
        }
        return Finding::ok(used);
    }
    let instead = chosen.map_or(String::new(), |device| {
        format!(", so traffic would go over {}", device.provider)
    });
    if host.hardware.efa_nics.is_empty() {
        return Finding::warning(
            format!("this host has no EFA{instead}"),
            "on EC2, launch an instance type that has EFA, with EFA interfaces; elsewhere this is as it should be",
        );
    }
    match why_refused(host, libfabric, surveyed) {
        Some((cause, fix)) => Finding::failed(format!("EFA is refused{instead}: {cause}"), fix),
        None => Finding::skipped("libfabric could not be asked"),
    }
}

pub(super) fn check_failover(surveyed: &SurveyOutcome) -> Finding {
    let Some(device) = surveyed.survey.devices().first() else {
        return Finding::skipped("there is no device");
    };
    match &device.failover {
        Ok(()) => Finding::ok("a dead rail's traffic moves to the others"),
        Err(_) if device.lacks_fence => Finding::warning(
            format!(
                "rails do not fail over on {} with this libfabric, so a dead one fails the job",
                device.fabric
            ),
            "run AWS's EFA installer 1.44 or later, whose efa-direct is new enough, and put its libfabric first",
        ),
        Err(why) => Finding::ok(format!("rails do not fail over: {why}")),
    }
}

/// Whether closing an endpoint waits for all its transmits.
fn closes_slowly(fabric: &str, libfabric: (u16, u16)) -> bool {
    fabric == "efa" && libfabric < (2, 5)
}

/// The first cause, from the driver upwards, and its fix.
fn why_refused(
    host: &Host,
    libfabric: Option<&Libfabric>,
    surveyed: &SurveyOutcome,
) -> Option<(String, &'static str)> {
    const SEE_LOG: &str = "FI_LOG_LEVEL=info fi_info -p efa shows more; AWS's EFA installer brings a driver, rdma-core and libfabric that suit each other";
    let (survey, environment) = (&surveyed.survey, &host.environment);
    if host.hardware.open_nics().next().is_none() {
        return Some((
            "no NIC's device file can be opened".into(),
            "see device-files, below",
        ));
    }
    if environment
        .text("FI_PROVIDER")
        .is_some_and(|filter| !lets_efa_through(filter))
    {
        return Some((
            format!("{} rules it out", environment.quote("FI_PROVIDER")),
            "unset FI_PROVIDER",
        ));
    }
    let offered = survey.providers.contains("efa");
    if let Some(libfabric) = libfabric.filter(|libfabric| !offered && !libfabric.built_for_efa) {
        return Some((
            format!("{} was built without the efa provider", libfabric.path),
            "run AWS's EFA installer, and put /opt/amazon/efa/lib (or lib64) first in LD_LIBRARY_PATH",
        ));
    }

    if survey.lacks_gpudirect {
        return Some((
            "it does not reach GPU memory".into(),
            "see gpudirect, below",
        ));
    }
    let outcome = survey.devices.as_ref()?;
    if !offered {
        let last_line = surveyed.stderr.lines().rfind(|line| line.contains(":efa:"));
        let detail = last_line.map_or(String::new(), |line| format!(" ({line})"));
        return Some((
            format!("libfabric offers none of its NICs{detail}"),
            SEE_LOG,
        ));
    }
    if outcome.is_ok() && environment.text("MULTIRAIL_INTERFACES").is_some() {
        return Some((
            format!(
                "{} names other NICs",
                environment.quote("MULTIRAIL_INTERFACES")
            ),
            "unset MULTIRAIL_INTERFACES",
        ));
    }
    let refusal = survey.log.iter().rfind(|line| line.contains("efa on "));
    let cause = outcome
        .as_ref()
        .err()
        .or(refusal)
        .map_or("it lacks what the protocol needs", String::as_str);
    Some(match environment.text("OFI_NCCL_PROTOCOL") {
        Some(_) => (
            format!("under {}, {cause}", environment.quote("OFI_NCCL_PROTOCOL")),
            "unset OFI_NCCL_PROTOCOL",
        ),
        None => (cause.into(), SEE_LOG),
    })
}

/// libfabric takes a list of providers, or after `^` a list of those to leave out.
fn lets_efa_through(filter: &str) -> bool {
    let has_efa = |list: &str| list.split(',').any(|name| name.eq_ignore_ascii_case("efa"));
    match filter.strip_prefix('^') {
        Some(left_out) => !has_efa(left_out),
        None => has_efa(filter),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_efa_fabric_before_libfabric_2_5_closes_slowly() {
        assert!(closes_slowly("efa", (1, 22)) && closes_slowly("efa", (2, 4)));
        assert!(!closes_slowly("efa", (2, 5)) && !closes_slowly("efa-direct", (2, 2)));
    }

    #[test]
    fn a_filter_is_read_as_libfabric_reads_it() {
        for filter in ["efa", "EFA", "tcp,efa", "^tcp,shm"] {
            assert!(lets_efa_through(filter), "{filter}");
        }
        for filter in ["tcp", "^efa", "^shm,efa", "efa-direct"] {
            assert!(!lets_efa_through(filter), "{filter}");
        }
    }
}
