//! How a test sets a network up to behave: its conditions, its outages and its script.

use core::time::Duration;

use super::faults::Loss;
use crate::rail::{Address, Limits, MAX_WRITE_SEGMENTS, TaggedLimits};

/// How the network behaves.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conditions {
    /// The least time that anything takes, one way.
    pub delay: Duration,
    /// The most that is usually added to that. One operation in 16 may take 40 times as much.
    pub jitter: Duration,
    /// The share of posts that are refused.
    pub refusals: f32,
    /// What each rail carries.
    pub limits: Limits,
    /// What each rail carries as tagged messages. If `unexpected` is 0, an unexpected one panics.
    pub tagged: TaggedLimits,
    /// The size of a page.
    pub page_bytes: usize,
    /// Whether the rails are [offloaded](crate::rail::Capabilities::is_offloaded), as EFA's are. If not,
    /// they can probe a host and abort a path, as `tcp`'s can.
    pub offloaded: bool,
    /// How many [segments](crate::rail::Capabilities::write_segments) a write may have.
    pub write_segments: usize,
    /// Whether the rails [can fence](crate::rail::Capabilities::can_fence).
    pub fences: bool,
    /// Whether a rail whose fence has failed can still [close its RMA target](crate::rail::Rail::close_rma_target).
    pub seals: bool,
    /// Whether a fence stops anything. Switch it off to see that a test would notice.
    pub fences_work: bool,
}

impl Conditions {
    /// A fixed delay, and no refusals.
    pub const fn calm() -> Self {
        Self {
            delay: Duration::from_micros(1),
            jitter: Duration::ZERO,
            refusals: 0.0,
            limits: Limits {
                message_bytes: 8928,
                write_bytes: 1 << 30,
                transmits: 2048,
                receives: 64,
                immediates: 10_000,
            },
            tagged: TaggedLimits {
                message_bytes: 1 << 30,
                receives: 4096,
                unexpected: 16,
            },
            page_bytes: 4096,
            offloaded: false,
            write_segments: MAX_WRITE_SEGMENTS,
            fences: true,
            seals: true,
            fences_work: true,
        }
    }

    /// Heavy reordering, refusals and shallow queues.
    pub const fn hostile() -> Self {
        let calm = Self::calm();
        Self {
            jitter: Duration::from_micros(5),
            refusals: 0.05,
            limits: Limits {
                transmits: 24,
                receives: 8,
                immediates: 600,
                ..calm.limits
            },
            tagged: TaggedLimits {
                receives: 48,
                ..calm.tagged
            },
            ..calm
        }
    }
}

/// How a dead path treats operations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outage {
    /// What becomes of an operation's bytes.
    pub loss: Loss,
    /// How long until an operation fails. With `None` it hangs for as long as the path is dead.
    pub fails_after: Option<Duration>,
}

/// What an operation does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Sends a message.
    Send,
    /// Writes, with or without immediate data.
    Write,
    /// Writes an advertisement into a ring.
    ControlWrite,
    /// Reads.
    Read,
    /// Sends a tagged message.
    TaggedSend,
}

/// A transmit that a rail is about to accept, as a [script](super::Network::script) sees it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Posting<'a> {
    /// What it does.
    pub kind: Kind,
    /// The index of the NICs that it travels between.
    pub nic: usize,
    /// The endpoint that it goes to.
    pub to: Address,
    /// The address that it writes or reads, the tag of a tagged send, or else 0.
    pub remote_address: u64,
    /// Whether its success will mean that it has arrived.
    pub is_confirmed: bool,
    /// Its length in bytes.
    pub len: usize,
    /// The bytes of a send or a control write.
    pub message: &'a [u8],
}

/// What a script decides for an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fate {
    /// It proceeds as usual.
    Deliver,
    /// It starts after this long.
    Delay(Duration),
    /// It waits for [`Network::release`](super::Network::release).
    Hold,
    /// It fails, and nothing of it arrives.
    Fail,
    /// It fails, and its bytes are lost in this way. Late bytes land after a millisecond.
    Lose(Loss),
    /// Its post returns an error.
    Reject,
}
