//! Peers that will never get another message from this rail.
//!
//! The `efa` fabric numbers its messages to each peer, and the peer holds back all that follow one
//! that failed. Those still succeed here. So after a failure we fail them ourselves.

use libfabric_sys::bindgen as sys;
use multirail_core::rail::{RailError, Token};

use crate::error::refusal;
use crate::ofi::Slot;

const PEERS_MAX: usize = 1024;

pub(crate) const BEHIND_A_GAP: RailError = refusal(
    "send",
    sys::FI_ECONNABORTED,
    "an earlier message to this peer was lost",
);

#[derive(Debug)]
pub(crate) struct Gaps {
    /// By token, where the transmit that has it goes, if that is a message.
    addressees: Vec<Slot>,
    /// It never grows.
    cut_off: Vec<Slot>,
}

impl Gaps {
    pub(crate) fn new(tokens: usize) -> Self {
        Self {
            addressees: vec![Slot::NONE; tokens],
            cut_off: Vec::with_capacity(PEERS_MAX),
        }
    }

    /// Notes where the operation with `token` sends a message, if anywhere. Returns whether it may.
    #[inline]
    pub(crate) fn admit(&mut self, token: Token, to: Slot) -> bool {
        self.addressees[usize::from(token.0)] = to;
        to == Slot::NONE || !self.cut_off.contains(&to)
    }

    /// Notes that the operation has failed. Returns false if there is no room to.
    pub(crate) fn note_failure(&mut self, token: Token) -> bool {
        let to = self.addressees[usize::from(token.0)];
        let is_new = to != Slot::NONE && !self.cut_off.contains(&to);
        if is_new && self.cut_off.len() == PEERS_MAX {
            return false;
        }
        self.cut_off.extend(is_new.then_some(to));
        true
    }
}
