//! The processes that stand for machines.

use std::{fs, io, process};

/// Names one of them: random bits above its process id. Never zero.
pub(crate) type Host = u64;

pub(crate) fn name_this_one() -> io::Result<Host> {
    let random = getrandom::u32().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(Host::from(random) << 32 | Host::from(process::id()))
}

pub(crate) fn process(host: Host) -> u32 {
    host as u32
}

/// Whether a signal or a debugger has stopped it, and its NICs' thread with it.
pub(crate) fn is_stopped(host: Host) -> bool {
    let status = fs::read(format!("/proc/{}/stat", process(host))).unwrap_or_default();
    // The state follows the name, which may itself hold brackets.
    let rest = status.rsplit(|&byte| byte == b')').next();
    matches!(rest, Some([b' ', b'T' | b't', ..]))
}
