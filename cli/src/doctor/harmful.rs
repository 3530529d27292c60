//! Values that do harm, each judged as the program that reads it parses it.

use multirail_nccl_abi::integer_param;

use super::host::Host;
use super::nccl::Nccl;
use super::report::Finding;

/// A variable, whether a value does harm, and the harm.
type Rule = (&'static str, fn(&str) -> bool, &'static str);

const ABORTS: &str = "makes libfabric abort the process";

/// Only libfabric's `efa` provider and rdma-core read these.
const HARM_EFA: [Rule; 3] = [
    (
        "FI_EFA_FORK_SAFE",
        // The plugin replaces a blank value.
        |value| !value.trim().is_empty() && switch(value) != Some(true),
        "is not on to libfabric, which lets EFA abort a process that forks, on an old kernel or rdma-core",
    ),
    (
        DEVICE_RDMA,
        |value| switch(value) == Some(false),
        "keeps EFA from reading and writing memory by itself",
    ),
    (
        "RDMAV_FORK_SAFE",
        |_| true,
        "is not the same as FI_EFA_FORK_SAFE, and AWS advises against it",
    ),
];

const STOP_EFA: [Rule; 6] = [
    (DEVICE_RDMA, |value| switch(value).is_none(), ABORTS),
    ("FI_EFA_IFACE", str::is_empty, ABORTS),
    ("FI_EFA_MTU_SIZE", |_| true, ABORTS),
    ("FI_EFA_RX_IOV_LIMIT", |_| true, ABORTS),
    ("FI_EFA_TX_IOV_LIMIT", |_| true, ABORTS),
    (
        "FI_EFA_TX_MIN_CREDITS",
        |value| integer_param(value) <= Some(0),
        ABORTS,
    ),
];

const HARM_ANY_HOST: [Rule; 6] = [
    (
        "FI_LOG_LEVEL",
        |value| value.eq_ignore_ascii_case("debug"),
        "floods the log",
    ),
    (
        "NCCL_DMABUF_ENABLE",
        |value| integer_param(value) == Some(0),
        "is 0 to NCCL, and keeps it from using dmabuf, without which GPUDirect may be off",
    ),
    (
        "NCCL_NET_GDR_LEVEL",
        |value| value == "LOC" || value.starts_with('0') && integer_param(value) == Some(0),
        "turns GPUDirect RDMA off",
    ),
    (
        "NCCL_P2P_DISABLE",
        |value| integer_param(value) == Some(1),
        "keeps the GPUs of a host from using NVLink",
    ),
    (
        "OFI_NCCL_GDR_FLUSH_DISABLE",
        |value| switch(value.trim()) == Some(true),
        "lets GPUs older than Hopper read data before it is there",
    ),
    (
        "OFI_NCCL_MR_CACHE_DISABLE",
        |value| switch(value.trim()) == Some(true),
        "registers memory anew each time",
    ),
];

/// Older releases of NCCL skip a word that they do not know.
const STOP_NCCL_FROM_2_24: [Rule; 2] = [
    (
        "NCCL_ALGO",
        |value| {
            !is_list_of(
                "Tree Ring CollNetDirect CollNetChain NVLS NVLSTree PAT",
                value,
            )
        },
        "has a word that NCCL does not know, so every communicator fails to start",
    ),
    (
        "NCCL_PROTO",
        // The plugin trims this one.
        |value| !is_list_of("LL LL128 Simple", value.trim()),
        "has a word that NCCL does not know, so every communicator fails to start",
    ),
];

const DEVICE_RDMA: &str = "FI_EFA_USE_DEVICE_RDMA";

pub(super) fn check(host: &Host, nccl: Option<&Nccl>) -> Vec<Finding> {
    let has_efa = !host.hardware.efa_nics.is_empty();
    let is_strict = nccl.is_none_or(Nccl::refuses_unknown_words);
    let broken = |rules: &'static [Rule], is_read: bool| {
        rules.iter().filter_map(move |&(name, does_harm, harm)| {
            let value = host.environment.get(name).filter(|_| is_read)?;
            let message = format!("{} {harm}", host.environment.quote(name));
            does_harm(&value.to_string_lossy())
                .then(|| Finding::failed(message, format!("unset {name}")))
        })
    };
    let failures = broken(&STOP_EFA, has_efa).chain(broken(&STOP_NCCL_FROM_2_24, is_strict));
    let warnings = broken(&HARM_EFA, has_efa).chain(broken(&HARM_ANY_HOST, true));
    (failures.chain(warnings.map(Finding::into_warning))).collect()
}

/// The fix, if it is a variable that keeps EFA from GPU memory.
pub(super) fn allow_device_rdma(host: &Host) -> Option<String> {
    let value = host.environment.get(DEVICE_RDMA)?.to_str()?;
    (switch(value) == Some(false)).then(|| format!("unset {DEVICE_RDMA}"))
}

/// libfabric takes these words, with no space around them.
fn switch(value: &str) -> Option<bool> {
    match &*value.to_ascii_lowercase() {
        "0" | "no" | "off" | "false" => Some(false),
        "1" | "yes" | "on" | "true" => Some(true),
        _ => None,
    }
}

/// Whether NCCL takes `value` for a list of `words`, as in `LL,Simple;allreduce:^LL`.
fn is_list_of(words: &str, value: &str) -> bool {
    const COLLECTIVES: &str = "Broadcast Reduce AllGather ReduceScatter AllReduce";
    let is_in = |words: &str, word: &str| words.split(' ').any(|it| it.eq_ignore_ascii_case(word));
    let entries = value.split(';').enumerate();
    entries
        .filter(|(_, it)| !it.is_empty())
        .all(|(place, entry)| {
            let mut parts = entry.split(':').filter(|it| !it.is_empty());
            let list = match (parts.next(), parts.next()) {
                (Some(collective), Some(list)) if is_in(COLLECTIVES, collective) => list,
                (Some(list), None) if place == 0 => list,
                _ => return false,
            };
            let mut listed = list.strip_prefix('^').unwrap_or(list).split(',');
            listed.all(|word| word.is_empty() || is_in(words, word))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_as_nccl_reads_it() {
        for value in ["", "ll,,Simple", "^LL;allreduce:LL;", "Reduce:^LL"] {
            assert!(is_list_of("LL Simple", value), "{value}");
        }
        for value in ["LL, Simple", "LL;Simple", "gather:LL", "LL,^Simple", "LL\r"] {
            assert!(!is_list_of("LL Simple", value), "{value}");
        }
    }
}
