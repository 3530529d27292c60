//! Plain facts about libfabric and a NIC.

use std::fmt;

use multirail_core::rdma::Protocol;

/// A major and minor version, of libfabric or of a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) u16, pub(crate) u16);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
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
    /// Whether it reaches other hosts. One that does not is for tests only, and discovery never
    /// chooses it: `shm` crashes on a write to an endpoint that has closed.
    pub reaches_other_hosts: bool,
    /// Whether it registers GPU memory. Set only after a query for GPU memory.
    pub gpu_memory: bool,
    /// The protocol that it was found for.
    pub protocol: Protocol,
    /// Whether that protocol's data arrives once, and in order within each aligned 128 bytes, as
    /// NCCL's LL and LL128 need. Set only by `try_open`. An endpoint that then refuses
    /// to promise it does not open.
    pub ordered_blocks: bool,
    /// Whether one registration serves many rails.
    ///
    /// If not (`FI_MR_ENDPOINT`), a domain has a single rail, which has a single
    /// endpoint and so cannot fence. Open a domain for each engine.
    pub shares_regions: bool,
}
