//! Settings, from environment variables or from an embedder.
//!
//! One table defines every variable: its field in [`Config`], its parser and its entry in
//! [`SETTINGS`].

mod syntax;
#[cfg(test)]
mod tests;

use std::ffi::OsString;

use multirail_core::rail::MAX_RAILS;
pub use multirail_core::rdma::Protocol;
use multirail_fabric::Domain;

use self::syntax::{
    Count, List, Microseconds, Name, ProtocolName, Size, SizeOrOff, Switch, Syntax,
};

/// Defines [`Config`] and [`SETTINGS`] from rows of `VARIABLE = "default" => field: Type, syntax;`.
macro_rules! settings {
    ($(#[doc = $meaning:literal] $name:ident = $default:literal => $field:ident: $type:ty, $syntax:expr;)*) => {
        /// Everything that can be set. [`Default`] ignores the environment.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Config {
            $(
                #[doc = $meaning]
                #[doc = concat!("\n\nSet by `", stringify!($name), "`.")]
                pub $field: $type,
            )*
            /// The only libfabric provider to ask. Users set libfabric's own `FI_PROVIDER`, which
            /// applies as well.
            pub provider: Option<String>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($field: $syntax.parse($default).expect("every default parses"),)*
                    provider: None,
                }
            }
        }

        /// Every variable that [`Config::parse`] reads.
        pub const SETTINGS: &[Setting] = &[$(
            Setting {
                name: stringify!($name),
                default: $default,
                meaning: $meaning.trim_ascii(),
                allowed: || $syntax.allowed(),
                apply: |config, text| $syntax.parse(text).map(|value| config.$field = value),
            },
        )*];
    };
}

settings! {
    /// The protocol that carries the traffic; if unset, RDMA where the NIC has writes of its own.
    OFI_NCCL_PROTOCOL = "" => protocol: Option<Protocol>, ProtocolName;
    /// Rails per device under RDMA, by dropping or repeating NICs; 0 gives one rail per NIC.
    OFI_NCCL_FORCE_NUM_RAILS = "0" => force_num_rails: usize, Count(0..=MAX_RAILS);
    /// Whether a dead rail's traffic moves to the others, rather than failing its connections.
    MULTIRAIL_FAILOVER = "yes" => failover: bool, Switch;
    /// The IP interfaces or NICs that form the only device, in rail order.
    MULTIRAIL_INTERFACES = "" => interfaces: Vec<String>, List;
    /// The only IP interface to use, even if it is on the list of those to skip.
    FI_TCP_IFACE = "" => tcp_interface: Option<String>, Name;
    /// IP interfaces to skip.
    OFI_NCCL_EXCLUDE_TCP_IF = "lo,docker0" => excluded_tcp_interfaces: Vec<String>, List;
    /// Whether IPv6 addresses may be used.
    OFI_NCCL_USE_IPV6_TCP = "no" => use_ipv6_tcp: bool, Switch;
    /// Whether to register memory anew each time, rather than through the cache.
    OFI_NCCL_MR_CACHE_DISABLE = "no" => mr_cache_disabled: bool, Switch;
    /// The shortest message to stripe.
    OFI_NCCL_MIN_STRIPE_SIZE = "128K" => stripe_bytes_min: usize, Size(1..=1 << 30);
    /// The longest message that may be sent before its receive is posted.
    OFI_NCCL_EAGER_MAX_SIZE = "8K" => eager_bytes_max: Option<usize>, SizeOrOff(Size(0..=8192));
    /// The number of entries in each rail's completion queue.
    OFI_NCCL_CQ_SIZE = "12288" => queue_depth: usize, Size(Domain::MIN_QUEUE_DEPTH..=1 << 24);
    /// Whether RDMA's control messages go in EFA's low-latency traffic class.
    OFI_NCCL_USE_LOW_LATENCY_TC = "yes" => use_low_latency_class: bool, Switch;
    /// Whether GPU memory is registered only by its address, never through a dmabuf.
    OFI_NCCL_DISABLE_DMABUF = "no" => dmabuf_disabled: bool, Switch;
    /// Whether to leave out the flush after a receive into GPU memory.
    OFI_NCCL_GDR_FLUSH_DISABLE = "no" => gdr_flush_disabled: bool, Switch;
    /// Whether to flush by a call to CUDA, rather than by a read on each rail.
    OFI_NCCL_CUDA_FLUSH_ENABLE = "no" => cuda_flush_enabled: bool, Switch;
    /// The network latency to tell NCCL, in microseconds.
    OFI_NCCL_NET_LATENCY = "" => net_latency_us: Option<f32>, Microseconds;
    /// Whether warnings are held to a few lines a minute. Off in one runtime is off in the process.
    MULTIRAIL_LIMIT_WARNINGS = "yes" => limit_warnings: bool, Switch;
    /// Whether the NCCL plugin aborts the process rather than return an error.
    OFI_NCCL_ABORT_ON_ERROR = "no" => abort_on_error: bool, Switch;
}

/// One variable.
#[derive(Debug)]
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

    /// Reads this process's environment.
    pub fn from_env() -> Result<Self, BadValue> {
        Self::parse(|name| std::env::var_os(name))
    }

    /// Reads the variables that `source` has. Space around a value is ignored, and an empty one
    /// counts as unset.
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
            let Some(value) = source(setting.name) else {
                continue;
            };
            let applied = value.to_str().and_then(|text| match text.trim() {
                "" => Some(()),
                text => (setting.apply)(&mut config, text),
            });
            applied.ok_or_else(|| BadValue {
                name: setting.name,
                value,
                allowed: setting.allowed(),
            })?;
        }
        Ok(config)
    }
}
