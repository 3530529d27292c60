//! What a host calls itself.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A host's name, for messages. It comes from a peer, so it is shown escaped.
#[derive(Clone, Copy, PartialEq, Eq, Hash, derive_more::Debug)]
#[debug("{}", self)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct HostName([u8; Self::MAX_LEN]);

impl HostName {
    /// The most bytes that are kept.
    pub const MAX_LEN: usize = 40;

    /// Keeps `name` if it fits, or else its first label, or else the end of that.
    pub fn new(name: &str) -> Self {
        Self::within(name.as_bytes(), Self::MAX_LEN)
    }

    /// As [`new`](Self::new), for `room` bytes. The end of the first label is kept, as hosts are numbered there.
    pub(crate) fn within(name: &[u8], room: usize) -> Self {
        let (room, mut bytes) = (room.min(Self::MAX_LEN), [0; Self::MAX_LEN]);
        let label = name.split(|&byte| byte == b'.').next().unwrap_or(name);
        let name = if name.len() <= room { name } else { label };
        let kept = &name[name.len().saturating_sub(room)..];
        bytes[..kept.len()].copy_from_slice(kept);
        if kept.len() < name.len() && room > 0 {
            bytes[0] = b'*';
        }
        Self(bytes)
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or(&[])
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.as_bytes() {
            [] => f.write_str("an unnamed host"),
            name => write!(f, "{}", name.escape_ascii()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::string::ToString;

    use super::*;

    #[test]
    fn a_name_is_cut_where_it_says_least_and_stays_text() {
        for (name, room, shown) in [
            ("ip-10-0-0-7.ec2.internal", 40, "ip-10-0-0-7.ec2.internal"),
            ("ip-10-0-0-7.ec2.internal", 18, "ip-10-0-0-7"),
            ("llama-train-worker-123.svc", 12, "*-worker-123"),
            ("a\nb\x1b", 40, r"a\nb\x1b"),
            ("name", 0, "an unnamed host"),
        ] {
            assert_eq!(HostName::within(name.as_bytes(), room).to_string(), shown);
        }
    }
}
