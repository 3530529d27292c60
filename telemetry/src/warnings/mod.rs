//! Holds all of multirail's warnings to a few lines a minute, whichever logger gets them.
//!
//! Use [`warn!`](crate::warn) in place of `log`'s. The limit is one for the whole process, so that many faults
//! at once cannot add up to a flood. What it hides is counted, and summarised later.

mod limiter;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::Instant;
use std::{fmt, iter};

pub use log::Level;
use log::Record;

use self::limiter::{Limiter, Line};

/// The target of each record that the limit has let through.
pub const TARGET: &str = "multirail";

static LIMITER: LazyLock<Mutex<Limiter>> =
    LazyLock::new(|| Mutex::new(Limiter::new(Instant::now())));
static IS_LIFTED: AtomicBool = AtomicBool::new(false);
/// Lets [`tick`] skip the lock while no line is hidden.
static HAS_HIDDEN: AtomicBool = AtomicBool::new(false);

/// As [`log::warn!`], within the limit.
///
/// The lines from one place in the source count as one kind, whatever they say. A leading
/// `topic: value,` makes a kind of each value, of which there must be few.
#[macro_export]
macro_rules! warn {
    (topic: $topic:expr, $($text:tt)+) => {
        $crate::warnings::submit($crate::warnings::Level::Warn, (file!(), line!()), $topic, format_args!($($text)+))
    };
    ($($text:tt)+) => { $crate::warn!(topic: (), $($text)+) };
}

/// Logs `text`, which comes from that file and line, unless the limit hides it.
#[cold]
pub fn submit(
    level: Level,
    location: (&'static str, u32),
    topic: impl Hash,
    text: fmt::Arguments<'_>,
) {
    let line = || Line {
        level,
        location,
        text: text.to_string(),
    };
    if IS_LIFTED.load(Ordering::Relaxed) {
        return write(line());
    }
    let mut kind = DefaultHasher::new();
    (location, topic).hash(&mut kind);
    let admitted = with_limiter(|limiter, now| limiter.admit(kind.finish(), line, now));
    admitted.into_iter().for_each(write);
    tick();
}

/// Logs a summary of hidden lines if one is due. Call it often, since after a flood has ended no
/// warning does so.
pub fn tick() {
    if HAS_HIDDEN.load(Ordering::Relaxed) {
        with_limiter(Limiter::due_summary)
            .into_iter()
            .for_each(write);
    }
}

/// Logs summaries of hidden lines now, as far as the limit allows. Call it when the ticks end.
pub fn flush() {
    iter::from_fn(|| with_limiter(Limiter::summary)).for_each(write);
}

/// Lets every warning through from now on.
pub fn lift_limit() {
    IS_LIFTED.store(true, Ordering::Relaxed);
}

fn with_limiter<T>(work: impl FnOnce(&mut Limiter, Instant) -> T) -> T {
    let mut limiter = LIMITER.lock().unwrap_or_else(PoisonError::into_inner);
    let result = work(&mut limiter, Instant::now());
    HAS_HIDDEN.store(limiter.has_hidden(), Ordering::Relaxed);
    result
}

fn write(
    Line {
        level,
        location,
        text,
    }: Line,
) {
    if level <= log::max_level() {
        log::logger().log(
            &Record::builder()
                .level(level)
                .target(TARGET)
                .file_static(Some(location.0))
                .line(Some(location.1))
                .args(format_args!("{text}"))
                .build(),
        );
    }
}
