//! What all of an engine's connections with one peer share: the health of the rails between them,
//! and what has been reported of it.

use core::time::Duration;

use zerocopy::transmute;

use super::health::Health;
use crate::base::{HostName, ProcessName, RailSet};
use crate::stats::Suspect;
use crate::sync::try_lock::TryLock;
use crate::sync::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use crate::time::Instant;

/// Its atomics order nothing: they only choose rails, and which lines are logged.
pub(crate) struct PeerState {
    /// Only the holder of the engine's lock takes this, so it is always free.
    health: TryLock<Health>,
    /// A copy of [`Health::disabled`], for the data path.
    disabled: AtomicU32,
    fails_over: bool,
    host: HostName,
    /// A [`ProcessName`]. A listener's handle has none, so it may come later.
    process: AtomicU64,
    /// The tag of a recent receive from the peer. A negative one is no rank.
    rank: AtomicU32,
    failure_claims: AtomicU32,
    /// Only the holder of the engine's lock uses this.
    has_aborted_writes: AtomicBool,
    /// One for each kind of [`Suspect`]. A dead NIC causes several kinds, and the first to be reported
    /// may not be the one that names it.
    stalls: [StallClaim; 5],
}

/// When a stall was last reported, and when a reported one last ended, by the transport's clock.
struct StallClaim {
    reported_at: AtomicU64,
    ended_at: AtomicU64,
}

impl PeerState {
    pub(super) fn new(host: HostName, rails: usize, may_fail_over: bool) -> Self {
        let fails_over = may_fail_over && rails > 1;
        Self {
            health: TryLock::new(Health::new(RailSet::first(rails), fails_over)),
            disabled: AtomicU32::new(0),
            fails_over,
            host,
            process: AtomicU64::new(0),
            rank: AtomicU32::new(u32::MAX),
            failure_claims: AtomicU32::new(0),
            has_aborted_writes: AtomicBool::new(false),
            stalls: [(); 5].map(|()| StallClaim {
                reported_at: AtomicU64::new(0),
                ended_at: AtomicU64::new(0),
            }),
        }
    }

    pub(crate) fn host(&self) -> HostName {
        self.host
    }

    /// Whether traffic moves off a rail that fails, rather than fail with it.
    pub(crate) fn fails_over(&self) -> bool {
        self.fails_over
    }

    /// The rails not to use.
    pub(crate) fn disabled(&self) -> RailSet {
        RailSet::from_bits(self.disabled.load(Ordering::Relaxed) as u8)
    }

    /// Runs `action` on the peer's health. The caller holds the engine's lock.
    pub(crate) fn health<T>(&self, action: impl FnOnce(&mut Health) -> T) -> T {
        let mut health = self.health.try_lock().expect("only the driver locks it");
        let result = action(&mut health);
        self.disabled
            .store(health.disabled().to_bits().into(), Ordering::Relaxed);
        result
    }

    /// A link has ended with writes that may yet land there.
    pub(crate) fn note_aborted_writes(&self) {
        self.has_aborted_writes.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_aborted_writes(&self) -> bool {
        self.has_aborted_writes.load(Ordering::Relaxed)
    }

    pub(super) fn note_process(&self, process: ProcessName) {
        if process.id().is_some() {
            self.process.store(transmute!(process), Ordering::Relaxed);
        }
    }

    pub(crate) fn process(&self) -> ProcessName {
        transmute!(self.process.load(Ordering::Relaxed))
    }

    pub(crate) fn note_rank(&self, tag: i32) {
        self.rank.store(tag.cast_unsigned(), Ordering::Relaxed);
    }

    pub(crate) fn rank(&self) -> Option<u32> {
        let tag = self.rank.load(Ordering::Relaxed).cast_signed();
        tag.try_into().ok()
    }

    pub(crate) fn failure_claims(&self) -> u32 {
        self.failure_claims.load(Ordering::Relaxed)
    }

    /// Claims the right to report a failure, unless someone has since the count was `before`.
    pub(crate) fn claim_failure(&self, before: u32) -> bool {
        self.failure_claims
            .fetch_max(before.saturating_add(1), Ordering::Relaxed)
            == before
    }

    fn stall_claim(&self, suspect: Suspect) -> &StallClaim {
        &self.stalls[match suspect {
            Suspect::Peer => 0,
            Suspect::Network(None) => 1,
            Suspect::Network(Some(_)) => 2,
            Suspect::OwnNic => 3,
            Suspect::OwnUser => 4,
        }]
    }

    /// Whether to report a stall that began at `since`: not if another with that kind of suspect was
    /// reported while it lasted, unless that has been over for `limit`.
    pub(crate) fn claim_stall(
        &self,
        suspect: Suspect,
        since: Instant,
        now: Instant,
        limit: Duration,
    ) -> bool {
        let claim = self.stall_claim(suspect);
        let reported_at = claim.reported_at.load(Ordering::Relaxed);
        let ended_at = claim.ended_at.load(Ordering::Relaxed);
        let is_claimed = reported_at <= since.0
            || (ended_at > reported_at && now.since(Instant(ended_at)) >= limit);
        if is_claimed {
            claim.reported_at.store(now.0, Ordering::Relaxed);
        }
        is_claimed
    }

    pub(crate) fn note_stall_ended(&self, suspect: Suspect, now: Instant) {
        let claim = self.stall_claim(suspect);
        claim.ended_at.store(now.0, Ordering::Relaxed);
    }
}
