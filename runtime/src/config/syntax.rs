//! The kinds of value that settings take.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use multirail_core::rdma::Protocol;

/// How one kind of value is written.
pub(super) trait Syntax {
    type Value;

    /// Reads `text`, which has no space around it. It is empty only as a setting's default.
    fn parse(&self, text: &str) -> Option<Self::Value>;

    /// What may be written, to follow the word "expected".
    fn allowed(&self) -> String;

    /// The same value as aws-ofi-nccl takes it, with no word or unit. `None` if it is not valid.
    fn plain(&self, text: &str) -> Option<String> {
        self.parse(text).map(|_| text.into())
    }
}

pub(super) struct Switch;

impl Syntax for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match &*text.to_ascii_lowercase() {
            "yes" | "y" | "on" | "true" => Some(true),
            "no" | "n" | "off" | "false" => Some(false),
            number => number.parse::<i64>().ok().map(|number| number != 0),
        }
    }

    fn allowed(&self) -> String {
        "yes or no, on or off, true or false, 1 or 0".into()
    }

    fn plain(&self, text: &str) -> Option<String> {
        Some(u8::from(self.parse(text)?).to_string())
    }
}

pub(super) struct Count(pub(super) RangeInclusive<usize>);

impl Syntax for Count {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        text.parse().ok().filter(|count| self.0.contains(count))
    }

    fn allowed(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }
}

pub(super) struct Size(pub(super) RangeInclusive<usize>);

impl Syntax for Size {
    type Value = usize;

    fn parse(&self, text: &str) -> Option<usize> {
        let size = parse_size::Config::new()
            .with_binary()
            .parse_size(text)
            .ok()?;
        size.try_into().ok().filter(|size| self.0.contains(size))
    }

    fn allowed(&self) -> String {
        let (least, most) = (self.0.start(), self.0.end());
        let unit = (most.trailing_zeros() as usize / 10).min(4);
        let (most, unit) = (most >> (10 * unit), ["", "K", "M", "G", "T"][unit]);
        format!("a size from {least} to {most}{unit}, such as 4096, 4K or 4KiB")
    }

    fn plain(&self, text: &str) -> Option<String> {
        Some(self.parse(text)?.to_string())
    }
}

pub(super) struct SizeOrOff(pub(super) Size);

impl Syntax for SizeOrOff {
    type Value = Option<usize>;

    fn parse(&self, text: &str) -> Option<Option<usize>> {
        if text == "-1" || text.eq_ignore_ascii_case("off") {
            return Some(None);
        }
        self.0.parse(text).map(Some)
    }

    fn allowed(&self) -> String {
        format!("-1 for off, or {}", self.0.allowed())
    }

    fn plain(&self, text: &str) -> Option<String> {
        let size = self.parse(text)?;
        Some((size.map_or(-1, |size| size.try_into().unwrap_or(i32::MAX))).to_string())
    }
}

pub(super) struct Microseconds;

impl Syntax for Microseconds {
    type Value = Option<f32>;

    fn parse(&self, text: &str) -> Option<Option<f32>> {
        if text.is_empty() {
            return Some(None);
        }
        let text = text.to_ascii_lowercase();
        let number: f32 = text
            .strip_suffix("us")
            .unwrap_or(&text)
            .trim_end()
            .parse()
            .ok()?;
        (number.is_finite() && number >= 0.0).then_some(Some(number))
    }

    fn allowed(&self) -> String {
        "a number of microseconds, such as 75 or 12.5".into()
    }

    fn plain(&self, text: &str) -> Option<String> {
        Some(self.parse(text)??.to_string())
    }
}

pub(super) struct TimeOrOff;

impl Syntax for TimeOrOff {
    type Value = Option<Duration>;

    fn parse(&self, text: &str) -> Option<Option<Duration>> {
        let time = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
            Err(_) if Switch.parse(text) == Some(false) => Duration::ZERO,
            Err(_) => humantime::parse_duration(&text.to_ascii_lowercase()).ok()?,
        };
        Some(Some(time).filter(|time| !time.is_zero()))
    }

    fn allowed(&self) -> String {
        "0 for off, a number of seconds, or a time such as 500ms, 90s or 5min".into()
    }
}

/// For a setting that has no default.
pub(super) struct OrNothing<S>(pub(super) S);

impl<S: Syntax> Syntax for OrNothing<S> {
    type Value = Option<S::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        match text {
            "" => Some(None),
            _ => self.0.parse(text).map(Some),
        }
    }

    fn allowed(&self) -> String {
        self.0.allowed()
    }
}

/// The name of a provider, an interface or an instance type. It keeps its case.
pub(super) struct Name;

impl Syntax for Name {
    type Value = Option<String>;

    fn parse(&self, text: &str) -> Option<Option<String>> {
        Some((!text.is_empty()).then(|| text.into()))
    }

    fn allowed(&self) -> String {
        "a name".into()
    }
}

pub(super) struct Folder;

impl Syntax for Folder {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Option<PathBuf> {
        Some(PathBuf::from(text)).filter(|path| path.is_absolute())
    }

    fn allowed(&self) -> String {
        "an absolute path".into()
    }
}

pub(super) struct File;

impl Syntax for File {
    type Value = PathBuf;

    fn parse(&self, text: &str) -> Option<PathBuf> {
        Some(text.into())
    }

    fn allowed(&self) -> String {
        "a path".into()
    }
}

pub(super) struct IsAws;

impl Syntax for IsAws {
    type Value = Option<bool>;

    fn parse(&self, text: &str) -> Option<Option<bool>> {
        match &*text.to_ascii_lowercase() {
            "" => Some(None),
            "aws" => Some(Some(true)),
            "default" => Some(Some(false)),
            _ => None,
        }
    }

    fn allowed(&self) -> String {
        "AWS or Default".into()
    }
}

pub(super) struct List;

impl Syntax for List {
    type Value = Vec<String>;

    fn parse(&self, text: &str) -> Option<Vec<String>> {
        let names = text.split(|letter: char| letter == ',' || letter.is_whitespace());
        Some(
            names
                .filter(|name| !name.is_empty())
                .map(String::from)
                .collect(),
        )
    }

    fn allowed(&self) -> String {
        "names, separated by commas".into()
    }
}

pub(super) struct ProtocolName;

impl Syntax for ProtocolName {
    type Value = Option<Protocol>;

    fn parse(&self, text: &str) -> Option<Option<Protocol>> {
        let mut all = Protocol::ALL.iter().copied();
        let named = all.find(|protocol| text.eq_ignore_ascii_case(protocol.name()));
        (named.is_some() || text.is_empty()).then_some(named)
    }

    fn allowed(&self) -> String {
        let names: Vec<_> = Protocol::ALL
            .iter()
            .map(|protocol| protocol.name())
            .collect();
        names.join(" or ")
    }
}
