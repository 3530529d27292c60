//! The lines that plugins log.
//!
//! NCCL's logger has no context argument, so all plugins in a process share one stream of lines.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_char};
use std::fmt;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::thread;

use super::lock;
use crate::{LogFlags, LogLevel, Logger};

/// One call of the logger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// How much the line matters.
    pub level: LogLevel,
    /// The subsystems under which NCCL would show it.
    pub flags: LogFlags,
    /// The formatted text, unescaped.
    pub text: String,
}

type Observer = dyn Fn(&Line) + Send + Sync;

static OBSERVERS: Mutex<Vec<Weak<Observer>>> = Mutex::new(Vec::new());

thread_local! {
    static LAST_WARNING: Cell<Option<String>> = const { Cell::new(None) };
}

/// Calls a function for each line, on the thread that logs it, until dropped.
#[must_use = "dropping a subscription ends it"]
pub struct Subscription {
    _observer: Arc<Observer>,
}

impl Subscription {
    /// Subscribes `observer`, which must neither panic nor call the plugin.
    pub fn new(observer: impl Fn(&Line) + Send + Sync + 'static) -> Self {
        let observer: Arc<Observer> = Arc::new(observer);
        let mut observers = lock(&OBSERVERS);
        observers.retain(|observer| observer.strong_count() > 0);
        observers.push(Arc::downgrade(&observer));
        Self {
            _observer: observer,
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").finish_non_exhaustive()
    }
}

/// Collects lines from now until it is dropped.
#[derive(Debug)]
pub struct Capture {
    lines: Arc<Mutex<Vec<Line>>>,
    _subscription: Subscription,
}

impl Capture {
    /// Collects what is logged on this thread, which keeps parallel tests apart.
    pub fn this_thread() -> Self {
        let owner = thread::current().id();
        Self::when(move || thread::current().id() == owner)
    }

    /// Collects what is logged on any thread, the plugin's own included.
    pub fn all_threads() -> Self {
        Self::when(|| true)
    }

    fn when(wanted: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let lines = Arc::new(Mutex::new(Vec::new()));
        let collected = Arc::clone(&lines);
        let subscription = Subscription::new(move |line| {
            if wanted() {
                lock(&collected).push(line.clone());
            }
        });
        Self {
            lines,
            _subscription: subscription,
        }
    }

    /// The lines so far.
    pub fn lines(&self) -> Vec<Line> {
        lock(&self.lines).clone()
    }

    /// The texts of the warnings so far.
    pub fn warnings(&self) -> Vec<String> {
        let lines = self.lines().into_iter();
        lines
            .filter(|line| line.level == LogLevel::WARN)
            .map(|line| line.text)
            .collect()
    }
}

/// The logger that feeds this module, for calling a table's `init` by hand.
pub fn logger() -> Logger {
    type Sink = unsafe extern "C" fn(LogLevel, LogFlags, *const c_char);
    unsafe extern "C" {
        fn multirail_logger_into(sink: Sink) -> Logger;
    }
    // SAFETY: the declaration matches `logger.c`, whose one global is written only here, once.
    static LOGGER: LazyLock<Logger> = LazyLock::new(|| unsafe { multirail_logger_into(publish) });
    *LOGGER
}

/// # Safety
///
/// `text` is a C string.
unsafe extern "C" fn publish(level: LogLevel, flags: LogFlags, text: *const c_char) {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned();
    let line = Line { level, flags, text };
    let observers: Vec<_> = lock(&OBSERVERS).iter().filter_map(Weak::upgrade).collect();
    for observer in observers {
        observer(&line);
    }
    if level == LogLevel::WARN {
        // A plugin may log while the thread exits, when no call is left to fail.
        let _ = LAST_WARNING.try_with(|last| last.set(Some(line.text)));
    }
}

/// The last warning on this thread that no error has carried yet.
pub(super) fn take_last_warning() -> Option<String> {
    LAST_WARNING.try_with(Cell::take).ok().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(level: LogLevel, number: i32) {
        let (file, format) = (c"file".as_ptr(), c"%s %d".as_ptr());
        // SAFETY: the arguments match the format.
        unsafe {
            logger()(
                level,
                LogFlags::NET,
                file,
                1,
                format,
                c"line".as_ptr(),
                number,
            )
        }
    }

    #[test]
    fn a_capture_sees_the_formatted_lines_of_its_threads() {
        let (mine, all) = (Capture::this_thread(), Capture::all_threads());
        log(LogLevel::INFO, 1);
        thread::spawn(|| log(LogLevel::WARN, 2)).join().unwrap();

        let expected = Line {
            level: LogLevel::INFO,
            flags: LogFlags::NET,
            text: "line 1".into(),
        };
        assert_eq!(mine.lines(), [expected]);
        assert!(all.warnings().contains(&"line 2".into()));
    }

    #[test]
    fn the_last_warning_is_given_once() {
        log(LogLevel::WARN, 3);
        log(LogLevel::WARN, 4);
        log(LogLevel::INFO, 5);
        assert_eq!(take_last_warning().as_deref(), Some("line 4"));
        assert_eq!(take_last_warning(), None);
    }
}
