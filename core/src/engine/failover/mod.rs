//! Moves traffic off a rail that has failed, and fails what depends on a peer that is lost.
//!
//! A message is simply sent again on another rail, as its receiver knows a repeat. A write is not,
//! since it may still land: its stripe waits until the receiver has fenced that rail.
//!
//! A rail is disabled here, on an [error](errors) or at the peer's word. Work that is [`overdue`]
//! starts a round of probes, and [`verdict`] acts on the result. When a rail counts as dead is decided
//! in [`Health`](crate::path::Health).
//!
//! # Evidence
//!
//! The test `every_message_arrives_once_and_intact_through_any_mix_of_faults` mixes every fault, and
//! `without_the_fence_it_finds_a_late_write` shows that it can fail. No timer makes a system call inside a
//! data call: see `a_data_call_leaves_asking_after_a_silent_host_to_upkeep`.

mod errors;
mod overdue;
mod prober;
mod retransmit;
mod verdict;

use self::prober::Prober;
use self::retransmit::RetransmitQueue;
use super::connections::Connections;
use crate::base::{ConnectionId, RailSet};
use crate::path::{Route, SharedRoute};
use crate::platform::Platform;
use crate::rail::Token;
use crate::stats::Step;
use crate::time::Instant;
use crate::transport::{OpKind, Transport};
use crate::wire::{Fence, RailDown};

/// Why a rail is being disabled.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Suspicion {
    /// A write has failed there, which the peer's fence may explain, or a closing engine cannot wait.
    Unproven,
    /// The rail has failed, and the peer should know.
    Failed,
    ReportedByPeer,
}

/// Work on the rails that may block or make system calls, and so is left to upkeep.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Repairs {
    /// The rails whose RMA target must be replaced.
    pub(super) fence: RailSet,
    /// The rails on which our own writes and reads must be stopped.
    pub(super) cancel: RailSet,
    /// Whether a round of probes is going badly, so that its peer's host may have to be probed.
    pub(super) review: bool,
}

pub(super) struct Failover<P: Platform> {
    pub(super) retransmits: RetransmitQueue<P>,
    pub(super) prober: Prober<P>,
    repairs: Repairs,
    /// When the rails without an RMA target last tried to open one, by the transport's clock.
    targets_retried_at: Instant,
    next_to_scan: usize,
}

impl<P: Platform> Failover<P> {
    pub(super) fn new(transport: &Transport<P>) -> Self {
        Self {
            retransmits: RetransmitQueue::new(4 * transport.sum(|it| it.transmits)),
            prober: Prober::new(),
            repairs: Repairs::default(),
            targets_retried_at: Instant(0),
            next_to_scan: 0,
        }
    }

    // Disabling a rail

    /// Takes `rail` out of use towards the peer of connection `id`, until a probe gets through.
    fn disable(
        &mut self,
        conns: &mut Connections<P>,
        route: &SharedRoute<P>,
        id: ConnectionId,
        rail: usize,
        why: Suspicion,
    ) {
        let was_in_use = route.health(|it| it.disable(rail, conns.transport.clock()));
        if why != Suspicion::Unproven {
            count_failure(conns, route, id, rail, why == Suspicion::Failed);
        }
        if was_in_use {
            self.evacuate(conns, rail);
            self.prober.begin_round(&mut conns.transport, route, id);
        }
    }

    /// Takes in the peer's `RailDown`. Returns `None` if it came to nothing.
    #[cold]
    pub(super) fn on_rail_down(
        &mut self,
        conns: &mut Connections<P>,
        id: ConnectionId,
        RailDown { rail }: RailDown,
    ) -> Option<()> {
        let (route, rail) = (conns.route_of(id)?, usize::from(rail));
        let is_valid = rail < route.rails() && route.peer().fails_over();
        is_valid.then(|| self.disable(conns, &route, id, rail, Suspicion::ReportedByPeer))
    }

    /// The sender of connection `id` needs a fence on `rail`, where its write may have failed.
    pub(super) fn on_fence_request(
        &mut self,
        conns: &mut Connections<P>,
        id: ConnectionId,
        fence: Fence,
    ) {
        self.request(conns).fence.insert(fence.rail.into());
        if fence.has_failed != 0
            && let Some(route) = conns.route_of(id)
        {
            self.disable(conns, &route, id, fence.rail.into(), Suspicion::Failed);
        }
    }

    /// Sends each message that is still in flight again on another rail, for an engine that is
    /// closing and cannot wait for probes.
    pub(super) fn hurry_messages(&mut self, conns: &mut Connections<P>) {
        for (rail, token) in conns.transport.transmits() {
            if let Some((op, route)) = conns.queue(rail).awaited(token)
                && op.kind.is_message()
                && route.peer().fails_over()
            {
                self.disable(conns, &route, op.connection, rail, Suspicion::Unproven);
            }
        }
    }

    // Moving what is in flight

    fn evacuate(&mut self, conns: &mut Connections<P>, rail: usize) {
        for token in conns.queue(rail).transmit_tokens() {
            self.evacuate_one(conns, rail, token);
        }
    }

    /// If the transmit with `token` is on a disabled rail, does without it. A message moves at once,
    /// and a write or a read only when the rail is dead.
    fn evacuate_one(&mut self, conns: &mut Connections<P>, rail: usize, token: Token) {
        let Some((op, route)) = conns.queue(rail).awaited(token) else {
            return;
        };
        if !route.peer().disabled().contains(rail) || !route.has_enabled_rail() {
            return;
        }
        if op.kind.is_message() {
            // The rail still has the first packet. Without a second, the next tick tries again.
            if self.retransmits.has_room()
                && let Some(copy) = conns.transport.copy_message(rail, token)
            {
                conns.queue(rail).abandon(token);
                self.retransmits.retry(conns, rail, &route, op, copy);
            }
        } else if route.health(|health| health.is_dead(rail)) {
            match op.kind {
                OpKind::Flush(flush) => {
                    conns.queue(rail).abandon(token);
                    conns.skip_flush_read(op.connection, flush);
                }
                // These reach our own user's memory, where no fence stops them.
                OpKind::EagerCopy(_) | OpKind::Get(_) | OpKind::ReadBack(_) => {
                    self.request(conns).cancel.insert(rail)
                }
                _ => conns.abandon(rail, token, None),
            }
        }
    }

    /// Gives up the writes of sender `id` that a fence has overtaken on a disabled rail. Its receiver
    /// has just said which of them arrived.
    pub(super) fn abandon_fenced_writes(conns: &mut Connections<P>, id: ConnectionId) {
        let latest = conns.route_of(id);
        let Some(latest) = latest.filter(|it| !it.peer().disabled().is_empty()) else {
            return;
        };
        for (rail, token) in conns.transport.transmits() {
            if latest.peer().disabled().contains(rail)
                && let Some((op, route)) = conns.queue(rail).awaited(token)
                && matches!(op.kind, OpKind::Write(_) | OpKind::Put(_))
                && op.connection == id
                && route.epoch(rail) != latest.epoch(rail)
            {
                conns.abandon(rail, token, None);
            }
        }
    }

    // Repairs

    /// The repairs, for a caller that adds one.
    fn request(&mut self, conns: &Connections<P>) -> &mut Repairs {
        conns.mailbox.set_needs_repair(true);
        &mut self.repairs
    }

    pub(super) fn request_full_fence(&mut self, conns: &Connections<P>) {
        self.request(conns).fence = conns.transport.rails();
    }

    pub(super) fn repairs(&self) -> Repairs {
        self.repairs
    }

    /// Whether a round of probes waits for a review that may block.
    pub(super) fn take_review(&mut self) -> bool {
        core::mem::take(&mut self.repairs.review)
    }

    pub(super) fn note_fenced(&mut self, rail: usize) {
        self.repairs.fence.remove(rail);
    }

    pub(super) fn note_cancelled(&mut self, rail: usize) {
        self.repairs.cancel.remove(rail);
    }
}

/// Counts the failure of a disabled rail, once. Telling the peer spares it the time to find out.
fn count_failure<P: Platform>(
    conns: &mut Connections<P>,
    route: &Route<P>,
    id: ConnectionId,
    rail: usize,
    tells_peer: bool,
) {
    let transport = &mut conns.transport;
    if !route.health(|it| it.count_failure(rail, transport.clock())) {
        return;
    }
    transport.stats().rail(rail).failovers += 1;
    let tells_peer = tells_peer && route.has_enabled_rail() && !transport.is_loopback(route);
    conns.with(id, |_, cx| {
        cx.record_stripe(Step::RailDown, 0, 0, 0, rail);
        if tells_peer && cx.conn.is_live() {
            _ = cx.notify(&RailDown { rail: rail as u8 });
        }
    });
}
