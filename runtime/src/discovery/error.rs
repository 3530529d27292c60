//! Why no devices were found.

use std::fmt;

use multirail_core::rail::{MAX_RAILS, RailError};
use multirail_fabric::Version;

use super::device::NoFailover;
use super::eligibility::Refusal;
use super::interfaces::DeadInterface;
use super::named::BadInterfaces;
use crate::config::Protocol;
use crate::headroom;

/// Why there are no devices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DiscoveryError {
    /// libfabric could not be asked.
    #[error("cannot list NICs with libfabric {}: {}", Version::loaded(), .0)]
    Fabric(#[from] RailError),
    /// [`Config::force_num_rails`](crate::config::Config::force_num_rails) is too large.
    #[error("a device can have at most {MAX_RAILS} rails, not {0}")]
    TooManyRails(usize),
    /// [`Config::interfaces`](crate::config::Config::interfaces) cannot be followed.
    #[error(transparent)]
    Interfaces(#[from] BadInterfaces),
    /// No interface that was named can carry traffic. This is the first.
    #[error("none of MULTIRAIL_INTERFACES works: {0}")]
    AllDead(DeadInterface),
    /// An interface that was named cannot carry traffic, and its rail would fail the job.
    #[error("{0}, and rails do not fail over: {1}")]
    DeadRail(DeadInterface, NoFailover),
    /// A NIC was offered, and could not be opened.
    #[error("cannot open {name}: {cause}")]
    Probe {
        /// Its domain.
        name: String,
        /// What failed.
        cause: RailError,
    },
    /// The instance type should have GPUDirect, and EFA cannot reach GPU memory.
    #[error(
        "EFA cannot reach GPU memory, as it should on this instance type: check that the efa and \
         efa_nv_peermem kernel modules are loaded and that libfabric has CUDA support, or set \
         OFI_NCCL_DISABLE_GDR_REQUIRED_CHECK=1 to stage all data through the host"
    )]
    NoGpuDirect,
    /// The process cannot map the memory that starting takes.
    #[error("out of memory: {}", headroom::ADVICE)]
    OutOfMemory,
    /// No NIC will do.
    #[error(transparent)]
    NoNic(#[from] NoNic),
}

/// What was asked of libfabric, and why none of its answers would do.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct NoNic {
    /// The provider that was asked, or `None` if all were.
    pub provider: Option<String>,
    /// The protocol that was insisted on, if one was.
    pub protocol: Option<Protocol>,
    /// The NICs that were on offer, and why each was refused.
    pub refusals: Vec<Refusal>,
    /// The interfaces that would have been on offer if they worked.
    pub dead: Vec<DeadInterface>,
    /// Whether other providers went unasked only because this is EC2.
    pub is_efa_only_by_default: bool,
}

impl fmt::Display for NoNic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "No eligible providers were found: asked ")?;
        match &self.provider {
            Some(name) => write!(f, "{name:?}")?,
            None => write!(f, "efa, then every provider that FI_PROVIDER allows,")?,
        }
        f.write_str(match self.protocol {
            Some(Protocol::Rdma) => " for reliable messages and RDMA writes with immediate data",
            Some(_) => " for reliable tagged messages",
            None => {
                " for reliable messages, either tagged or beside RDMA writes with immediate data"
            }
        })?;
        if self.refusals.is_empty() {
            write!(f, "; no NIC was offered (FI_LOG_LEVEL=info shows why)")?;
        } else if self.provider.is_none() && self.refusals.iter().all(|it| it.provider != "efa") {
            write!(f, "; efa offered no NIC")?;
        }
        for refusal in &self.refusals {
            write!(f, "; {refusal}")?;
        }
        for interface in &self.dead {
            write!(f, "; {interface}")?;
        }
        if self.is_efa_only_by_default {
            write!(
                f,
                "; on EC2, another provider is asked only if FI_PROVIDER names it"
            )?;
        }
        Ok(())
    }
}
