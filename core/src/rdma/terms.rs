//! What the two ends of a connection must agree on.

use core::fmt;

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::wire::VERSION;

/// What carries a connection's data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

    /// Its name, in capitals.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Rdma => "RDMA",
            Self::SendRecv => "SENDRECV",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// An engine's protocol, the version of that, and its fabric. Every version has this layout.
#[derive(
    Clone, Copy, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Terms {
    pub(super) version: U16,
    protocol: u8,
    /// Padded with zeros.
    fabric: [u8; 16],
}

impl Terms {
    pub(super) fn new(protocol: Protocol, fabric: &str) -> Self {
        Self {
            version: VERSION.into(),
            protocol: protocol as u8,
            fabric: padded(fabric),
        }
    }

    /// Whether its fabric is the one that [`Domain::fabric`](crate::rail::Domain::fabric) calls `name`.
    pub fn is_on(&self, name: &str) -> bool {
        self.fabric == padded(name)
    }

    pub(super) fn shares_fabric(&self, other: &Self) -> bool {
        self.fabric == other.fabric
    }
}

fn padded(name: &str) -> [u8; 16] {
    core::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Protocol::ALL.get(usize::from(self.protocol)) {
            Some(protocol) => write!(f, "{protocol}")?,
            None => write!(f, "protocol {}", self.protocol)?,
        }
        write!(f, " version {}", self.version)?;
        match self.fabric.split(|&byte| byte == 0).next() {
            Some(name @ [_, ..]) => write!(f, " on {}", name.escape_ascii()),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use std::format;

    use super::*;

    #[test]
    fn a_peers_terms_are_shown_as_plain_text() {
        let ours = Terms::new(Protocol::SendRecv, "a-name-of-more-than-16-bytes");
        assert_eq!(
            format!("{ours}"),
            format!("SENDRECV version {VERSION} on a-name-of-more-t")
        );
        let theirs = Terms::read_from_bytes(b"\x09\0\x07\x1b[2J\n\0..........").unwrap();
        assert_eq!(format!("{theirs}"), r"protocol 7 version 9 on \x1b[2J\n");
    }
}
