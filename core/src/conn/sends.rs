//! Numbers a sender's sends, and remembers the one that it last had to refuse.

use crate::base::timeouts::SEND_ABANDONED;
use crate::time::Instant;

/// A send that its owner must offer again. It leaves no other trace, yet may be what a job waits for.
#[derive(Clone, Copy)]
pub(crate) struct RefusedSend {
    pub(crate) number: u64,
    pub(crate) bytes: u32,
    pub(crate) tag: i32,
    offered_at: Instant,
}

#[derive(Default)]
pub(crate) struct SendNumbers {
    started: u64,
    refused: Option<RefusedSend>,
    /// Whether one has been refused since that was last asked.
    has_refused: bool,
}

impl SendNumbers {
    /// How many sends have been started.
    pub(crate) fn started(&self) -> u64 {
        self.started
    }

    /// How many have been started or refused.
    pub(crate) fn offered(&self) -> u64 {
        let refused = self.refused.map_or(0, |send| send.number + 1);
        refused.max(self.started)
    }

    /// The number of a send that is starting.
    pub(super) fn next(&mut self) -> u64 {
        self.started += 1;
        self.started - 1
    }

    pub(crate) fn refuse(&mut self, bytes: u32, tag: i32, now: Instant) {
        self.has_refused = true;
        self.refused = Some(RefusedSend {
            number: self.started,
            bytes,
            tag,
            offered_at: now,
        });
    }

    pub(super) fn take_has_refused(&mut self) -> bool {
        core::mem::take(&mut self.has_refused)
    }

    /// The refused send, if its owner is still offering it.
    pub(crate) fn waiting(&self, now: Instant) -> Option<RefusedSend> {
        let is_recent = |send: &RefusedSend| now.since(send.offered_at) < SEND_ABANDONED;
        self.refused
            .filter(|send| send.number == self.started && is_recent(send))
    }
}
