//! The two ways in which a wrong client is told so.

use std::ffi::CStr;
use std::fmt::Display;

use libfabric_sys::bindgen as sys;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

/// Ends the process, for a mistake that EFA would answer with a crash, a hang or corruption.
pub(crate) fn broken(point: u8, how: impl Display) -> ! {
    eprintln!("efa-sim: broken rule: point {point}: {how}");
    std::process::abort()
}

/// How a packet or an operation ended, numbered as EFA's `prov_errno`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(u8)]
pub(crate) enum Status {
    #[default]
    Success = 0,
    BadLocalRegion = 5,
    BadRemoteRegion = 7,
    PeerGone = 9,
    ReceiverNotReady = 10,
    ReceiveTooShort = 11,
    PeerSilent = 13,
    UnknownInitiator = 14,
    PeerUnreachable = 15,
    FeatureMismatch = 18,
}

impl Status {
    pub(crate) fn from_number(number: i32) -> Option<Self> {
        Self::try_read_from_bytes(&[u8::try_from(number).ok()?]).ok()
    }

    /// libfabric's number for it.
    pub(crate) fn errno(self) -> u32 {
        match self {
            Self::Success => 0,
            Self::BadLocalRegion | Self::BadRemoteRegion | Self::FeatureMismatch => sys::FI_EINVAL,
            Self::PeerGone | Self::UnknownInitiator => sys::FI_ENOTCONN,
            Self::ReceiverNotReady => sys::FI_ENORX,
            Self::ReceiveTooShort => sys::FI_EMSGSIZE,
            Self::PeerSilent => sys::FI_ECONNABORTED,
            Self::PeerUnreachable => sys::FI_EHOSTUNREACH,
        }
    }

    /// The point that it enforces, and its meaning.
    pub(crate) fn rule(self) -> (u8, &'static CStr) {
        match self {
            Self::Success => (0, c"success"),
            Self::BadLocalRegion => (3, c"the local buffer's registration does not allow this"),
            Self::BadRemoteRegion => (3, c"the remote key does not allow this"),
            Self::PeerGone => (14, c"the peer's endpoint is closed"),
            Self::ReceiverNotReady => (10, c"the peer has no receive posted"),
            Self::ReceiveTooShort => (10, c"the receive is shorter than the message"),
            Self::PeerSilent => (14, c"the peer stopped answering"),
            Self::UnknownInitiator => (11, c"the target's address vector lacks the initiator"),
            Self::PeerUnreachable => (14, c"the peer never answered"),
            Self::FeatureMismatch => (10, c"the peers disagree on unsolicited write receives"),
        }
    }

    /// Whether a client caused it, by a mistake or by an abort, rather than the network or an exit.
    pub(crate) fn blames_client(self) -> bool {
        !matches!(
            self,
            Self::Success | Self::PeerGone | Self::PeerSilent | Self::PeerUnreachable
        )
    }
}
