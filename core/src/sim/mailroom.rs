//! Where one port's tagged messages and tagged receives wait for each other.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::world::Bytes;
use crate::rail::{TAG_BITS, Token};

/// The longest unexpected message that is kept. A longer one waits at its sender, as on EFA.
pub(super) const KEPT_BYTES_MAX: usize = 4096;

/// Both by tag. No order is promised between equal tags, so it panics on any.
#[derive(Default)]
pub(super) struct Mailroom {
    receives: BTreeMap<u64, (Bytes, Token)>,
    messages: BTreeMap<u64, Vec<u8>>,
}

impl Mailroom {
    /// Posts a receive, or returns the message that was waiting for it.
    pub(super) fn expect(&mut self, tag: u64, buffer: Bytes, token: Token) -> Option<Vec<u8>> {
        assert!(tag >> TAG_BITS == 0, "a tag of too many bits");
        let message = self.messages.remove(&tag);
        if message.is_none() {
            let twin = self.receives.insert(tag, (buffer, token));
            assert!(twin.is_none(), "two receives have one tag");
        }
        message
    }

    pub(super) fn take_receive(&mut self, tag: u64) -> Option<(Bytes, Token)> {
        self.receives.remove(&tag)
    }

    pub(super) fn keep(&mut self, tag: u64, message: &[u8]) {
        let twin = self.messages.insert(tag, message.to_vec());
        assert!(twin.is_none(), "two messages have one tag");
    }

    /// Returns whether the receive was still posted.
    pub(super) fn cancel(&mut self, token: Token) -> bool {
        let posted = self.receives.len();
        self.receives.retain(|_, (_, own)| *own != token);
        self.receives.len() < posted
    }

    pub(super) fn kept(&self) -> usize {
        self.messages.len()
    }
}
