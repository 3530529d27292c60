//! What the two ends of a connection must agree on.

use core::fmt;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The version of the wire format.
pub(crate) const VERSION: u16 = 11;

/// What carries a connection's data.
#[derive(Clone, Copy, Debug, Default, derive_more::Display, PartialEq, Eq)]
#[display("{}", self.name())]
#[non_exhaustive]
pub enum Protocol {
    /// Writes with immediate data, striped over a device's rails.
    #[default]
    Rdma = 0,
    /// Tagged messages on one rail, for NICs without RDMA write.
    ///
    /// The n-th send meets the n-th receive, which has one buffer: tags are ignored, and a send
    /// that does not fit fails the connection. There are no one-sided operations. Aborting a
    /// receive closes the whole engine.
    SendRecv = 1,
}

impl Protocol {
    /// Every protocol, the best first.
    pub const ALL: &[Self] = &[Self::Rdma, Self::SendRecv];

    /// Whether the protocol uses writes and reads, rather than tagged messages.
    pub(crate) fn uses_rma(self) -> bool {
        self == Self::Rdma
    }

    /// Its name, in capitals.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Rdma => "RDMA",
            Self::SendRecv => "SENDRECV",
        }
    }
}

/// Set if writes with immediate data take a receive. Such writes fail between NICs that differ in this.
const TAKES_RECEIVES: u8 = 0x80;

/// An engine's protocol, the version of that, and its fabric. Every version has this layout.
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("{}", self)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct ProtocolId {
    pub(crate) version: U16,
    /// May have [`TAKES_RECEIVES`] added.
    protocol: u8,
    /// Padded with zeros.
    fabric: [u8; 16],
}

impl ProtocolId {
    pub(crate) fn new(protocol: Protocol, fabric: &str) -> Self {
        Self {
            version: VERSION.into(),
            protocol: protocol as u8,
            fabric: padded(fabric),
        }
    }

    /// See [`Domain::immediates_take_receives`](crate::rail::Domain::immediates_take_receives).
    pub(crate) fn taking_receives(self, does: bool) -> Self {
        Self {
            protocol: self.protocol & !TAKES_RECEIVES | if does { TAKES_RECEIVES } else { 0 },
            ..self
        }
    }

    /// Whether the two differ only in whether
    /// [immediates take receives](crate::rail::Domain::immediates_take_receives).
    pub fn differs_only_in_immediates(&self, other: &Self) -> bool {
        self.taking_receives(false) == other.taking_receives(false)
    }

    pub(crate) fn shares_fabric(&self, other: &Self) -> bool {
        self.fabric == other.fabric
    }
}

fn padded(name: &str) -> [u8; 16] {
    core::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

impl fmt::Display for ProtocolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.protocol & !TAKES_RECEIVES;
        match Protocol::ALL.get(usize::from(number)) {
            Some(protocol) => write!(f, "{protocol}")?,
            None => write!(f, "protocol {number}")?,
        }
        write!(f, " version {}", self.version)?;
        if let Some(name @ [_, ..]) = self.fabric.split(|&byte| byte == 0).next() {
            write!(f, " on {}", name.escape_ascii())?;
        }
        if self.protocol & TAKES_RECEIVES != 0 {
            f.write_str(" without unsolicited write receives")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::format;

    use super::*;

    #[test]
    fn a_peers_protocol_is_shown_as_plain_text() {
        let ours = ProtocolId::new(Protocol::SendRecv, "a-name-of-more-than-16-bytes");
        assert_eq!(
            format!("{ours}"),
            format!("SENDRECV version {VERSION} on a-name-of-more-t")
        );
        let theirs = ProtocolId::read_from_bytes(b"\x09\0\x07\x1b[2J\n\0..........").unwrap();
        assert_eq!(format!("{theirs}"), r"protocol 7 version 9 on \x1b[2J\n");
    }
}
