//! Routes the `log` crate, inside this library only, to NCCL's logger.
#![allow(unsafe_code)]

use std::env;
use std::ffi::{CString, c_int};
use std::io::{self, Write};
use std::sync::Mutex;

use log::{Level, LevelFilter, Log, Metadata, Record};
use multirail_nccl_abi::{LogFlags, LogLevel, Logger};
use multirail_telemetry::without_sigxfsz;

use crate::lock;

static SINK: Sink = Sink {
    logger: Mutex::new(None),
};

/// Sends all lines from now on to `logger`. With none, they stay where they were going.
pub(crate) fn install(logger: Option<Logger>) {
    if logger.is_some() {
        *lock(&SINK.logger) = logger;
    }
    // It fails only because an earlier `init` has done it.
    _ = log::set_logger(&SINK);
    log::set_max_level(LevelFilter::Info);
}

/// Whether NCCL's logger writes warnings out. By default it drops them.
pub(crate) fn shows_warnings() -> bool {
    let level = env::var("NCCL_DEBUG").unwrap_or_default();
    ["WARN", "INFO", "ABORT", "TRACE"].contains(&&*level.to_ascii_uppercase())
}

/// For what must be seen whatever NCCL's logger does. One write keeps the ranks' lines apart.
pub(crate) fn write_to_stderr(text: &str) {
    let line = [b"multirail: ", printable(text).as_bytes(), b"\n"].concat();
    _ = without_sigxfsz(|| io::stderr().write_all(&line));
}

struct Sink {
    logger: Mutex<Option<Logger>>,
}

/// One line of plain text, whatever names or values `text` quotes.
fn printable(text: &str) -> CString {
    let escaped: String = text
        .chars()
        .map(|c| {
            if c.is_control() {
                c.escape_default().to_string()
            } else {
                c.into()
            }
        })
        .collect();
    CString::new(escaped).expect("NUL is escaped")
}

impl Log for Sink {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        if record.level() <= Level::Warn && record.target() != multirail_telemetry::warnings::TARGET
        {
            // It was made past the limit, which sends it back here if it may be written.
            let file = record.file_static().unwrap_or("multirail");
            let place = (file, record.line().unwrap_or(0));
            return multirail_telemetry::warnings::submit(
                record.level(),
                place,
                (),
                *record.args(),
            );
        }
        let Some(logger) = *lock(&self.logger) else {
            return;
        };
        let text = format!("NET/OFI {}", record.args());
        let (level, flags) = match record.level() {
            // NCCL filters even warnings by subsystem, and hides NET by default.
            Level::Error | Level::Warn => (LogLevel::WARN, LogFlags::ALL),
            _ => (LogLevel::INFO, LogFlags::INIT | LogFlags::NET),
        };
        let (file, text) = (
            printable(record.file().unwrap_or("multirail")),
            printable(&text),
        );
        let line = record.line().unwrap_or(0) as c_int;
        // SAFETY: the logger formats as `printf` does, and the format takes the one C string given.
        without_sigxfsz(|| unsafe {
            logger(
                level,
                flags,
                file.as_ptr(),
                line,
                c"%s".as_ptr(),
                text.as_ptr(),
            )
        });
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(
            printable("a\n\0\x1b[2J é %n").to_str(),
            Ok(r"a\n\u{0}\u{1b}[2J é %n")
        );
    }
}
