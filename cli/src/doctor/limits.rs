//! Whether a job may lock the memory that it registers, and open the files that it needs.

use std::fs;

use super::host::Host;
use super::report::Finding;
use crate::units::format_bytes;

/// NCCL's host buffers take several MiB for each connection, and count once for each rail.
const ENOUGH_BYTES: usize = 1 << 30;
const CAP_IPC_LOCK: u32 = 14;
/// Linux's default. A job's sockets, GPUs and NICs take hundreds.
const ENOUGH_FILES: u64 = 1024;

pub(super) const RAISE_LOCKED_MEMORY: &str = "ulimit -l unlimited; that is --ulimit memlock=-1 for Docker, and LimitMEMLOCK=infinity for slurmd or containerd under systemd";
pub(super) const RAISE_OPEN_FILES: &str = "ulimit -n 65536; that is --ulimit nofile=65536 for Docker, and LimitNOFILE=65536 for slurmd or containerd under systemd";

fn field(host: &Host, file: &str, label: &str) -> Option<String> {
    let text = fs::read_to_string(host.root.join("proc/self").join(file)).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next().map(String::from)
}

fn open_files_max(host: &Host) -> Option<u64> {
    field(host, "limits", "Max open files")?.parse().ok()
}

pub(super) fn allows_few_files(host: &Host) -> bool {
    open_files_max(host).is_some_and(|limit| limit < ENOUGH_FILES)
}

pub(super) fn check_open_files(host: &Host) -> Finding {
    match open_files_max(host) {
        None => Finding::skipped("/proc does not give the limit"),
        Some(limit @ ENOUGH_FILES..) => Finding::ok(format!("limited to {limit}")),
        Some(limit) => Finding::warning(
            format!("limited to {limit}, which few jobs can start with"),
            RAISE_OPEN_FILES,
        ),
    }
}

pub(super) fn check_locked_memory(host: &Host) -> Finding {
    let Some(limit) = field(host, "limits", "Max locked memory") else {
        return Finding::skipped("/proc does not give the limit");
    };
    let Ok(bytes) = limit.parse() else {
        return Finding::ok(limit);
    };
    let limit = format!("limited to {}", format_bytes(bytes));
    let capabilities =
        field(host, "status", "CapEff:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    if bytes >= ENOUGH_BYTES {
        Finding::ok(limit)
    } else if host.hardware.efa_nics.is_empty() {
        Finding::skipped(format!("{limit}, but there is no EFA to need more"))
    } else {
        match capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1) {
            true => Finding::warning(
                format!(
                    "{limit}, which is too little for a job that lacks this process's CAP_IPC_LOCK"
                ),
                RAISE_LOCKED_MEMORY,
            ),
            false => Finding::failed(
                format!("{limit}, which is too little to register a job's buffers"),
                RAISE_LOCKED_MEMORY,
            ),
        }
    }
}
