//! What keeps NCCL's LL and LL128 off a NIC that lacks their order.
//!
//! They poll flags inside the data, which is right only if the NIC places each aligned block in order.

use std::fmt;

use super::protocols::{PROTO, Protocols};
use super::tuner_lookup::Doubt;

/// What is done about `NCCL_PROTO`. It displays as a sentence without its full stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LowLatency {
    /// Nothing, as the NICs keep the order.
    Ordered,
    /// Nothing, as our tuner withholds both protocols from communicators that span nodes.
    Withheld,
    /// The plugin sets it to `simple`.
    SetToSimple(Doubt),
    /// The user's value allows only Simple.
    UserAvoids,
    /// The user's value lets them cross the network, and is kept.
    UserAsks,
}

impl LowLatency {
    /// `users` are the protocols that the user's own variables allow.
    pub(super) fn new(carries_ll: bool, users: Protocols, doubt: Option<Doubt>) -> Self {
        match doubt {
            _ if carries_ll => Self::Ordered,
            _ if users.collectives_are_simple() => Self::UserAvoids,
            None if users.every_collective_has_simple() => Self::Withheld,
            Some(doubt) if users.is_unset() => Self::SetToSimple(doubt),
            _ => Self::UserAsks,
        }
    }

    /// Whether a receive of LL must fail, in a communicator whose variables allow `protocols`. A program
    /// may have changed those since the first `init`.
    pub(super) fn forbids_ll(self, protocols: Protocols) -> bool {
        let is_unasked = match self {
            Self::Ordered | Self::UserAsks => false,
            Self::Withheld => protocols.every_collective_has_simple(),
            Self::SetToSimple(_) | Self::UserAvoids => {
                protocols.collectives_are_simple() || protocols.is_unset()
            }
        };
        is_unasked && !protocols.sendrecv_uses_ll()
    }
}

impl fmt::Display for LowLatency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LACK: &str = "the NICs lack the order that LL and LL128 need";
        match self {
            Self::Ordered => write!(
                f,
                "{PROTO} is left alone: the NICs keep the order that LL and LL128 need"
            ),
            Self::Withheld => write!(
                f,
                "{PROTO} is left alone: {LACK}, so the tuner allows them only inside a host"
            ),
            Self::SetToSimple(doubt) => write!(f, "{PROTO} is set to simple: {LACK}, and {doubt}"),
            Self::UserAvoids => write!(
                f,
                "{PROTO} is yours, and rules out LL and LL128 even inside a host"
            ),
            Self::UserAsks => write!(f, "{PROTO} is yours, and is followed, though {LACK}"),
        }
    }
}
