//! Counts, sizes and durations, as people write them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Such as `1 NIC` or `2 NICs`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Reads `8`, `4K` or `1MiB`. Every unit is a power of 1024.
pub(crate) fn parse_bytes(text: &str) -> Result<usize> {
    let bytes = parse_size::Config::new()
        .with_binary()
        .parse_size(text.trim());
    Ok(bytes
        .context("expected a size such as 8, 4K or 1MiB")?
        .try_into()?)
}

/// Writes a size in the largest unit that keeps it exact.
pub fn format_bytes(bytes: usize) -> String {
    let units = [(1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")];
    let fits = |&(scale, _): &(usize, _)| bytes >= scale && bytes.is_multiple_of(scale);
    let (scale, unit) = units.into_iter().find(fits).unwrap_or((1, "B"));
    format!("{} {unit}", bytes / scale)
}

/// Reads `500ms`, `2min`, or a bare number of seconds.
pub(crate) fn parse_duration(text: &str) -> Result<Duration> {
    let duration = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let duration = duration.context("expected a duration such as 500ms, 2s or 1min")?;
    ensure!(!duration.is_zero(), "expected more than no time");
    Ok(duration)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_typed() {
        for (text, bytes) in [
            ("0", 0),
            (" 8 ", 8),
            ("4K", 4096),
            ("4kb", 4096),
            ("1.5 MiB", 3 << 19),
        ] {
            assert_eq!(parse_bytes(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "K", "-1", "4Q", "99999999999T"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_written_exactly() {
        let written = [0, 1000, 4096, 4097, 1536 << 10, 1 << 30].map(format_bytes);
        assert_eq!(
            written,
            ["0 B", "1000 B", "4 KiB", "4097 B", "1536 KiB", "1 GiB"]
        );
    }

    #[test]
    fn durations_are_read_as_typed() {
        for (text, millis) in [("2", 2000), ("0.5", 500), ("250ms", 250), ("1min", 60_000)] {
            assert_eq!(
                parse_duration(text).unwrap(),
                Duration::from_millis(millis),
                "{text}"
            );
        }
        for text in ["", "0", "0s", "-1", "nan", "inf", "soon"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
