//! Plain facts about libfabric and a NIC.

use derive_more::Display;
use multirail_core::rdma::Protocol;

/// A major and minor version, of libfabric or of a provider.
#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, PartialOrd, Ord)]
#[display("{_0}.{_1}")]
pub struct Version(pub(crate) u16, pub(crate) u16);

/// A function's place on the PCI bus. Displays as sysfs names it, such as `0000:4f:00.0`.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[display("{domain:04x}:{bus:02x}:{device:02x}.{function:x}")]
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

    // Only this crate acts on the rest.
    /// `FI_ORDER_SAS`: a peer takes messages in the order in which they were sent.
    pub(crate) orders_sends: bool,
    pub(crate) provider_version: Version,
    /// Each immediate takes a receive from the endpoint that it lands on (`FI_RX_CQ_DATA`).
    pub(crate) immediates_consume_receives: bool,
    /// Peers name memory by its address, not by its offset in the region.
    pub(crate) virtual_addresses: bool,
    /// The width of a key, if we are to choose them.
    pub(crate) own_key_bytes: Option<usize>,
    pub(crate) endpoints: usize,
    pub(crate) transmit_depth: usize,
    pub(crate) receive_depth: usize,
    /// How many buffers a write may have at both ends.
    pub(crate) write_segments: usize,
    pub(crate) message_bytes: usize,
    pub(crate) tag_bits: u32,
}
