//! What the operator sees of a failed call: one line in NCCL's log, or an abort that says why.

use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, process};

use multirail_telemetry::{warn, warnings, without_sigxfsz};

use super::failure::{Cause, Code, Failure, Result};
use super::name::requested_name;
use crate::config::Config;

const ABORT_SETTING: &str = "OFI_NCCL_ABORT_ON_ERROR";

static ABORTS: AtomicBool = AtomicBool::new(false);

/// Reads `OFI_NCCL_ABORT_ON_ERROR` before the other settings, so that a bad value of those aborts too.
pub(super) fn read_abort_setting() -> Result {
    let config = Config::parse(|name| env::var_os(name).filter(|_| name == ABORT_SETTING))?;
    ABORTS.store(config.abort_on_error, Ordering::Relaxed);
    Ok(())
}

/// Logs that `call` has failed, unless that is logged already, and returns the code to give NCCL.
#[cold]
pub fn report(call: &str, failure: Failure) -> Code {
    let (code, cause) = (failure.code(), &*failure.0);
    if let Cause::Declined = cause {
        return code;
    }
    if ABORTS.load(Ordering::Relaxed) {
        // NCCL's logger is silent unless NCCL_DEBUG is set, and a crash must say why.
        let text = format!("{call} failed: {cause}. Aborting, as {ABORT_SETTING} is set");
        log::error!(target: warnings::TARGET, "{text}");
        write_to_stderr(&text);
        process::abort();
    }
    if !matches!(cause, Cause::Logged(_)) {
        _ = panic::catch_unwind(AssertUnwindSafe(|| log_failure(call, code, cause)));
    }
    code
}

/// Where monitors search aws-ofi-nccl's log for certain words, our line has those words too.
fn log_failure(call: &str, code: Code, cause: &Cause) {
    let topic = (call, code);
    match (call, cause) {
        ("the tuner's init", _) => warn_loudly(topic, &format!("{call} failed: {cause}")),
        ("init", _) => {
            let outcome = match requested_name() {
                _ if matches!(cause, Cause::Table(_)) => "NCCL will now fail too",
                Some(_) => "NCCL will now fail too, as NCCL_NET asks for this plugin",
                None => {
                    "NCCL will now use sockets, which are far slower, unless it finds InfiniBand. \
                     NCCL_NET=Libfabric makes it fail instead"
                }
            };
            let text = format!(
                "init failed: {cause}. {outcome}. \
                 (This is multirail's form of \"aws-ofi-nccl initialization failed\".)"
            );
            warn_loudly(topic, &text);
        }
        (_, Cause::Proxy(_)) => {
            let text = format!(
                "one-sided {call} failed: {cause}. NCCL's proxy thread stops at this error and may \
                 not report it, so if the job hangs, even in ncclCommAbort, end the process"
            );
            warn_loudly(topic, &text);
        }
        ("test", Cause::Connection(..) | Cause::Transfer(_)) => {
            warn!(topic: topic, "Request from NCCL completed with error: test failed: {cause}");
        }
        _ => warn!(topic: topic, "{call} failed: {cause}"),
    }
}

/// Warns, on standard error too if NCCL would not show it.
fn warn_loudly(topic: (&str, Code), text: &str) {
    warn!(topic: topic, "{text}");
    if !nccl_shows_warnings() {
        write_to_stderr(text);
    }
}

/// Whether NCCL's logger writes warnings out. By default it drops them.
fn nccl_shows_warnings() -> bool {
    let level = env::var("NCCL_DEBUG").unwrap_or_default();
    ["WARN", "INFO", "ABORT", "TRACE"].contains(&&*level.to_ascii_uppercase())
}

/// Writes the line with one system call, so that the lines of several ranks do not mix.
fn write_to_stderr(text: &str) {
    let line = format!("multirail: {}\n", printable(text));
    _ = without_sigxfsz(|| io::stderr().write_all(line.as_bytes()));
}

/// Makes one line of plain text, with no NUL, whatever names or values `text` quotes.
pub fn printable(text: &str) -> String {
    let escape = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.into(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(printable("a\n\0\x1b[2J é %n"), r"a\n\u{0}\u{1b}[2J é %n");
    }
}
