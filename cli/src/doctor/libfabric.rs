//! Whether there is a libfabric, and the right one.

use super::host::{Host, SurveyOutcome, blame_damaged};
use super::nccl::is_same_file;
use super::plugin::Search;
use super::report::Finding;
use crate::survey::Libfabric;

const OLDEST: (u16, u16) = (1, 22);
const EFA_INSTALLERS: [&str; 2] = [
    "opt/amazon/efa/lib64/libfabric.so.1",
    "opt/amazon/efa/lib/libfabric.so.1",
];
const GET_ONE: &str =
    "run AWS's current EFA installer, or put a libfabric of 1.22 or later first in LD_LIBRARY_PATH";

pub(super) fn check(
    host: &Host,
    search: &Search<'_>,
    libfabric: Option<&Libfabric>,
    surveyed: &SurveyOutcome,
) -> Vec<Finding> {
    let mut damaged = search
        .damaged()
        .into_iter()
        .chain(surveyed.damaged.as_deref());
    if let Some(file) = damaged.find(|it| it.ends_with("libfabric.so.1")) {
        return vec![blame_damaged("it is broken", file)];
    }
    let helper_error = surveyed
        .helper_error
        .as_deref()
        .filter(|_| libfabric.is_none());
    if let Some(finding) = search
        .loader_error()
        .into_iter()
        .chain(helper_error)
        .find_map(diagnose)
    {
        return vec![finding];
    }
    let Some(libfabric) = libfabric else {
        return vec![Finding::skipped("nothing that uses it could be started")];
    };
    if libfabric.version < OLDEST {
        return vec![Finding::failed(
            format!("{libfabric}, which is too old"),
            GET_ONE,
        )];
    }

    let providers = Vec::from_iter(surveyed.survey.providers.iter().map(String::as_str)).join(", ");
    // The `rails` check has the fix for such an interface.
    let is_unusable = |name| {
        host.hardware.efa_nics.is_empty()
            && !matches!(surveyed.survey.interfaces.get(name), Some(None))
    };
    let mut findings = vec![match (providers.is_empty(), &surveyed.helper_error) {
        (false, _) => Finding::ok(format!("{libfabric}; providers on offer: {providers}")),
        (true, Some(_)) => Finding::skipped(format!(
            "{libfabric}, but its providers could not be listed"
        )),
        (true, None)
            if host
                .environment
                .text("FI_TCP_IFACE")
                .is_some_and(is_unusable) =>
        {
            Finding::skipped(format!(
                "{libfabric}, and offers no provider under {}",
                host.environment.quote("FI_TCP_IFACE")
            ))
        }
        (true, None) if host.environment.text("FI_PROVIDER").is_some() => Finding::failed(
            format!(
                "{libfabric}, and offers no provider under {}",
                host.environment.quote("FI_PROVIDER")
            ),
            "unset FI_PROVIDER, or see why that provider is refused, below or with FI_LOG_LEVEL=info fi_info",
        ),
        (true, None) => Finding::failed(format!("{libfabric}, and offers no provider"), GET_ONE),
    }];
    findings.extend(hidden_copy(host, libfabric));
    findings
}

/// Explains an error from the dynamic loader, if it is about libfabric.
fn diagnose(loader_error: &str) -> Option<Finding> {
    Some(
        if loader_error.contains("libfabric.so.1: cannot open shared object file") {
            Finding::failed("the dynamic loader finds no libfabric.so.1", GET_ONE)
        } else if loader_error.contains("version `FABRIC_") {
            Finding::failed(
                format!("it is older than the one that the plugin was built with: {loader_error}"),
                "run AWS's current EFA installer, or put a newer libfabric first in LD_LIBRARY_PATH",
            )
        } else if loader_error.contains("libfabric.so.1: ") {
            Finding::failed(format!("it is broken: {loader_error}"), GET_ONE)
        } else {
            return None;
        },
    )
}

/// Warns if another libfabric hides the EFA installer's, which matches the installed driver and
/// rdma-core.
fn hidden_copy(host: &Host, used: &Libfabric) -> Option<Finding> {
    let installers = EFA_INSTALLERS
        .iter()
        .map(|path| host.root.join(path))
        .find(|path| path.exists())?;
    let folder = installers.parent()?.display();
    (!is_same_file(&installers, used.path.as_ref())).then(|| {
        Finding::warning(
            format!("it hides the EFA installer's, in {folder}"),
            format!("put {folder} first in LD_LIBRARY_PATH"),
        )
    })
}
