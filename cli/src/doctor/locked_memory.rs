//! Whether a job may lock the memory that it registers.

use std::fs;

use super::host::Host;
use super::report::Finding;
use crate::units::format_bytes;

/// NCCL's host buffers take several MiB for each connection, and count once for each rail.
const ENOUGH_BYTES: usize = 1 << 30;
const CAP_IPC_LOCK: u32 = 14;

pub(super) fn check(host: &Host) -> Finding {
    let field = |file, label| {
        let text = fs::read_to_string(host.root.join("proc/self").join(file)).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(String::from)
    };
    let Some(limit) = field("limits", "Max locked memory") else {
        return Finding::skipped("/proc does not give the limit");
    };
    let Ok(bytes) = limit.parse() else {
        return Finding::ok(limit);
    };
    let limit = format!("limited to {}", format_bytes(bytes));
    let capabilities =
        field("status", "CapEff:").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    if bytes >= ENOUGH_BYTES {
        Finding::ok(limit)
    } else if host.hardware.efa_nics.is_empty() {
        Finding::skipped(format!("{limit}, but there is no EFA to need more"))
    } else {
        let fix = "ulimit -l unlimited; that is --ulimit memlock=-1 for Docker, and LimitMEMLOCK=infinity for slurmd or containerd under systemd";
        match capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1) {
            true => Finding::warning(
                format!(
                    "{limit}, which is too little for a job that lacks this process's CAP_IPC_LOCK"
                ),
                fix,
            ),
            false => Finding::failed(
                format!("{limit}, which is too little to register a job's buffers"),
                fix,
            ),
        }
    }
}
