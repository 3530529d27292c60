//! Routes the `log` crate, inside this library only, to NCCL's logger.
//!
//! Logging is blocking. A data call logs only when it fails.
//!
//! # Trusted
//!
//! NCCL's logger formats as `printf` does, and may be called from any thread.
//!
//! # Evidence
//!
//! It gets a fixed format and one C string: `multirail`'s unit test `control_characters_stay_text`.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{Level, LevelFilter, Log, Metadata, Record};
use multirail::nccl;
use multirail_nccl_abi::{LogFlags, LogLevel, Logger};
use multirail_telemetry::{warnings, without_sigxfsz};

static SINK: Sink = Sink(Mutex::new(None));

/// Sends all lines from now on to `logger`. With `None`, they keep going where they went.
pub(crate) fn install(logger: Option<Logger>) {
    if logger.is_some() {
        *SINK.logger() = logger;
    }
    // This fails only if an earlier `init` has done it.
    _ = log::set_logger(&SINK);
    log::set_max_level(LevelFilter::Info);
}

struct Sink(Mutex<Option<Logger>>);

impl Sink {
    fn logger(&self) -> MutexGuard<'_, Option<Logger>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Log for Sink {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let line = record.line().unwrap_or(0);
        if record.level() <= Level::Warn && record.target() != warnings::TARGET {
            // This warning bypassed the limiter, which sends it back here if it may be written.
            let place = (record.file_static().unwrap_or("multirail"), line);
            return warnings::submit(record.level(), place, (), *record.args());
        }
        let Some(logger) = *self.logger() else {
            return;
        };
        let (level, flags) = match record.level() {
            // NCCL filters even warnings by subsystem, and hides NET by default.
            Level::Error | Level::Warn => (LogLevel::WARN, LogFlags::ALL),
            _ => (LogLevel::INFO, LogFlags::INIT | LogFlags::NET),
        };
        let file = c_string(record.file().unwrap_or("multirail"));
        let text = c_string(&format!("NET/OFI {}", record.args()));
        let (line, format) = (line as c_int, c"%s".as_ptr());
        // SAFETY: the logger formats as `printf` does, and the format takes the one C string given.
        without_sigxfsz(|| unsafe {
            logger(level, flags, file.as_ptr(), line, format, text.as_ptr())
        });
    }

    fn flush(&self) {}
}

fn c_string(text: &str) -> CString {
    CString::new(nccl::printable(text)).expect("NUL is escaped")
}
