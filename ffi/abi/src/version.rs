//! The versions of the ABI.

use std::{error, ffi::CStr, fmt, str::FromStr};

/// A version of the net plugin ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Version {
    /// Since NCCL 2.13.
    V6 = 6,
    /// Since NCCL 2.19.
    V7,
    /// Since NCCL 2.20.
    V8,
    /// Since NCCL 2.24.
    V9,
    /// Since NCCL 2.26.
    V10,
    /// Since NCCL 2.28.
    V11,
    /// Since NCCL 2.30.
    V12,
}

impl Version {
    /// Every version, oldest first.
    pub const ALL: [Self; 7] = [
        Self::V6,
        Self::V7,
        Self::V8,
        Self::V9,
        Self::V10,
        Self::V11,
        Self::V12,
    ];

    /// The number in the name of this version's symbol.
    pub const fn number(self) -> u8 {
        self as u8
    }

    /// The data symbol under which a plugin exports this version's table.
    pub const fn symbol(self) -> &'static CStr {
        match self {
            Self::V6 => c"ncclNetPlugin_v6",
            Self::V7 => c"ncclNetPlugin_v7",
            Self::V8 => c"ncclNetPlugin_v8",
            Self::V9 => c"ncclNetPlugin_v9",
            Self::V10 => c"ncclNetPlugin_v10",
            Self::V11 => c"ncclNetPlugin_v11",
            Self::V12 => c"ncclNetPlugin_v12",
        }
    }

    /// How many receives a connection must hold in flight. It must hold `max_recvs` times as many
    /// sends.
    pub const fn requests_max(self) -> usize {
        match self {
            Self::V6 => 8,
            _ => 32,
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}", self.number())
    }
}

/// Accepts `11` and `v11`.
impl FromStr for Version {
    type Err = UnknownVersion;

    fn from_str(text: &str) -> Result<Self, UnknownVersion> {
        let digits = text.strip_prefix(['v', 'V']).unwrap_or(text);
        let number: u8 = digits.parse().map_err(|_| UnknownVersion)?;
        Self::ALL
            .into_iter()
            .find(|version| version.number() == number)
            .ok_or(UnknownVersion)
    }
}

/// The text names no [`Version`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnknownVersion;

impl fmt::Display for UnknownVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [oldest, .., newest] = Version::ALL.map(Version::number);
        write!(f, "expected an ABI version from {oldest} to {newest}")
    }
}

impl error::Error for UnknownVersion {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_read_from_the_end_of_its_symbol() {
        for version in Version::ALL {
            let symbol = version.symbol().to_str().unwrap();
            assert_eq!(
                symbol.strip_prefix("ncclNetPlugin_").unwrap().parse(),
                Ok(version)
            );
        }
    }

    #[test]
    fn other_numbers_are_refused() {
        for text in ["", "v", "5", "13", "-6", "262", "vv6"] {
            assert_eq!(text.parse::<Version>(), Err(UnknownVersion), "{text}");
        }
    }
}
