//! Finding NICs, and what is known of one before it is opened.

use std::fmt;
use std::sync::Arc;

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{RailError, TAG_BITS};
use multirail_core::rdma::Protocol;

use crate::error::refusal;
use crate::ledger::Ledger;
use crate::ofi::{self, Info, Offer};
use crate::profile::{self, Profile};

/// A version of libfabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    /// The number before the dot.
    pub major: u16,
    /// The number after it.
    pub minor: u16,
}

impl Version {
    const OLDEST_SUPPORTED: Self = Self::new(1, 22);

    pub(crate) const fn new(major: u16, minor: u16) -> Self {
        Self { major, minor }
    }

    /// The version of the library that this process has loaded.
    pub fn loaded() -> Self {
        ofi::library_version()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A function's place on the PCI bus. Displays as sysfs names it, such as `0000:4f:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PciAddress {
    /// The PCI domain, or segment.
    pub domain: u16,
    /// The bus in that domain.
    pub bus: u8,
    /// The device on that bus.
    pub device: u8,
    /// The function of that device.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:04x}:{:02x}:", self.domain, self.bus)?;
        write!(f, "{:02x}.{:x}", self.device, self.function)
    }
}

/// The kind of name that a NIC's endpoints have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AddressFamily {
    /// An IPv4 address and port.
    Ipv4,
    /// An IPv6 address and port.
    Ipv6,
    /// Text of any length.
    Text,
    /// The provider's own format, as on EFA.
    #[default]
    Native,
}

/// Plain facts about a NIC.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The provider, such as `efa`, `tcp` or `tcp;ofi_rxm`.
    pub provider: String,
    /// The fabric, such as `efa-direct`. For `tcp` it is the subnet.
    pub fabric: String,
    /// The domain, such as `rdmap79s0-rdm`. For `tcp` it is the interface.
    pub domain: String,
    /// The system's name for the device, such as `rdmap79s0`, if the provider gives it.
    pub device: Option<String>,
    /// Where the NIC is on the PCI bus, if the provider says.
    pub pci: Option<PciAddress>,
    /// The link's speed in bits per second, if the provider says.
    pub link_bits_per_second: Option<u64>,
    /// The kind of name that its endpoints have.
    pub family: AddressFamily,
    /// Whether it reaches other hosts. One that does not is for tests only: `shm` crashes on a
    /// write to an endpoint that has closed.
    pub reaches_other_hosts: bool,
    /// Whether it registers GPU memory. Set only after [`Query::gpu_memory`].
    pub gpu_memory: bool,
    /// The protocol that it was found for.
    pub protocol: Protocol,
    /// Whether that protocol's data arrives once, and in order within each aligned 128 bytes, as
    /// NCCL's LL and LL128 need. Set only by [`probe`](crate::probe). An endpoint that then refuses
    /// to promise it does not open.
    pub ordered_blocks: bool,
    /// Whether one registration serves many rails.
    ///
    /// If not (`FI_MR_ENDPOINT`), a [`Domain`](crate::Domain) has a single rail, which has a single
    /// endpoint and so cannot fence. Open a domain for each engine.
    pub shares_regions: bool,
}

impl Description {
    /// Whether this is an EFA device, on either of its fabrics.
    pub fn is_efa(&self) -> bool {
        self.provider == "efa"
    }

    /// What it speaks on the wire. EFA's two fabrics do not understand each other.
    pub fn dialect(&self) -> &str {
        if self.is_efa() {
            &self.fabric
        } else {
            &self.provider
        }
    }

    pub(crate) fn is_efa_direct(&self) -> bool {
        self.is_efa() && self.fabric == "efa-direct"
    }
}

/// A NIC as one provider offers it, ready for [`Domain::open`](crate::Domain::open).
#[derive(Clone)]
pub struct Nic {
    pub(crate) info: Arc<Info>,
    pub(crate) profile: Profile,
    pub(crate) ledger: &'static Ledger,
    pub(crate) description: Description,
}

impl Nic {
    pub(crate) fn new(info: Info, query: &Query<'_>) -> Self {
        let mut description = info.describe();
        // Some providers offer it unasked, but set it up only on request.
        description.gpu_memory &= query.gpu_memory;
        description.protocol = query.protocol;
        let mut profile = Profile::new(&description, &info.attributes());
        profile.favours_control &= !query.one_traffic_class;
        Self {
            profile,
            ledger: Ledger::of(&description, info.attributes().endpoints),
            info: Arc::new(info),
            description,
        }
    }

    /// Plain facts about it.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// Whether its rails [can fence](multirail_core::rail::Capabilities::can_fence), and so fail over.
    pub fn can_fence(&self) -> bool {
        self.profile.fences
    }
}

impl AsRef<Description> for Nic {
    fn as_ref(&self) -> &Description {
        &self.description
    }
}

impl fmt::Debug for Nic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.description.fmt(f)
    }
}

/// What to ask of [`find_nics`]. By default: RDMA, any provider, and host memory only.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<'a> {
    pub(crate) provider: Option<&'a str>,
    pub(crate) protocol: Protocol,
    pub(crate) gpu_memory: bool,
    one_traffic_class: bool,
}

impl<'a> Query<'a> {
    /// Asks only this provider. libfabric's own `FI_PROVIDER` still applies.
    #[must_use]
    pub fn provider(self, name: &'a str) -> Self {
        Self {
            provider: Some(name),
            ..self
        }
    }

    /// Asks for what `protocol` needs.
    #[must_use]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Sends control messages like data. Otherwise, on EFA, a rail that can fence sends its messages
    /// in the low-latency class.
    #[must_use]
    pub fn one_traffic_class(self) -> Self {
        Self {
            one_traffic_class: true,
            ..self
        }
    }

    /// Asks only for NICs that can register GPU memory.
    #[must_use]
    pub fn gpu_memory(self) -> Self {
        Self {
            gpu_memory: true,
            ..self
        }
    }
}

/// Lists the NICs that offer reliable messages, and for RDMA writes with 32 bits of immediate data,
/// or for SENDRECV tagged messages.
///
/// A NIC appears once for each provider, fabric and address that reach it: `efa-direct` first, and
/// then in libfabric's order. Finding none is not an error.
pub fn find_nics(query: &Query<'_>) -> Result<Vec<Nic>, RailError> {
    if Version::loaded() < Version::OLDEST_SUPPORTED {
        let reason = "libfabric 1.22 or later is needed";
        return Err(refusal("fi_version", sys::FI_ENOSYS, reason));
    }
    let ask = |offer| -> Result<Vec<Nic>, RailError> {
        let nics = Info::query(query, offer)?.into_iter();
        let nics = nics.map(|info| Nic::new(info, query));
        Ok(nics.filter(profile::is_usable).collect())
    };
    let is_direct = |nic: &Nic| nic.description.is_efa_direct();

    let mut nics = ask(Offer::EndpointRegions)?;
    if query.protocol != Protocol::Rdma {
        nics.retain(|nic| nic.info.attributes().tag_bits >= TAG_BITS);
        return Ok(nics);
    }
    // Offering to spend a receive on each immediate makes EFA take us up on it even where the
    // device has no need. So that offer comes second, for devices that can do no better.
    let lacks_direct =
        nics.iter().any(|nic| nic.description.is_efa()) && !nics.iter().any(is_direct);
    if nics.is_empty() || lacks_direct {
        let second = ask(Offer::ReceivePerImmediate)?.into_iter();
        nics.extend(second.filter(|nic| nic.profile.immediates_consume_receives));
    }
    nics.sort_by_key(|nic| !is_direct(nic));
    Ok(nics)
}
