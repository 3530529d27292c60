//! The two ways in which a wrong client is told so.

use std::ffi::CStr;
use std::fmt::Display;

use libfabric_sys::bindgen as sys;
use zerocopy::{Immutable, IntoBytes, TryFromBytes};

use crate::settings::Release;

/// Ends the process, for a mistake that EFA would answer with a crash, a hang or corruption.
pub(crate) fn broken(point: u8, how: impl Display) -> ! {
    eprintln!("efa-sim: broken rule: point {point}: {how}");
    std::process::abort()
}

/// How a packet or an operation ended, numbered as EFA's `prov_errno`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes, TryFromBytes)]
#[repr(i32)]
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
    SequenceRepeated = 4104,
    BadEmulatedWrite = 4111,
    SilentAfterHandshake = 4124,
    ZeroCopyMismatch = 4125,
    SilentBeforeHandshake = 4126,
    Cancelled = -(sys::FI_ECANCELED as i32),
    Truncated = -(sys::FI_ETRUNC as i32),
}

impl Status {
    pub(crate) fn from_number(number: i32) -> Option<Self> {
        Self::try_read_from_bytes(number.as_bytes()).ok()
    }

    /// libfabric's number for it.
    pub(crate) fn errno(self, release: Release) -> u32 {
        let is_old = release == Release::V1_22;
        match self {
            Self::PeerSilent if is_old => sys::FI_EHOSTUNREACH,
            Self::PeerUnreachable | Self::FeatureMismatch if is_old => sys::FI_EOTHER,
            Self::Success => 0,
            Self::BadLocalRegion
            | Self::BadRemoteRegion
            | Self::FeatureMismatch
            | Self::BadEmulatedWrite
            | Self::ZeroCopyMismatch => sys::FI_EINVAL,
            Self::PeerGone | Self::UnknownInitiator => sys::FI_ENOTCONN,
            Self::ReceiverNotReady => sys::FI_ENORX,
            Self::ReceiveTooShort => sys::FI_EMSGSIZE,
            Self::PeerSilent | Self::SilentAfterHandshake | Self::SilentBeforeHandshake => {
                sys::FI_ECONNABORTED
            }
            Self::SequenceRepeated => sys::FI_EALREADY,
            Self::Cancelled => sys::FI_ECANCELED,
            Self::Truncated => sys::FI_ETRUNC,
            Self::PeerUnreachable => sys::FI_EHOSTUNREACH,
        }
    }

    /// The point that it enforces, and its meaning.
    pub(crate) fn rule(self) -> (u8, &'static CStr) {
        match self {
            Self::Success => (0, c"success"),
            Self::BadLocalRegion => (3, c"the local buffer's registration does not allow this"),
            Self::BadRemoteRegion | Self::BadEmulatedWrite => {
                (3, c"the remote key does not allow this")
            }
            Self::PeerGone => (14, c"the peer's endpoint is closed"),
            Self::ReceiverNotReady => (10, c"the peer has no receive posted"),
            Self::ReceiveTooShort | Self::Truncated => {
                (10, c"the receive is shorter than the message")
            }
            Self::PeerSilent | Self::SilentAfterHandshake => (14, c"the peer stopped answering"),
            Self::UnknownInitiator => (11, c"the target's domain has no address of that NIC"),
            Self::PeerUnreachable | Self::SilentBeforeHandshake => (14, c"the peer never answered"),
            Self::FeatureMismatch => (10, c"the peers disagree on unsolicited write receives"),
            Self::ZeroCopyMismatch => (10, c"the peers disagree on zero-copy receives"),
            Self::SequenceRepeated => (13, c"a peer removed our address, and counts anew"),
            Self::Cancelled => (16, c"the receive was cancelled"),
        }
    }

    /// Whether a client caused it, by a mistake or by an abort, rather than the network or an exit.
    pub(crate) fn is_clients_fault(self) -> bool {
        !matches!(self, Self::Success | Self::Cancelled) && self.rule().0 != 14
    }
}
