//! Every variable: its field in [`Config`], its parser and its entry in [`SETTINGS`].

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use multirail_core::rail::MAX_RAILS;
use multirail_core::rdma::Protocol;
use multirail_fabric::Domain;

use super::syntax::{
    Count, File, Folder, IsAws, List, Microseconds, Name, OrNothing, ProtocolName, Size, SizeOrOff,
    Switch, Syntax, TimeOrOff,
};
use crate::ec2::InstanceDefaults;
use crate::environment::is_blank;
use crate::sysfs::Sysfs;

/// One variable.
#[doc(hidden)]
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
    pub(super) plain: fn(&str) -> Option<String>,
    apply: fn(&mut Config, &str) -> Option<()>,
}

impl Setting {
    /// The values that it takes, in words.
    pub fn allowed(&self) -> String {
        (self.allowed)()
    }

    pub(super) fn set(&self, config: &mut Config, value: &OsStr) -> Result<(), BadValue> {
        let applied = (value.to_str()).and_then(|text| (self.apply)(config, text.trim()));
        applied.ok_or_else(|| BadValue {
            name: self.name,
            value: value.into(),
            allowed: self.allowed(),
        })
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

/// Defines [`Config`] and [`SETTINGS`] from rows of `VARIABLE = "default" => field: Type, syntax;`.
macro_rules! settings {
    ($(#[doc = $meaning:literal] $name:ident = $default:literal => $vis:vis $field:ident: $type:ty, $syntax:expr;)*) => {
        /// Everything that can be set. [`Default`] ignores the environment and the platform.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        pub struct Config {
            $(
                #[doc = $meaning]
                #[doc = concat!("\n\nSet by `", stringify!($name), "`.")]
                $vis $field: $type,
            )*
            /// The only libfabric provider to ask. Users set libfabric's own `FI_PROVIDER`, which
            /// applies as well.
            pub provider: Option<String>,
            /// Whether a receive's tag is its sender's rank, for errors and stall reports to name.
            pub tags_are_ranks: bool,
            /// Whether closing a connection while others have requests that are not yet reported done
            /// is part of an abort, as it is under NCCL. Peers' errors then say so.
            pub closes_together: bool,
            /// Whether a send that is done has always reached the peer. NCCL does not need that.
            pub confirms_sends: bool,
            /// On EC2, the row whose defaults have been applied.
            pub(crate) instance_defaults: Option<&'static InstanceDefaults>,
        }

        impl Default for Config {
            fn default() -> Self {
                Self {
                    $($field: $syntax.parse($default).expect("every default parses"),)*
                    provider: None,
                    tags_are_ranks: false,
                    closes_together: false,
                    confirms_sends: true,
                    instance_defaults: None,
                }
            }
        }

        /// Every variable that has an effect.
        #[doc(hidden)]
        pub const SETTINGS: &[Setting] = &[$(
            Setting {
                name: stringify!($name),
                default: $default,
                meaning: $meaning.trim_ascii(),
                allowed: || $syntax.allowed(),
                plain: |text| $syntax.plain(text),
                apply: |config, text| $syntax.parse(text).map(|value| config.$field = value),
            },
        )*];
    };
}

settings! {
    /// The protocol that carries the traffic. If unset, RDMA where the NIC has writes of its own.
    OFI_NCCL_PROTOCOL = "" => pub protocol: Option<Protocol>, ProtocolName;
    /// Rails per device under RDMA, by dropping or repeating NICs. 0 gives one rail per NIC.
    OFI_NCCL_FORCE_NUM_RAILS = "0" => pub force_num_rails: usize, Count(0..=MAX_RAILS);
    /// Whether a dead rail's traffic moves to the others, rather than failing its connections.
    MULTIRAIL_FAILOVER = "yes" => pub failover: bool, Switch;
    /// The shortest message to stripe.
    OFI_NCCL_MIN_STRIPE_SIZE = "128K" => pub stripe_bytes_min: usize, Size(1..=1 << 40);
    /// The longest message that may be sent before its receive is posted. More than 8K counts as 8K.
    OFI_NCCL_EAGER_MAX_SIZE = "8K" => pub eager_bytes_max: Option<usize>, SizeOrOff(Size(0..=1 << 40));
    /// Entries in each rail's completion queue, which bound the receives that connections can open ahead of their first.
    OFI_NCCL_CQ_SIZE = "12288" => pub queue_depth: usize, Size(Domain::MIN_QUEUE_DEPTH..=1 << 24);
    /// Whether rails that can fence send their messages in EFA's low-latency class.
    OFI_NCCL_USE_LOW_LATENCY_TC = "yes" => pub use_low_latency_class: bool, Switch;
    /// Whether to register memory anew each time, rather than through the cache.
    OFI_NCCL_MR_CACHE_DISABLE = "no" => pub mr_cache_disabled: bool, Switch;
    /// The network latency to tell NCCL, in microseconds. If unset, 0.
    OFI_NCCL_NET_LATENCY = "" => pub net_latency_us: Option<f32>, Microseconds;

    /// A CSV table that chooses the algorithm and protocol of NCCL's collectives.
    MULTIRAIL_TUNING = "" => pub tuning_table: Option<PathBuf>, OrNothing(File);
    /// Which of AWS's tuners to ask: `REGION`, `MODEL`, or `INTERNAL` for neither. If unset, `REGION`.
    OFI_NCCL_TUNER_TYPE = "" => pub(crate) aws_tuner_type: Option<String>, Name;
    /// The channels that AWS's `MODEL` tuner assumes.
    OFI_NCCL_TUNER_NUM_CHANNELS = "" => pub(crate) aws_model_channels: Option<usize>, OrNothing(Count(0..=1024));
    /// The microseconds that AWS's `MODEL` tuner adds to each hop under Simple.
    OFI_NCCL_TUNER_NET_COMP_OVERHEAD = "" => pub(crate) aws_model_overhead_us: Option<usize>, OrNothing(Count(0..=1_000_000));

    /// Up to 4 IP interfaces or NICs that form the only device, in rail order.
    MULTIRAIL_INTERFACES = "" => pub interfaces: Vec<String>, List;
    /// Whether to leave out the NICs that have no GPU on their PCI switch, unless that is all of them.
    OFI_NCCL_SKIP_NICS_WITHOUT_ACCEL_AT_SAME_PCI_LEVEL = "no" => pub skip_nics_without_gpu: bool, Switch;
    /// How many devices each NIC is listed as, under SENDRECV without GPUDirect. 0 is one.
    OFI_NCCL_NIC_DUP_CONNS = "0" => pub duplicate_connections: usize, Count(0..=32);
    /// libfabric's own filter on providers. If unset, only `efa` is asked on EC2, and all elsewhere.
    FI_PROVIDER = "" => pub(crate) provider_filter: Option<String>, Name;
    /// The only IP interface to use, even if it is on the list of those to skip.
    FI_TCP_IFACE = "" => pub tcp_interface: Option<String>, Name;
    /// IP interfaces to skip.
    OFI_NCCL_EXCLUDE_TCP_IF = "lo,docker0" => pub excluded_tcp_interfaces: Vec<String>, List;
    /// Whether IPv6 addresses may be used.
    OFI_NCCL_USE_IPV6_TCP = "no" => pub use_ipv6_tcp: bool, Switch;

    /// Whether GPU memory is registered only by its address, never through a dmabuf.
    OFI_NCCL_DISABLE_DMABUF = "no" => pub dmabuf_disabled: bool, Switch;
    /// Whether to leave out the flush after a receive into GPU memory.
    OFI_NCCL_GDR_FLUSH_DISABLE = "no" => pub gdr_flush_disabled: bool, Switch;
    /// Whether to flush by a call to CUDA, rather than by a read on each rail.
    OFI_NCCL_CUDA_FLUSH_ENABLE = "no" => pub cuda_flush_enabled: bool, Switch;
    /// Whether to carry on without GPUDirect on an instance type that should have it.
    OFI_NCCL_DISABLE_GDR_REQUIRED_CHECK = "no" => pub gpudirect_check_disabled: bool, Switch;

    /// Whether EC2's defaults apply (`AWS`) or not (`Default`). If unset, they apply on EC2.
    OFI_NCCL_PLATFORM = "" => pub(crate) is_aws: Option<bool>, IsAws;
    /// The EC2 instance type to assume, in place of the machine's own.
    OFI_NCCL_FORCE_PRODUCT_NAME = "" => pub(crate) forced_instance_type: Option<String>, Name;
    /// Where to read the instance type and the NICs' GUIDs and paths, for a container or a simulator.
    MULTIRAIL_SYSFS = "/sys" => pub sysfs: PathBuf, Folder;

    /// How long a request or a connect waits before one line says what for. It goes on waiting.
    MULTIRAIL_STALL_AFTER = "60s" => pub stall_after: Option<Duration>, TimeOrOff;
    /// A folder to write the engines' last events to when something stalls.
    MULTIRAIL_TRACE_DIR = "" => pub trace_folder: Option<PathBuf>, OrNothing(Folder);
    /// Whether to give Nsight Systems an NVTX range for each send, receive, advertisement and piece.
    MULTIRAIL_NVTX = "no" => pub nvtx: bool, Switch;
    /// Whether warnings are held to a few lines a minute. Off in one runtime is off in the process.
    MULTIRAIL_LIMIT_WARNINGS = "yes" => pub limit_warnings: bool, Switch;
    /// Whether the NCCL plugin says why on standard error and aborts, rather than return an error.
    OFI_NCCL_ABORT_ON_ERROR = "no" => pub abort_on_error: bool, Switch;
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
