//! Settings, from environment variables or from an embedder.
//!
//! One table defines every variable. [`Config`] holds the values, and [`Report`] says where each
//! came from.

mod report;
mod spelling;
mod syntax;
mod table;
#[cfg(test)]
mod tests;

use std::ffi::{OsStr, OsString};

pub use multirail_core::rdma::Protocol;

pub use self::report::{NcclVariable, Note, Origin, Report, Variable};
pub use self::table::{Config, IGNORED, SETTINGS};
use crate::sysfs::Sysfs;

/// One variable.
#[derive(Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The variable's name.
    pub name: &'static str,
    /// Its default as a user would type it, or empty if it has none.
    pub default: &'static str,
    /// What it means, in one line.
    pub meaning: &'static str,
    allowed: fn() -> String,
    apply: fn(&mut Config, &str) -> Option<()>,
}

impl Setting {
    /// The values that it takes, in words.
    pub fn allowed(&self) -> String {
        (self.allowed)()
    }

    fn set(&self, config: &mut Config, value: &OsStr) -> Result<(), BadValue> {
        let applied = (value.to_str()).and_then(|text| (self.apply)(config, text.trim()));
        applied.ok_or_else(|| BadValue {
            name: self.name,
            value: value.into(),
            allowed: self.allowed(),
        })
    }
}

/// Whether a variable with this value counts as unset.
pub fn is_blank(value: &OsStr) -> bool {
    value.to_string_lossy().trim().is_empty()
}

/// A variable whose value cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{name}={value:?} is not valid: expected {allowed}")]
#[non_exhaustive]
pub struct BadValue {
    /// The variable's name.
    pub name: &'static str,
    /// Its value, as it was given.
    pub value: OsString,
    /// The values that it takes, in words.
    pub allowed: String,
}

impl Config {
    /// One device with that many rails, over `tcp` on the loopback interface. For tests and trials.
    pub fn loopback(rails: usize) -> Self {
        Self {
            provider: Some("tcp".into()),
            tcp_interface: Some("lo".into()),
            force_num_rails: rails,
            ..Self::default()
        }
    }

    /// Reads this process's environment, over the defaults of this host's platform.
    pub fn from_env() -> Result<Self, BadValue> {
        Report::from_env().config()
    }

    /// Reads the variables that `source` has, and applies no platform's defaults. Space around a
    /// value is ignored, and an empty one counts as unset.
    ///
    /// ```
    /// use multirail::config::Config;
    ///
    /// let config = Config::parse(|name| (name == "OFI_NCCL_MIN_STRIPE_SIZE").then(|| "1MiB".into()))?;
    /// assert_eq!(config.stripe_bytes_min, 1 << 20);
    /// # Ok::<(), multirail::config::BadValue>(())
    /// ```
    pub fn parse(source: impl Fn(&str) -> Option<OsString>) -> Result<Self, BadValue> {
        let mut config = Self::default();
        for setting in SETTINGS {
            if let Some(value) = source(setting.name).filter(|value| !is_blank(value)) {
                setting.set(&mut config, &value)?;
            }
        }
        Ok(config)
    }

    pub(crate) fn sysfs(&self) -> Sysfs<'_> {
        Sysfs(&self.sysfs)
    }
}
