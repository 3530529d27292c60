//! Routes the `log` crate, inside this library only, to NCCL's logger.
#![allow(unsafe_code)]

use std::ffi::{CString, c_int};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use log::{Level, LevelFilter, Log, Metadata, Record};
use multirail_nccl_abi::{LogFlags, LogLevel, Logger};

use crate::lock;

/// How often in a row the same warning is written before it is held back.
const REPEATS_MAX: u32 = 8;

/// How often it is written after that.
const REMINDER_PERIOD: Duration = Duration::from_secs(30);

static SINK: Sink = Sink {
    logger: Mutex::new(None),
    repeats: Mutex::new(None),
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

struct Sink {
    logger: Mutex<Option<Logger>>,
    repeats: Mutex<Option<Repeats>>,
}

/// The latest warning. A caller that polls a failing call must not fill the disk.
struct Repeats {
    text: String,
    count: u32,
    written_at: Instant,
}

impl Repeats {
    /// Whether to write `text` now.
    fn admit(latest: &mut Option<Self>, text: &str, now: Instant) -> bool {
        let Some(repeats) = latest.as_mut().filter(|repeats| repeats.text == text) else {
            *latest = Some(Self {
                text: text.to_owned(),
                count: 1,
                written_at: now,
            });
            return true;
        };
        repeats.count = repeats.count.saturating_add(1);
        let admitted = repeats.count <= REPEATS_MAX || now - repeats.written_at >= REMINDER_PERIOD;
        if admitted {
            repeats.written_at = now;
        }
        admitted
    }
}

/// One line of plain text, whatever names or values `text` quotes.
pub(crate) fn printable(text: &str) -> CString {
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
        let Some(logger) = *lock(&self.logger) else {
            return;
        };
        let text = format!("NET/OFI {}", record.args());
        let (level, flags) = match record.level() {
            Level::Error | Level::Warn
                if !Repeats::admit(&mut lock(&self.repeats), &text, Instant::now()) =>
            {
                return;
            }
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
        unsafe {
            logger(
                level,
                flags,
                file.as_ptr(),
                line,
                c"%s".as_ptr(),
                text.as_ptr(),
            )
        };
    }

    fn flush(&self) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_that_repeats_for_ever_is_written_twice_a_minute() {
        let (mut latest, start) = (None, Instant::now());
        let mut written_in = |seconds: std::ops::Range<u64>| {
            (seconds.start * 1000..seconds.end * 1000)
                .filter(|&ms| {
                    Repeats::admit(&mut latest, "same", start + Duration::from_millis(ms))
                })
                .count()
        };
        assert_eq!(written_in(0..10), 8);
        assert_eq!(written_in(10..130), 4);
        assert!(Repeats::admit(&mut latest, "other", start));
    }

    #[test]
    fn control_characters_stay_text() {
        assert_eq!(
            printable("a\n\0\x1b[2J é %n").to_str(),
            Ok(r"a\n\u{0}\u{1b}[2J é %n")
        );
    }
}
