//! EC2's instance types, and the defaults that suit each.
//!
//! ```
//! use multirail::config::Protocol;
//! use multirail::ec2::Instance;
//!
//! let instance = Instance::of_type(Some("p5en.48xlarge"));
//! assert_eq!(instance.defaults.protocol, Some(Protocol::Rdma));
//! assert_eq!(instance.efa_nics, Some(16));
//! ```

mod table;
#[cfg(test)]
mod tests;

use self::table::{EFA_NICS, WITHOUT_GPUDIRECT, matches_any};
pub use self::table::{INSTANCE_DEFAULTS, InstanceDefaults};

/// An EC2 instance. [`Report`](crate::config::Report) says which this host is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Instance {
    /// Such as `p5.48xlarge`, unless the machine does not say.
    pub instance_type: Option<String>,
    /// Its row of [`INSTANCE_DEFAULTS`].
    pub defaults: &'static InstanceDefaults,
    /// How many EFA NICs it has when all are attached, if that is known.
    pub efa_nics: Option<usize>,
    /// Whether its hardware is known to have no GPUDirect RDMA.
    pub lacks_gpudirect: bool,
}

impl Instance {
    /// Looks up an instance type, in any letter case.
    pub fn of_type(instance_type: Option<&str>) -> Self {
        let instance_type = instance_type.map(str::to_ascii_lowercase);
        let name = instance_type.as_deref().unwrap_or_default();
        let defaults = INSTANCE_DEFAULTS.iter().find(|row| row.covers(name));
        let nics = EFA_NICS.iter().find(|(listed, _)| *listed == name);
        Self {
            defaults: defaults.expect("the last row covers every name"),
            efa_nics: nics.map(|&(_, count)| count),
            lacks_gpudirect: matches_any(WITHOUT_GPUDIRECT, name),
            instance_type,
        }
    }
}
