//! What all of an engine's rails can carry, within its options.

use super::queue::OpQueue;
use crate::base::{Error, MAX_GROUP, Result};
use crate::options::Options;
use crate::platform::Platform;
use crate::rail::MAX_WRITE_SEGMENTS;
use crate::wire::{CONTROL_BYTES, EAGER_HEADER_BYTES, PACKET_BYTES};

const TOO_SHORT: &str = "a rail's messages are too short for the handshake";
const TOO_SHALLOW: &str = "a rail's queues are too shallow for the protocol, or it has none";

#[derive(Clone, Copy, Debug)]
pub(crate) struct EffectiveLimits {
    /// Whether data travels in writes and reads, rather than in tagged messages.
    pub(crate) has_rma: bool,
    /// The longest send, write or read.
    pub(crate) message_bytes_max: u32,
    /// How many segments one write may have.
    pub(crate) write_segments: usize,
    /// The longest message in a packet.
    pub(crate) packet_bytes: usize,
    /// A send that is shorter than this may go eagerly. It is 0 if none may.
    pub(crate) eager_below: usize,
    /// How many peers' writes may wait unread in one completion queue.
    pub(crate) immediates: usize,
    /// How many tagged messages a sender may send ahead of their receives.
    pub(crate) unexpected: usize,
    /// Whether writes in flight can be stopped, at either end, with the engine left open.
    pub(crate) can_fence: bool,
    pub(crate) resolves_concurrently: bool,
    pub(crate) is_offloaded: bool,
    pub(crate) has_rings: bool,
    /// Whether a send in a message may be done before its delivery is acknowledged.
    pub(crate) defers_confirmation: bool,
    pub(crate) has_slow_posts: bool,
}

impl EffectiveLimits {
    pub(super) fn new<P: Platform>(queues: &[OpQueue<P>], options: &Options) -> Result<Self> {
        let least = |limit: fn(&OpQueue<P>) -> usize| queues.iter().map(limit).min().unwrap_or(0);
        let capabilities = || queues.iter().map(OpQueue::capabilities);
        let packet_bytes = least(|it| it.limits().message_bytes).min(PACKET_BYTES);
        let has_rma = options.protocol.uses_rma();
        let (message_bytes, immediates) = match has_rma {
            true => (
                least(|it| it.limits().write_bytes),
                least(|it| it.limits().immediates),
            ),
            false => (least(|it| it.tagged_limits().message_bytes), 0),
        };
        let buffers = immediates.max(least(|it| it.tagged_limits().receives));
        let tokens = least(|it| it.limits().transmits.min(it.limits().receives));
        if packet_bytes < CONTROL_BYTES {
            return Err(Error::Unsupported(TOO_SHORT));
        } else if buffers < MAX_GROUP || tokens == 0 {
            return Err(Error::Unsupported(TOO_SHALLOW));
        }
        let eager_room = packet_bytes - EAGER_HEADER_BYTES;
        Ok(Self {
            has_rma,
            // NCCL reports sizes as `int`.
            message_bytes_max: message_bytes.min(i32::MAX as usize) as u32,
            write_segments: least(|it| it.capabilities().write_segments)
                .clamp(1, MAX_WRITE_SEGMENTS),
            packet_bytes,
            eager_below: options
                .eager_bytes_max
                .map_or(0, |it| it.min(eager_room) + 1),
            immediates,
            unexpected: least(|it| it.tagged_limits().unexpected),
            can_fence: has_rma && capabilities().all(|it| it.can_fence),
            resolves_concurrently: capabilities().all(|it| it.resolves_concurrently),
            is_offloaded: capabilities().all(|it| it.is_offloaded),
            has_rings: has_rma && capabilities().all(|it| it.is_offloaded && it.has_control_writes),
            defers_confirmation: queues.iter().any(OpQueue::defers_confirmation),
            has_slow_posts: capabilities().any(|it| it.has_slow_posts),
        })
    }
}
