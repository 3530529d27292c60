//! EC2's instance types, and the defaults that suit each.
//!
//! ```
//! use multirail::config::Protocol;
//! use multirail::platform::Instance;
//!
//! let instance = Instance::of_type(Some("p5en.48xlarge"));
//! assert_eq!(instance.platform.protocol, Some(Protocol::Rdma));
//! assert_eq!(instance.efa_nics, Some(16));
//! ```

mod table;
#[cfg(test)]
mod tests;

use glob::Pattern;

use self::table::EFA_NICS;
pub use self::table::PLATFORMS;
use crate::config::Protocol;
use crate::topology::Hidden;

/// An EC2 instance. [`Report`](crate::config::Report) says which this host is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Instance {
    /// Such as `p5.48xlarge`, unless the machine does not say.
    pub instance_type: Option<String>,
    /// Its row of [`PLATFORMS`].
    pub platform: &'static Platform,
    /// How many EFA NICs it has when all are attached, if that is known.
    pub efa_nics: Option<usize>,
}

impl Instance {
    /// Looks up an instance type, in any letter case.
    pub fn of_type(instance_type: Option<&str>) -> Self {
        let instance_type = instance_type.map(str::to_ascii_lowercase);
        let name = instance_type.as_deref().unwrap_or_default();
        let platform = PLATFORMS.iter().find(|platform| platform.covers(name));
        let nics = EFA_NICS.iter().find(|(listed, _)| *listed == name);
        Self {
            platform: platform.expect("the last row covers every name"),
            efa_nics: nics.map(|&(_, count)| count),
            instance_type,
        }
    }
}

/// The defaults for some instance types. Whatever the user sets wins over them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Platform {
    /// The instance types, as shell patterns.
    pub instance_types: &'static [&'static str],
    /// The protocol to use on EFA, or `None` for the best that the NICs can do.
    pub protocol: Option<Protocol>,
    /// The latency to tell NCCL, in microseconds.
    pub latency_us: f32,
    /// Whether it is an error if the host has a GPU that EFA cannot reach.
    pub requires_gpudirect: bool,
    /// How many times each NIC is listed under SENDRECV. 0 is once.
    pub duplicate_connections: usize,
    /// Whether NICs with no GPU on their PCI switch are left out.
    pub skips_nics_without_gpu: bool,
    /// Whether its EFA NICs keep the order that LL and LL128 need under RDMA, though they deny it.
    pub keeps_write_order: bool,
    nccl_defaults: &'static [&'static [Assignment]],
    /// Each NIC's speed, where old drivers report a wrong one.
    pub(crate) nic_mbps: Option<u32>,
    pub(crate) hidden: Option<Hidden>,
}

type Assignment = (&'static str, &'static str);

impl Platform {
    /// NCCL's own variables that the plugin sets, with their values.
    pub fn nccl_defaults(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        self.nccl_defaults.iter().copied().flatten().copied()
    }

    fn covers(&self, instance_type: &str) -> bool {
        let mut patterns = self.instance_types.iter().flat_map(|it| Pattern::new(it));
        patterns.any(|pattern| pattern.matches(instance_type))
    }
}
