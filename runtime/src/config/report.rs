//! Applies the user's variables over the instance type's defaults, and records where each value
//! came from.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;

use super::ignored::IGNORED;
use super::spelling;
use super::table::{BadValue, Config, SETTINGS, Setting};
use crate::ec2::{Instance, InstanceDefaults};
use crate::environment::is_blank;

/// Every setting's effective value and origin, and what else there is to say of an environment.
///
/// ```
/// use multirail::config::{Origin, Report};
///
/// let report = Report::new([("OFI_NCCL_FORCE_PRODUCT_NAME", "p5en.48xlarge")]);
/// let latency = report.variables.iter().find(|it| it.setting.name == "OFI_NCCL_NET_LATENCY");
/// assert_eq!(latency.map(|it| (&*it.value, it.origin)), Some(("35", Origin::Platform)));
/// ```
#[derive(Clone, Debug)]
#[doc(hidden)]
#[non_exhaustive]
pub struct Report {
    /// One for each of [`SETTINGS`], in that order.
    pub variables: Vec<Variable>,
    /// What this host is, unless it is not on EC2 or is told to ignore that.
    pub instance: Option<Instance>,
    /// NCCL's own variables for which the platform has a default.
    pub nccl_variables: Vec<NcclVariable>,
    /// The variables that are set and have no effect, by name.
    pub notes: Vec<Note>,
    config: Config,
    given: Given,
}

/// The variables that are not blank. They may hold secrets, so they are never shown.
#[derive(Clone, Default)]
struct Given(BTreeMap<String, OsString>);

impl fmt::Debug for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Given").finish_non_exhaustive()
    }
}

/// A setting, as it stands.
#[derive(Clone, Debug)]
#[doc(hidden)]
#[non_exhaustive]
pub struct Variable {
    /// Its name, meaning and allowed values.
    pub setting: &'static Setting,
    /// Its value without the space around it, or empty if it has none. It may be any text.
    pub value: String,
    /// Where that came from.
    pub origin: Origin,
    /// Why the user's value cannot be used, if it cannot.
    pub error: Option<BadValue>,
}

/// One of NCCL's variables. The plugin sets it, unless the user has.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub struct NcclVariable {
    /// Its name.
    pub name: &'static str,
    /// The value that NCCL will find. It may be any text.
    pub value: String,
    /// Where that came from: the user or the platform.
    pub origin: Origin,
}

/// Where a value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub enum Origin {
    /// The environment.
    User,
    /// The instance type's row of [`INSTANCE_DEFAULTS`](crate::ec2::INSTANCE_DEFAULTS).
    Platform,
    /// Neither.
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::User => "user",
            Self::Platform => "platform",
            Self::Default => "default",
        })
    }
}

/// A variable that is set and does nothing. It displays as one line of plain text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[non_exhaustive]
pub enum Note {
    /// It is one of [`IGNORED`].
    NoEffect {
        /// Its name.
        name: &'static str,
        /// Why it has no effect.
        reason: &'static str,
    },
    /// Its name is nearly that of a known one. Only this kind deserves a warning.
    Misspelt {
        /// Its name.
        name: String,
        /// The known one.
        suggestion: &'static str,
    },
    /// It has one of our prefixes, and is like no known one.
    Unknown {
        /// Its name.
        name: String,
    },
}

impl Note {
    fn about(name: &str) -> Option<Self> {
        let settings = SETTINGS.iter().map(|setting| setting.name);
        let ignored = (IGNORED.iter())
            .flat_map(|&(names, reason)| names.iter().map(move |&name| (name, reason)));
        if settings.clone().any(|known| known == name) {
            return None;
        }
        if let Some((name, reason)) = ignored.clone().find(|&(known, _)| known == name) {
            return Some(Self::NoEffect { name, reason });
        }
        let name = name.to_owned();
        match spelling::suggest(&name, settings.chain(ignored.map(|(name, _)| name))) {
            Some(suggestion) => Some(Self::Misspelt { name, suggestion }),
            None => spelling::has_our_prefix(&name).then_some(Self::Unknown { name }),
        }
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNKNOWN: &str = "is not a setting, and is ignored";
        match self {
            Self::NoEffect { name, reason } => write!(f, "{name} has no effect here: {reason}"),
            Self::Misspelt { name, suggestion } => {
                write!(f, "{name:?} {UNKNOWN}: did you mean {suggestion}?")
            }
            Self::Unknown { name } => write!(f, "{name:?} {UNKNOWN}"),
        }
    }
}

impl Config {
    /// Reads this process's environment, over the defaults of this host's platform.
    pub fn from_env() -> Result<Self, BadValue> {
        Report::from_env().config()
    }
}

impl Report {
    /// For this process's environment.
    pub fn from_env() -> Self {
        Self::new(std::env::vars_os())
    }

    /// For this host, if `environment` held these names and values.
    pub fn new(
        environment: impl IntoIterator<Item = (impl AsRef<OsStr>, impl Into<OsString>)>,
    ) -> Self {
        let mut given = BTreeMap::<String, OsString>::new();
        for (name, value) in environment {
            // If a name occurs twice, the first counts, as it does for `getenv`.
            let name = name.as_ref().to_string_lossy().into_owned();
            given.entry(name).or_insert(value.into());
        }
        given.retain(|_, value| !is_blank(value));

        let mut config = Config::default();
        let variables = SETTINGS.iter().map(|setting| {
            let value = given.get(setting.name);
            let (text, origin) = choose(value, (setting.default, Origin::Default));
            Variable {
                setting,
                value: text,
                origin,
                error: value.and_then(|value| setting.set(&mut config, value).err()),
            }
        });
        let mut report = Self {
            variables: variables.collect(),
            instance: instance(&config),
            nccl_variables: Vec::new(),
            notes: given.keys().filter_map(|name| Note::about(name)).collect(),
            config,
            given: Given::default(),
        };
        if let Some(defaults) = report.instance.as_ref().map(|it| it.defaults) {
            report.apply(defaults);
            let variables = defaults.nccl_defaults().map(|(name, default)| {
                let (value, origin) = choose(given.get(name), (default, Origin::Platform));
                NcclVariable {
                    name,
                    value,
                    origin,
                }
            });
            report.nccl_variables = variables.collect();
        }
        report.given = Given(given);
        report
    }

    /// The settings, or the first bad value.
    pub fn config(&self) -> Result<Config, BadValue> {
        match self.variables.iter().find_map(|it| it.error.clone()) {
            Some(error) => Err(error),
            None => Ok(self.config.clone()),
        }
    }

    /// The settings, with the default in place of each bad value.
    pub(crate) fn valid_settings(&self) -> &Config {
        &self.config
    }

    /// The value of any variable, unless it is blank.
    pub(crate) fn given(&self, name: &str) -> Option<&OsStr> {
        self.given.0.get(name).map(OsString::as_os_str)
    }

    /// aws-ofi-nccl's variables, each with a value that its tuner takes and that means the same to us.
    pub(crate) fn for_aws_tuner(&self) -> impl Iterator<Item = (&'static str, Option<OsString>)> {
        let text = |name| Some(self.given(name)?.to_str()?.trim());
        let settings = SETTINGS
            .iter()
            .filter(|it| it.name.starts_with("OFI_NCCL_"));
        let settings = settings.map(move |it| {
            (
                it.name,
                text(it.name).and_then(it.plain).map(OsString::from),
            )
        });
        let ignored = IGNORED.iter().flat_map(|(names, _)| *names);
        settings.chain(ignored.map(|&name| (name, None)))
    }

    fn apply(&mut self, defaults: &'static InstanceDefaults) {
        let config = &mut self.config;
        let filter = config.provider_filter.as_deref();
        let is_for_efa = filter.is_none_or(|filter| filter.eq_ignore_ascii_case("efa"));
        // Ask only for EFA. If that is broken, an ENA or a Mellanox NIC would take its place,
        // slowly and unnoticed.
        if filter.is_none() && config.interfaces.is_empty() {
            config.provider = Some("efa".into());
        }
        config.instance_defaults = Some(defaults);

        for variable in &mut self.variables {
            let value = match variable.setting.name {
                _ if variable.origin == Origin::User => None,
                "FI_PROVIDER" => config.provider.clone(),
                "OFI_NCCL_NET_LATENCY" => Some(defaults.latency_us.to_string()),
                _ if !is_for_efa => None,
                "OFI_NCCL_PROTOCOL" => defaults.protocol.map(|it| it.name().into()),
                "OFI_NCCL_NIC_DUP_CONNS" if defaults.duplicate_connections > 0 => {
                    Some(defaults.duplicate_connections.to_string())
                }
                "OFI_NCCL_SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL" => {
                    defaults.skips_nics_without_gpu.then(|| "yes".into())
                }
                _ => None,
            };
            if let Some(value) = value {
                variable.error = variable.setting.set(config, value.as_ref()).err();
                (variable.value, variable.origin) = (value, Origin::Platform);
            }
        }
    }
}

fn choose(given: Option<&OsString>, (default, origin): (&str, Origin)) -> (String, Origin) {
    match given {
        Some(value) => (value.to_string_lossy().trim().into(), Origin::User),
        None => (default.into(), origin),
    }
}

fn instance(config: &Config) -> Option<Instance> {
    let forced = config.forced_instance_type.clone();
    let is_ec2 = (config.is_aws).unwrap_or_else(|| forced.is_some() || config.sysfs().is_ec2());
    is_ec2.then(|| Instance::of_type(forced.or_else(|| config.sysfs().product_name()).as_deref()))
}
