//! Sets NCCL's and libfabric's own variables. A value that the user has set is kept.

use std::env;
use std::ffi::OsStr;
use std::fs::File;

use multirail_telemetry::warn;

use super::low_latency::LowLatency;
use super::protocols::{LL_THRESHOLD, PROTO, Protocols};
use super::topology_file;
use super::tuner_lookup::{Lookup, TUNER_PLUGIN, net_plugin_name};
use super::tuning::Tuning;
use super::version::Version;
use crate::config::Report;
use crate::environment;

const TOPOLOGY: &str = "NCCL_TOPO_FILE";

pub(super) fn prepare_libfabric() {
    // libfabric reads these too, and would take a stray CR or an empty value as a name.
    ["FI_PROVIDER", "FI_TCP_IFACE"].into_iter().for_each(trim);
    // On an old kernel or rdma-core, EFA aborts a process that forks, unless it is told beforehand.
    set_default("FI_EFA_FORK_SAFE", "1", "so that the process may fork");
}

/// Call this only once the runtime has started. If the plugin fails, NCCL falls back on its own
/// transports, which these values would slow down.
pub(super) fn tune_nccl(nccl: Version, report: &Report, tuning: &Tuning) {
    if let Some(instance) = &report.instance {
        for (name, value) in instance.defaults.nccl_defaults() {
            set_default(name, value, "for this instance type");
        }
        if nccl.has_broken_nvls() {
            set_default("NCCL_NVLS_ENABLE", "0", "as NCCL is older than 2.18.5");
        }
    }
    // An older NCCL would skip a name with a stray CR, and so take `^LL,LL128` for `^LL`.
    trim(PROTO);
    if !tuning.carries_ll() {
        keep_ll_off_the_network(tuning.low_latency);
    }
    if nccl.loses_unnamed_tuner()
        && tuning.lookup == Lookup::Ours
        && let Some(name) = net_plugin_name(report)
    {
        log::info!(
            "Setting {TUNER_PLUGIN}={}, so that this NCCL finds the tuner again",
            name.display()
        );
        environment::set(TUNER_PLUGIN, Some(&name));
    }
    if let Some(path) = environment::get(TOPOLOGY).filter(|path| !topology_file::is_ours(path)) {
        match File::open(&path) {
            Ok(_) => log::info!("Leaving {TOPOLOGY} as it is set: {path:?}"),
            Err(error) => warn!(
                "NCCL will ignore {TOPOLOGY}={path:?}: {error}. Unset it, and multirail describes this machine itself"
            ),
        }
    }
}

/// Points NCCL at a file that holds `xml`, or at none. A file of ours that a parent process has left
/// in the environment is replaced, since this process may have other NICs, or be on another host.
pub(super) fn set_topology_file(xml: Option<&str>) {
    let old = environment::get(TOPOLOGY);
    if (old.as_ref()).is_some_and(|path| !topology_file::is_ours(path)) {
        return;
    }
    let new = xml.and_then(|xml| {
        topology_file::save(xml)
            .inspect_err(|error| {
                warn!("NCCL will underrate the NICs, for want of a topology file: {error}. Set TMPDIR to a folder that can be written, and check `ulimit -f`");
            })
            .ok()
    });
    if new != old {
        (new.iter()).for_each(|path| log::info!("Setting {TOPOLOGY}={}", path.display()));
        environment::set(TOPOLOGY, new.as_deref());
    }
}

/// Takes the space from around a variable's value, and unsets it if nothing is left.
fn trim(name: &str) {
    let Ok(typed) = env::var(name) else { return };
    let meant = Some(OsStr::new(typed.trim())).filter(|value| !value.is_empty());
    if meant != Some(typed.as_ref()) {
        environment::set(name, meant);
    }
}

fn set_default(name: &str, value: &str, why: &str) {
    if environment::get(name).is_none() {
        log::info!("Setting {name}={value}, {why}");
        environment::set(name, Some(OsStr::new(value)));
    }
}

/// For a fabric that does not promise the order that LL and LL128 need.
fn keep_ll_off_the_network(low_latency: LowLatency) {
    let why = "as the fabric does not promise the order that LL and LL128 need";
    if let LowLatency::SetToSimple(_) = low_latency {
        set_default(PROTO, "simple", why);
    }
    // Set the threshold only if need be, since it takes LL from NVLink too. It is 0 because older
    // NCCLs read -1 as no limit.
    if Protocols::from_env().sendrecv_uses_ll() {
        set_default(LL_THRESHOLD, "0", why);
    }
    let protocols = Protocols::from_env();
    let value = |name| environment::get(name).unwrap_or_default();
    if protocols.leaves_a_collective_none() {
        warn!(
            "{PROTO}={:?} allows none of LL, LL128 and simple: unset it, or set it to simple",
            value(PROTO)
        );
    } else if low_latency == LowLatency::UserAsks {
        warn!(
            "{PROTO}={:?} lets NCCL use LL or LL128, whose results can be wrong on this fabric: unset it, or set it to simple",
            value(PROTO)
        );
    }
    if protocols.sendrecv_uses_ll() {
        warn!(
            "{LL_THRESHOLD}={:?} lets send/recv use LL, whose results can be wrong on this fabric: unset it, or set it to 0",
            value(LL_THRESHOLD)
        );
    }
}
